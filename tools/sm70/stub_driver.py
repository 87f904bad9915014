"""Load libraries against the toolkit's stub libcuda, and report the ops they register.

Ops cannot be unloaded and a bad library can crash, so this runs in a process of its
own, started by `load`.
"""

import ctypes
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tools.base.checkout import Checkout
from tools.sm70.toolkit import Toolkit

# On a user's machine the driver is the real one, and torch brings the rest.
_CUDA_LIBRARIES = (
    "stubs/libcuda.so",
    "libcudart.so.12",
    "libcublasLt.so.12",
    "libcublas.so.12",
)
_PLACEHOLDERS = {"int": 1, "SymInt": 1, "float": 1.0, "bool": False, "str": "auto"}
_KERNEL_KEYS = ("CUDA", "CPU", "CompositeExplicitAutograd", "CompositeImplicitAutograd")


@dataclass
class Loaded:
    failures: list[str] = field(default_factory=list)
    implemented: list[str] = field(default_factory=list)
    only_declared: list[str] = field(default_factory=list)
    # The error of each op that was called, or "" if it returned.
    errors: dict[str, str] = field(default_factory=dict)


def load(libraries: Sequence[Path], toolkit: Toolkit, calls: Iterable[str]) -> Loaded:
    """Load `libraries`, then give bfloat16 tensors to each op in `calls`."""
    request = {
        "cuda": [str(toolkit.library(name)) for name in _CUDA_LIBRARIES],
        "libraries": [str(path.absolute()) for path in libraries],
        "calls": list(calls),
    }
    result = subprocess.run(
        [sys.executable, "-m", "tools.sm70.stub_driver"],
        cwd=Checkout().root,
        input=json.dumps(request),
        capture_output=True,
        text=True,
    )
    if result.returncode:
        ending = f"loading ended with status {result.returncode}: {result.stderr}"
        return Loaded(failures=[ending.strip()])
    return Loaded(**json.loads(result.stdout.splitlines()[-1]))


def _load_here(cuda: list[str], libraries: list[str], calls: list[str]) -> Loaded:
    import torch

    for library in cuda:
        ctypes.CDLL(library)
    torch_ops = set(torch._C._dispatch_get_all_op_names())
    loaded = Loaded()
    for library in libraries:
        try:
            _open(Path(library))
        except (ImportError, OSError) as error:
            loaded.failures.append(f"{Path(library).name} does not load: {error}")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for op in sorted(set(torch._C._dispatch_get_all_op_names()) - torch_ops):
        implemented = any(has_kernel(op, key) for key in _KERNEL_KEYS)
        (loaded.implemented if implemented else loaded.only_declared).append(op)
    loaded.errors = {op: _error_of(op) for op in calls if op in loaded.implemented}
    return loaded


def _open(library: Path) -> None:
    # RTLD_NOW: a symbol that is missing must fail here, not at its first call.
    ctypes.CDLL(str(library), os.RTLD_NOW)
    name, _, suffix = library.name.partition(".")
    # A bare .so only registers ops. Any other is a Python module.
    if suffix != "so" and (
        spec := importlib.util.spec_from_file_location(name, library)
    ):
        importlib.util.module_from_spec(spec)


def _error_of(op: str) -> str:
    """Call `op`'s CUDA implementation, though the tensors are on the CPU."""
    import torch

    namespace, name = op.split("::")
    name, _, overload = name.partition(".")
    function = getattr(
        getattr(getattr(torch.ops, namespace), name), overload or "default"
    )
    arguments = {
        argument.name: _placeholder(str(argument.type))
        for argument in function._schema.arguments
    }
    cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    try:
        function.redispatch(cuda, **arguments)
    except RuntimeError as error:
        return str(error)
    return ""


def _placeholder(kind: str) -> Any:
    import torch

    if kind == "Tensor":
        return torch.zeros(1, dtype=torch.bfloat16)
    return [] if kind.startswith("List[") else _PLACEHOLDERS.get(kind)


if __name__ == "__main__":
    print(json.dumps(asdict(_load_here(**json.load(sys.stdin)))))
