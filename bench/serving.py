"""Times whole models in vLLM, with and without narrowmm. docs/serving.md has the method.

  python bench/serving.py time results/
  python bench/serving.py report results/ --plot serving.png

Each model and backend runs in a process of its own, with empty compile caches.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from functools import partial
from pathlib import Path
from typing import Any

import torch
from random_models import MODELS

DEFAULT, OURS = "default", "narrowmm"
BATCHES = (1, 8, 64)
CELLS = (*(f"decode {batch}" for batch in BATCHES), "prefill")
CACHES = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "NARROWMM_CACHE_DIR")
# Tokens of context and of a prefill, the decoding steps, and the repeats of each timing.
SIZES, TINY_SIZES = (256, 4096, 64, 5), (4, 64, 4, 1)
SPARE_STEPS = 8  # keep the first sequences going while the last have their prefills


def start(options: argparse.Namespace, folder: Path, longest: int) -> tuple[Any, int]:
    """The engine, and the size of its vocabulary."""
    from vllm import LLM
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    model = MODELS[options.model].tiny() if options.tiny else MODELS[options.model]

    @register_model_loader("random")
    class Loader(BaseModelLoader):
        def download_model(self, model_config: Any) -> None:
            pass

        def load_weights(self, module: Any, model_config: Any) -> None:
            module.load_weights(model.tensors(next(module.parameters()).device))

    (folder / "config.json").write_text(json.dumps(model.config()))
    known = {DEFAULT: {}, OURS: {"additional_config": {"narrowmm": True}}}
    llm = LLM(
        str(folder),
        load_format="random",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=2 * longest,
        max_num_batched_tokens=2 * longest,
        max_num_seqs=max(BATCHES),
        enforce_eager=options.tiny,
        **known.get(options.backend, {"moe_backend": options.backend}),
    )
    if options.backend == OURS and llm.apply_model(count_served) != [model.layers]:
        sys.exit("narrowmm did not serve every layer of experts; the log above says why")
    return llm, model.vocabulary


def count_served(module: torch.nn.Module) -> int:
    return sum(hasattr(getattr(each, "quant_method", None), "experts") for each in module.modules())


def measure(options: argparse.Namespace) -> None:
    import vllm

    context, prefill, steps, repeats = TINY_SIZES if options.tiny else SIZES
    began = time.perf_counter()
    llm, vocabulary = start(options, options.scratch, prefill)
    result: dict[str, Any] = {"start_s": time.perf_counter() - began, "vllm": vllm.__version__}
    result["device"] = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"

    def greedy(tokens: int, **more: Any) -> Any:
        return vllm.SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **more
        )

    generator, engine = torch.Generator().manual_seed(0), llm.llm_engine

    def prompt(length: int) -> dict[str, list[int]]:
        ids = torch.randint(vocabulary, (length,), generator=generator)
        return {"prompt_token_ids": ids.tolist()}

    def prefill_ms() -> float:
        request, began = prompt(prefill), time.perf_counter()
        llm.generate(request, greedy(1), use_tqdm=False)
        return 1e3 * (time.perf_counter() - began)

    def step_ms(batch: int) -> float:
        for _ in range(batch):
            engine.add_request(uuid.uuid4().hex, prompt(context), greedy(steps + SPARE_STEPS))
        while len(engine.step()) < batch:  # until all have had their prefills
            assert engine.has_unfinished_requests(), "the cache cannot hold the whole batch"
        began = time.perf_counter()
        sizes = {len(engine.step()) for _ in range(steps)}
        elapsed = time.perf_counter() - began
        assert sizes == {batch}, f"the steps had {sizes} sequences, expected {batch}"
        while engine.has_unfinished_requests():
            engine.step()
        return 1e3 * elapsed / steps

    asked = greedy(1, prompt_logprobs=0)
    [answer] = llm.generate(prompt(min(prefill, 256)), asked, use_tqdm=False)
    pairs = zip(answer.prompt_token_ids[1:], answer.prompt_logprobs[1:], strict=True)
    result["logprobs"] = [row[token].logprob for token, row in pairs]
    timings = [*(partial(step_ms, batch) for batch in BATCHES), prefill_ms]
    for cell, timing in zip(CELLS, timings, strict=True):
        timing()  # warms up
        result[cell] = statistics.median(timing() for _ in range(repeats))
    (options.folder / f"{options.model}.{options.backend}.json").write_text(json.dumps(result))


def time_all(options: argparse.Namespace) -> None:
    options.folder.mkdir(parents=True, exist_ok=True)
    failed = []
    for model in options.models:
        for backend in (DEFAULT, OURS, *options.also):
            (options.folder / f"{model}.{backend}.json").unlink(missing_ok=True)
            with tempfile.TemporaryDirectory() as scratch:
                settings = {name: f"{scratch}/{name.lower()}" for name in CACHES}
                # The loader is registered in that process alone.
                settings |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
                settings["VLLM_HOST_IP"] = "127.0.0.1"
                command = [sys.executable, __file__, "one", options.folder, model, backend, scratch]
                command += ["--tiny"] if options.tiny else []
                if subprocess.run(command, env=os.environ | settings).returncode:
                    failed.append(f"{model} on {backend}")
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}")


def report(options: argparse.Namespace) -> None:
    runs = {
        tuple(file.stem.split(".", 1)): json.loads(file.read_text())
        for file in sorted(options.folder.glob("*.*.json"))
    }
    gains: dict[str, list[float]] = {}
    print(f"| model | backend | {' | '.join(CELLS)} | start, s | log-probabilities differ by |")
    print("|---" * (len(CELLS) + 4) + "|")
    for (model, backend), run in runs.items():
        base = runs.get((model, DEFAULT))
        if backend == DEFAULT or base is None:
            continue
        if (base["device"], base["vllm"]) != (run["device"], run["vllm"]):
            sys.exit(f"{model} ran on different devices or versions; time it again")
        cells = [f"{base[c]:.2f} → {run[c]:.2f} ms, {base[c] / run[c]:.2f}" for c in CELLS]
        cells.append(f"{base['start_s']:.0f} → {run['start_s']:.0f}")
        pairs = zip(base["logprobs"], run["logprobs"], strict=True)
        cells.append(f"{statistics.mean(abs(first - second) for first, second in pairs):.4f}")
        print(f"| {model} | {backend} | {' | '.join(cells)} |")
        if backend == OURS:
            gains[model] = [base[cell] / run[cell] for cell in CELLS]
            title = f"vLLM {run['vllm']} on {run['device']}"
    if not gains:
        sys.exit(f"{options.folder} has no model with both its runs")
    for cell, column in zip(CELLS, zip(*gains.values(), strict=True), strict=True):
        mean = statistics.geometric_mean(column)
        print(f"{title}, {cell}: geometric mean {mean:.2f}, least {min(column):.2f}")
    if options.plot:
        plot(gains, title, options.plot)


def plot(gains: dict[str, list[float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(9, 3.5), layout="constrained").subplots()
    width = 0.8 / len(gains)
    for place, (model, row) in enumerate(gains.items()):
        lefts = [cell - 0.4 + place * width for cell in range(len(CELLS))]
        axes.bar_label(axes.bar(lefts, row, width, align="edge", label=model), fmt="%.2f", size=7)
    axes.axhline(1, color="gray", linestyle="--", linewidth=1)
    axes.set_xticks(range(len(CELLS)), CELLS)
    axes.set(title=title, ylabel="the default's time over narrowmm's")
    axes.figure.legend(loc="outside right center")
    axes.figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    timing, one, reporting = (commands.add_parser(name) for name in ("time", "one", "report"))
    for command, function in ((timing, time_all), (one, measure), (reporting, report)):
        command.add_argument("folder", type=Path, help="of the results")
        command.set_defaults(function=function)
    timing.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    timing.add_argument("--also", nargs="+", default=[], help="names for vLLM's --moe-backend")
    one.add_argument("model", choices=MODELS)
    one.add_argument("backend")
    one.add_argument("scratch", type=Path)
    for command in (timing, one):
        command.add_argument("--tiny", action="store_true", help="tries this script, on a CPU too")
    reporting.add_argument("--plot", type=Path)
    options = parser.parse_args()
    options.function(options)


if __name__ == "__main__":
    main()
