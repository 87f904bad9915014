"""Drop the few lines of upstream's log that are known to mean nothing in this fork.

`import vllm` installs the filters, so nothing here may import torch or the platform.
"""

import logging
import sys


def _is_search_of_absent_torchcodec(record: logging.LogRecord) -> bool:
    """Looking for a submodule of an absent package raises, and upstream logs the
    error in every process. A torchcodec that is there but broken is still told."""
    error = record.args[-1] if isinstance(record.args, tuple) and record.args else None
    return isinstance(error, ModuleNotFoundError) and error.name == "torchcodec"


def _is_weight_cast_to_float16(record: logging.LogRecord) -> bool:
    """On a card without bf16 that is every weight of most checkpoints, and hundreds
    of warnings bury the one line that explains them."""
    cast = record.args[-2:] if isinstance(record.args, tuple) else ()
    return [str(dtype) for dtype in cast] == ["torch.bfloat16", "torch.float16"]


def _is_import_that_hip_wheels_do_without(record: logging.LogRecord) -> bool:
    """They hold neither extension, and ask torch where amdsmi is absent."""
    needless = ("amdsmi", "vllm._C", "vllm._rocm_C")
    return record.msg in [f"Failed to import from {name} with %r" for name in needless]


def _is_plugin_that_we_hide(record: logging.LogRecord) -> bool:
    """Such as the one in Hygon's images, which rewrites their own release of vLLM."""
    error = record.exc_info[1] if record.exc_info else None
    if not isinstance(error, ModuleNotFoundError):
        return False
    package = str(error.name).partition(".")[0]
    return package in sys.modules and sys.modules[package] is None


_NOISE_BY_LOGGER = {
    "vllm.plugins": _is_plugin_that_we_hide,
    "vllm.platforms.rocm": _is_import_that_hip_wheels_do_without,
    "vllm.utils.import_utils": _is_search_of_absent_torchcodec,
    "vllm.model_executor.models.utils": _is_weight_cast_to_float16,
}


def _is_worth_logging(record: logging.LogRecord) -> bool:
    return not _NOISE_BY_LOGGER[record.name](record)


def install_filters() -> None:
    for name in _NOISE_BY_LOGGER:
        logging.getLogger(name).addFilter(_is_worth_logging)
