"""A Mixture-of-Experts layer as a function, on tensors that the caller owns."""

from typing import TypedDict, Unpack

import torch
from torch import Tensor

from narrowmm._functions.activation import Activation, add_activation
from narrowmm._functions.gemm_call import check_out_dtype, in_stored_order
from narrowmm._functions.routing import Routing, add_routing
from narrowmm._native import eager as _eager
from narrowmm._native.call import Call, default_dtype, storage_of
from narrowmm._native.checks import check_type, refuse_unused
from narrowmm._native.formats import float_format, quantized_format
from narrowmm._native.library import refuse_backward
from narrowmm._tensor.qtensor import Operand, QTensor


class LayerOptions(TypedDict, total=False):
    """What defines a layer besides its weights. MoE describes each."""

    routing: Routing | None
    activation: Activation | str
    act_format: str | None
    input_scale: Tensor | float | None
    intermediate_scale: Tensor | float | None
    gate_bias: Tensor | None
    up_bias: Tensor | None
    down_bias: Tensor | None
    scale_on_input: bool
    num_experts: int | None
    expert_offset: int
    expert_map: Tensor | None
    shared_experts: int
    out_features: int | None
    batch_invariant: bool
    fast_accum: bool
    max_sms: int | None
    dependent_launch: bool


OPTION_NAMES = frozenset(LayerOptions.__annotations__)


def fused_moe(
    x: Operand,
    gate: Operand | None,
    up: Operand,
    down: Operand,
    logits: Tensor | None = None,
    *,
    ids: Tensor | None = None,
    weights: Tensor | None = None,
    rows: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    config: str | None = None,
    **options: Unpack[LayerOptions],
) -> Tensor:
    """Computes MoE(gate, up, down, **options)(x, logits, ...) and keeps nothing.

    The weights are read as they are on each call: pass 4-bit ones through pack() first.
    """
    call = Call("fused_moe")
    add_layer(call, gate, up, down, options)
    add_tokens(call, x, logits, ids, weights, rows)
    columns = options.get("out_features") or down.shape[-2]
    return run(call.text("config", config), x, columns, out_dtype, out, workspace)


def add_layer(
    call: Call, gate: Operand | None, up: Operand, down: Operand, options: LayerOptions
) -> None:
    function = call.function
    for name in options:
        if name not in OPTION_NAMES:
            raise TypeError(f"{function}: there is no option {name!r}")
    check_type(function, "up", up, Tensor, QTensor)
    check_type(function, "down", down, Tensor, QTensor)
    call.read("gate", gate).read("up", up).read("down", down)
    call.read("gate_bias", in_stored_order(options.get("gate_bias"), gate))
    call.read("up_bias", in_stored_order(options.get("up_bias"), up))
    call.read("down_bias", in_stored_order(options.get("down_bias"), down))
    routing = options.get("routing")
    if routing is not None:
        add_routing(call, routing)
    if "activation" in options:
        add_activation(call, options["activation"])
    act_format = options.get("act_format")
    if act_format is not None:
        call.text("act_format", quantized_format(function, "act_format", act_format).name)
    call.number("input_scale", options.get("input_scale"))
    call.number("intermediate_scale", options.get("intermediate_scale"))
    call.count("num_experts", options.get("num_experts"), 1)
    call.count("expert_offset", options.get("expert_offset"))
    call.read("expert_map", options.get("expert_map"))
    call.count("shared_experts", options.get("shared_experts"))
    call.count("out_features", options.get("out_features"), 1)
    call.flag("scale_on_input", options.get("scale_on_input"))
    call.flag("batch_invariant", options.get("batch_invariant"))
    call.flag("fast_accum", options.get("fast_accum"))
    call.count("max_sms", options.get("max_sms"), 1)
    call.flag("dependent_launch", options.get("dependent_launch"))


def add_tokens(
    call: Call,
    x: Operand,
    logits: Tensor | None,
    ids: Tensor | None,
    weights: Tensor | None,
    rows: Tensor | None,
) -> None:
    check_type(call.function, "x", x, Tensor, QTensor)
    if logits is not None:
        refuse_unused(call.function, "with logits", ids=ids, weights=weights, rows=rows)
    call.read("x", x).read("logits", logits).read("ids", ids).read("weights", weights)
    call.read("rows", rows)


def run(
    call: Call,
    x: Operand,
    columns: int,
    out_dtype: torch.dtype | None,
    out: Tensor | None,
    workspace: Tensor | None,
) -> Tensor:
    name = None if out_dtype is None else float_format(call.function, "out_dtype", out_dtype)
    if out is None and workspace is None:
        call.text("out_format", name)
        return _eager.run("moe", tuple(call.inputs), (), call.spec, call.inputs)
    if out is None:
        shape = (*x.shape[:-1], columns)
        out = storage_of(x).new_empty(shape, dtype=out_dtype or default_dtype(x))
    check_type(call.function, "out", out, Tensor)
    check_out_dtype(call.function, out, out_dtype)
    call.write("out", out).write("workspace", workspace).run("moe")
    return refuse_backward(out, call.inputs)
