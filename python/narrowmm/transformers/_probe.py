"""Checks a module, whole, against its own forward before narrowmm takes its place.

The forward runs on a twin: the same class and settings, with random FP32 weights on the CPU and an
inner size of 16. So the check is cheap for any model, and the real weights may be anywhere.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterator
from dataclasses import replace
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.utils._python_dispatch import _disable_current_modes
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe
from transformers.pytorch_utils import Conv1D

from narrowmm._native.formats import LIMITS, ceil_div
from narrowmm.transformers._calls import llama4_forward, run_with_norm
from narrowmm.transformers._formula import Formula, evaluate, gate_function, recognise
from narrowmm.transformers._weights import first_projection, is_transposed, layer_arguments

NORM = "post_expert_norm"
_WIDTH, _TOKENS = 16, 8
_LARGEST_TWIN = 2**25  # values in a down matrix
_TOLERANCE = 5e-3  # lets a forward round to BF16 once
_LLAMA4_FORWARD = Llama4TextMoe.forward


def has_hooks(module: nn.Module) -> bool:
    """True if calling the module runs more than its class's forward. Moving inputs is not more."""
    own = vars(module)
    forward = own.get("_old_forward" if "_hf_hook" in own else "forward")
    # The class's forward may have been wrapped since the module's was bound.
    functions = (type(module).forward, inspect.unwrap(type(module).forward))
    function = getattr(forward, "__func__", None)
    # On a GPU, transformers gives activations a kernel from the Hub for the same function.
    is_kernel = (
        hasattr(module, "kernel_layer_name") and getattr(function, "__name__", "") == "forward"
    )
    replaced = forward is not None and function not in functions and not is_kernel
    return replaced or bool(module._forward_hooks or module._forward_pre_hooks)


def probe_experts(experts: Any) -> Formula:
    """What the module computes. Raises if narrowmm would compute anything else."""
    kind = type_before_parametrizations(experts).__name__
    _check_parts(experts, kind)
    shape = experts.down_proj.shape
    if shape[0] > LIMITS["experts"] or max(shape[1:]) > LIMITS["depth"]:
        raise ValueError(
            f"{kind}.down_proj has shape {list(shape)}, expected at most {LIMITS['experts']} "
            f"experts and sizes of {LIMITS['depth']}"
        )
    try:
        formula = _probed_at(_WIDTH, experts, kind)
    except ValueError:
        # Its code may hold its inner size in a place that the twin does not know.
        if shape[1:].numel() > _LARGEST_TWIN:
            raise
        formula = _probed_at(shape[1 if is_transposed(experts) else 2], experts, kind)
    numbers = tuple(
        (name, value)
        for name, value in vars(experts).items()
        if isinstance(value, int | float | None) and not name.startswith("_")
    )
    act_fn = getattr(experts, "act_fn", None)
    return replace(formula, act_fn=act_fn, apply_gate=gate_function(experts), numbers=numbers)


def _probed_at(width: int, experts: Any, kind: str) -> Formula:
    shape = experts.down_proj.shape
    with _on_the_cpu():
        twin = _experts_twin(experts, shape, width)
        try:
            formula = recognise(twin, width)
            same = _agree(*_both_outputs(twin, layer_arguments(twin, formula)))
        except ValueError:
            raise
        except Exception as error:
            raise ValueError(f"{kind} cannot be checked: on a probe it raises {error!r}") from error
    if not same:
        raise ValueError(
            f"{kind}.forward does more than its projections, its activation and a weighted sum: "
            "on a probe, narrowmm's result differs from its own"
        )
    return formula


def is_plain_linear(module: Any) -> bool:
    """True if the module holds only a weight and a bias, and computes x @ weight.T + bias."""
    tensors = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if has_hooks(module) or tensors - {"bias"} != {"weight"} or module.weight.itemsize == 1:
        return False
    flipped = isinstance(module, Conv1D)
    with _on_the_cpu():
        twin = _twin(module)
        rows = module.weight.shape[flipped]
        weight, x = _random(rows, _WIDTH), _tokens(_WIDTH)[None]
        twin._parameters["weight"] = weight.T if flipped else weight
        twin.in_features = _WIDTH
        try:
            ours = nn.functional.linear(x, weight, twin.bias)
            return _agree(type(twin).forward(twin, x.clone()), ours)
        except Exception:
            return False


def _check_parts(experts: Any, kind: str) -> None:
    """What a probe cannot see: tensors that change nothing yet, and hooks that only look."""
    ends = ("", "_bias", "_scale_inv", "_activation_scale")
    known = {name + end for name in (first_projection(experts), "down_proj") for end in ends}
    known |= {"parametrizations", *([NORM] if getattr(experts, "has_" + NORM, False) else [])}
    for name, _ in (*experts.named_parameters(), *experts.named_buffers()):
        if name.partition(".")[0] not in known:
            raise ValueError(f"{kind} holds {name}, which narrowmm would leave out")
    for name, inner in experts.named_modules():
        if name and name.partition(".")[0] not in known and has_hooks(inner):
            raise ValueError(f"{kind}.{name} has a hook, which narrowmm would not call")


@contextlib.contextmanager
def _on_the_cpu() -> Iterator[None]:
    """Shuts out the caller's default device, autocast and tracing, and spares their generator."""
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(0)
        yield


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def _tokens(columns: int) -> Tensor:
    """From small enough to show an offset to large enough to reach any clamp."""
    return _random(_TOKENS, columns) * torch.logspace(-2, 3, _TOKENS, dtype=torch.float32)[:, None]


def _twin(module: Any, spared: tuple[str, ...] = ()) -> Any:
    """A copy with no hooks and random tensors. Those that start as in `spared` are left alone."""
    twin: Any = object.__new__(type_before_parametrizations(module))
    nn.Module.__init__(twin)
    for name, value in vars(module).items():
        if name not in vars(twin) and name != "forward":
            is_bound = getattr(value, "__self__", None) is module
            vars(twin)[name] = MethodType(value.__func__, twin) if is_bound else value
    twin.training = module.training
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        keep = tensor is None or name.startswith(spared)
        twin._parameters[name] = tensor if keep else _random(*tensor.shape)
    for name, child in module.named_children():
        if name != "parametrizations":
            twin._modules[name] = _twin(child)
    return twin


def _experts_twin(experts: Any, down: torch.Size, width: int) -> Any:
    first, flipped = first_projection(experts), is_transposed(experts)
    twin = _twin(experts, spared=(first, "down_proj"))
    count, hidden = down[0], down[2 if flipped else 1]
    rows = 2 * width if first == "gate_up_proj" else width
    for name, (n, k) in ((first, (rows, hidden)), ("down_proj", (hidden, width))):
        # Each expert starts one value further into the same memory.
        weights = (_random(n * k + count) / k**0.5).as_strided((count, n, k), (1, k, 1))
        twin._parameters[name] = weights.mT if flipped else weights
        if getattr(experts, name + "_bias", None) is not None:
            twin._parameters[name + "_bias"] = _random(count, n)
    for name in vars(twin).keys() & {"intermediate_dim", "intermediate_size", "expert_dim"}:
        setattr(twin, name, width)
    if hasattr(twin, "config"):
        twin.config = copy.copy(twin.config)
        twin.config._experts_implementation_internal = "eager"
    return twin


def _both_outputs(twin: Any, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The module's output and ours, for tokens that between them reach every expert."""
    count, hidden, _ = arguments["down"].shape
    slots = min(count, max(2, ceil_div(count, _TOKENS)))
    x, weights = _tokens(hidden), 0.25 + _random(_TOKENS, slots).abs()
    ids = torch.arange(_TOKENS * slots).view(_TOKENS, slots) % count
    if isinstance(twin, Llama4TextExperts):
        # Its block applies the routing weights and takes the sum.
        scores = x.new_zeros(_TOKENS, count).scatter(1, ids, weights)
        block = SimpleNamespace(experts=twin, shared_expert=torch.tanh, hidden_dim=hidden)
        block.router, block.top_k = lambda _: (scores, scores), slots
        run = functools.partial(_layer, arguments, scale_on_input=True)
        return _LLAMA4_FORWARD(block, x.clone())[0], llama4_forward(block, run, x)[0]
    theirs = type(twin).forward(twin, x.clone(), ids.clone(), weights.clone())
    run = functools.partial(_layer, arguments)
    if not getattr(twin, "has_" + NORM, False):
        return theirs, run(x, ids, weights)
    # A converted module keeps no more than this for the norm to read.
    kept = SimpleNamespace(**{NORM: getattr(twin, NORM), "num_experts": count})
    norm = functools.partial(type(twin)._apply_post_expert_norm, kept)
    return theirs, run_with_norm(run, norm, count, x, ids, weights)


def _layer(
    arguments: dict[str, Any], x: Tensor, ids: Tensor, weights: Tensor, scale_on_input: bool = False
) -> Tensor:
    """What MoE(**arguments) computes, in FP32."""

    def project(role: str, expert: int, rows: Tensor) -> Tensor:
        bias = arguments.get(role + "_bias")
        return rows @ arguments[role][expert].T + (0 if bias is None else bias[expert])

    y = torch.zeros_like(x)
    for token, chosen in enumerate(ids.tolist()):
        for expert, weight in zip(chosen, weights[token].tolist(), strict=True):
            row = x[token] * weight if scale_on_input else x[token]
            up = project("up", expert, row)
            gate = up if arguments["gate"] is None else project("gate", expert, row)
            out = project("down", expert, evaluate(arguments["activation"], gate, up))
            y[token] += out if scale_on_input else out * weight
    return y


def _agree(theirs: object, ours: Tensor) -> bool:
    if not isinstance(theirs, Tensor) or theirs.shape != ours.shape:
        return False
    return bool(((theirs - ours).norm(dim=-1) <= _TOLERANCE * ours.norm(dim=-1)).all())
