"""Runs a translated MoE call: as one op, or stage by stage where a stage's result is wanted."""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowmm import stages
from narrowmm._native.backward import refuse_backward
from narrowmm._native.call import Arguments as Call
from narrowmm._native.formats import FORMATS
from narrowmm._tensor.arrangement import Arrangement
from narrowmm._tensor.qtensor import Operand, QTensor
from narrowmm._tensor.quantize import allocate
from narrowmm.compat._routing import Experts
from narrowmm.compat._weights import Projection

# By ActivationType. Upstream's ungated GELU is the tanh form.
ACTIVATIONS = {0: "gelu_tanh", 3: "swiglu", 4: "geglu", 6: "relu2", 8: "geglu_tanh"}


class Epilogue(NamedTuple):
    """All in accumulator units, which the kernels take as they are."""

    activation_type: int
    gemm1_alpha: Tensor | None = None
    gemm1_beta: Tensor | None = None
    gemm1_clamp_limit: Tensor | None = None
    output_scales: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None)
    per_token_scale: Tensor | None = None
    use_routing_scales_on_input: bool = False


class Delivery(NamedTuple):
    do_finalize: bool
    enable_pdl: bool | None
    output: Tensor | None
    gemm1_lora_delta: Tensor | None = None


class Layer(NamedTuple):
    function: str
    x: Operand
    first: list[Projection]  # up, then gate if there is one
    down: Projection
    experts: Experts
    epilogue: Epilogue
    delivery: Delivery

    def run_fused(self, call: Call) -> Tensor:
        """`call` holds the logits or the choices."""
        self._add_first_gemm(call, "up_bias", "up_output_scale")
        call.read("down", self.down.weights).read("down_bias", self.down.bias)
        call.read("down_output_scale", self.epilogue.output_scales[2])
        call.count("num_experts", self.experts.num_experts)
        call.count("expert_offset", self.experts.local_expert_offset)
        call.count("shared_experts", self.experts.shared())
        call.flag("scale_on_input", bool(self.epilogue.use_routing_scales_on_input))
        if isinstance(self.x, QTensor):
            call.text("act_format", self.x.format)
            if FORMATS[self.x.format].has_global_scale:
                # The first output scale already holds the intermediate's encode scale.
                call.number("intermediate_scale", 1.0)
        output = self.delivery.output
        if output is None:
            output = _eager.run("moe", (*call.inputs,), (), call.text("out_format", "bf16").spec)
        else:
            call.count("out_features", output.shape[1]).write("out", output).run("moe")
        return refuse_backward(output, call.inputs)

    def run_stages(self, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the second GEMM's rows, and each slot's row."""
        experts = self.experts
        token_scale = self.epilogue.per_token_scale
        if self.epilogue.use_routing_scales_on_input:
            if experts.top_k != 1:
                raise ValueError(
                    f"{self.function}: top_k is {experts.top_k}, expected 1 with "
                    "use_routing_scales_on_input and do_finalize=False"
                )
            token_scale = weights.flatten()
        slots = stages.sort(
            ids,
            experts.local_num_experts,
            tile_rows=_tile_rows(ids.numel(), experts.num_experts),
            num_experts=experts.num_experts,
            expert_offset=experts.local_expert_offset,
            shared_experts=experts.shared(),
        )
        intermediate = self._new_intermediate(slots.route.shape[0])
        call = self._tiled_call(slots.tiles).read("route", slots.route)
        self._add_first_gemm(call, "bias", "output_scale")
        call.read("token_scale", token_scale).write("out", intermediate).run("gemm")

        rows = ids.new_empty((slots.route.shape[0], self.x.shape[1]), dtype=torch.bfloat16)
        call = self._tiled_call(slots.tiles).read("x", intermediate)
        call.read("up", self.down.weights).read("bias", self.down.bias)
        call.read("output_scale", self.epilogue.output_scales[2])
        call.flag("dependent_launch", self.delivery.enable_pdl).write("out", rows).run("gemm")
        return refuse_backward(rows, [storage_of(self.x), *call.inputs]), slots.slot_to_row

    def _add_first_gemm(self, call: Call, bias_role: str, scale_role: str) -> None:
        epilogue = self.epilogue
        call.read("x", self.x).read("up", self.first[0].weights).read(bias_role, self.first[0].bias)
        if len(self.first) == 2:
            call.read("gate", self.first[1].weights).read("gate_bias", self.first[1].bias)
        call.text("activation", ACTIVATIONS[epilogue.activation_type])
        call.read("alpha", epilogue.gemm1_alpha).read("beta", epilogue.gemm1_beta)
        call.read("limit", epilogue.gemm1_clamp_limit)
        call.read("activation_input_scale", epilogue.output_scales[1])
        call.read(scale_role, epilogue.output_scales[0])
        call.flag("dependent_launch", self.delivery.enable_pdl)

    def _tiled_call(self, tiles: stages.Tiles) -> Call:
        call = Call(self.function).count("tile_rows", tiles.rows).read("tile_batch", tiles.batch)
        return call.read("tile_limit", tiles.limit).read("live_tiles", tiles.live)

    def _new_intermediate(self, rows: int) -> Operand:
        x, shape = self.x, (rows, self.experts.intermediate_size)
        if isinstance(x, Tensor):
            return x.new_empty(shape)
        if x.format == "nvfp4" and self.epilogue.per_token_scale is not None:
            # No scale was calibrated for it, and Hopper would widen it to BF16 again.
            return x.data.new_empty(shape, dtype=torch.bfloat16)
        q = allocate(
            self.function, Arrangement(x.format, FORMATS[x.format].block_columns), shape, x.data
        )
        parts = {name: part for name, part in q._parts.items() if name != "global_scale"}
        return QTensor._of(q._arrangement, parts)


def _tile_rows(slots: int, experts: int) -> int:
    """The power of two, from 8 to 128, that holds an average expert's rows."""
    rows = 8
    while rows < 128 and rows * experts < slots:
        rows *= 2
    return rows
