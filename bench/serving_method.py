"""How a serving engine is timed, whichever it is. serving_report.py reads what this writes."""

import json
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from random_models import Model
from serving_report import BATCHES, CELLS

PROMPTS = 16  # for log-probabilities, whose logits would take gigabytes at once


@dataclass(frozen=True)
class Sizes:
    context: int = 256
    prefill: int = 4096
    steps: int = 16  # of one timing
    repeats: int = 5
    cached_tokens: int = 28672


class TimedEngine(ABC):
    """A subclass starts its engine on the config that this writes into `scratch`."""

    version: str

    def __init__(self, model: Model, sizes: Sizes, scratch: Path) -> None:
        scratch.mkdir(parents=True, exist_ok=True)
        (scratch / "config.json").write_text(json.dumps(model.config()))
        self.model, self.sizes, self.generator = model, sizes, torch.Generator().manual_seed(0)

    @abstractmethod
    def generate(self, prompts: list[list[int]], tokens: int) -> object:
        """Greedily, and so many tokens whatever they are."""

    @abstractmethod
    def log_probabilities(self, prompt: list[int]) -> list[float]:
        """Of each of its tokens but the first."""

    @abstractmethod
    def steps_ms(self, prompts: list[list[int]]) -> list[float]:
        """The mean time of a step, in each of `repeats` stretches of one decoding."""

    def prompts(self, count: int, length: int) -> list[list[int]]:
        ids = torch.randint(self.model.vocabulary, (count, length), generator=self.generator)
        return ids.tolist()

    def prefill_ms(self) -> float:
        prompts, began = self.prompts(1, self.sizes.prefill), time.perf_counter()
        self.generate(prompts, 1)
        return 1e3 * (time.perf_counter() - began)

    def times(self) -> dict[str, float]:
        rows = [self.steps_ms(self.prompts(batch, self.sizes.context)) for batch in BATCHES]
        rows.append([self.prefill_ms() for _ in range(self.sizes.repeats)])
        print(dict(zip(CELLS, rows, strict=True)))
        return {cell: statistics.median(row) for cell, row in zip(CELLS, rows, strict=True)}


def warmed_up(start: Callable[[], TimedEngine], file: Path) -> Callable[[], object]:
    """Starts an engine, and returns what times it and stores the result."""
    began = time.perf_counter()
    engine = start()
    result = {"start_s": time.perf_counter() - began, "engine": engine.version}
    result["device"] = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    prompts = engine.prompts(PROMPTS, engine.sizes.context)
    result["logprobs"] = [each for prompt in prompts for each in engine.log_probabilities(prompt)]
    for batch in BATCHES:
        engine.generate(engine.prompts(batch, engine.sizes.context), 4)
    engine.prefill_ms()
    return lambda: file.write_text(json.dumps(result | engine.times()))
