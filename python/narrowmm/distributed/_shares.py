"""Checks that the ranks' parts of a layer sum to the layer: nothing in them counts twice."""

from itertools import combinations
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from narrowmm._layers.moe import MoE


class Share(NamedTuple):
    routed: set[str]  # the experts of which the rank holds a part
    biased: set[str]  # those of all its experts that have a down bias
    has_bias_values: bool  # False for zeros, and on the meta device
    # These tell one rank's weights from another's. They are empty on the meta device.
    routed_digest: list[int]
    shared_digest: list[int]


def check_counted_once(layer: MoE, group: dist.ProcessGroup | None) -> None:
    """All ranks call this together, and all of them raise if any does."""
    shares: list[Any] = [None] * dist.get_world_size(group)
    with torch.accelerator.device_index(layer._buffers["up"].device.index):
        dist.all_gather_object(shares, _share_of(layer), group=group)
    # Zeros beside a real bias are harmless. Zeros on every rank are yet to be loaded.
    any_values = any(share.has_bias_values for share in shares)
    for (rank, first), (other, second) in combinations(enumerate(shares), 2):
        twice = first.biased & second.biased
        if twice and ((first.has_bias_values and second.has_bias_values) or not any_values):
            raise ValueError(
                f"TensorParallel: ranks {rank} and {other} both have a down_bias for {min(twice)}, "
                "which the sum would add once for each; expected it on one rank only"
            )
        same_shared = any(first.shared_digest) and first.shared_digest == second.shared_digest
        # Where all weights are the same, they are stand-ins for ones that are yet to be loaded.
        differ = (first.routed, first.routed_digest) != (second.routed, second.routed_digest)
        if same_shared and differ:
            raise ValueError(
                f"TensorParallel: ranks {rank} and {other} both have the same shared expert, which "
                "the sum would add once for each; expected it on one rank only, or divided"
            )


def _share_of(layer: MoE) -> Share:
    options, local = layer._options(), layer.local_experts
    first, table = options.get("expert_offset", 0), options.get("expert_map")
    ids = list(range(first, first + local))
    if table is not None:
        places = [] if table.is_meta else table.tolist()
        ids = [expert for expert, place in enumerate(places) if 0 <= place < local]
    routed = {f"expert {expert}" for expert in ids}
    inline = {f"shared expert {index}" for index in range(options.get("shared_experts", 0))}
    holders: list[tuple[Any, set[str]]] = [(layer, routed | inline)]
    shared = [layer._buffers["down"][local:]] if inline else []
    if "shared" in layer._modules:
        holders.append((layer.shared, {"the shared expert"}))
        shared.append(layer.shared._buffers["down"])
    biases = [(each.down_bias, names) for each, names in holders if "down_bias" in each._buffers]
    return Share(
        routed,
        {name for _, names in biases for name in names},
        any(not bias.is_meta and bool(bias.any()) for bias, _ in biases),
        _digest(layer._buffers["down"][:1]),
        [number for data in shared for number in _digest(data)],
    )


def _digest(data: torch.Tensor) -> list[int]:
    """Sums of the bytes, in 16 runs."""
    if data.is_meta:
        return []
    runs = data.contiguous().view(torch.uint8).flatten().tensor_split(16)
    return [int(run.sum()) for run in runs]
