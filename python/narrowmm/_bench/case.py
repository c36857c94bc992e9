"""What layers and dense GEMMs have in common in the benchmark."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from narrowmm import QTensor, quantize

from .cells import Recipe
from .timing import Call

Operand = torch.Tensor | QTensor


@dataclass(frozen=True)
class Check:
    """The relative L2 error of the sampled row that is nearest to its bound, or furthest over."""

    error: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.error <= self.bound

    @staticmethod
    def of(output: torch.Tensor, errors: torch.Tensor, bounds: torch.Tensor) -> "Check":
        worst = (errors / bounds).argmax()
        finite = bool(output.isfinite().all() and errors.isfinite().all())
        return Check(errors[worst].item() if finite else float("inf"), bounds[worst].item())


class Case(ABC):
    """A cell with its inputs on the device."""

    bytes: float  # unavoidable traffic of one call
    flops: float

    @abstractmethod
    def calls(self, config: str | None = None) -> list[Call]:
        """One call per set of logits or copy of the weights, through the public API."""

    @abstractmethod
    def configs(self) -> list[str]:
        """The valid configs, best first by the cost model."""

    @abstractmethod
    def check(self, output: torch.Tensor) -> Check:
        """Compares the last call's output with the reference."""


def random_tensor(*shape: int, device: torch.device, seed: int, std: float = 1) -> torch.Tensor:
    values = torch.empty(shape, dtype=torch.bfloat16, device=device)
    if values.is_meta:
        return values
    return values.normal_(std=std, generator=torch.Generator(device).manual_seed(seed))


def random_weights(*shape: int, recipe: Recipe, device: torch.device, seed: int) -> Operand:
    """Weights that keep a token's variance, in the recipe's format."""
    values = random_tensor(*shape, device=device, seed=seed, std=shape[-1] ** -0.5)
    if recipe.variant == "sparse":
        values[..., 1::4] = values[..., 2::4] = 0
    if recipe.weights == "bf16":
        return values
    if recipe.zero_points:
        return _with_zero_points(values, recipe.group_size or 32)
    return quantize(values, recipe.weights, group_size=recipe.group_size)


def _with_zero_points(values: torch.Tensor, group_size: int) -> QTensor:
    """INT4 whose codes span each group from its least value to its largest, as AWQ's do."""
    columns = values.shape[-1]
    groups = torch.nn.functional.pad(values, (0, -columns % group_size))
    groups = groups.unflatten(-1, (-1, group_size))
    least, largest = groups.aminmax(dim=-1, keepdim=True)
    scales = (largest - least) / 15
    zero_points = (-8 - least / scales).round().clamp(-8, 7)
    codes = (groups / scales + zero_points).round().clamp(-8, 7).to(torch.int8)
    codes = codes.flatten(-2)[..., :columns]
    return QTensor(
        "int4",
        (codes[..., ::2] & 15 | codes[..., 1::2] << 4).view(torch.uint8),
        scales[..., 0].half(),
        zero_points=zero_points[..., 0].to(torch.int8),
        group_size=group_size,
    )


def gemm_options(recipe: Recipe, config: str | None = None) -> dict[str, Any]:
    """Only those that differ from the defaults, as a user would write the call."""
    options = {"fast_accum": recipe.fast_accum, "config": config}
    options |= {name: recipe.variant == name for name in ("batch_invariant", "fast_sum")}
    return {name: value for name, value in options.items() if value}


def sample(rows: torch.Tensor, count: int) -> torch.Tensor:
    """At most `count` of `rows`, evenly spread, the first and the last among them."""
    if len(rows) <= count:
        return rows
    return rows[[index * (len(rows) - 1) // (count - 1) for index in range(count)]]
