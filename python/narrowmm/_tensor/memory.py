"""Which memory strided tensors share, and what such memory can hold."""

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor

Steps = list[tuple[int, int]]  # strides in bytes with their counts, the longest first


def same_storage(first: Tensor, second: Tensor) -> bool:
    storages = first.untyped_storage(), second.untyped_storage()
    return not first.is_meta and storages[0].data_ptr() == storages[1].data_ptr()


def same_view(first: Tensor, second: Tensor) -> bool:
    views = [(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in (first, second)]
    return views[0] == views[1] and overlap(first, second)


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether they may share a byte. Halves of one tensor's rows do not."""
    if first.is_meta or first.device != second.device or 0 in (first.numel(), second.numel()):
        return False
    return _meet(_steps(first), _steps(second), second.data_ptr() - first.data_ptr())


def check_out(function: str, out: Tensor, inputs: Iterable[tuple[str, object]]) -> None:
    """What the library checks of an `out`, for a call in several steps, of which it sees one."""
    if type(out) is not Tensor or torch.compiler.is_compiling():
        return
    rows = [dim for dim in zip(out.shape[:-1], out.stride()[:-1], strict=True) if dim[0] > 1]
    even = all(outer == size * inner for (_, outer), (size, inner) in pairwise(rows))
    apart = not rows or rows[-1][1] >= out.shape[-1]
    if out.numel() and not (even and apart and (out.shape[-1] == 1 or out.stride(-1) == 1)):
        raise ValueError(
            f"{function}: out has strides {list(out.stride())}, expected contiguous, evenly "
            "spaced rows"
        )
    for name, value in inputs:
        if isinstance(value, Tensor) and same_storage(out, value) and overlap(out, value):
            raise ValueError(f"{function}: out overlaps {name}, expected memory of its own")


def _steps(tensor: Tensor) -> Steps:
    dims = zip(tensor.stride(), tensor.shape, strict=True)
    steps = [(stride * tensor.itemsize, count) for stride, count in dims if stride and count > 1]
    return [*sorted(steps, reverse=True), (1, tensor.itemsize)]


def _span(steps: Steps) -> int:
    return 1 + sum(stride * (count - 1) for stride, count in steps)


def _meet(first: Steps, second: Steps, distance: int) -> bool:
    if distance >= _span(first) or -distance >= _span(second):
        return False
    if not first or not second or first[0][0] != second[0][0]:
        return True
    stride = first[0][0]
    if max(_span(first[1:]), _span(second[1:])) > stride:
        return True
    # Each slice of one can then touch only two neighbouring slices of the other.
    return any(
        -second[0][1] < slices < first[0][1]
        and _meet(first[1:], second[1:], distance - slices * stride)
        for slices in (distance // stride, distance // stride + 1)
    )


def unexpanded(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` with only the first index of each dimension along which `like` repeats one value."""
    return tensor[tuple(slice(None if stride else 1) for stride in like.stride())]


def same_bits(first: Tensor, second: Tensor) -> bool:
    first, second = (each.reshape(-1).contiguous().view(torch.uint8) for each in (first, second))
    return first.is_meta or torch.equal(first, second.to(first.device))


def can_hold(target: Tensor, values: Tensor) -> bool:
    """Whether `values` repeat wherever `target` was expanded."""
    return 0 not in target.stride() or same_bits(
        unexpanded(values, target).expand(values.shape), values
    )


def write(target: Tensor, values: Tensor) -> None:
    """Copies values that `target` can_hold()."""
    unexpanded(target.detach(), target).copy_(unexpanded(values.detach(), target))
