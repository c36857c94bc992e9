"""Shows PEFT the modules that narrowmm's have replaced.

PEFT finds its targets, and the sizes and names of an adapter's tensors, from modules' classes and
parameters. While it does, a likeness without values takes each converted module's place. So an
adapter is laid out exactly as on the stock model.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from narrowmm.transformers._modules import Experts, ModelLinear, stand_ins


@contextlib.contextmanager
def likenesses(model: nn.Module) -> Iterator[dict[str, nn.Module]]:
    """Gives them by name. Afterwards each module goes wherever its likeness has been moved."""
    ours = stand_ins(model)
    shown = {name: _likeness(name, module) for name, module in ours.items()}
    _exchange(model, {ours[name]: shown[name] for name in ours})
    try:
        yield shown
    finally:
        _exchange(model, {shown[name]: ours[name] for name in ours})


def replaced_weight(experts: Experts, name: str) -> Tensor:
    """Has the shape, type and device of that parameter of transformers' module, and no values."""
    form, up = experts.form, experts.layer._weight("up")
    count, width, hidden = up.shape
    shapes = {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}
    like = up.data.new_zeros((), dtype=form["dtype"])
    like = like.expand(count, *shapes.get(name, (width, hidden)))
    return like.mT if form["transposed"] else like


def _likeness(name: str, module: Experts | ModelLinear) -> nn.Module:
    likeness: Any
    if isinstance(module, Experts):
        likeness = nn.Module()
        likeness.is_transposed = module.form["is_transposed"]
        for key in module.form["parameters"]:
            like = replaced_weight(module, key)
            like = like if key.endswith("_proj") else like[:, 0]  # biases and scales
            likeness.register_parameter(key, nn.Parameter(like, requires_grad=False))
        likeness._modules.update({k: v for k, v in module.named_children() if k != "layer"})
    else:
        with torch.device("meta"):
            sizes = (module.in_features, module.out_features)
            likeness = Conv1D(*sizes[::-1]) if module._flipped else nn.Linear(*sizes)
        bias = None if module.bias is None else nn.Parameter(module.bias, requires_grad=False)
        likeness._parameters.update(weight=module.weight, bias=bias)
    likeness.__deepcopy__ = functools.partial(_refuse_copy, name)
    return likeness.train(module.training)


def _refuse_copy(name: str, memo: Any) -> NoReturn:
    raise ValueError(
        f"the adapter would copy {name}, which runs on narrowmm and whose weights are frozen; "
        "leave it out of modules_to_save and layer_replication"
    )


def _exchange(model: nn.Module, new: Mapping[nn.Module, nn.Module]) -> None:
    for holder in list(model.modules()):
        for name, child in holder._modules.items():
            if child is not None and child in new:
                holder._modules[name] = new[child]
