"""The Mixture-of-Experts layer."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from narrowmm._functions.fused import new_layer_output
from narrowmm._functions.gemm import gemm
from narrowmm._functions.gemm_arguments import ask_gemm
from narrowmm._layers.layer_state import LayerState
from narrowmm._native.call import Arguments, run
from narrowmm._native.checks import check_device, check_shape
from narrowmm._native.formats import FORMATS, quantized_format
from narrowmm._tensor.qtensor import Operand, as_qtensor


class MoE(LayerState):
    """Routes each token, runs its experts, down(activation(gate x, up x)), and sums them.

    The layer runs where its weights are. It packs 4-bit weights, and shares the others with the
    caller. Per-expert tensors count the experts held here, shared ones last.

    Args:
        gate, up: [E, I, H]. gate is None for an ungated activation.
        down: [E, H, I].
        router, router_bias: [num_experts, H] and [num_experts], so that layer(x) needs no logits.
        routing: a Routing. Without one, calls must give ids and weights, or rows.
        activation: an Activation or its name; swiglu by default.
        act_format: quantise both GEMMs' inputs to this format; None keeps them in 16 bits.
        input_scale, intermediate_scale: calibrated global scales for fp8 and nvfp4, one value and
            one or [E]. None measures one per token.
        gate_bias, up_bias, down_bias: [E, I], [E, I] and [E, H].
        scale_on_input: the routing weight multiplies the expert's input, not its output.
        num_experts, expert_offset: the experts here are ids expert_offset and up, of num_experts.
            Other ids, -1 among them, contribute nothing.
        expert_map: int32 [num_experts], from id to index here or -1; replaces expert_offset.
        shared_experts: the last so many experts take every token, with weight 1.
        out_features: write only this many of the H columns, if H was padded.
        batch_invariant, fast_accum, max_sms, dependent_launch: as for gemm().
    """

    def __init__(
        self,
        gate: Operand | None,
        up: Operand,
        down: Operand,
        *,
        router: Tensor | None = None,
        router_bias: Tensor | None = None,
        **options: Any,
    ) -> None:
        super().__init__(options.get("act_format"))
        if self.act_format is not None:
            quantized_format("MoE", "act_format", self.act_format)
        given = {"up": up, "down": down} if gate is None else {"gate": gate, "up": up, "down": down}
        weights = {name: as_qtensor("MoE", name, operand) for name, operand in given.items()}
        for name, w in weights.items():
            if w.ndim != 3:
                raise ValueError(
                    f"MoE: {name} has shape {list(w.shape)}, expected three dimensions, experts "
                    "first"
                )
            check_device("MoE", name, w.data, weights["up"].device)
        self._hold_weights(weights)
        experts, self.intermediate_size, self.hidden_size = up.shape
        self._settings = self._hold_options(options)
        self._changed()
        # With no tokens, a query only checks its arguments.
        self._ask("moe_workspace_bytes", 0, 1 if self.routing is None else None)
        self.local_experts: int = experts - options.get("shared_experts", 0)
        self.num_experts: int = options.get("num_experts") or (
            options.get("expert_offset", 0) + self.local_experts
        )
        if "expert_map" in self._buffers:
            self.num_experts = len(self._buffers["expert_map"])
        self.out_features: int = options.get("out_features") or down.shape[1]
        self._hold_router(router, router_bias)
        usual = {"batch_invariant": False, "max_sms": None, "dependent_launch": True}
        self._router_options: Any = {
            name: value for name, value in options.items() if usual.get(name, value) is not value
        }

    @staticmethod
    def from_checkpoint(source: str | PathLike[str], *, layer: int, **options: Any) -> "MoE":
        """Reads one layer, with its router and shared experts, from a folder or a Hub name.

        Args:
            layer: the index of the decoder layer.
            device: the default is the GPU, if there is one.
            quantize, group_size: convert a 16-bit checkpoint to this format while reading it.
            act_format: the default, "auto", is FP8 for FP8 weights, and else 16 bits (None).
            tp, ep: (rank, size). Reads that share of I or of the experts; the ranks' outputs sum
                to the layer's.
            revision: a Hub branch, tag or commit.
            batch_invariant, fast_accum, max_sms, dependent_launch: as for the constructor.
        """
        from narrowmm._checkpoint.reader import load_layer

        return load_layer(source, layer, **options)

    def forward(
        self,
        x: Operand,
        logits: Tensor | None = None,
        *,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        rows: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        out: Tensor | None = None,
        workspace: Tensor | None = None,
        config: str | None = None,
    ) -> Tensor:
        """Returns the layer's output for x [..., H], in BF16, FP16 or already in act_format.

        Args:
            logits: [..., num_experts]. The default comes from the layer's router.
            ids, weights: [..., top_k], instead of logits; used as given.
            rows: int32 [E] on the device, instead of any routing. x is then [E, capacity, H], and
                only each expert's first rows are read and written.
            out_dtype: FP32, BF16 or FP16. The default is the type of x, or BF16 if x is quantised.
            out: where to write the result; may be x.
            workspace: uint8 scratch of workspace_bytes(); the default allocates.
            config: one of configs().
        """
        buffers = self._buffers
        if logits is None and ids is None and rows is None and "router" in buffers:
            logits = self.router_logits(x)
        arguments = {"x": x, "logits": logits, "ids": ids, "weights": weights, "rows": rows}
        arguments |= {"out_dtype": out_dtype, "out": out, "workspace": workspace, "config": config}
        return run("moe", arguments, self._new_output, self._held())

    def _new_output(self, arguments: Arguments) -> Tensor:
        return new_layer_output(self.out_features, arguments)

    def router_logits(self, x: Operand) -> Tensor:
        """The router's FP32 logits for x [..., H]."""
        router, bias = self._buffers.get("router"), self._buffers.get("router_bias")
        if router is None:
            raise ValueError("MoE: the layer has no router; build it with router=")
        if not isinstance(x, Tensor):
            raise TypeError(
                f"MoE: x is a {type(x).__name__}, expected a Tensor for the router; pass logits "
                "with quantised tokens"
            )
        if x.dtype == router.dtype and x.dtype != torch.float32:
            return gemm(x, router, bias=bias, out_dtype=torch.float32, **self._router_options)
        if "batch_invariant" in self._router_options:
            raise TypeError(
                f"MoE: x is {x.dtype} and router is {router.dtype}, expected one 16-bit type with "
                "batch_invariant"
            )
        check_shape("MoE", "x", x.shape, (*x.shape[:-1], self.hidden_size))
        logits = x.float() @ router.float().T
        return logits if bias is None else logits + bias

    def warmup(
        self,
        max_tokens: int,
        *,
        dtype: torch.dtype | None = None,
        out_dtype: torch.dtype | None = None,
        top_k: int | None = None,
        masked: bool = False,
        quantized: bool = False,
    ) -> None:
        """Compiles and loads every kernel for up to `max_tokens` tokens, and runs none.

        On the meta device it fills the kernel cache for an H100, and needs no GPU.

        Args:
            dtype: of x. The default is that of 16-bit weights, else BF16.
            out_dtype: as the calls will give it.
            top_k: for a layer without routing.
            masked: the calls will give rows, and `max_tokens` is their capacity.
            quantized: the calls will give x in act_format.
        """
        self._ask("prepare_moe", max_tokens, top_k, dtype, out_dtype, masked, quantized)
        router = self._buffers.get("router")
        if router is None or router.dtype != self._token_dtype(dtype) or masked or quantized:
            return
        ask_gemm(
            "prepare_gemm_or_fewer_rows",
            router.new_empty((max_tokens, self.hidden_size), device="meta"),
            router,
            bias=self._buffers.get("router_bias"),
            out_dtype=torch.float32,
            **self._router_options,
        )

    def workspace_bytes(
        self, max_tokens: int, *, top_k: int | None = None, masked: bool = False
    ) -> int:
        """Enough scratch for up to `max_tokens` tokens, with any types, routing and config."""
        up = self._weight("up")
        dtypes = [None] if FORMATS[up.format].is_float else [torch.bfloat16, torch.float16]
        return max(
            self._ask("moe_workspace_bytes", max_tokens, top_k, dtype, out_dtype, masked, quantized)
            for dtype in dtypes
            for out_dtype in (None, torch.float32)
            for quantized in {False, self.act_format is not None}
        )

    def configs(
        self,
        tokens: int,
        *,
        dtype: torch.dtype | None = None,
        top_k: int | None = None,
        masked: bool = False,
    ) -> list[str]:
        """The valid values of `config` for so many tokens, best first by the cost model."""
        return self._ask("moe_configs", tokens, top_k, dtype, masked=masked)

    def load_weights(
        self,
        gate: Operand | None = None,
        up: Operand | None = None,
        down: Operand | None = None,
        *,
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        input_scale: Tensor | float | None = None,
        intermediate_scale: Tensor | float | None = None,
        experts: Sequence[int] | Tensor | None = None,
    ) -> None:
        """Overwrites what is given in place, so that captured graphs stay valid.

        Formats and shapes must be the layer's own; nothing changes if one is not. With `experts`,
        the tensors hold only the experts with those local indices.
        """
        indices = None
        if experts is not None:
            indices = experts.tolist() if isinstance(experts, Tensor) else list(experts)
            count = len(self._buffers["up"])
            if len(set(indices)) < len(indices) or not set(indices) <= set(range(count)):
                raise ValueError(
                    f"load_weights: experts is {indices}, expected distinct indices below {count}"
                )
        given = {
            "gate": gate,
            "up": up,
            "down": down,
            "gate_bias": gate_bias,
            "up_bias": up_bias,
            "down_bias": down_bias,
            "input_scale": input_scale,
            "intermediate_scale": intermediate_scale,
        }
        self._load("load_weights", given, indices)

    def extra_repr(self) -> str:
        return (
            f"experts={self.local_experts} of {self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, format={self._weight('up').format}, "
            f"act_format={self.act_format}"
        )
