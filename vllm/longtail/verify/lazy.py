"""fp32 weights that exist only while an operation uses them.

A model in fp32 is up to eight times the size of its checkpoint. With these, the
reference needs memory for a few matrices, and reads the rest from the mapped files.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_aten = torch.ops.aten
_COPIES = (_aten.alias, _aten.detach, _aten.clone)
# What loading does to weights, as when it joins a layer's experts.
_DEFERRED = (_aten.cat, _aten.stack, _aten.slice)


class LazyTensor(torch.Tensor):
    compute: Callable[[], torch.Tensor]
    rows: Sequence["LazyTensor"] = ()  # of a stack, so that one can be had alone
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, shape: Sequence[int], compute: Callable[[], torch.Tensor]
    ) -> "LazyTensor":
        tensor = cls._make_wrapper_subclass(cls, shape, dtype=torch.float32)
        tensor.compute = compute
        return tensor

    @classmethod
    def stack(cls, rows: Sequence["LazyTensor"]) -> "LazyTensor":
        shape = len(rows), *rows[0].shape
        tensor = cls(shape, lambda: torch.stack([row.compute() for row in rows]))
        tensor.rows = rows
        return tensor

    def transposed(self) -> "LazyTensor":
        return LazyTensor(self.shape[::-1], lambda: self.compute().T.contiguous())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def run(value_of: Callable[[LazyTensor], torch.Tensor]) -> Any:
            values, options = tree_map_only(cls, value_of, (args, kwargs or {}))
            return operation(*values, **options)

        if operation.overloadpacket in _COPIES:
            copy = cls(args[0].shape, args[0].compute)
            copy.rows = args[0].rows
            return copy
        if operation is _aten.select.int and args[0].rows and args[1] == 0:
            return args[0].rows[args[2]].compute()
        inputs = args[0] if args and isinstance(args[0], list) else args[:1]
        is_on_weights = all(isinstance(each, cls) for each in inputs)
        if is_on_weights and operation.overloadpacket in _DEFERRED:
            shape = run(lambda each: torch.empty(each.shape, device="meta")).shape
            return cls(shape, lambda: run(lambda each: each.compute()).contiguous())
        if is_on_weights and operation._schema.is_mutable:
            raise RuntimeError(f"the model's code changes its weights ({operation})")
        return run(lambda each: _recent(each.compute))


# A layer's experts are two tensors, which are indexed by turns.
@lru_cache(maxsize=2)
def _recent(compute: Callable[[], torch.Tensor]) -> torch.Tensor:
    return compute()
