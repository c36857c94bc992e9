"""Compares a call's gradients with those of float64 autograd."""

import torch

from checks import assert_rows_close

GRADIENT_BOUND = 2e-2
# A row of these is a few sums whose terms cancel, so by chance it can be far below its error.
FEW_SUMS = ("weights", "logits")


def gradients(call, inputs, like=None):
    """Those of `inputs`, by name, for random gradients of what call(**inputs) returns.

    Also returns these, which a second call takes as `like`.
    """
    leaves = {name: each.detach().requires_grad_() for name, each in inputs.items()}
    results = call(**leaves)
    results = results if isinstance(results, tuple) else (results,)
    like = like or [torch.randn_like(each) for each in results]
    given = [each.to(result.dtype) for each, result in zip(like, results, strict=True)]
    found = torch.autograd.grad(results, [*leaves.values()], given)
    return dict(zip(leaves, found, strict=True)), like


def assert_gradients_close(call, reference, **inputs):
    """Each row within the bound; one of FEW_SUMS counts as at least the size of a typical row."""
    __tracebackhide__ = True
    got, like = gradients(call, inputs)
    wanted, _ = gradients(reference, {name: each.double() for name, each in inputs.items()}, like)
    for name, want in wanted.items():
        assert got[name].dtype == inputs[name].dtype
        assert want.count_nonzero() > 0, name
        bound = GRADIENT_BOUND
        if name in FEW_SUMS:
            norms = want.flatten(0, -2).norm(dim=1)
            bound *= (norms.square().mean().sqrt() / norms).nan_to_num(1, 1).clamp(min=1)
        assert_rows_close(got[name], want, bound, f"the gradient of {name}")
    return got
