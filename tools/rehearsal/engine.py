"""On a mocked machine: start the engine on a family's checkpoint and try features."""

import tempfile
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tools.rehearsal import events, features
from tools.rehearsal.checkpoints import write_checkpoint
from tools.rehearsal.families import Family
from tools.rehearsal.mock import interpreter
from tools.rehearsal.reference import Reference
from vllm import LLM


def new_checkpoint(family: Family) -> Path:
    folder = Path(tempfile.mkdtemp()) / "model"
    write_checkpoint(family, folder)
    return folder


def start(family: Family, arguments: Mapping[str, Any]) -> features.Engine:
    checkpoint = new_checkpoint(family)
    with interpreter.starting_up():
        llm = LLM(str(checkpoint), disable_log_stats=False, **arguments)
    config = llm.llm_engine.vllm_config
    events.note("dtype", str(config.model_config.dtype).removeprefix("torch."))
    events.note("compilation", config.compilation_config.mode.name)
    return features.Engine(llm, family, checkpoint, Reference(family, checkpoint))


def try_features(
    family: Family, arguments: Mapping[str, Any], names: Sequence[str]
) -> dict[str, str]:
    """Return a traceback for each of the named features that failed."""
    engine = start(family, arguments)
    failures = {}
    for name in names:
        try:
            getattr(features, name)(engine)
        except Exception:
            failures[name] = traceback.format_exc()
    return failures
