"""What the compiled library found on this machine, and what it has compiled."""

from typing import TypedDict

from narrowmm._native.call import ask


class Component(TypedDict):
    usable: bool
    description: str  # what was found, or what is wrong and how to mend it


class SystemInfo(TypedDict):
    driver: Component
    compiler: Component
    blas: Component
    devices: list[Component]
    cache_directory: str  # empty if kernels are not kept on disk


class KernelCounts(TypedDict):
    compiled: int
    read_from_disk: int
    loaded: int


def version() -> str:
    return ask("version")


def system_info() -> SystemInfo:
    """Reports what is missing instead of raising, and creates no CUDA context."""
    return ask("system_info")


def kernel_counts() -> KernelCounts:
    """Since the process began. All stay constant across calls that a warm-up has covered."""
    return ask("kernel_counts")
