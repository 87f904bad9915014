"""The modules of this checkout's vllm/longtail/hardware.

They are loaded by path. `import vllm` would find an installed vLLM, if any, before the
checkout's folder, and would import torch.
"""

import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType
from typing import TYPE_CHECKING

from tools.base.checkout import Checkout

__all__ = ["architectures", "kfd", "table"]

_PACKAGE = "longtail_hardware"


def _load(*modules: str) -> list[ModuleType]:
    spec = spec_from_file_location(
        _PACKAGE, Checkout().overlay / "hardware" / "__init__.py"
    )
    assert spec and spec.loader
    sys.modules[_PACKAGE] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_PACKAGE])
    return [import_module(f"{_PACKAGE}.{module}") for module in modules]


if TYPE_CHECKING:
    from vllm.longtail.hardware import architectures, kfd, table
else:
    architectures, kfd, table = _load("architectures", "kfd", "table")
