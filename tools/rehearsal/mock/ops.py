"""The wheel's custom ops: declared as the wheel declares them, and refused where it
refuses them. Upstream's are computed by op_models.py; ours run on the host executor."""

import sys
from functools import partial
from types import ModuleType
from typing import Any

import torch

from tools.rehearsal import events
from tools.rehearsal.machine import Wheel
from tools.rehearsal.mock import graphs, op_models
from tools.rehearsal.mock.memory import card_of, tensors_in
from tools.rehearsal.mock.runtime import replace
from tools.rehearsal.mock.tensors import op_handlers

# An op lasts only as long as its library.
_libraries: list[torch.library.Library] = []
# Upstream calls it to learn whether its own all-reduce is there.
_PROBED_ON_IMPORT = "_C_custom_ar::meta_size"
our_launching_ops: dict[str, Any] = {}


def _note(name: str, arguments: object) -> list[str]:
    dtypes = sorted({str(tensor.dtype) for tensor in tensors_in(arguments)})
    events.note("op", name, dtypes=dtypes)
    return dtypes


def _call_upstream(wheel: Wheel, name: str, *args: Any, **kwargs: Any) -> Any:
    dtypes = _note(name, (args, kwargs))
    for dtype, reason in wheel.unusable_ops.get(name, {}).items():
        if dtype == "*" or dtype in dtypes:
            # Noted too, because the engine may swallow the error.
            if name != _PROBED_ON_IMPORT:
                events.note("fault", reason)
            raise RuntimeError(reason)
    model = op_models.find(name)
    if not wheel.signatures[name].rstrip().endswith("()"):
        return model(*args, **kwargs)
    return graphs.launch(partial(model, *args, **kwargs))


def _call_ours(op: Any, *args: Any, **kwargs: Any) -> None:
    name = op._qualified_op_name
    _note(name, (args, kwargs))
    if any(card_of(tensor) is None for tensor in tensors_in((args, kwargs))):
        raise RuntimeError(f"{name} was given a host tensor")
    graphs.launch(partial(op, *args, **kwargs))


def _route_python_ops() -> None:
    """Ops written in Python are registered for CUDA, where no host tensor is sent."""
    register = torch.library.Library.impl

    def register_and_route(
        library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any
    ) -> None:
        register(library, op_name, fn, dispatch_key, **options)
        if library.ns.startswith(("vllm", "longtail")) and dispatch_key in (
            "CUDA",
            "CompositeExplicitAutograd",
        ):
            name = op_name.rpartition("::")[2]
            if "." not in name:
                op_handlers[f"{library.ns}::{name}"] = fn

    replace(torch.library.Library, impl=register_and_route)


def install(wheel: Wheel) -> None:
    for extension in wheel.extensions:
        sys.modules[f"vllm.{extension}"] = ModuleType(f"vllm.{extension}")
    for name, signature in wheel.signatures.items():
        _libraries.append(torch.library.Library(name.partition("::")[0], "FRAGMENT"))
        _libraries[-1].define(name + signature)
    route_upstreams(wheel)
    _route_python_ops()


def route_upstreams(wheel: Wheel) -> None:
    for name in wheel.signatures:
        op_handlers[name] = partial(_call_upstream, wheel, name)


def route_our_kernels() -> None:
    """Call this once our library, as built for the host executor, is loaded."""
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, op = name.partition("::")
        if namespace == "longtail" and name not in op_handlers:
            packet = getattr(torch.ops.longtail, op)
            # An op with a result only describes the library, and launches nothing.
            if not packet.default._schema.returns:
                op_handlers[name] = partial(_call_ours, packet)
                our_launching_ops[name] = packet
