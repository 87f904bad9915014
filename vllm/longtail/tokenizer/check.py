"""The verdict on one model's tokenizer, reached as the engine would load it."""

import json
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.models import BPE

from vllm.longtail.checkpoint.folder import CONFIG, MODEL_CONFIG, PIPELINE, Folder, Json
from vllm.longtail.checkpoint.locate import require_folder
from vllm.longtail.checkpoint.report import (
    CheckpointError,
    Report,
    is_library_failure,
    summarize,
)
from vllm.tokenizers.registry import TokenizerRegistry, resolve_tokenizer_args

from .classes import class_name, read_classes
from .fingerprint import fingerprint
from .loaders import load_from, model_config_option


class Status(StrEnum):
    OK = "ok"
    REPAIRED = "repaired"
    BROKEN = "broken"


@dataclass(frozen=True)
class Verdict:
    model: str
    status: Status
    reason: str
    tokenizer_class: str | None = None
    report: Report = field(default_factory=Report)
    fingerprint: str | None = None

    def as_json(self) -> Json:
        return {
            "model": self.model,
            "status": self.status,
            "reason": self.reason,
            "tokenizer_class": self.tokenizer_class,
            **asdict(self.report),
        }


def preload() -> None:
    """Import what checks need, so that forked processes do not each do it."""
    with tempfile.TemporaryDirectory() as name:
        Tokenizer(BPE({"a": 0}, [])).save(f"{name}/{PIPELINE}")
        Path(name, CONFIG).write_text(json.dumps({"chat_template": "{{ 0 }}"}))
        for model_type in ("llama", "mistral", "qwen2", "qwen3", "gpt2"):
            Path(name, MODEL_CONFIG).write_text(json.dumps({"model_type": model_type}))
            check_model(name)


def check_model(
    model: str,
    *,
    trust_remote_code: bool = False,
    revision: str | None = None,
    known: Mapping[str, Verdict] | None = None,
) -> Verdict:
    """`known` has earlier verdicts by fingerprint; most fine-tunes share theirs."""
    path = Path(model)
    try:
        path = require_folder(model, revision)
        folder, key = Folder(path), None
        mode, _, _, options = resolve_tokenizer_args(
            str(path), tokenizer_mode=_mode(folder), trust_remote_code=trust_remote_code
        )
        if mode == "hf":
            options |= model_config_option(folder, trust_remote_code)
            key = fingerprint(path)
        if trust_remote_code and read_classes(folder).code_present:
            key = None
        if key and known and key in known:
            return replace(known[key], model=model)
        loader = TokenizerRegistry.load_tokenizer_cls(mode).from_pretrained
        tokenizer = load_from(folder, loader, str(path), (), options)
    except CheckpointError as error:
        where = error.path.relative_to(path)
        reason = f"{where}: {error.cause}" if where.name else error.cause
        return Verdict(model, Status.BROKEN, reason)
    except BaseException as error:
        if not is_library_failure(error):
            raise
        return Verdict(model, Status.BROKEN, summarize(error))
    return _verdict(model, class_name(tokenizer), folder.report, key)


def _mode(folder: Folder) -> str:
    """The engine's other modes for one architecture all load through transformers."""
    with suppress(CheckpointError):
        if folder.table(MODEL_CONFIG).get("architectures") == ["ErgoForCausalLM"]:
            return "ergo"
    return "auto"


def _verdict(model: str, name: str, report: Report, key: str | None) -> Verdict:
    if report.repairs:
        status, reason = Status.REPAIRED, "; ".join(map(str, report.repairs))
    elif report.reference:
        status, reason = Status.OK, f"{name} agrees with {report.reference}"
    else:
        status, reason = Status.OK, f"{name} loads; only the class defines its ids"
    # With no reference, the class may have read files that the key leaves out.
    return Verdict(
        model, status, reason, name, report, key if report.reference else None
    )
