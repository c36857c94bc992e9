"""The Mixture-of-Experts layer."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import RMSNorm

from narrowmm._functions.fused import CALL_OPTIONS
from narrowmm._functions.options import option_arguments
from narrowmm._layers.block import Block
from narrowmm._layers.linear import Linear
from narrowmm._native.call import run
from narrowmm._native.checks import check_device, check_type
from narrowmm._native.formats import quantized_format
from narrowmm._tensor.qtensor import Operand, as_qtensor


class MoE(Block):
    """Routes each token, runs its experts, down(activation(gate x, up x)), and sums them.

    The layer runs where its weights are. If pack() would return all of them as they are, it shares
    them with the caller, with their biases, scales and constants. Otherwise it copies all of these.
    What chooses experts is always shared. Per-expert tensors count the experts held here, shared
    ones last.

    Args:
        gate, up: [E, I, H]. gate is None for an ungated activation.
        down: [E, H, I].
        router, router_bias: [num_experts, H] and [num_experts], so that layer(x) needs no logits.
        round_logits: round the router's logits to x's type, as a 16-bit linear layer would.
        routing: a Routing. Without one, calls must give ids and weights, or rows.
        activation: an Activation or its name; swiglu by default.
        act_format: quantise both GEMMs' inputs to this format; None keeps them in 16 bits.
        input_scale, intermediate_scale: calibrated global scales for fp8 and nvfp4, one value and
            one or [E]. None measures one per token.
        gate_bias, up_bias, down_bias: [E, I], [E, I] and [E, H].
        expert_scale: [E], multiplies each expert's output.
        output_scale: a number that multiplies the routed experts' sum.
        scale_on_input: the routing weight multiplies the expert's input, not its output.
        num_experts, expert_offset: the experts here are ids expert_offset and up, of num_experts.
            Other ids, -1 among them, contribute nothing.
        expert_map: integers [num_experts], from id to index here or -1; replaces expert_offset.
        shared_experts: the last so many experts take every token, with weight 1.
        shared: a layer of one expert, of any width and format, that takes every token. Its router,
            if it has one, gates it.
        latent_in, latent_out: project x to the routed experts' width, and their sum back.
        latent_norm, router_norm: normalise that sum, and the router's input, in FP32.
        token_experts: integers [vocabulary, top_k]. A token's id chooses its experts, and the
            routing only weighs them.
        out_features: write only this many of the H columns, if H was padded.
        fast_sum: the experts' outputs may be added in any order, which saves time if I is small.
        batch_invariant, fast_accum, max_sms, dependent_launch: as for gemm().
    """

    # The package sets this: reading checkpoints builds on layers, and not the reverse.
    from_checkpoint: ClassVar[Callable[..., "MoE"]]

    def __init__(
        self,
        gate: Operand | None,
        up: Operand,
        down: Operand,
        *,
        router: Tensor | None = None,
        router_bias: Tensor | None = None,
        router_norm: RMSNorm | None = None,
        token_experts: Tensor | None = None,
        shared: "MoE | None" = None,
        latent_in: Linear | None = None,
        latent_norm: RMSNorm | None = None,
        latent_out: Linear | None = None,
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
        tensors = self._take_tensors(options, weights["up"])
        tables = {"router": router, "router_bias": router_bias, "token_experts": token_experts}
        for name, table in tables.items():
            if table is not None:
                check_type("MoE", name, table, Tensor)
                tensors[name] = table
        tensors |= self._take_parts(
            {"shared": shared, "latent_in": latent_in, "latent_out": latent_out},
            {"router_norm": router_norm, "latent_norm": latent_norm},
            weights["up"].data,
        )
        self._hold(weights, tensors)
        settings = self._settings
        experts, self.intermediate_size, _ = up.shape
        self.local_experts: int = experts - settings.get("shared_experts", 0)
        known = settings.get("expert_offset", 0) + self.local_experts
        known = tensors["expert_map"].numel() if "expert_map" in tensors else known
        self.num_experts = settings.get("num_experts") or known
        self._check_parts()
        # With no tokens, a query only checks its arguments.
        self._ask("moe_workspace_bytes", self._probes(0, 1 if self.routing is None else None)[0])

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
        token_ids: Tensor | None = None,
        **options: Any,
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
            token_ids: [...], for a layer with token_experts.
            padding: bool [...]. A token for which it is true goes to no expert, and gives zeros.
            chosen_ids, chosen_weights: int32 and FP32 [..., top_k], where to write the choices.
            gate_addend, up_addend: [..., top_k + shared_experts, I], added before the activation.
            saved_gate, saved_up: like those, where to write what the activation takes.
        """
        # A call takes microseconds, so the common ones leave out what they do not give.
        arguments: dict[str, Any] = {"x": x, "logits": logits, "out": out}
        if ids is not None or weights is not None:
            arguments["ids"], arguments["weights"] = ids, weights
        if not (rows is None and out_dtype is None and workspace is None and config is None):
            arguments.update(rows=rows, out_dtype=out_dtype, workspace=workspace, config=config)
        if options:
            arguments |= option_arguments("MoE", options, CALL_OPTIONS)
        buffers = self._buffers
        # This is _is_block(), without the time of a call.
        if token_ids is not None or self._modules or self._epsilons or "token_experts" in buffers:
            return self._run_block(arguments | {"token_ids": token_ids})
        if self._watched and self._is_learning():
            return self._track(arguments)
        return run("moe", arguments, self._new_output, self._description(), self._track)

    def warmup(
        self,
        max_tokens: int,
        *,
        dtype: torch.dtype | None = None,
        out_dtype: torch.dtype | None = None,
        top_k: int | None = None,
        masked: bool = False,
        quantized: bool = False,
        **options: Any,
    ) -> None:
        """Compiles and loads every kernel for up to `max_tokens` tokens, and runs none.

        On the meta device it fills the kernel cache for an H100, and needs no GPU.

        Args:
            dtype: of x. The default is that of 16-bit weights, else BF16.
            out_dtype: as the calls will give it.
            top_k: for calls with ids; a layer with routing knows it.
            masked: the calls will give rows, and `max_tokens` is their capacity.
            quantized: the calls will give x in act_format.
            options: further ones of forward(), such as addends, for `max_tokens` tokens. Meta
                tensors will do.
        """
        further = option_arguments("MoE", options, CALL_OPTIONS)
        if self._is_block():
            out_dtype = torch.float32
            self._prepare_parts(max_tokens, self._token_dtype(dtype))
        for probe in self._probes(max_tokens, top_k, dtype, out_dtype, masked, quantized):
            self._ask("prepare_moe", probe | further)

    def workspace_bytes(
        self, max_tokens: int, *, top_k: int | None = None, masked: bool = False, **options: Any
    ) -> int:
        """Enough scratch for up to `max_tokens` tokens, with any types, routing and config.

        The arguments are those of warmup().
        """
        further = option_arguments("MoE", options, CALL_OPTIONS)
        dtypes = [None] if self._is_float("up") else [torch.bfloat16, torch.float16]
        return max(
            self._ask("moe_workspace_bytes", probe | further)
            for dtype in dtypes
            for out_dtype in (None, torch.float32)
            for quantized in {False, self.act_format is not None}
            for probe in self._probes(max_tokens, top_k, dtype, out_dtype, masked, quantized)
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
        return self._ask("moe_configs", self._probes(tokens, top_k, dtype, masked=masked)[0])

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
        expert_scale: Tensor | float | None = None,
        experts: Sequence[int] | Tensor | None = None,
    ) -> None:
        """Overwrites what is given in place, so that captured graphs stay valid.

        Formats and shapes must be the layer's own; nothing changes if one is not. With `experts`,
        the tensors hold only the experts with those local indices, but input_scale is still the one
        value of all experts.
        """
        indices = None
        if experts is not None:
            count = len(self._buffers["up"])
            listed = experts[: count + 1].tolist() if isinstance(experts, Tensor) else experts
            indices = list(islice(listed, count + 1))  # more than `count` cannot be right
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
            "expert_scale": expert_scale,
        }
        self._load("load_weights", given, indices)

    def extra_repr(self) -> str:
        return (
            f"experts={self.local_experts} of {self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, format={self._weight('up').format}, "
            f"act_format={self.act_format}"
        )
