"""A process's place in its group."""

import torch.distributed as dist

from narrowmm._layers.shards import Parallel


def place_in(group: dist.ProcessGroup | None) -> Parallel:
    if not dist.is_initialized():
        raise RuntimeError(
            "narrowmm.distributed needs a process group: start the program with torchrun and call "
            "torch.distributed.init_process_group first"
        )
    if dist.get_rank(group) < 0:
        raise ValueError("group does not include this process, expected one that does")
    return dist.get_rank(group), dist.get_world_size(group)
