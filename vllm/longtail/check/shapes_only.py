"""Run a model's own code for building and loading, with no memory for its weights.

Large tensors are on the meta device. Small ones are real, since that code computes
with some: a map of experts, or a list of rates.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from vllm.longtail.checkpoint.headers import Entry

# The transformers backend probes a head with three hidden states.
_MOST_REAL_ELEMENTS = 1 << 16
_META = torch.device("meta")
_aten = torch.ops.aten
# A large tensor reads as zeros.
_READINGS = {
    _aten._local_scalar_dense.default: 0,
    _aten.item.default: 0,
    _aten.is_nonzero.default: False,
    _aten.equal.default: True,
    _aten.allclose.default: True,
}


@contextmanager
def shapes_only() -> Iterator[None]:
    with torch.no_grad(), _OnTheHost(), _LargeOnMeta():
        yield


class _Stored(torch.Tensor):
    """The guard passes over meta tensors, and has to account for these."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    is_meta = False


def stand_in(entry: Entry, value: int) -> torch.Tensor:
    """For a tensor of the checkpoint. A small one is filled with `value`."""
    if math.prod(entry.shape) > _MOST_REAL_ELEMENTS:
        return entry.on_meta().as_subclass(_Stored)
    return torch.full(entry.shape, value, dtype=entry.torch_dtype)


def _on_host(device: Any) -> Any:
    is_card = type(device) is int or str(device).startswith("cuda")
    return "cpu" if is_card else device


class _OnTheHost(TorchFunctionMode):
    """torch would start CUDA before a dispatch mode saw the call."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.cuda:
            return args[0]
        if kwargs and "device" in kwargs:
            kwargs = kwargs | {"device": _on_host(kwargs["device"])}
        elif function is torch.Tensor.to and isinstance(
            next(iter(args[1:]), None), int | str | torch.device
        ):
            args = args[0], _on_host(args[1]), *args[2:]
        return function(*args, **kwargs or {})


class _LargeOnMeta(TorchDispatchMode):
    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operation.is_view:
            return operation(*args, **kwargs)
        if any(map(_has_meta, args)):
            return _on_meta(operation, args, kwargs)
        if "device" in kwargs:  # it makes a tensor
            shaped = operation(*args, **kwargs | {"device": _META})
            if shaped.numel() > _MOST_REAL_ELEMENTS:
                return shaped
        return operation(*args, **kwargs)


def _has_meta(argument: object) -> bool:
    if isinstance(argument, list | tuple):
        return any(map(_has_meta, argument))
    return isinstance(argument, torch.Tensor) and argument.device == _META


def _on_meta(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if operation in _READINGS:
        return _READINGS[operation]
    if operation is _aten.copy_.default:
        if args[0].shape != args[1].shape:
            args[1].expand(args[0].shape)  # raises where the copy would
        return args[0]
    if operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags:
        return kwargs.get("out", args[0])
    args = tree_map_only(torch.Tensor, lambda tensor: tensor.to(_META), args)
    return operation(
        *args, **kwargs | ({"device": _META} if "device" in kwargs else {})
    )
