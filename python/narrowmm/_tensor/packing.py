"""Moving weights between layouts, unchanged in value.

A result is either its source itself or shares no tensor with it. With some of each, a change in
place to one would join new codes to old scales in the other.
"""

import copyreg
from functools import partial
from typing import Any, overload

import torch
from torch import Tensor

from narrowmm._native.call import ask, run
from narrowmm._native.checks import check_device, check_shape
from narrowmm._native.formats import FORMATS, PACKED8_TOKENS, quantized_format, round_up
from narrowmm._tensor.arrangement import Arrangement
from narrowmm._tensor.memory import can_hold, overlap, write
from narrowmm._tensor.packed_bytes import check_bytes, has_aligned_rows, labelled, row_bytes
from narrowmm._tensor.qtensor import Operand, QTensor, as_qtensor, unwrapped
from narrowmm._tensor.quantize import allocate


@overload
def pack(w: Tensor, *, act_format: str | None = None, out: Tensor | None = None) -> Tensor: ...
@overload
def pack(w: QTensor, *, act_format: str | None = None, out: Operand | None = None) -> QTensor: ...
def pack(w: Operand, *, act_format: str | None = None, out: Operand | None = None) -> Operand:
    """Returns weights [..., N, K] in the layout that runs fastest, unchanged in value.

    4-bit weights are copied into a private layout, which must not be saved: `layouts.convert`
    undoes it. Other weights come back as they are, unless their rows need aligning. A copy shares
    nothing with `w`.

    Args:
        w: the weights, in any layout.
        act_format: the format of the tokens that they will meet; None for BF16 or FP16.
        out: an earlier result for weights of this format and shape, to overwrite in place. Or, for
            4-bit weights, uint8 [..., packed_size(w)]: the result then lies wholly in these bytes,
            one row for each matrix, and wrap_packed(out) gives it again.
    """
    if act_format is not None:
        quantized_format("pack", "act_format", act_format)
    source = as_qtensor("pack", "w", w)
    if out is None:
        return unwrapped(packed(source, act_format))
    if isinstance(out, Tensor) and out.dtype == torch.uint8:
        return _packed_into_bytes(source, act_format, out)
    target = as_qtensor("pack", "out", out)
    check_device("pack", "out", target.data, source.device)
    check_loadable("pack", "w", source, target)
    in_fp8 = act_format is None or FORMATS[act_format].fp8_scaling
    if target._arrangement.layout == "packed8" and not in_fp8:
        raise ValueError(f"pack: act_format is {act_format!r}, expected FP8 tokens as for out")
    for name, part in target._parts.items():
        if 0 in part.stride() and not can_hold(part, plain(source)._parts[name]):
            raise ValueError(f"pack: out has its {name} expanded, expected room for those of w")
    copy_into(source, target)
    return out


def packed_size(w: QTensor) -> int:
    """The bytes that pack(w, out=) needs for each matrix of 4-bit weights, for any act_format.

    `w` may be on the meta device.
    """
    source = as_qtensor("packed_size", "w", w)
    if not source._info.is_packable:
        raise ValueError(
            f"packed_size: w is {source.format}, expected 4-bit weights: the others need no bytes "
            "but their own"
        )
    return row_bytes(packed(source.to("meta"), None).data.shape[-1])


def _packed_into_bytes(w: QTensor, act_format: str | None, rows: Tensor) -> QTensor:
    check_bytes("pack", "out", rows)
    check_shape("pack", "out", rows.shape, (*w.shape[:-2], packed_size(w)))
    check_device("pack", "out", rows, w.device)
    source = _readable(w)
    if any(overlap(part, rows) for part in source._tensors):
        source = source.clone()
    view = _packed_view(source, act_format)
    result = labelled(rows.detach(), _arranged(w, view["layout"]), view["batch_stride_bytes"])
    copy_into(source, result)
    return result


def packed(w: QTensor, act_format: str | None, *, copy: bool = False) -> QTensor:
    """`w` itself if it runs fastest as it is and `copy` is not set, else a copy of all of it."""
    source = _readable(w)
    view = _packed_view(source, act_format)
    layout = view["layout"]
    in_place = view["in_place"]
    if w.layout == "packed" and layout == w._arrangement.layout:
        in_place = has_aligned_rows(w.data)  # which may lie among other bytes
    if in_place and (source is not w or not copy):
        return source
    if layout == source._arrangement.layout != "row_major":
        return source.clone()

    arrangement = _arranged(w, layout)
    like = allocate("pack", arrangement.plain(), w.shape, torch.empty(0, device="meta"))._parts
    *leading, rows, items = like["data"].shape
    if arrangement.is_packed():
        parts = {"data": w.data.new_empty((*leading, view["batch_stride_bytes"]))}
    else:
        width = round_up(items, 16 // w.data.itemsize)
        parts = {"data": w.data.new_zeros((*leading, rows, width))[..., :items]}
    for name, part in like.items():
        if name == "global_scale" or (name != "data" and not arrangement.is_packed()):
            parts[name] = part.new_empty(part.shape, device=w.device)
    result = QTensor._of(arrangement, parts)
    copy_into(source, result)
    return result


def compile_packing(w: Operand | None) -> None:
    """Compiles the kernels that make `w`, if it is packed, from checkpoint layout."""
    if isinstance(w, QTensor) and w._arrangement.is_packed():
        source = allocate("pack", w._arrangement.plain(), w.shape, w.data)
        ask("prepare_convert", {"x": source, "out": w})


def _readable(w: QTensor) -> QTensor:
    return w if w.layout in ("packed", "sparse") else plain(w)


def _arranged(w: QTensor, layout: str) -> Arrangement:
    arrangement = w._arrangement.plain()
    if layout == arrangement.layout:
        return arrangement
    return arrangement._replace(layout=layout, size=(w.shape[-2], w.shape[-1]))


def _packed_view(w: QTensor, act_format: str | None) -> dict[str, Any]:
    tokens = act_format or (w.format if w._info.is_float else "bf16")
    return ask("packed_view", {"x": w, "act_format": tokens})


def plain(w: QTensor) -> QTensor:
    """`w` in the layout that checkpoints use; `w` itself if it is in it."""
    return w if w._arrangement.is_plain() else rearranged(w, w._arrangement.plain())


def rearranged(w: QTensor, arrangement: Arrangement) -> QTensor:
    result = allocate("convert", arrangement, w.shape, w.data)
    copy_into(w, result)
    return result


def _pickled(w: QTensor) -> tuple[Any, ...]:
    """The packed layout may change, so such weights are packed again, never stored."""
    if w._arrangement.is_packed():
        return partial(pack, act_format=packed_for(w._arrangement.layout)), (plain(w),)
    return copyreg.__newobj__, (QTensor,), w.__getstate__()  # type: ignore[attr-defined]


copyreg.pickle(QTensor, _pickled)


def packed_for(layout: str) -> str | None:
    """The act_format that gives this layout."""
    return PACKED8_TOKENS if layout == "packed8" else None


def fits_layout(source: QTensor, target: QTensor) -> bool:
    """False if the target is packed for FP8 arithmetic, in which the source would not be exact."""
    in_fp8 = target._arrangement.layout == "packed8"
    return not in_fp8 or _packed_view(source, PACKED8_TOKENS)["layout"] == "packed8"


def check_loadable(function: str, argument: str, source: QTensor, target: QTensor) -> None:
    """Raises unless copy_into(source, target) would work."""
    check_shape(function, argument, source.shape, target.shape)
    given, expected = source._arrangement.plain(), target._arrangement.plain()
    if given != expected:
        raise ValueError(f"{function}: {argument} is {given.spec()}, expected {expected.spec()}")
    if target.layout == "sparse" and source.layout != "sparse":
        raise ValueError(f"{function}: {argument} is dense, expected 2:4 sparse weights")
    if not fits_layout(source, target):
        raise ValueError(
            f"{function}: the scales within a row of {argument} span too wide a range for the "
            "FP8 layout that the old weights were packed in; pack them anew instead"
        )


def copy_into(source: QTensor, target: QTensor) -> None:
    """Copies values between two layouts of one format, keeping the target's addresses."""
    copied = list(target._parts)
    if source._arrangement != target._arrangement or target._arrangement.step != 1:
        run("convert", {"x": source.to(target.device), "out": target})
        copied = ["global_scale"] if target.global_scale is not None else []
    for name in copied:
        write(target._parts[name], source._parts[name])
