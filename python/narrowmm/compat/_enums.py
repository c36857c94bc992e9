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


class ActivationType(IntEnum):
    Gelu = 0
    Swiglu = 3
    Geglu = 4
    Relu2 = 6
    GegluTanh = 8


class WeightLayout(IntEnum):
    MajorK = 0
    MajorMn = 1
    BlockMajorK = 2


class SfLayout(IntEnum):
    layout_128x4 = 0
    layout_8x4 = 1
    layout_linear = 2


class Fp8QuantizationType(IntEnum):
    DeepSeekFp8 = 1
    MxFp8 = 2
