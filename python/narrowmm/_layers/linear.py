"""A linear layer with narrow weights."""

import torch
from torch import Tensor

from narrowmm._functions.gemm import gemm
from narrowmm._functions.gemm_arguments import ask_gemm
from narrowmm._layers.module import PackedModule
from narrowmm._native.backward import refuse_backward
from narrowmm._native.checks import check_device, check_shape, check_type, refuse_unused
from narrowmm._native.formats import FORMATS, float_format, quantized_format
from narrowmm._tensor.parts import per_matrix
from narrowmm._tensor.qtensor import Operand, QTensor, as_qtensor
from narrowmm._tensor.quantize import quantize_tokens


class Linear(PackedModule):
    """y = x @ weight.T + bias, on weights that are packed once.

    Args:
        weight: [out_features, in_features], in BF16, FP16 or quantised.
        bias: [out_features].
        act_format: quantise the input to this format on each call; None keeps its 16 bits.
        input_scale: the calibrated global scale of fp8 or nvfp4 input; None measures one per token.
        batch_invariant, fast_accum, backend: as for gemm().
    """

    def __init__(
        self,
        weight: Operand,
        bias: Tensor | None = None,
        *,
        act_format: str | None = None,
        input_scale: Tensor | float | None = None,
        batch_invariant: bool = False,
        fast_accum: bool = False,
        backend: str | None = None,
    ) -> None:
        super().__init__(act_format)
        w = as_qtensor("Linear", "weight", weight)
        check_shape("Linear", "weight", w.shape, w.shape[-2:])
        self.out_features, self.in_features = w.shape
        info = None if act_format is None else quantized_format("Linear", "act_format", act_format)
        if info is None or not info.has_global_scale:
            refuse_unused("Linear", f"with act_format={act_format!r}", input_scale=input_scale)
        self._hold_weights({"weight": w})
        if bias is not None:
            check_type("Linear", "bias", bias, Tensor)
            float_format("Linear", "the type of bias", bias.dtype)
            check_shape("Linear", "bias", bias.shape, (self.out_features,))
            check_device("Linear", "bias", bias, w.device)
            self._hold("bias", bias)
        if input_scale is not None:
            self._hold("input_scale", per_matrix("Linear", "input_scale", input_scale, (), w.data))
        self._options: dict[str, object] = {}
        if batch_invariant:
            self._options["batch_invariant"] = batch_invariant
        if fast_accum:
            self._options["fast_accum"] = fast_accum
        if backend is not None:
            self._options["backend"] = backend
        self._changed()
        self._check()

    def _check(self) -> None:
        w = self._weight("weight")
        dtype = w.data.dtype if FORMATS[w.format].is_float else torch.bfloat16
        x: Operand = torch.empty((1, self.in_features), dtype=dtype, device="meta")
        if self.act_format is not None and isinstance(x, Tensor):
            x, _ = quantize_tokens(x, self.act_format, None, w.column_phase)
        ask_gemm("check_gemm", x, w, bias=self._buffers.get("bias"), **self._options)

    def forward(
        self, x: Operand, *, out_dtype: torch.dtype | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Takes [..., in_features], in BF16, FP16 or already in act_format."""
        buffers = self._buffers
        options = self._options
        w, bias = self._weight("weight"), buffers.get("bias")
        if self.act_format is None or isinstance(x, QTensor):
            return gemm(x, w, bias=bias, out_dtype=out_dtype, out=out, **options)
        check_type("Linear", "x", x, Tensor, QTensor)
        check_shape("Linear", "x", x.shape, (*x.shape[:-1], self.in_features))
        shape = (*x.shape[:-1], self.out_features)
        tokens, token_scale = quantize_tokens(
            x.reshape(-1, self.in_features),
            self.act_format,
            buffers.get("input_scale"),
            w.column_phase,
        )
        if token_scale is not None:
            options = {**options, "token_scale": token_scale}
        if out is None:
            y = gemm(tokens, w, bias=bias, out_dtype=out_dtype or x.dtype, **options)
            return refuse_backward(y.view(shape), [x])
        check_shape("Linear", "out", out.shape, shape)
        rows = out.view(-1, self.out_features)
        gemm(tokens, w, bias=bias, out_dtype=out_dtype, out=rows, **options)
        return refuse_backward(out, [x])

    def load_weights(
        self,
        weight: Operand | None = None,
        bias: Tensor | None = None,
        *,
        input_scale: Tensor | float | None = None,
    ) -> None:
        """Overwrites what is given in place, so that captured graphs stay valid."""
        self._load("load_weights", {"weight": weight, "bias": bias, "input_scale": input_scale})

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"format={self._weight('weight').format}, act_format={self.act_format}"
        )
