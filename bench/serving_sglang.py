"""Times whole models in SGLang, with and without narrowmm. docs/serving-sglang.md has the method.

  python bench/serving_sglang.py results/ --models gpt-oss-20b qwen3-30b-a3b-fp8:24

Further flags go to SGLang, for all backends. All the engines must fit the GPU at once.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from random_models import MODELS, Model
from serving_method import Sizes, TimedEngine, warmed_up
from serving_report import BATCHES, DEFAULT, OURS, report
from side_by_side import side_by_side

SIZES = Sizes()
PREFILL, STEPS = SIZES.prefill, SIZES.steps
# The size of the cache is given, so the fraction only has to leave room for it.
FLAGS = f"""--skip-tokenizer-init --grammar-backend none --disable-radix-cache --log-level info
    --context-length {PREFILL + 512} --chunked-prefill-size {PREFILL} --max-total-tokens 32768
    --max-prefill-tokens {PREFILL} --max-running-requests {max(BATCHES)} --sleep-on-idle
    --mem-fraction-static 0.99 --stream-interval {STEPS} --decode-log-interval 100000
    --cuda-graph-bs-prefill {PREFILL} --cuda-graph-bs-decode {" ".join(map(str, BATCHES))}"""


def run_scheduler(model: Model, backend: str, *given: Any, **named: Any) -> None:
    """SGLang's process that holds the model. Its loader is given random tensors."""
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_loader.loader import DefaultModelLoader

    stock = DefaultModelLoader.load_weights_and_postprocess

    def load(module: torch.nn.Module, from_files: Any, device: torch.device) -> None:
        stock(module, model.tensors(device), device)
        served = sum(hasattr(each, "narrowmm") for each in module.modules())
        assert served == (model.layers if backend == OURS else 0), f"narrowmm has {served} layers"

    DefaultModelLoader.load_weights_and_postprocess = staticmethod(load)
    run_scheduler_process(*given, **named)


class Engine(TimedEngine):
    def __init__(self, model: Model, backend: str, flags: list[str], scratch: Path) -> None:
        from sglang import __version__
        from sglang.srt.entrypoints import engine
        from sglang.srt.plugins import load_plugins
        from sglang.srt.server_args import prepare_server_args

        super().__init__(model, SIZES, scratch)
        self.version = f"SGLang {__version__}"
        flags = ["--model-path", str(scratch), *FLAGS.split(), *flags]
        flags += ["--moe-runner-backend", "auto" if backend == DEFAULT else backend]
        engine.Engine.run_scheduler_process_func = partial(run_scheduler, model, backend)
        load_plugins()
        self.llm = engine.Engine(server_args=prepare_server_args(flags))

    def generate(self, prompts: list[list[int]], tokens: int, **more: Any) -> Any:
        greedy = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        return self.llm.generate(input_ids=prompts, sampling_params=greedy, **more)

    def log_probabilities(self, prompt: list[int]) -> list[float]:
        [answer] = self.generate([prompt], 1, return_logprob=True, logprob_start_len=0)
        return [row[0] for row in answer["meta_info"]["input_token_logprobs"][1:]]

    def steps_ms(self, prompts: list[list[int]]) -> list[float]:
        """A sequence reports its first token and then each stretch.

        The first and the last stretch are not timed, as the batch may not be whole in them.
        """
        batch, repeats = len(prompts), SIZES.repeats
        reports: list[list[float]] = [[] for _ in prompts]
        tokens = 1 + (repeats + 2) * STEPS
        for answer in self.generate(prompts, tokens, stream=True):
            reports[answer["index"]].append(time.perf_counter())
        assert {len(row) for row in reports} == {repeats + 3}, "some reports came together"
        ends = reports[0][1:-1]
        is_whole = all(row[0] < ends[0] and ends[-1] < row[-1] for row in reports)
        assert is_whole, f"fewer than {batch} sequences were decoded together"
        return [1e3 * (end - start) / STEPS for start, end in pairwise(ends)]


def start(
    model: Model, backend: str, flags: list[str], scratch: Path, file: Path
) -> Callable[[], Any]:
    from sglang.srt.utils import kill_process_tree

    with ExitStack() as on_failure:
        on_failure.callback(kill_process_tree, os.getpid(), include_parent=False)
        timing = warmed_up(partial(Engine, model, backend, flags, scratch), file)
        on_failure.pop_all()
    return timing


def named_model(text: str) -> tuple[str, Model]:
    name, _, layers = text.partition(":")
    if name not in MODELS:
        raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(MODELS)}")
    if not layers:
        return name, MODELS[name]
    return f"{name}-{layers}-layers", replace(MODELS[name], layers=int(layers))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("folder", type=Path, help="of the results")
    parser.add_argument(
        "--models", nargs="+", type=named_model, required=True, help="NAME[:LAYERS]"
    )
    parser.add_argument("--also", nargs="+", default=[], help="names for --moe-runner-backend")
    options, flags = parser.parse_known_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {}
        for name, model in options.models:
            for backend in (DEFAULT, OURS, *options.also):
                run = f"{name}.{backend}"
                file = options.folder / f"{run}.json"
                file.unlink(missing_ok=True)
                jobs[run] = partial(start, model, backend, flags, Path(scratch, run), file)
        failed = side_by_side(jobs, options.folder)
    if failed:
        sys.exit(f"These failed, and their logs in {options.folder} say why: {', '.join(failed)}")
    report(options.folder)


if __name__ == "__main__":
    main()
