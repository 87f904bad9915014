"""The packages in AMD's and Hygon's images that only vLLM imports.

Vendors build them for one release of their own vLLM and torch, and none is needed.
Upstream probes for them in too many files to patch, so they are marked as absent.
"""

import sys
from importlib.metadata import EntryPoint

ADD_ONS = (
    *("aiter", "conch", "deep_ep", "deep_gemm", "flash_mla", "flydsl", "lightop"),
    *("lmslim", "mori", "tilelang", "triton_kernels", "vllm_hcu"),
)
_hidden: set[str] = set()


def hide_add_ons() -> None:
    for package in ADD_ONS:
        # None is Python's own mark of an absent module. One that is loaded stays.
        if sys.modules.setdefault(package, None) is None:  # type: ignore[arg-type]
            _hidden.add(package)


def is_hidden_plugin(plugin: EntryPoint) -> bool:
    return any(plugin.module.partition(".")[0] == package for package in _hidden)
