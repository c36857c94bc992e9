"""Dense cells: timed from quantised operands and packed weights to BF16 output."""

import math
from functools import partial

import torch

from narrowmm import QTensor, gemm, layouts, pack, quantize, stages

from . import reference
from .case import Case, Check, Operand, gemm_options, random_tensor, random_weights, sample
from .cells import GemmShape, Recipe
from .timing import Call

_ROTATED_BYTES = 150e6  # three times an H100's L2
_MOST_COPIES = 1024


class GemmProblem:
    """Enough weight matrices of one shape that no call finds its own in L2."""

    def __init__(self, shape: GemmShape, recipe: Recipe, device: torch.device) -> None:
        self.shape, self.recipe, self.device = shape, recipe, device
        make = partial(random_weights, shape.n, shape.k, recipe=recipe, device=device)
        first = make(seed=0)
        self.weight_bytes: float = first.nbytes
        if recipe.variant == "sparse":
            self.weight_bytes = self.weight_bytes / 2 + shape.weight_count / 8
        wanted = math.ceil(_ROTATED_BYTES / self.weight_bytes) if device.type == "cuda" else 0
        copies = max(3, min(wanted, _MOST_COPIES))
        self.weights = [first, *(make(seed=seed) for seed in range(1, copies))]
        self.operands = [self._prepare(weights) for weights in self.weights]

    def _prepare(self, weights: Operand) -> Operand:
        if self.recipe.variant == "unpacked":
            return weights
        if self.recipe.variant == "sparse":
            weights = layouts.compress(weights)
        return pack(weights, act_format=self.recipe.act_format)

    def case(self, tokens: int, traffic: str = "") -> "GemmCase":
        """`traffic` is a layer's: a dense GEMM has one kind."""
        return GemmCase(self, tokens)

    def compile(self, tokens: int, traffic: str = "") -> None:
        stages.prepare_gemm(self.case(tokens).x, self.operands[0], **gemm_options(self.recipe))


class GemmCase(Case):
    def __init__(self, problem: GemmProblem, tokens: int) -> None:
        self.problem, shape, act_format = problem, problem.shape, problem.recipe.act_format
        x = random_tensor(tokens, shape.k, device=problem.device, seed=2000 + tokens)
        self.x = x if act_format is None else quantize(x, act_format)
        if isinstance(self.x, QTensor) and act_format == "fp8_group":  # row-major, as engines' are
            assert self.x.scales is not None
            self.x = QTensor(act_format, self.x.data, self.x.scales.contiguous())
        self.bytes = problem.weight_bytes + self.x.nbytes + 2 * tokens * shape.n
        self.flops = 2 * tokens * shape.weight_count

    def calls(self, config: str | None = None) -> list[Call]:
        options = gemm_options(self.problem.recipe, config)
        return [partial(gemm, self.x, w, **options) for w in self.problem.operands]

    def configs(self) -> list[str]:
        options = gemm_options(self.problem.recipe)
        return stages.gemm_configs(self.x, self.problem.operands[0], **options)

    def check(self, output: torch.Tensor) -> Check:
        rows = sample(torch.arange(len(output), device=output.device), 16)
        want = reference.decode(self.x)[rows] @ reference.decode(self.problem.weights[-1]).T
        errors = reference.row_errors(output[rows], want)
        bound = 1e-2 if self.problem.recipe.fast_accum else 5e-3
        return Check.of(output, errors, torch.full_like(errors, bound))
