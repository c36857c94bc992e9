"""A linear layer with narrow weights."""

from typing import Any

import torch
from torch import Tensor

from narrowmm._functions.gemm_arguments import complete, new_output
from narrowmm._functions.gradients.gemm import track_product
from narrowmm._functions.scales import held_numbers
from narrowmm._layers.loading import LoadableModule
from narrowmm._native.backward import refuse_frozen
from narrowmm._native.call import Arguments, ask, run
from narrowmm._native.checks import check_device, check_shape, check_type, refuse_unused
from narrowmm._native.formats import check_size, float_format, quantized_format
from narrowmm._tensor.memory import check_out
from narrowmm._tensor.qtensor import Operand, QTensor, as_qtensor
from narrowmm._tensor.quantize import quantize_tokens


class Linear(LoadableModule):
    """y = x @ weight.T + bias, on weights that are packed once.

    If pack() would return the weight as it is, the layer shares it, the bias and the input scale
    with the caller. Otherwise it copies all three.

    Args:
        weight: [out_features, in_features], in BF16, FP16 or quantised.
        bias: [out_features].
        act_format: quantise the input to this format on each call; None keeps its 16 bits.
        input_scale: the calibrated global scale of fp8 or nvfp4 input; None measures one per token.
        batch_invariant, fast_accum, backend: as for gemm().
    """

    _function = "gemm"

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
        others = {}
        if bias is not None:
            check_type("Linear", "bias", bias, Tensor)
            float_format("Linear", "the type of bias", bias.dtype)
            check_shape("Linear", "bias", bias.shape, (self.out_features,))
            check_device("Linear", "bias", bias, w.device)
            others["bias"] = bias
        if input_scale is not None:
            others["input_scale"] = held_numbers("Linear", "input_scale", input_scale, (), w.device)
        options = {"batch_invariant": batch_invariant, "fast_accum": fast_accum, "backend": backend}
        self._options = {name: value for name, value in options.items() if value}
        self._hold({"weight": w}, others)
        dtype = w.data.dtype if w._info.is_float else torch.bfloat16
        self._ask("check_gemm", 1, dtype, dtype)

    def _arguments(self) -> dict[str, Any]:
        w, bias = self._weight("weight"), self._buffers.get("bias")
        arguments: dict[str, Any] = {"x": None, "w": w, "bias": bias, "out": None}
        complete(arguments, self._options)
        return arguments

    def _ask(self, question: str, tokens: int, dtype: torch.dtype, out_dtype: torch.dtype) -> None:
        x = torch.empty((tokens, self.in_features), dtype=dtype, device="meta")
        arguments: dict[str, Any] = {"x": x}
        if self.act_format is not None:
            arguments = self._quantized(x, 1.0 if "input_scale" in self._buffers else None)
        ask(question, arguments | {"out_dtype": out_dtype}, self._description())

    def _prepare(self, max_tokens: int, dtype: torch.dtype, out_dtype: torch.dtype) -> None:
        """Compiles and loads every kernel for up to so many tokens."""
        self._ask("prepare_gemm_or_fewer_rows", max_tokens, dtype, out_dtype)
        if self.act_format is not None:
            x = self._weight("weight").data.new_zeros((1, self.in_features), dtype=dtype)
            self._quantized(x, self._buffers.get("input_scale"))

    def _quantized(self, x: Tensor, scale: Tensor | float | None) -> dict[str, Any]:
        assert self.act_format is not None
        phase = self._weights["weight"][0].column_phase
        tokens, token_scale = quantize_tokens(x, self.act_format, scale, phase)
        return {"x": tokens, "token_scale": token_scale}

    def forward(
        self, x: Operand, *, out_dtype: torch.dtype | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Takes [..., in_features], in BF16, FP16 or already in act_format."""
        arguments: dict[str, Any] = {"x": x, "out_dtype": out_dtype, "out": out}
        if self._watched and self._is_learning():
            return self._track(arguments)
        if self.act_format is None or isinstance(x, QTensor):
            return run("gemm", arguments, self._new_output, self._description(), self._track)

        check_type("Linear", "x", x, Tensor, QTensor)
        if x.requires_grad and torch.is_grad_enabled():
            return self._track(arguments)
        check_shape("Linear", "x", x.shape, (*x.shape[:-1], self.in_features))
        check_size("Linear", "x", x.shape)
        shape = (*x.shape[:-1], self.out_features)
        if out is None:
            arguments["out_dtype"] = out_dtype or x.dtype
        else:
            check_shape("Linear", "out", out.shape, shape)
            check_out("Linear", out, [("x", x), ("input_scale", self._buffers.get("input_scale"))])
            arguments["out"] = out.view(-1, self.out_features)
        rows = x.reshape(-1, self.in_features)
        arguments |= self._quantized(rows, self._buffers.get("input_scale"))
        y = run("gemm", arguments, self._new_output, self._description())
        return y.view(shape) if out is None else out

    def _track(self, arguments: Arguments) -> Tensor:
        """The gradient passes straight through any quantising of x."""
        x, out = arguments["x"], arguments["out"]
        with torch.no_grad():
            written = torch.empty_like(out) if isinstance(out, Tensor) else out
            y = Linear.forward(self, x, out_dtype=arguments["out_dtype"], out=written)
        y = track_product(y, self._arguments() | {"x": x, "w": self._operand("weight")})
        if self._frozen:
            y = refuse_frozen(y, [y, *self._frozen.values()], [*self._frozen])
        return y if out is None else out.copy_(y)

    def _new_output(self, arguments: Arguments) -> Tensor:
        return new_output({**arguments, "w": self._weight("weight")})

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
