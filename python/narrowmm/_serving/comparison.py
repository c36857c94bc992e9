"""Comparing a layer with plain PyTorch, once, while it loads."""

from collections.abc import Callable

import torch
from torch import Tensor

# Few tokens and many take different kernels.
CHECKED_TOKENS = (1, 16, 256)
# A few times the relative error that rounding gives, which is about 0.004 and 0.045.
_TOLERANCE, _TOLERANCE_OF_FP8_TOKENS = 0.02, 0.15


def compare(
    name: str, run: Callable[[int], Tensor], want: Tensor, dtype: torch.dtype, fp8_tokens: bool
) -> bool:
    """Raises if run(tokens) differs from so many rows of `want`.

    Returns false if there was nothing to compare, as with an engine's dummy weights.
    """
    limits = torch.finfo(dtype)
    if not want.abs().max() < limits.max / 2:
        return False
    tolerance = _TOLERANCE_OF_FP8_TOKENS if fp8_tokens else _TOLERANCE
    for tokens in CHECKED_TOKENS:
        got = run(tokens)
        size = want[:tokens].double().norm()
        error = (got.double() - want[:tokens]).norm()
        if not error <= tolerance * size + limits.tiny * got.numel() ** 0.5:
            raise RuntimeError(
                f"narrowmm: {name} differs from plain PyTorch by {error / size:.3g} of its output "
                f"on {len(got)} tokens, expected at most {tolerance}. Serve this model without "
                "narrowmm, and please report the fault"
            )
    return bool(want.any())
