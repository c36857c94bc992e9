"""Completes a GEMM's arguments, and makes the outputs that the library does not make itself."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowmm._functions.options import in_stored_order, option_arguments, option_names
from narrowmm._native.call import Arguments, ask
from narrowmm._native.checks import check_choice, check_int, check_type, refuse_unused
from narrowmm._native.formats import check_size, quantized_format, round_up
from narrowmm._tensor.arrangement import Arrangement
from narrowmm._tensor.qtensor import Operand, QTensor, default_dtype, storage_of
from narrowmm._tensor.quantize import allocate, with_given_scale


class Tiles(NamedTuple):
    """Row tiles on the device: tile i < live[0] is rows [i * rows, limit[i]) of batch[i]."""

    rows: int
    batch: Tensor
    limit: Tensor
    live: Tensor


Rows = Sequence[int] | Tensor | Tiles

_ROW_VECTORS = {"channel_scale": "w", "gate_bias": "gate", "gate_channel_scale": "gate"}
_OPTIONS = option_names("gemm", "setting", "call") | {"backend", "out_format", "out_global_scale"}
# Those that go to the library as they are.
_PLAIN_OPTIONS = option_names("gemm", "setting", "call") - {"activation", *_ROW_VECTORS}


def row_arguments(
    rows: Rows, row_alignment: int = 1, route: Tensor | None = None, shared_x: bool = False
) -> dict[str, Any]:
    arguments: dict[str, Any]
    if isinstance(rows, Tensor):
        arguments = {"rows": rows}
    elif isinstance(rows, Tiles):
        names = ("tile_rows", "tile_batch", "tile_limit", "live_tiles")
        arguments = dict(zip(names, rows, strict=True))
    else:
        check_type("grouped_gemm", "rows", rows, list, tuple, Tensor, Tiles)
        arguments = {"host_rows": rows}
    if type(row_alignment) is not int or row_alignment != 1:
        check_int("grouped_gemm", "row_alignment", row_alignment, 1)
        arguments["row_alignment"] = row_alignment
    if route is not None or shared_x is not False:
        arguments |= {"route": route, "shared_x": shared_x}
    return arguments


def complete(
    arguments: dict[str, Any], options: Arguments, shapes_only: bool = False
) -> QTensor | None:
    """Adds the options, and any output that is not like x. Returns a quantised output.

    `arguments` holds x, w, bias, out_dtype, out, and any row_arguments().
    """
    x, w, out = arguments["x"], arguments["w"], arguments["out"]
    if arguments["bias"] is not None:
        arguments["bias"] = in_stored_order(arguments["bias"], w)
    if options.keys() <= _PLAIN_OPTIONS:
        arguments |= options
    else:
        out = _add_options(arguments, options, shapes_only)
    if out is None:
        single = w._is_single if type(w) is QTensor else isinstance(w, Tensor) and w.ndim == 2
        if "route" in arguments or not (single or _is_grouped(arguments) or _same_batches(x, w)):
            arguments["out"] = new_output(arguments, shapes_only)
    elif isinstance(out, QTensor):
        arguments |= with_given_scale(out)
        return out
    return None


def _add_options(arguments: dict[str, Any], options: Arguments, shapes_only: bool) -> Any:
    """Returns the output, if there is one yet."""
    arguments |= option_arguments("gemm", options, _OPTIONS)
    for name in options:
        if name in _ROW_VECTORS:
            arguments[name] = in_stored_order(options[name], arguments.get(_ROW_VECTORS[name]))
    backend = arguments.pop("backend", None)
    if backend is not None:
        check_choice("gemm", "backend", backend, ("cublaslt",))
        refuse_unused("gemm", "with backend", config=options.get("config"))
        arguments["config"] = backend
    format, scale = arguments.pop("out_format", None), arguments.pop("out_global_scale", None)
    if format is None and scale is None:
        return arguments["out"]
    if arguments["out"] is not None:
        refuse_unused("gemm", "with out", out_format=format, out_global_scale=scale)
    if format is None:
        refuse_unused("gemm", "without out_format", out_global_scale=scale)
    refuse_unused("gemm", "with out_format", out_dtype=arguments["out_dtype"])
    info = quantized_format("gemm", "out_format", format)
    if info.has_global_scale and scale is None:
        raise ValueError(
            "gemm: out_global_scale is missing: a GEMM cannot measure the global scale of its "
            f"{format} output"
        )
    shape = _output_shape(arguments)
    if len(shape) < 2:
        raise ValueError("gemm: x has one dimension, expected two or more with out_format")
    like = torch.empty(0, device="meta") if shapes_only else storage_of(arguments["x"])
    if isinstance(scale, Tensor) and like.is_meta:
        scale = scale.to("meta")
    return allocate("gemm", Arrangement(format, info.block_columns), shape, like, scale)


def _is_grouped(arguments: Arguments) -> bool:
    return "rows" in arguments or "host_rows" in arguments or "tile_rows" in arguments


def _same_batches(x: Operand, w: Operand) -> bool:
    _check_operands(x, w)
    return x.ndim > 2 and x.shape[:-2] == w.shape[:-2]


def _check_operands(x: Operand, w: Operand) -> None:
    check_type("gemm", "x", x, Tensor, QTensor)
    check_type("gemm", "w", w, Tensor, QTensor)


def new_output(arguments: Arguments, shapes_only: bool = False) -> Tensor:
    shape, x = _output_shape(arguments), arguments["x"]
    dtype = arguments.get("out_dtype") or default_dtype(x)
    return storage_of(x).new_empty(shape, dtype=dtype, device="meta" if shapes_only else None)


def _output_shape(arguments: Arguments) -> tuple[int, ...]:
    _check_operands(arguments["x"], arguments["w"])
    x, w = arguments["x"].shape, arguments["w"].shape
    if len(w) < 2 or len(x) < 1:
        raise ValueError(
            f"gemm: x has shape {list(x)} and w {list(w)}, expected [..., K] and [..., N, K]"
        )
    leading: Sequence[int] = x[:-1]
    if arguments.get("route") is not None:
        check_type("grouped_gemm", "route", arguments["route"], Tensor)
        leading = (arguments["route"].numel(),)
    elif arguments.get("shared_x"):
        run = arguments.get("row_alignment", 1)
        counts = arguments.get("host_rows", [x[0]] * w[0])
        leading = (sum([round_up(count, run) for count in counts]),)
    elif len(w) > 2 and not _is_grouped(arguments):
        # Either operand may be one matrix for every batch.
        if len(x) >= 2 and x[:-2].numel() == 1 and len(x) <= len(w):
            leading = (*w[:-2], x[-2])
        elif x[:-2] != w[:-2] and w[:-2].numel() != 1:
            raise ValueError(
                f"gemm: x has shape {list(x)} and w {list(w)}, expected the same batch "
                "dimensions, or one matrix in x"
            )
    check_size("gemm", "x", x)
    check_size("gemm", "the output", (*leading, w[-2]))
    return (*leading, w[-2])


def ask_gemm(
    question: str,
    x: Operand,
    w: Operand,
    rows: Rows | None = None,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Operand | None = None,
    **options: Any,
) -> Any:
    """Asks about gemm(), or with `rows` about grouped_gemm(), and takes no memory."""
    arguments = {"x": x, "w": w, "bias": bias, "out_dtype": out_dtype, "out": out}
    if rows is not None:
        names = [name for name in ("row_alignment", "route", "shared_x") if name in options]
        arguments |= row_arguments(rows, **{name: options.pop(name) for name in names})
    complete(arguments, options, shapes_only=True)
    return ask(question, arguments)
