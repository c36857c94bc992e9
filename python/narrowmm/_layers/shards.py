"""How experts and the intermediate size are divided among ranks."""

from collections.abc import Sequence

Parallel = tuple[int, int]  # rank, size

# Shards of I that start at a multiple of this keep every format's rows 8 bytes aligned or better.
_INTERMEDIATE_UNIT = 16


def check_parallel(function: str, argument: str, value: Parallel | None) -> Parallel:
    if value is None:
        return 0, 1
    is_pair = isinstance(value, Sequence) and [type(item) for item in value] == [int, int]
    if not is_pair or not 0 <= value[0] < value[1]:
        raise ValueError(
            f"{function}: {argument} is {value!r}, expected (rank, size) with 0 <= rank < size"
        )
    return value[0], value[1]


def expert_shard(experts: int, rank: int, size: int) -> range:
    """The ids that `rank` of `size` holds. Where they do not divide, the last ranks get more."""
    if size > experts:
        raise ValueError(f"{experts} experts cannot be divided among {size} ranks")
    return _share(experts, rank, size)


def intermediate_shard(intermediate: int, rank: int, size: int) -> range:
    """The part of I that `rank` of `size` holds. It starts at a multiple of 16."""
    units = -(-intermediate // _INTERMEDIATE_UNIT)
    if size > units:
        raise ValueError(
            f"an intermediate size of {intermediate} cannot be divided among {size} ranks, as each "
            f"takes at least {_INTERMEDIATE_UNIT}"
        )
    share = _share(units, rank, size)
    return range(intermediate)[share.start * _INTERMEDIATE_UNIT : share.stop * _INTERMEDIATE_UNIT]


def _share(count: int, rank: int, size: int) -> range:
    return range(count * rank // size, count * (rank + 1) // size)
