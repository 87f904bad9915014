"""Try the loading guard on a shrunk architecture: whole, and without one tensor.

`python -m tests.guard.architectures [NAME ...]` does so for every one that vLLM serves.
"""

import collections
import random
import sys
import tempfile
from pathlib import Path

import transformers

from tests.guard import loads
from tests.support import harness
from tools.rehearsal.sweep.checkpoints import save_model

_OFF = {"additional_config": {"longtail": {"check_weights": False}}}


def verdicts(architecture):
    """The guard's messages on the whole checkpoint, and on one that lacks a tensor."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_model(architecture, folder)
        arguments = {"dtype": "bfloat16", "max_num_batched_tokens": 4096}
        if whole := loads.refusal(folder, **arguments):
            loads.refusal(folder, **arguments | _OFF)  # raises if upstream fails too
        with loads.editing(folder) as tensors:
            lost = random.Random(architecture).choice(sorted(tensors))
            del tensors[lost]
        return whole, lost, whole or loads.refusal(folder, **arguments)


def main(names):
    from vllm import ModelRegistry

    served = set(ModelRegistry.get_supported_archs()) & set(dir(transformers))
    counts = collections.Counter()
    for name in names or sorted(served):
        try:
            whole, lost, damaged = verdicts(name)
        except Exception as error:
            outcome, detail = "not tried", repr(error)[:160]
        else:
            outcome = "REFUSED" if whole else "right" if damaged else "UNNOTICED"
            detail = whole or lost
        counts[outcome] += 1
        print(f"* {name}: {outcome}: {detail}", flush=True)
    print("*", dict(counts))


if __name__ == "__main__":
    harness.prepare_cpu()
    main(sys.argv[1:])
