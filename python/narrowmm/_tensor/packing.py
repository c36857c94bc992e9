"""Moving weights between layouts, unchanged in value."""

from typing import Any, overload

import torch
from torch import Tensor

from narrowmm._native.call import ask, run
from narrowmm._native.checks import check_device, check_shape
from narrowmm._native.formats import FORMATS, quantized_format, round_up
from narrowmm._tensor.arrangement import Arrangement
from narrowmm._tensor.qtensor import Operand, QTensor, as_qtensor, unwrapped
from narrowmm._tensor.quantize import allocate


@overload
def pack(w: Tensor, *, act_format: str | None = None, out: Tensor | None = None) -> Tensor: ...
@overload
def pack(w: QTensor, *, act_format: str | None = None, out: QTensor | None = None) -> QTensor: ...
def pack(w: Operand, *, act_format: str | None = None, out: Operand | None = None) -> Operand:
    """Returns weights [..., N, K] in the layout that runs fastest, unchanged in value.

    4-bit weights are copied into a private layout, which must not be saved: `layouts.convert`
    undoes it. Other weights come back as they are, unless their rows need aligning.

    Args:
        w: the weights, in any layout.
        act_format: the format of the tokens that they will meet; None for BF16 or FP16.
        out: an earlier result for weights of this format and shape, to overwrite in place.
    """
    if act_format is not None:
        quantized_format("pack", "act_format", act_format)
    source = as_qtensor("pack", "w", w)
    if out is None:
        return unwrapped(packed(source, act_format))
    target = as_qtensor("pack", "out", out)
    check_device("pack", "out", target.data, source.device)
    check_loadable("pack", "w", source, target)
    if target._arrangement.layout == "packed8" and act_format not in (None, "fp8_row"):
        raise ValueError(f"pack: act_format is {act_format!r}, expected 'fp8_row' as for out")
    copy_into(source, target)
    return out


def packed(w: QTensor, act_format: str | None) -> QTensor:
    arrangement = w._arrangement
    if not (arrangement.is_plain() or arrangement.is_packed() or w.layout == "sparse"):
        w = plain(w)
    view = _packed_view(w, act_format)
    *leading, rows, columns = w.shape
    if view["in_place"]:
        return _with_padded_scales(w)

    if view["layout"] == "sparse":
        return w.clone()
    parts = dict(w._parts)
    parts.pop("metadata", None)
    if not view["layout"].startswith("packed"):
        arrangement = w._arrangement.plain()
        width = round_up(columns, 16 // w.data.itemsize)
        parts["data"] = w.data.new_zeros((*leading, rows, width))[..., :columns]
    else:
        arrangement = w._arrangement.plain()._replace(layout=view["layout"], size=(rows, columns))
        parts.pop("scales", None)
        parts["data"] = w.data.new_empty((*leading, view["batch_stride_bytes"]))
    # A copy shares nothing with its source, so that loading into it cannot half change the source.
    for name in parts.keys() - {"data"}:
        parts[name] = parts[name].clone(memory_format=torch.contiguous_format)
    result = QTensor._of(arrangement, parts)
    _convert(w, result)
    return _with_padded_scales(result)


def compile_packing(w: Operand | None) -> None:
    """Compiles the kernels that make `w`, if it is packed, from checkpoint layout."""
    if isinstance(w, QTensor) and w._arrangement.is_packed():
        source = allocate("pack", w._arrangement.plain(), w.shape, w.data)
        ask("prepare_convert", {"x": source, "out": w})


def _packed_view(w: QTensor, act_format: str | None) -> dict[str, Any]:
    tokens = act_format or (w.format if FORMATS[w.format].is_float else "bf16")
    return ask("packed_view", {"x": w, "act_format": tokens})


def _with_padded_scales(w: QTensor) -> QTensor:
    """cuBLASLt takes a matrix's block scales only in rows of a multiple of 4."""
    scales = w.scales
    if w.format != "fp8_block" or scales is None or scales.ndim != 2:
        return w
    rows, columns = scales.shape
    if scales.stride() == (round_up(columns, 4), 1):
        return w
    padded = scales.new_zeros((rows, round_up(columns, 4)))[:, :columns]
    return QTensor._of(w._arrangement, {**w._parts, "scales": padded.copy_(scales.detach())})


def plain(w: QTensor) -> QTensor:
    """`w` in the layout that checkpoints use; `w` itself if it is in it."""
    return w if w._arrangement.is_plain() else rearranged(w, w._arrangement.plain())


def rearranged(w: QTensor, arrangement: Arrangement) -> QTensor:
    result = allocate("convert", arrangement, w.shape, w.data)
    copy_into(w, result)
    return result


def pickled(w: QTensor) -> tuple[Any, ...]:
    """How to rebuild `w`. The packed layout may change, so it is packed again, never stored."""
    layout = w._arrangement.layout
    source = plain(w) if w._arrangement.is_packed() else w
    return unpickled, (source._arrangement._asdict(), source._parts, layout)


def unpickled(arrangement: dict[str, Any], parts: dict[str, Tensor], layout: str) -> QTensor:
    w = QTensor._of(Arrangement(**arrangement), parts)
    if layout == w._arrangement.layout:
        return w
    return packed(w, "fp8_row" if layout == "packed8" else None)


def check_loadable(function: str, argument: str, source: QTensor, target: QTensor) -> None:
    """Raises unless copy_into(source, target) would work."""
    check_shape(function, argument, source.shape, target.shape)
    given, expected = source._arrangement.plain(), target._arrangement.plain()
    if given != expected:
        raise ValueError(f"{function}: {argument} is {given.spec()}, expected {expected.spec()}")
    if target.layout == "sparse" and source.layout != "sparse":
        raise ValueError(f"{function}: {argument} is dense, expected 2:4 sparse weights")
    in_fp8 = target._arrangement.layout == "packed8"
    if in_fp8 and _packed_view(source, "fp8_row")["layout"] != "packed8":
        raise ValueError(
            f"{function}: the scales within a row of {argument} span too wide a range for the "
            "FP8 layout that the old weights were packed in; pack them anew instead"
        )


def copy_into(source: QTensor, target: QTensor) -> None:
    """Copies values between two layouts of one format, keeping the target's addresses."""
    copied = list(target._parts)
    if source._arrangement != target._arrangement or target._arrangement.step != 1:
        _convert(source.to(target.device), target)
        copied = ["global_scale"] if target.global_scale is not None else []
    for name in copied:
        target._parts[name].detach().copy_(source._parts[name].detach())


def _convert(source: QTensor, target: QTensor) -> None:
    run("convert", {"x": source, "out": target})
