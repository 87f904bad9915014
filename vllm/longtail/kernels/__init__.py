"""Our compiled kernels, which appear as `torch.ops.longtail` once loaded."""

from functools import cache
from pathlib import Path

import torch

FAMILIES = ("volta", "gcn")
LIBRARY = Path(__file__).parent.with_name("_C.so")
# Only the cpu wheel has both families, each on the host executor.
_GCN_ON_HOST = LIBRARY.with_name("_C_gcn.so")


def is_loaded() -> bool:
    """Whether some build of the ops is registered. A process can hold only one."""
    return hasattr(torch.ops.longtail, "kernel_family")


def loaded_family() -> str | None:
    return _family() if is_loaded() else None


@cache
def _family() -> str:
    return torch.ops.longtail.kernel_family()


def library_path(family: str | None) -> Path:
    return _GCN_ON_HOST if family == "gcn" and _GCN_ON_HOST.exists() else LIBRARY


def load(family: str | None = None) -> None:
    """Register the wheel's ops, unless a build is loaded already.

    With no family, take the one that is loaded, or else the wheel's first.
    """
    if not is_loaded():
        torch.ops.load_library(library_path(family))
    if family not in (None, loaded_family()):
        raise ValueError(
            f"the {family} kernels were asked for, but this process has the "
            f"{loaded_family()} ones, and can hold only one family. Name the same one "
            "in --attention-backend, --mm-encoder-attn-backend, --linear-backend and "
            "--moe-backend, or leave those flags out."
        )
