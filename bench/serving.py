"""Times whole models in vLLM, with and without narrowmm. docs/serving.md has the method.

python bench/serving.py time results/
python bench/serving.py report results/ --plot serving.png
"""

import argparse
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from quick_vllm import import_before_forking, seldom_collecting, set_up_fork
from random_models import MODELS, Model
from serving_method import Sizes, TimedEngine, warmed_up
from serving_report import BATCHES, DEFAULT, OURS, report
from side_by_side import side_by_side

OPTIONS: dict[str, dict[str, Any]] = {DEFAULT: {}, OURS: {"additional_config": {"narrowmm": True}}}
SPARE_STEPS = 8  # keep the first sequences going while the last have their prefills
SCRATCH_BYTES = 3 << 30  # what an engine takes beside its weights and its cache
TINY = Sizes(context=4, prefill=64, steps=4, repeats=1)


class Engine(TimedEngine):
    @seldom_collecting()
    def __init__(self, model: Model, backend: str, sizes: Sizes, scratch: Path) -> None:
        from vllm import LLM, __version__
        from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

        @register_model_loader("random")
        class Loader(BaseModelLoader):
            def download_model(self, model_config: Any) -> None:
                pass

            def load_weights(self, module: Any, model_config: Any) -> None:
                module.load_weights(model.tensors(next(module.parameters()).device))
                torch.cuda.empty_cache()  # for the other engines

        super().__init__(model, sizes, scratch)
        self.version = f"vLLM {__version__}"
        self.llm = LLM(
            str(scratch),
            load_format="random",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_model_len=sizes.prefill + 512,
            max_num_batched_tokens=2 * sizes.prefill,
            max_num_seqs=max(BATCHES),
            kv_cache_memory_bytes=model.cache_bytes(sizes.cached_tokens),
            gpu_memory_utilization=0.02,  # with the cache's size given, it only has to be free
            enforce_eager=not torch.cuda.is_available(),
            compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
            **OPTIONS.get(backend, {"moe_backend": backend}),
        )
        if backend == OURS and self.llm.apply_model(count_served) != [model.layers]:
            sys.exit("narrowmm did not serve every layer of experts; the log above says why")

    def generate(self, prompts: list[list[int]], tokens: int, **more: Any) -> Any:
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        return self.llm.generate(requests, greedy(tokens, **more), use_tqdm=False)

    def log_probabilities(self, prompt: list[int]) -> list[float]:
        [answer] = self.generate([prompt], 1, prompt_logprobs=0)
        pairs = zip(prompt[1:], answer.prompt_logprobs[1:], strict=True)
        return [row[token].logprob for token, row in pairs]

    def steps_ms(self, prompts: list[list[int]]) -> list[float]:
        engine, batch, times = self.llm.llm_engine, len(prompts), []
        steps, repeats = self.sizes.steps, self.sizes.repeats
        for prompt in prompts:
            asked = greedy(repeats * steps + SPARE_STEPS)
            engine.add_request(uuid.uuid4().hex, {"prompt_token_ids": prompt}, asked)
        while len(engine.step()) < batch:  # until all have had their prefills
            assert engine.has_unfinished_requests(), "the cache cannot hold the whole batch"
        for _ in range(repeats):
            began = time.perf_counter()
            counts = {len(engine.step()) for _ in range(steps)}
            times.append(1e3 * (time.perf_counter() - began) / steps)
            assert counts == {batch}, f"the steps had {counts} sequences, expected {batch}"
        while engine.has_unfinished_requests():
            engine.step()
        return times


def greedy(tokens: int, **more: Any) -> Any:
    from vllm import SamplingParams

    return SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **more
    )


def count_served(module: torch.nn.Module) -> int:
    return sum(hasattr(getattr(each, "quant_method", None), "experts") for each in module.modules())


@dataclass(frozen=True)
class Run:
    name: str
    model: Model
    backend: str
    sizes: Sizes

    def memory_bytes(self) -> float:
        cache = self.model.cache_bytes(self.sizes.cached_tokens)
        return self.model.weight_bytes() + cache + SCRATCH_BYTES

    def start(self, scratch: Path, file: Path) -> Callable[[], object]:
        set_up_fork(scratch / f"{self.model.scheme}.{self.backend}")
        start = partial(Engine, self.model, self.backend, self.sizes, scratch / file.stem)
        return warmed_up(start, file)


def waves(groups: list[list[Run]]) -> list[list[Run]]:
    """Fills the card with as many groups at a time as it holds."""
    from vllm.platforms import current_platform

    room, filled = 0.94 * current_platform.get_device_total_memory(), []
    for group in groups:
        for wave in filled:
            if sum(run.memory_bytes() for run in wave + group) <= room:
                wave += group
                break
        else:
            filled.append([*group])
    return filled


def time_groups(groups: list[list[Run]], folder: Path, scratch: Path, limit_s: float) -> list[str]:
    """Returns the logs of the runs that failed."""
    folder.mkdir(parents=True, exist_ok=True)
    failed = []
    for wave in waves(groups):
        jobs = {}
        for run in wave:
            file = folder / f"{run.name}.{run.backend}.json"
            file.unlink(missing_ok=True)
            jobs[file.stem] = partial(run.start, scratch, file)
        print(time.strftime("%X"), folder, *jobs, flush=True)
        failed += [str(folder / f"{name}.log") for name in side_by_side(jobs, folder, limit_s)]
    return failed


def time_all(options: argparse.Namespace) -> None:
    import_before_forking()
    groups = []
    for name in options.models:
        model, sizes = (MODELS[name].tiny(), TINY) if options.tiny else (MODELS[name], Sizes())
        others = [backend for each, backend in options.also if each == name]
        groups.append([Run(name, model, backend, sizes) for backend in (DEFAULT, OURS, *others)])
    with tempfile.TemporaryDirectory() as scratch:
        failed = time_groups(groups, options.folder, options.caches or Path(scratch), options.limit)
    if failed:
        sys.exit(f"Some runs failed. See {', '.join(failed)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    timing, reporting = (commands.add_parser(name) for name in ("time", "report"))
    for command in (timing, reporting):
        command.add_argument("folder", type=Path, help="of the results")
        command.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    also = {"metavar": ("MODEL", "BACKEND"), "help": "a name for vLLM's --moe-backend"}
    timing.add_argument("--also", nargs=2, action="append", default=[], **also)
    timing.add_argument("--caches", type=Path, help="keeps what is compiled, for the next time")
    timing.add_argument("--limit", type=float, default=1800, help="seconds for engines to start")
    timing.add_argument("--tiny", action="store_true", help="tries this script, on a CPU too")
    timing.set_defaults(function=time_all)
    reporting.add_argument("--plot", type=Path)
    reporting.set_defaults(
        function=lambda options: report(options.folder, options.plot, options.models)
    )
    options = parser.parse_args()
    for name, _ in getattr(options, "also", []):
        if name not in options.models:
            parser.error(f"--also names {name}, which is not among the models")
    options.function(options)


if __name__ == "__main__":
    main()
