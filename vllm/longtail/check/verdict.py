"""What a check finds. The enumerations' values are part of the report's format."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from vllm.longtail.checkpoint.folder import ENGINE_FILES
from vllm.longtail.checkpoint.report import Kind, Repair


class Status(StrEnum):
    OK = "ok"
    REPAIRED = "repaired"
    TOO_LARGE = "too large"
    UNSUPPORTED = "unsupported"
    BROKEN = "broken"


WILL_RUN = (Status.OK, Status.REPAIRED)


class Cause(StrEnum):
    PATH = "path"
    WEIGHT_FILES = "weight files"
    TENSORS = "tensors"
    CONFIG = "config"
    TOKENIZER = "tokenizer"
    PROCESSOR = "processor"
    ARCHITECTURE = "architecture"
    REMOTE_CODE = "remote code"
    FORMAT = "format"
    DTYPE = "dtype"
    ATTENTION = "attention"
    LENGTH = "length"
    PARALLELISM = "parallelism"
    CARD = "card"
    FLAGS = "flags"
    WEIGHTS_SIZE = "weights"
    KV_CACHE_SIZE = "KV cache"
    STOPPED = "stopped"


@dataclass(frozen=True)
class Refusal:
    status: Status
    cause: Cause
    reason: str


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """For the card with the least to spare."""

    cards: int
    weights_bytes: int
    working_bytes: int
    usable_bytes: int
    max_model_len: int
    # For one request of max_model_len. None if only the files' sizes are known.
    kv_cache_bytes: int | None
    # The longest request that fits, up to max_model_len.
    longest_request: int

    @property
    def fits(self) -> bool:
        return self.longest_request >= self.max_model_len

    def __str__(self) -> str:
        parts = [f"{_gib(self.weights_bytes)} of weights"]
        if self.kv_cache_bytes:
            cache = _gib(self.kv_cache_bytes)
            parts.append(f"{cache} of KV cache for {self.max_model_len:,} tokens")
        parts.append(f"{_gib(self.working_bytes)} to work in")
        each = f" on each of {self.cards}" if self.cards > 1 else ""
        return f"{' + '.join(parts)}, of {_gib(self.usable_bytes)}{each}"


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"


@dataclass
class Findings:
    """Of one part of the check, or of all that have run."""

    refusal: Refusal | None = None
    repairs: list[Repair] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # What could not be checked, and why.
    unchecked: list[str] = field(default_factory=list)
    # The engine's architecture, dtype and quantization.
    model: dict[str, str | None] = field(default_factory=dict)
    estimate: Estimate | None = None
    # Each is a list of flags to add.
    would_fit: list[list[str]] = field(default_factory=list)

    def add(self, other: "Findings") -> None:
        self.refusal = self.refusal or other.refusal
        self.repairs += [each for each in other.repairs if each not in self.repairs]
        self.notes += [each for each in other.notes if each not in self.notes]
        self.unchecked += other.unchecked
        self.model |= other.model
        self.estimate = self.estimate or other.estimate
        self.would_fit += other.would_fit

    def as_json(self, name: str) -> dict[str, Any]:
        status, cause, reason = self._verdict()
        return {
            "model": name,
            "status": status.value,
            "cause": cause and cause.value,
            "reason": reason,
            **dict.fromkeys(("architecture", "dtype", "quantization")),
            **self.model,
            "repairs": [asdict(each) for each in self.repairs],
            "notes": self.notes,
            "unchecked": self.unchecked,
            "estimate": self.estimate and asdict(self.estimate),
            "would_fit": self.would_fit,
        }

    def _verdict(self) -> tuple[Status, Cause | None, str]:
        if refusal := self.refusal:
            return refusal.status, refusal.cause, refusal.reason
        if self.repairs:
            reason = "; ".join(map(str, self.repairs))
            return Status.REPAIRED, _cause_of(self.repairs), reason
        if self.unchecked:
            return Status.OK, None, "no fault found, but not all could be checked"
        model = self.model
        stored = f", with {model['quantization']} weights" * bool(model["quantization"])
        return Status.OK, None, f"{model['architecture']} in {model['dtype']}{stored}"


def _cause_of(repairs: Sequence[Repair]) -> Cause:
    """That of the gravest."""
    if weights := [each for each in repairs if each.kind is Kind.WEIGHTS]:
        is_of_names = any(each.file == "weights" for each in weights)
        return Cause.TENSORS if is_of_names else Cause.WEIGHT_FILES
    if any(each.kind is Kind.CONFIG or each.file in ENGINE_FILES for each in repairs):
        return Cause.CONFIG
    return Cause.TOKENIZER
