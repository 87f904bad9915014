"""Turn what the engine raises into a verdict, by where in the engine it arose."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from vllm.longtail.checkpoint.findings import WeightsError
from vllm.longtail.checkpoint.report import CheckpointError, is_library_failure

from .verdict import Cause, Refusal, Status

_LONGEST_REASON = 1200
_FAULTS_OF_THE_FILES = (
    *(Cause.PATH, Cause.WEIGHT_FILES, Cause.TENSORS, Cause.CONFIG, Cause.TOKENIZER),
    Cause.PROCESSOR,
)
# What our stand-ins raise when the engine needs a card, another rank or real values.
_NEEDS_THE_REAL_THING = re.compile(
    r"\b[Mm]eta'? (tensor|device|kernel|backend)|device(='| )meta|_C(::|\.\w)"
    r"|\b_Absent[A-Z]|unallocated storage|'longtail' object"
    r"|NVIDIA driver|No (CUDA|HIP) GPUs|not compiled with CUDA|\bNVML"
)
# By "module:function". The innermost frame that matches decides.
_CAUSES = {
    r"dynamic_module|transformers_modules": Cause.REMOTE_CODE,
    r"longtail\.platform\.limits:": Cause.CARD,
    r"quant|kernels\.linear": Cause.FORMAT,
    r"dtype$": Cause.DTYPE,
    r"max_len$|guard\.rope:": Cause.LENGTH,
    r"parallel_config$|distributed\.utils:|config\.parallel:": Cause.PARALLELISM,
    r"attn_backend|\.attention\.|kv_cache": Cause.ATTENTION,
    r"models\.registry:|vllm\.(model_executor\.)?models\.": Cause.ARCHITECTURE,
    r"transformers_utils\.config:": Cause.CONFIG,
}
_CAUSES_IN_WORDS = {
    "trust_remote_code=True": Cause.REMOTE_CODE,
    "Transformers does not recognize this architecture": Cause.ARCHITECTURE,
}
# Upstream goes on with a list of all that it has, and transformers with advice.
_PADDING = re.compile(
    r" (Supported architectures: |Must be one of \[|This could be because).*"
)
# These say little without their place.
_TERSE_ERRORS = (
    AssertionError | AttributeError | LookupError | TypeError | ArithmeticError
)
_NEEDS_TRUST = "it needs its own code. If you trust that, pass --trust-remote-code."


class RefusedError(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class CannotTellError(Exception):
    """The fault is the check's, and the engine might go on."""


@contextmanager
def judged(
    cause: Cause, folder: Path | None = None, *, may_lack_packages: bool = False
) -> Iterator[None]:
    """Run a step of the engine's. `cause` is that of a failure that names no other."""
    try:
        yield
    except (RefusedError, CannotTellError):
        raise
    except BaseException as raised:
        if not is_library_failure(raised):
            raise
        error = _unwrapped(raised)
        reason = _reason(error, folder)
        if _NEEDS_THE_REAL_THING.search(str(error)) or (
            may_lack_packages and isinstance(error, ImportError)
        ):
            raise CannotTellError(reason) from raised
        cause = _cause(error, cause)
        if cause is Cause.REMOTE_CODE and "trust_remote_code=True" in reason:
            reason = _NEEDS_TRUST
        status = Status.BROKEN if cause in _FAULTS_OF_THE_FILES else Status.UNSUPPORTED
        raise RefusedError(Refusal(status, cause, reason)) from raised


def _unwrapped(error: BaseException) -> BaseException:
    """pydantic wraps what a config's own checks raise."""
    while isinstance(error, ValidationError):
        inner = error.errors()[0].get("ctx", {}).get("error")
        if not isinstance(inner, BaseException):
            break
        error = inner
    return error


def _cause(error: BaseException, default: Cause) -> Cause:
    if default in _FAULTS_OF_THE_FILES:
        return default
    if isinstance(error, CheckpointError):
        return Cause.CONFIG
    if isinstance(error, WeightsError):
        return Cause.WEIGHT_FILES
    for words, cause in _CAUSES_IN_WORDS.items():
        if words in str(error):
            return cause
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        place = f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}"
        for pattern, cause in _CAUSES.items():
            if re.search(pattern, place):
                return cause
    return default


def _reason(error: BaseException, folder: Path | None) -> str:
    """On one line, and without the model's name, which stands beside it."""
    text = str(error)
    if isinstance(error, CheckpointError):
        text = error.cause
        if folder and error.path != folder:
            is_inside = error.path.is_relative_to(folder)
            text = (
                f"{error.path.relative_to(folder) if is_inside else error.path}: {text}"
            )
    elif isinstance(error, WeightsError):
        text = text.partition("\n")[2] or text
        text = re.sub(r"(?<!:)\n    ", ", ", text).replace("\n  Likely", ". Likely")
    elif isinstance(error, _TERSE_ERRORS):
        last = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(last.filename).name}:{last.lineno}"
        text = f"{type(error).__name__} at {place}: {text or last.line}"
    text = _PADDING.sub("", " ".join(text.split())) or type(error).__name__
    return text if len(text) <= _LONGEST_REASON else f"{text[:_LONGEST_REASON]}…"
