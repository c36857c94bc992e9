"""FlashInfer's enumerations. The calls take their plain numbers as well."""

from collections.abc import Sequence
from enum import Enum, IntEnum

from narrowmm._native.checks import check_choice


def number_of(function: str, name: str, value: int, choices: Sequence[int]) -> int:
    """Checks a number or a member. torch.compile cannot compare the two, so never compare first."""
    number: int = value.value if isinstance(value, Enum) else value
    check_choice(function, name, number, choices)
    return number


class RoutingMethodType(IntEnum):
    Default = 0
    Renormalize = 1
    DeepSeekV3 = 2
    Llama4 = 3
    RenormalizeNaive = 4
    TopK = 5
    SigmoidRenorm = 6
    MiniMax2 = 7
    Sigmoid = 8
    TopKSigmoid = 9
    Unspecified = 10
    LogitBiasSigmoidRenorm = 11
    LogitBiasSigmoid = 12


class ActivationType(IntEnum):
    Gelu = 0
    Relu = 1
    Silu = 2
    Swiglu = 3
    Geglu = 4
    SwigluBias = 5
    Relu2 = 6
    SwigluStep = 7
    GegluTanh = 8
    Identity = 9
    Situ = 10
    InvalidType = 11
    ClampedRelu2 = 12
    PowLU = 13


class WeightLayout(IntEnum):
    MajorK = 0
    MajorMn = 1
    BlockMajorK = 2


class SfLayout(IntEnum):
    layout_128x4 = 0
    layout_8x4 = 1
    layout_linear = 2


SCALE_LAYOUTS = ("128x4", "8x4", "linear")  # by SfLayout


class Fp8QuantizationType(IntEnum):
    NoneFp8 = 0
    DeepSeekFp8 = 1
    MxFp8 = 2
    PerTensorFp8 = 3
    PerChannelFp8 = 4
