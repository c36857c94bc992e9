"""The `weight` of a converted linear layer, for model code that reads it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Decoded(Tensor):
    """Has a shape, a type and a device for free, and decodes its values only when they are used.

    Those are a copy, so a write would be lost: it is refused, also through a view.
    """

    _decode: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, decode: Callable[[], Tensor], like: Tensor, device: Any) -> "Decoded":
        self: Any = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        self._decode = decode
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._decode())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable and isinstance(kwargs.get("out", args[0]), cls):
            raise ValueError(
                "the weight of a converted linear layer cannot be changed in place: change it "
                "before converting the model, or call the layer's load_weights"
            )
        if func.is_view and isinstance(source := args[0], cls):
            shape = torch.empty_strided(source.shape, source.stride(), device="meta")
            like = func(shape.to(source.dtype), *args[1:], **kwargs)
            if isinstance(like, Tensor):
                return cls(lambda: func(source._decode(), *args[1:], **kwargs), like, source.device)
        args, kwargs = tree_map_only(cls, lambda tensor: tensor._decode(), (args, kwargs))
        return func(*args, **kwargs)
