"""The caches that engines keep from one test, and one run, to the next."""

import hashlib
import shutil
import time
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from tools.base.cache import cache_dir, link
from tools.base.checkout import Checkout

_KEPT_SECONDS = 24 * 3600
_SOURCES = (
    *("upstream.toml", "patches/**/*", "vllm/longtail/**/*", "csrc/ops/**/*"),
    "tools/rehearsal/**/*",
)


def source_digest(checkout: Checkout) -> str:
    """Changes with anything that could change a compiled graph or a model's traits."""
    digest = hashlib.sha256()
    for path in sorted(p for each in _SOURCES for p in checkout.root.glob(each)):
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(f"{path.relative_to(checkout.root)}\0".encode())
            digest.update(path.read_bytes())
    for name in ("torch", "transformers", "triton", "vllm"):
        digest.update(str([each.version for each in distributions(name=name)]).encode())
    return digest.hexdigest()[:16]


@cache
def _current_folder() -> Path:
    """That of today's sources. Those that have not been used for a day are deleted."""
    folder = cache_dir() / "engines" / source_digest(Checkout())
    folder.mkdir(parents=True, exist_ok=True)
    folder.touch()
    for other in folder.parent.iterdir():
        if other.stat().st_mtime < time.time() - _KEPT_SECONDS:
            shutil.rmtree(other, ignore_errors=True)
    return folder


def cache_variables(machine: str, scratch: Path) -> dict[str, str]:
    """The variables that send an engine on the named machine to its caches.

    The keys of inductor and of the model registry overlook our ops, patches and mocks,
    so both start afresh when a source changes. vLLM's cache of whole compiled models
    stays in `scratch`, since a hit there would skip the tracing that is under test.
    """
    kept = _current_folder() / machine
    (kept / "modelinfos").mkdir(parents=True, exist_ok=True)
    link(scratch / "vllm" / "modelinfos", kept / "modelinfos")
    return {
        "HF_MODULES_CACHE": str(scratch / "modules"),
        "VLLM_CACHE_ROOT": str(scratch / "vllm"),
        "VLLM_CONFIG_ROOT": str(scratch / "vllm"),
        "TORCHINDUCTOR_CACHE_DIR": str(kept / "inductor"),
        # Keyed by a kernel's source, constants and target, so it is always safe.
        "TRITON_CACHE_DIR": str(cache_dir() / "triton"),
    }
