"""The names under which the checkpoint reader still builds a layer with a shared expert."""

from narrowmm._layers.moe import MoE

SharedExpert = MoEWithSharedExpert = MoE
