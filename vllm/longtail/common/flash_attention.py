"""Keep upstream away from flash-attn and FlashInfer where the chips cannot run them.

Both stay importable, since a trainer in the same process or the vendor's torch may
need them. The wheel decides and not the card, because Ray assigns a card later.
"""

from importlib import import_module
from types import ModuleType
from typing import NoReturn

from vllm import envs
from vllm.longtail.hardware.table import installed_target

_TARGET = installed_target()
# A constant, so that torch.compile can branch on it. On the CPU, upstream's own checks
# are enough.
IS_SUPPORTED = not (_TARGET and _TARGET.chips) or _TARGET.toolkit.has_flash_attention


def import_if_supported(name: str) -> ModuleType | None:
    """A module of either package, or None if it is absent or of no use here."""
    try:
        return import_module(name) if IS_SUPPORTED else None
    except ImportError:
        return None


def allows_flashinfer_sampler() -> bool:
    """Raises if the user has asked for that sampler where it cannot run."""
    # Upstream ignores the variable on HIP.
    if IS_SUPPORTED or (_TARGET and _TARGET.toolkit.is_hip):
        return True
    if envs.is_set("VLLM_USE_FLASHINFER_SAMPLER"):
        raise RuntimeError(
            "VLLM_USE_FLASHINFER_SAMPLER is set, but FlashInfer needs compute "
            "capability 7.5 or newer. Unset it."
        )
    return False


def refuse(*args: object, **kwargs: object) -> NoReturn:
    """Takes the place of flash-attn's functions."""
    raise RuntimeError(
        "FlashAttention needs compute capability 8.0 or newer, and is not part of this "
        "build. If --attention-backend or --mm-encoder-attn-backend selects it, "
        "remove that flag."
    )
