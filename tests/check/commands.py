"""Run `vllm check`, and ask a real engine the same question."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.model_loading import loaded
from tests.checkpoint.engines import warnings_logged
from tests.support import harness


def on_cpu(*arguments):
    return harness.cpu().command(harness.vllm, *arguments)


def cold(*arguments):
    """A card can be assumed only in a process that has not imported the engine."""
    command = [Path(sys.executable).with_name("vllm"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def by_name(run):
    print(run.stderr)
    return {Path(each["model"]).name: each for each in json.loads(run.stdout)["models"]}


def engines_outcome(folder, **arguments):
    """Whether it "refuses", "repairs" or "loads", its error, and its weights' bytes."""
    from vllm.v1.engine.input_processor import InputProcessor

    as_served = {"dtype": "auto", "skip_tokenizer_init": False, "max_model_len": 4096}
    as_served |= {"max_num_batched_tokens": 4096}
    try:
        with (
            warnings_logged() as log,
            loaded(folder, **as_served | arguments) as (model, config),
        ):
            InputProcessor(config)
    except Exception as error:
        return "refuses", " ".join(str(error).split()), None
    size = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    is_repaired = any("Repaired" in line or "instead of tying" in line for line in log)
    return "repairs" if is_repaired else "loads", "", size


def engines_outcomes(folders, **arguments):
    return {folder.name: engines_outcome(folder, **arguments) for folder in folders}


OUTCOMES = {
    "ok": "loads",
    "repaired": "repairs",
    "unsupported": "refuses",
    "broken": "refuses",
}
