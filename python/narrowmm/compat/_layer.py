"""Translates the arguments of every compatible MoE call into one call of the layer."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

import torch
from torch import Tensor

from narrowmm._functions.activation import KINDS
from narrowmm._functions.fused import new_layer_output
from narrowmm._functions.routing import routing_arguments
from narrowmm._native.call import run
from narrowmm._native.checks import check_shape
from narrowmm._native.formats import FORMATS
from narrowmm._tensor.qtensor import Operand, QTensor, storage_of
from narrowmm.compat._activation import read_activation
from narrowmm.compat._arguments import Arguments
from narrowmm.compat._routing import Experts, read_choices, read_experts, read_replay, read_routing
from narrowmm.compat._views import check_dims, checked, overlap
from narrowmm.compat._weights import Storage, read_size, read_weights

_Signature = ParamSpec("_Signature")
_UNCUT = 2**30


class Recipe(NamedTuple):
    """What tells one call from another. Its own arguments override the layout."""

    format: str
    x: Operand
    shuffled: bool = True
    weight_layout: int = 0
    returns_list: bool = True  # also if the output is all there is


def layer_call(
    read_recipe: Callable[[Arguments], Recipe],
) -> Callable[[Callable[_Signature, Any]], Callable[_Signature, Any]]:
    """Implements a function that only declares one of upstream's signatures."""

    def implement(declared: Callable[_Signature, Any]) -> Callable[_Signature, Any]:
        function, parameters = declared.__name__, inspect.signature(declared).parameters
        defaults = {
            name: parameter.default
            for name, parameter in parameters.items()
            if parameter.default not in (None, parameter.empty)
        }
        names = tuple(parameters)

        def call(*args: _Signature.args, **kwargs: _Signature.kwargs) -> Any:
            declared(*args, **kwargs)  # Python refuses a call that does not fit
            given = Arguments(function, defaults | dict(zip(names, args, strict=False)) | kwargs)
            recipe = read_recipe(given)
            results = _run(given, recipe)
            return results if recipe.returns_list or len(results) > 1 else results[0]

        # torch.compile limits its compilations for each code object.
        call.__code__ = call.__code__.replace(co_name=function)
        return functools.update_wrapper(call, declared)

    return implement


def _run(given: Arguments, recipe: Recipe) -> list[Tensor]:
    """Returns [output], or [gemm2_output, expert_weights, expanded_idx_to_permuted_idx].

    With a LoRA delta, the indices if they are not there and gemm1_activation_output follow.
    """
    function, (tokens, hidden) = given.function, recipe.x.shape
    experts = read_experts(given)
    held, slots = experts.local + experts.shared, (tokens, experts.top_k + experts.shared)
    intermediate = given.count("intermediate_size", 1)
    valid = (_valid(given, "intermediate", intermediate), _valid(given, "hidden", hidden))
    layer = read_activation(given, held)
    layer |= _read_operands(given, recipe, layer["activation"], (held, intermediate, hidden), valid)
    layer |= _read_experts(given, experts, tokens)
    replay = read_replay(given, tokens, experts.top_k) if "logits" in layer else None
    delta = _read_lora_delta(given, layer, (*slots, 2 * intermediate))
    finalizes, output = bool(given.take("do_finalize", True)), given.take("output")
    layer["dependent_launch"] = given.take("enable_pdl")
    if given.peek("workspace_buffer") is not None:
        layer |= {"workspace": given.take("workspace_buffer"), "workspace_is_optional": True}
    given.without_effect("tune_max_num_tokens")
    given.refuse_rest()

    new = storage_of(recipe.x).new_empty
    if replay is not None:
        layer["chosen_ids"] = new(replay.shape, dtype=torch.int32)
    if delta is not None:
        width = layer["up"].shape[-2]
        activated = delta.new_zeros((delta.shape[0], intermediate))
        layer |= {"up_addend": delta[:, :width], "gate_addend": delta[:, intermediate:][:, :width]}
        layer["saved_intermediate"] = activated[:, :width]
    if finalizes:
        columns = _output_columns(function, output, replay, (tokens, hidden), valid[1])
        layer |= {"out": output, "out_dtype": torch.bfloat16}
        layer["out_features"] = None if columns == hidden else columns
        results = [run("moe", layer, functools.partial(new_layer_output, columns))]
    else:  # as upstream, which leaves `output` alone then
        results = _run_experts(layer, slots)
    if replay is not None:
        replay.copy_(layer["chosen_ids"])
    return results if delta is None else _with_rows_by_slot(results, activated)


def _valid(given: Arguments, dimension: str, padded: int) -> int:
    name = f"valid_{dimension}_size"
    if given.peek(name) is None:
        return _UNCUT
    if (valid := given.count(name, 1)) > padded:
        raise ValueError(f"{given.function}: {name} is {valid}, expected at most {padded}")
    return valid


def _read_operands(
    given: Arguments,
    recipe: Recipe,
    activation: str,
    sizes: tuple[int, int, int],
    valid: tuple[int, int],
) -> dict[str, Any]:
    """The tokens and the weights, without the padding that upstream does not read."""
    function, x = given.function, recipe.x
    held, rows, columns = sizes[0], read_size(valid[0], sizes[1]), read_size(valid[1], sizes[2])
    shuffled = bool(given.take("use_shuffled_weight", recipe.shuffled))
    dims = 4 if given.choice("weight_layout", (0, 2), recipe.weight_layout) == 2 else 3
    found: dict[str, Any] = {"x": x if columns == sizes[2] else x[:, :columns]}
    first = ("up", "gate") if KINDS[activation].gated else ("up",)
    for gemm, roles, shape, cut in (
        ("gemm1", first, (held, rows, columns), valid),
        ("gemm2", ("down",), (held, columns, rows), (valid[1], valid[0])),
    ):
        names = (f"{gemm}_weights", f"{gemm}_weights_scale", f"{gemm}_bias")
        tensors = [given.take(name) for name in names]
        if isinstance(tensors[0], Tensor):
            check_dims(function, names[0], tensors[0], dims)
        storage = Storage(recipe.format, shuffled, gated=len(roles) == 2)
        valid_shape = None if min(cut) == _UNCUT else cut
        projections = read_weights(function, names, tensors, storage, valid_shape)
        subject = f"{'each half of ' if storage.gated else ''}{names[0]}, in elements,"
        why = ": from local_num_experts, intermediate_size, hidden_states and any valid sizes"
        check_shape(function, subject, projections[0].weights.shape, shape, why)
        for role, projection in zip(roles, projections, strict=True):
            found[role], found[role + "_bias"] = projection

    if given.peek("per_token_scale") is not None:
        found["token_scale"] = given.floats("per_token_scale", x.shape[0])
    if isinstance(x, QTensor):
        found["act_format"] = x.format
        if x.format == "nvfp4" and "token_scale" in found:
            # No scale was calibrated for it, and Hopper would widen it to BF16 again.
            found["quantize_intermediate"] = False
        elif FORMATS[x.format].has_global_scale:
            found["intermediate_scale"] = 1.0  # the first output scale holds the real one
    return found


def _read_experts(given: Arguments, experts: Experts, tokens: int) -> dict[str, Any]:
    found: dict[str, Any] = {
        "num_experts": experts.total,
        "expert_offset": experts.offset or None,  # a default costs less time if it is left out
        "shared_experts": experts.shared or None,
        "scale_on_input": bool(given.take("use_routing_scales_on_input")) or None,
    }
    if given.peek("topk_ids") is not None:
        ids, weights = read_choices(given, (tokens, experts.top_k))
        return found | {"ids": ids, "weights": weights, "packed_ids": weights is None}
    logits, routing = read_routing(given, experts, tokens)
    return found | {"logits": logits} | routing_arguments(given.function, routing)


def _read_lora_delta(given: Arguments, layer: dict[str, Any], shape: tuple[int, ...]) -> Any:
    """[slots, 2 I], in the order of the weights' rows before interleaving: up, then gate."""
    name = "gemm1_lora_delta"
    # It is in real units, and the layer would add it in accumulator units.
    scaled = "activation_input_scale" in layer or "up_output_scale" in layer
    if given.peek(name) is None or "gate" not in layer or scaled:
        return None
    return checked(given.function, name, given.take(name), (torch.bfloat16,), shape).flatten(0, 1)


def _output_columns(
    function: str, output: Any, replay: Tensor | None, shape: tuple[int, ...], valid: int
) -> int:
    tokens, columns = shape[0], min(shape[1], valid)
    if output is None:
        return columns
    check_dims(function, "output", checked(function, "output", output, (torch.bfloat16,)), 2)
    columns = min(columns, output.shape[1]) if valid == _UNCUT else columns
    check_shape(function, "output", output.shape, (tokens, columns))
    if replay is not None and not torch.compiler.is_compiling() and overlap(replay, output):
        raise ValueError(f"{function}: routing_replay_out overlaps output")
    return columns


def _run_experts(layer: dict[str, Any], slots: tuple[int, int]) -> list[Tensor]:
    new = storage_of(layer["x"]).new_empty
    rows = new((slots[0] * slots[1], layer["x"].shape[1]), dtype=torch.bfloat16)
    slot_to_row, weights = new(slots, dtype=torch.int32), new(slots, dtype=torch.float32)
    layer |= {"last_stage": "experts", "slot_to_row": slot_to_row, "slot_weights": weights}
    if layer["scale_on_input"]:  # upstream returns the weights, although they are in the rows
        weights = layer["chosen_weights"] = torch.empty_like(weights)
    rows = run("moe", layer | {"out": rows})
    dtype = torch.bfloat16 if layer.get("weights") is None else layer["weights"].dtype
    return [rows, weights.to(dtype), slot_to_row.flatten()]


def _with_rows_by_slot(results: list[Tensor], activated: Tensor) -> list[Tensor]:
    """Upstream has one index for both kinds of rows, and the layer saves `activated` by slot."""
    indices = torch.arange(activated.shape[0], dtype=torch.int32, device=activated.device)
    if len(results) == 1:
        return [*results, indices, activated]
    rows, weights, slot_to_row = results
    return [rows[slot_to_row], weights, indices.where(slot_to_row >= 0, -1), activated]
