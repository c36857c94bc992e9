"""What the tests of narrowmm.transformers share."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.moe import use_experts_implementation

from checks import row_errors
from tiny_models import prompt


def assert_same_logits(model, reference):
    """Both round to BF16 after every operation, which can tip a later router's choice."""
    errors = row_errors(model(prompt(model.device)).logits.cpu(), reference(prompt()).logits)
    assert errors.median() < 2e-2
    assert (errors < 4e-2).sum() >= len(errors) - 2


class LayerCalls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += function.namespace == "narrowmm" and arguments[3:] == ("moe",)
        return function(*arguments, **options or {})


def moe_calls(model):
    with LayerCalls() as calls:
        model(prompt(model.device))
    return calls.count


def choices(count=24):
    ids = torch.rand(count, 8).argsort(1)[:, :2]
    return ids, torch.rand(count, 2).bfloat16()


def gated_forward(experts, x, ids, weights):
    """What transformers' own implementations compute."""
    inner = experts._apply_gate(torch.einsum("th,tkih->tki", x, experts.gate_up_proj[ids]))
    rows = torch.einsum("tki,tkhi->tkh", inner, experts.down_proj[ids])
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, ids)
    return (rows * weights[..., None]).sum(1)


def replace_forward(experts, forward, **methods):
    """Makes the module one of a new class on transformers' experts interface."""
    kind = type(type(experts).__name__, (torch.nn.Module,), {"forward": forward, **methods})
    experts.__class__ = use_experts_implementation(kind)
    experts.config._experts_implementation = "eager"
