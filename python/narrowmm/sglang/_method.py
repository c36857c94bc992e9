"""What SGLang's layer calls, to take up its weights and to run its experts."""

import threading
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe import token_dispatcher
from sglang.srt.layers.moe.topk import BypassedTopKOutput
from sglang.srt.layers.moe.utils import get_deepep_mode

from narrowmm._layers.moe import MoE
from narrowmm._serving import background
from narrowmm._serving.schemes import sent_tokens, takes_sent_fp8
from narrowmm._serving.storage import parameters_of
from narrowmm.sglang._choice import experts_for, routed_scale
from narrowmm.sglang._names import dispatch_settings, layout_of
from narrowmm.sglang._router import Router
from narrowmm.sglang._unpacking import replace_parameter, unpack


class Served:
    """A layer that narrowmm runs. A ValueError from the constructor says why it cannot."""

    def __init__(self, layer: Any, exchange: str, router: Router | None) -> None:
        self.layout = layout_of(layer)
        self.experts = experts_for(layer, self.layout.scheme, exchange, router)
        self.is_unpacked = False  # by an update that has not ended
        self._scale_left = routed_scale(layer) / self.experts.output_scale
        self._outlines = {name: each.to("meta") for name, each in parameters_of(layer).items()}
        self._lock = threading.Lock()  # models load in several threads

    def take_over(self, layer: Any, exchange: str) -> None:
        """SGLang's own method stays in its place, since loaders and models test its class."""
        for name in ("w13_blockscale_swizzled", "w2_blockscale_swizzled"):
            if name in self._outlines:  # room for a copy of the scales, which is never loaded
                setattr(layer, name, None)
        self.load(layer)
        method = layer.quant_method
        method.apply, method.process_weights_after_loading = self.apply, self.load
        method.restore_weights_before_loading = lambda layer: None  # a loader's first call does
        if exchange != "none":
            self._join_deepep(layer, self.moe(layer))

    def moe(self, layer: Any) -> MoE:
        return self.experts.on(layer, None)  # SGLang's ids are this rank's own, or -1

    def load(self, layer: Any) -> None:
        self.experts.load(layer, None, replace_parameter)
        background.finish()  # without graphs, SGLang's first run may be a user's request
        self.is_unpacked = False

    def open(self, layer: Any) -> None:
        """Lets loaders write to the parameters again, until the next load()."""
        with self._lock:
            storage = self.experts.storage
            if storage.is_packed(parameters_of(layer)):
                unpack(layer, storage, self.moe(layer), self.layout.write, self._outlines)
                self.is_unpacked = True

    @torch.compiler.disable
    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        """This rank's part of the sum or, in DeepEP's low-latency mode, its experts' rows."""
        if self.is_unpacked:
            self.load(layer)
        moe, sent = self.moe(layer), dispatch_output
        if sent.format.is_standard():
            if sent.hidden_states_scale is not None:
                raise ValueError(
                    "narrowmm: the model has quantised the tokens for another backend. Serve it "
                    "without --moe-runner-backend narrowmm"
                )
            if isinstance(sent.topk_output, BypassedTopKOutput):  # by a Router
                output = moe(sent.hidden_states, self.experts.logits_ahead(sent.hidden_states))
                return token_dispatcher.StandardCombineInput(hidden_states=output)
            ids, weights = sent.topk_output.topk_ids, sent.topk_output.topk_weights
            if self._scale_left != 1:  # the model has gone round its layer's exchange
                weights = weights * self._scale_left
            output = moe(sent.hidden_states, ids=ids, weights=weights)
            return token_dispatcher.StandardCombineInput(hidden_states=output)
        x = sent_tokens(sent.hidden_states, sent.hidden_states_scale)
        choices = {"topk_ids": sent.topk_ids, "topk_weights": sent.topk_weights}
        if sent.format.is_deepep_ll():
            output = moe(x, rows=sent.masked_m)
            return token_dispatcher.DeepEPLLCombineInput(hidden_states=output, **choices)
        output = moe(x, ids=sent.topk_ids, weights=sent.topk_weights)
        return token_dispatcher.DeepEPNormalCombineInput(hidden_states=output, **choices)

    def _join_deepep(self, layer: Any, moe: MoE) -> None:
        # On Blackwell, DeepEP packs the scales for DeepGEMM.
        is_fp8 = (
            takes_sent_fp8(moe)
            and self.experts.dtype == torch.bfloat16
            and not deep_gemm_wrapper.DEEPGEMM_BLACKWELL
        )
        layer.dispatcher.set_quant_config(dispatch_settings(is_fp8))
        layer.deprecate_flag = True  # which means that DeepEPMoE calls its method
        experts, mode = self.experts, get_deepep_mode()
        capacity = envs.SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK.get() * layer.moe_ep_size
        if is_fp8 and mode.enable_normal():
            moe.warmup(experts.max_tokens, top_k=experts.top_k, quantized=True)
        if mode.enable_low_latency():
            for quantized in {False, is_fp8}:  # --deepep-dispatcher-output-dtype may overrule
                moe.warmup(capacity, dtype=experts.dtype, masked=True, quantized=quantized)
