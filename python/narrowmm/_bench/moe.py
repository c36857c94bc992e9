"""Layer cells: timed whole, from BF16 tokens and FP32 logits to BF16 output.

With the traffic "routed" there are no logits: the layer has a BF16 router.
"""

from functools import cached_property, partial
from typing import Any

import torch

from narrowmm import Activation, MoE, Routing

from . import reference
from .case import Case, Check, gemm_options, random_tensor, random_weights, sample
from .cells import SKEWS, MoeShape, Recipe
from .timing import Call


def _routing(shape: MoeShape, device: torch.device) -> Routing:
    if not shape.routing.startswith("deepseek_v3"):
        return Routing(shape.routing, top_k=shape.top_k)
    options: dict[str, Any] = {"bias": torch.zeros(shape.experts, device=device)}
    if shape.routing == "deepseek_v3":
        options.update(groups=reference.DEEPSEEK_GROUPS, top_groups=reference.DEEPSEEK_TOP_GROUPS)
    return Routing("deepseek_v3", top_k=shape.top_k, **options)


def _draw_logits(sets: int, tokens: int, experts: int, traffic: str) -> torch.Tensor:
    generator = torch.Generator().manual_seed(1000 + tokens)
    logits = torch.stack([torch.randn(tokens, experts, generator=generator) for _ in range(sets)])
    if traffic:
        logits += SKEWS[traffic] * torch.randn(experts, generator=generator.manual_seed(7))
    return logits


class MoeProblem:
    """One shape's layer in one recipe, for any token count."""

    def __init__(self, shape: MoeShape, recipe: Recipe, device: torch.device) -> None:
        self.shape, self.recipe, self.device = shape, recipe, device
        experts, hidden, width = shape.local_experts, shape.hidden, shape.intermediate
        sizes = ((experts, 2 * width, hidden), (experts, hidden, width))
        # [gate; up], then down.
        self.weights = [
            random_weights(*size, recipe=recipe, device=device, seed=seed)
            for seed, size in enumerate(sizes)
        ]
        self.biases: list[torch.Tensor] = []
        options = gemm_options(recipe)
        if shape.activation == "swiglu_clamp_bias":
            self.biases = [random_tensor(*s[:2], device=device, seed=2, std=0.1) for s in sizes]
            options.update(
                activation=Activation(
                    "swiglu",
                    alpha=reference.GPT_OSS_ALPHA,
                    beta=reference.GPT_OSS_BETA,
                    limit=reference.GPT_OSS_LIMIT,
                ),
                gate_bias=self.biases[0][:, :width],
                up_bias=self.biases[0][:, width:],
                down_bias=self.biases[1],
            )
        if recipe.act_format in ("fp8", "nvfp4"):
            # Tokens are standard normal; the activation multiplies two such numbers.
            largest = 448 if recipe.act_format == "fp8" else 2688
            options.update(input_scale=6 / largest, intermediate_scale=36 / largest)
        options.update(
            routing=_routing(shape, device), act_format=recipe.act_format, num_experts=shape.experts
        )
        self._options = options
        first, down = self.weights
        self.layer = MoE(first.narrow(1, 0, width), first.narrow(1, width, width), down, **options)
        self.router = random_tensor(shape.experts, hidden, device=device, seed=3, std=hidden**-0.5)

    @cached_property
    def _routed_layer(self) -> MoE:
        return MoE(*self.layer.weights(), router=self.router, **self._options)

    def layer_for(self, traffic: str) -> MoE:
        return self._routed_layer if traffic == "routed" else self.layer

    def case(self, tokens: int, traffic: str = "") -> "MoeCase":
        return MoeCase(self, tokens, traffic)

    def compile(self, tokens: int, traffic: str = "") -> None:
        self.layer_for(traffic).warmup(tokens)

    def project(self, index: int, expert: int, rows: torch.Tensor) -> torch.Tensor:
        """The reference for one expert's first (0) or second (1) GEMM."""
        product = rows @ reference.decode(self.weights[index], expert).T
        return product + self.biases[index][expert] if self.biases else product


class MoeCase(Case):
    def __init__(self, problem: MoeProblem, tokens: int, traffic: str) -> None:
        self.problem, shape = problem, problem.shape
        self._layer, routed = problem.layer_for(traffic), traffic == "routed"
        sets = 32 if tokens <= 8 else 8 if tokens <= 512 else 3
        size = (sets if routed else 1, tokens, shape.hidden)
        xs = random_tensor(*size, device=problem.device, seed=1000 + tokens)
        if routed:
            logits = xs.float() @ problem.router.float().T
        else:
            logits = _draw_logits(sets, tokens, shape.experts, traffic).to(problem.device)
        ids, weights = reference.route(shape, logits)

        used = torch.zeros(sets, shape.experts, device=ids.device).scatter_(1, ids.flatten(1), 1)
        experts_read = used[:, : shape.local_experts].sum().item() / sets
        slots = (ids < shape.local_experts).sum((1, 2))
        expert_bytes = sum(matrices.nbytes for matrices in problem.weights) / shape.local_experts
        self.bytes = experts_read * expert_bytes + 2 * xs[0].nbytes
        self.flops = 6 * shape.hidden * shape.intermediate * slots.sum().item() / sets

        # The last call is the one checked, so start the cycle where that one has most to do.
        shift = sets - 1 - int(slots.argmax())
        xs, logits, self.ids, self.weights = (t.roll(shift, 0) for t in (xs, logits, ids, weights))
        self.x = xs[-1]
        self._inputs = [(x,) for x in xs] if routed else [(self.x, given) for given in logits]
        self._expected: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None

    def calls(self, config: str | None = None) -> list[Call]:
        options = {} if config is None else {"config": config}
        return [partial(self._layer, *inputs, **options) for inputs in self._inputs]

    def configs(self) -> list[str]:
        return self._layer.configs(len(self.x))

    def _reference(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """A few tokens, their exact outputs, and the error that each may have."""
        problem, shape = self.problem, self.problem.shape
        act_format = problem.recipe.act_format
        local = (self.ids[-1] < shape.local_experts).any(-1)
        tokens = torch.cat([sample(mask.nonzero()[:, 0], 3) for mask in (local, ~local)])
        # Each token has two rows: an exact one, and one that is rounded as the recipe rounds.
        x = self.x[tokens].float()
        x = torch.stack([x, reference.round_tokens(x, act_format)], 1)
        out = torch.zeros_like(x)
        choices = zip(self.ids[-1, tokens].tolist(), self.weights[-1, tokens].tolist(), strict=True)
        for token, (ids, weights) in enumerate(choices):
            for expert, weight in zip(ids, weights, strict=True):
                if expert < shape.local_experts:
                    hidden = reference.activate(shape, problem.project(0, expert, x[token]))
                    hidden[1] = reference.round_tokens(hidden[1], act_format)
                    out[token] += weight * problem.project(1, expert, hidden)
        return tokens, out[:, 0], 2 * reference.row_errors(out[:, 1], out[:, 0]) + 1e-2

    def check(self, output: torch.Tensor) -> Check:
        self._expected = self._expected or self._reference()
        tokens, want, bounds = self._expected
        return Check.of(output, reference.row_errors(output[tokens], want), bounds)
