"""A module that is quick to call."""

from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.modules import module as torch_module

_USUAL_CALL = Module.__call__


class DirectModule(Module):
    """Goes straight to forward() unless something watches the call, which saves microseconds."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or _is_watched(self.__dict__):
            return super().__call__(*args, **kwargs)
        return self.forward(*args, **kwargs)


def _is_watched(state: dict[str, Any]) -> Any:
    """True with any hook, after Module.compile(), and while torch.fx has replaced the call."""
    return (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or "_compiled_call_impl" in state
        or Module.__call__ is not _USUAL_CALL
    )
