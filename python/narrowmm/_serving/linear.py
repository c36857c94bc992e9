"""An engine's linear layers. An NVFP4 one is packed into the parameter that held its codes."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from narrowmm._functions.gemm import gemm
from narrowmm._layers.linear import Linear
from narrowmm._serving.comparison import CHECKED_TOKENS, compare
from narrowmm._serving.schemes import nvfp4_matrix, nvfp4_outline
from narrowmm._serving.storage import Replace, empty_into, plain
from narrowmm._tensor.arrangement import Arrangement
from narrowmm._tensor.packing import pack
from narrowmm._tensor.precision import format_of
from narrowmm._tensor.qtensor import Operand, QTensor

_CHECKED_ROWS = 256  # from all over the matrix: an output layer's would be large in FP32

_checked_kinds: set[object] = set()


def is_plain(layer: Any, dtype: torch.dtype) -> bool:
    """Whether it gives x @ weight.T + bias, with an unquantised weight of this type."""
    return (
        type(layer.quant_method).__name__ == "UnquantizedLinearMethod"
        and layer.weight.dtype == dtype
        and not layer.skip_bias_add
    )


def loaded(layer: Module, dtype: torch.dtype) -> QTensor:
    """The weights as the loaders left them. A ValueError says why they cannot be served."""
    if dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"its tokens are {dtype}, and not of 16 bits")
    names = ("weight", "weight_scale", "weight_global_scale")
    weight = nvfp4_matrix(*(plain(layer.get_parameter(name)) for name in names))
    Linear(weight.to("meta"))
    return weight


@torch.no_grad()
def load(
    layer: Module,
    weight: QTensor,
    replace: Replace,
    dtype: torch.dtype,
    max_tokens: int,
    batch_invariant: bool,
) -> None:
    """Packs what loaded() gave. The first layer of each kind is compiled and checked."""
    packed, bias = pack(weight), getattr(layer, "bias", None)

    def prepare(x: Tensor) -> None:
        for each in [None] if bias is None else [None, plain(bias)]:
            Linear(packed, each, batch_invariant=batch_invariant)._prepare(max_tokens, dtype, dtype)

    def run(x: Tensor) -> Tensor:
        return product(x, packed.data, packed.global_scale, None, len(weight.data), batch_invariant)

    check_once(weight, dtype, max_tokens, prepare, run, (batch_invariant, bias is None))
    replace(layer, "weight", packed.data)
    empty_into(layer, "weight", weight.data.nbytes, ["weight_scale"])


def check_once(
    weight: Operand,
    dtype: torch.dtype,
    max_tokens: int,
    prepare: Callable[[Tensor], None],
    run: Callable[[Tensor], Tensor],
    settings: object = None,
    fp8_tokens: bool = False,
) -> None:
    """For the first layer of a kind, compiles its kernels and compares run(x) with PyTorch."""
    rows, columns = weight.shape
    kind = (format_of(weight), rows, columns, dtype, max_tokens, settings, weight.device)
    if kind in _checked_kinds:
        return
    count, generator = min(CHECKED_TOKENS[-1], max_tokens), torch.Generator().manual_seed(0)
    x = torch.randn(count, columns, generator=generator, dtype=dtype, device="cpu")
    x = x.to(weight.device)
    prepare(x)
    step = max(1, rows // _CHECKED_ROWS)
    if not isinstance(weight, QTensor):
        sample = weight[::step].float()
    elif weight._info.is_packable:
        sample = weight[::step].dequantize()
    else:  # its scales may span rows
        sample = weight.dequantize()[::step]
    name, want = f"a linear layer of {[rows, columns]}", x.float() @ sample.T
    if compare(name, lambda tokens: run(x[:tokens])[:, ::step], want, dtype, fp8_tokens):
        _checked_kinds.add(kind)


# An op of its own, because engines trace linear layers once and then drop the compiler's guards.
@torch.library.custom_op("narrowmm::served_linear", mutates_args=())
def product(
    x: Tensor, data: Tensor, scale: Tensor, bias: Tensor | None, rows: int, batch_invariant: bool
) -> Tensor:
    """Takes the parameters "weight" and "weight_global_scale", after load()."""
    parts = {"data": data.as_subclass(Tensor), "global_scale": scale.as_subclass(Tensor).view(())}
    weight = QTensor._of(_arrangement(rows, x.shape[-1]), parts)
    return gemm(x, weight, bias=bias, batch_invariant=batch_invariant)


@product.register_fake
def _(
    x: Tensor, data: Tensor, scale: Tensor, bias: Tensor | None, rows: int, batch_invariant: bool
) -> Tensor:
    return x.new_empty((*x.shape[:-1], rows))


@cache
def _arrangement(rows: int, columns: int) -> Arrangement:
    return pack(nvfp4_outline(rows, columns))._arrangement
