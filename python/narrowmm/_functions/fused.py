"""A Mixture-of-Experts layer as a function, on tensors that the caller owns."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrowmm._functions.gradients.layer import track_layer
from narrowmm._functions.options import in_stored_order, option_arguments, option_names
from narrowmm._functions.scales import check_calibrated_on_host
from narrowmm._native.call import Arguments, run
from narrowmm._native.checks import check_type
from narrowmm._native.formats import check_size, quantized_format
from narrowmm._tensor.qtensor import Operand, QTensor, default_dtype, storage_of

# What defines a layer besides its weights, and what each call may bring. MoE describes them.
SETTINGS = option_names("moe", "setting") | {"routing"}
CALL_OPTIONS = option_names("moe", "call")
_OPTIONS = SETTINGS | CALL_OPTIONS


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
    **options: Any,
) -> Tensor:
    """Computes MoE(gate, up, down, **options)(x, logits, ...) and keeps nothing.

    The weights are read as they are on each call: pass 4-bit ones through pack() first.
    """
    check_calibrated_on_host("fused_moe", options)
    arguments = layer_arguments("fused_moe", gate, up, down, options, _OPTIONS)
    arguments |= {"x": x, "logits": logits, "ids": ids, "weights": weights, "rows": rows}
    arguments |= {"out_dtype": out_dtype, "out": out, "workspace": workspace, "config": config}
    columns = options.get("out_features") or down.shape[-2]
    return run("moe", arguments, partial(new_layer_output, columns), track=_track)


def _track(arguments: Arguments) -> Tensor:
    columns = arguments.get("out_features") or arguments["down"].shape[-2]
    return track_layer(partial(new_layer_output, columns), arguments, {})


def layer_arguments(
    function: str,
    gate: Operand | None,
    up: Operand,
    down: Operand,
    options: Arguments,
    known: frozenset[str] = SETTINGS,
) -> dict[str, Any]:
    check_type(function, "up", up, Tensor, QTensor)
    check_type(function, "down", down, Tensor, QTensor)
    weights = {"gate": gate, "up": up, "down": down}
    arguments = weights | option_arguments(function, options, known)
    for name, w in weights.items():
        arguments[name + "_bias"] = in_stored_order(options.get(name + "_bias"), w)
    if options.get("act_format") is not None:
        quantized_format(function, "act_format", options["act_format"])
    return arguments


def new_layer_output(columns: int, arguments: Arguments) -> Tensor:
    """With `columns` given, the `new_output` of run()."""
    x = arguments["x"]
    check_type("moe", "x", x, Tensor, QTensor)
    check_size("moe", "x for each choice", (arguments.get("top_k", 1), *x.shape))
    dtype = arguments.get("out_dtype") or default_dtype(x)
    return storage_of(x).new_empty((*x.shape[:-1], columns), dtype=dtype)
