"""Assertions whose messages say where a result is wrong, and buffers that catch stray writes."""

import math

import torch

GEMM_BOUND = 5e-3
FP16_GEMM_BOUND = 1e-3
FAST_ACCUM_BOUND = 1e-2
LAYER_BOUND = 1e-2


def _runs(mask, most=10):
    """The true positions, as in '0-7, 16, 32-63'."""
    spans = []
    for index in mask.nonzero().flatten().tolist():
        if spans and spans[-1][1] == index - 1:
            spans[-1][1] = index
        else:
            spans.append([index, index])
    text = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in spans[:most])
    return f"{int(mask.sum())} of {len(mask)}: {text}{', ...' if len(spans) > most else ''}"


def _as_rows(x):
    x = x.detach().double()
    return x.flatten(0, -2) if x.dim() > 1 else x.reshape(1, -1)


def _locate(got, want, wrong):
    """Describes the elements in the mask `wrong`."""
    got, want, wrong = got.cpu(), want.cpu(), wrong.cpu()
    row = int(wrong.any(1).nonzero()[0])
    columns = wrong[row].nonzero().flatten()[:6]
    fit = (got[row] @ want[row] / (want[row] @ want[row])).item()
    return (
        f"wrong rows {_runs(wrong.any(1))}\nwrong columns {_runs(wrong.any(0))}\n"
        f"of {int(wrong.sum())} wrong values, {int(got[wrong].isnan().sum())} are NaN, "
        f"{int(got[wrong].isinf().sum())} infinite, {int((got[wrong] == 0).sum())} zero\n"
        f"row {row} is about {fit:.4g} times the right one; its columns {columns.tolist()}:\n"
        f"  got  {' '.join(f'{v:.5g}' for v in got[row, columns].tolist())}\n"
        f"  want {' '.join(f'{v:.5g}' for v in want[row, columns].tolist())}"
    )


def _fail(summary, details, context):
    __tracebackhide__ = True
    raise AssertionError(f"{summary}\n{details}\n{context() if callable(context) else context}")


def row_errors(got, want):
    """Relative L2 error of each row. A row that should be zero must be exactly zero."""
    distance = (_as_rows(got) - _as_rows(want)).norm(dim=1)
    return torch.where(distance == 0, 0, distance / _as_rows(want).norm(dim=1))


def assert_rows_close(got, want, bound, context=""):
    """`bound` is a number, or one per row. `context` is text, or a function that makes it."""
    __tracebackhide__ = True
    assert got.shape == want.shape, f"shape {list(got.shape)}, expected {list(want.shape)}"
    got, want = _as_rows(got), _as_rows(want).to(got.device)
    errors = row_errors(got, want)
    bounds = torch.as_tensor(bound, dtype=errors.dtype, device=errors.device).expand_as(errors)
    failed = ~(errors <= bounds)
    if failed.any():
        distance = (got - want).abs().nan_to_num(math.inf, math.inf)
        typical = want.norm(dim=1) / math.sqrt(want.shape[1])
        threshold = torch.minimum(3 * bounds * typical, distance.amax(1)).nan_to_num(0)
        wrong = failed[:, None] & (distance >= threshold[:, None]) & (distance > 0)
        worst = (errors - bounds).nan_to_num(math.inf).argmax()
        summary = f"row {worst} has error {errors[worst]:.3g}, over the bound {bounds[worst]:.3g}"
        _fail(summary, _locate(got, want, wrong), context)


def assert_quantized_layer_close(got, exact, quantized, context=""):
    """Allows little more error than `quantized`, an oracle that quantises at the same points."""
    __tracebackhide__ = True
    assert_rows_close(got, exact, 2 * row_errors(quantized, exact) + 1e-2, context)
    allowed = 1.2 * row_errors(quantized.flatten(), exact.flatten()) + 5e-3
    assert_rows_close(got.flatten(), exact.flatten(), allowed, context)


def assert_same_bits(got, want, context=""):
    __tracebackhide__ = True
    assert (got.shape, got.dtype) == (want.shape, want.dtype), context
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[got.element_size()]
    got, want = got.detach(), want.detach().to(got.device)
    wrong = got.view(integer) != want.view(integer)
    if wrong.any():
        _fail("bits differ", _locate(_as_rows(got), _as_rows(want), _as_rows(wrong) != 0), context)


def poison(tensor):
    """Fills a contiguous tensor with 0xFF bytes: NaN in every float type, -1 in every integer."""
    tensor.view(-1).view(torch.uint8).fill_(0xFF)
    return tensor


def is_poison(tensor):
    return bool((tensor.contiguous().view(-1).view(torch.uint8) == 0xFF).all())


class Guards:
    """Hands out poisoned tensors between guard bands, and checks the bands on leaving its block."""

    BAND_BYTES = 1 << 16

    def __init__(self, device):
        self.device = device
        self._buffers = []

    def empty(self, shape, dtype, name="output"):
        size = math.prod(shape) * dtype.itemsize
        buffer = torch.empty(size + 2 * self.BAND_BYTES, dtype=torch.uint8, device=self.device)
        self._buffers.append((f"{name} {list(shape)}", poison(buffer)))
        return buffer[self.BAND_BYTES : self.BAND_BYTES + size].view(dtype).view(shape)

    def workspace(self, size_bytes):
        return self.empty((size_bytes,), torch.uint8, "workspace")

    def copy(self, tensor):
        """An input with NaN on both sides, so that a stray read spoils the result."""
        return self.empty(tensor.shape, tensor.dtype, "input").copy_(tensor)

    def __enter__(self):
        return self

    def __exit__(self, error_type, error, traceback):
        __tracebackhide__ = True
        if error_type not in (None, AssertionError):
            return
        for name, buffer in self._buffers:
            before, after = buffer[: self.BAND_BYTES].flip(0), buffer[-self.BAND_BYTES :]
            for side, band in (("before", before), ("after", after)):
                if not is_poison(band):
                    raise AssertionError(f"bytes written {side} {name}: {_runs(band != 0xFF)}")


def capture(call):
    """A CUDA graph of one call, and the tensor that its replays write."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = call()
    return graph, result


def repeatable(call, device):
    """A function that repeats `call`: on a GPU by replaying a graph that is captured now."""
    if device == "cpu":
        return call
    graph, result = capture(call)

    def replay(_keeps_the_inputs_alive=call):
        graph.replay()
        return result

    return replay
