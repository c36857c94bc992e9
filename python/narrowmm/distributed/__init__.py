"""One MoE layer on several GPUs, over torch.distributed. All ranks of a group call it together."""

from narrowmm._layers.shards import expert_shard, intermediate_shard
from narrowmm.distributed._expert import ExpertParallel
from narrowmm.distributed._tensor import TensorParallel

__all__ = ["ExpertParallel", "TensorParallel", "expert_shard", "intermediate_shard"]

# Pickles then name public paths, which stay when files move.
ExpertParallel.__module__ = TensorParallel.__module__ = __name__
