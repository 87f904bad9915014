"""Check many models, each in a process of its own."""

import argparse
import gc
import importlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from vllm.longtail.common.isolation import Limits, Stopped, run_isolated

from .engine import Engine
from .failures import CannotTellError, RefusedError, judged
from .files import judge_stored_head, read_checkpoint
from .inputs import check_inputs, inputs_key
from .layers import check_layers
from .machine import Machine
from .verdict import Cause, Findings, Refusal, Status

# Well above what the largest tokenizer, or a model of 100,000 tensors, needs.
_MEMORY_PER_MODEL = 4 * 2**30
# Never a checkpoint's own code.
_SHARED_LIBRARIES = ("vllm.", "transformers.", "torch.")


@dataclass
class _Result:
    findings: Findings = field(default_factory=Findings)
    # The parts that hold for other models too, by what they rest on.
    reusable: dict[str, Findings] = field(default_factory=dict)
    imported: list[str] = field(default_factory=list)


def check_models(
    models: Sequence[str],
    args: argparse.Namespace,
    machine: Machine,
    jobs: int,
    seconds: float,
) -> Iterator[tuple[str, Findings]]:
    """As they finish. `args` are those of `vllm serve`.

    Each process inherits the findings and the imports of those before it, and most
    fine-tunes share their base's tokenizer and shapes.
    """
    torch.set_num_threads(1)
    engine, known = Engine(args, machine), dict[str, Findings]()
    engine.configure_logging()

    def check(model: str) -> _Result:
        before, result = set(sys.modules), _Result()
        try:
            _check(engine.for_model(model), known, result)
        except RefusedError as error:
            result.findings.refusal = error.refusal
        except CannotTellError as error:
            result.findings.unchecked.append(f"what follows its config: {error}")
        result.imported = [
            name
            for name in list(sys.modules)
            if name not in before and name.startswith(_SHARED_LIBRARIES)
        ]
        return result

    limits = Limits(seconds, _MEMORY_PER_MODEL)
    for done, (index, result) in enumerate(
        run_isolated(check, models, jobs, limits), 1
    ):
        if isinstance(result, Stopped):
            refusal = Refusal(Status.BROKEN, Cause.STOPPED, result.reason)
            result = _Result(Findings(refusal))
        yield models[index], result.findings
        known |= result.reusable
        for name in result.imported if done + jobs <= len(models) else ():
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                importlib.import_module(name)
        gc.freeze()  # as run_isolated does with what was there before


def _check(engine: Engine, known: dict[str, Findings], result: _Result) -> None:
    findings = result.findings
    checkpoint = read_checkpoint(engine.args, findings)
    model = engine.model_config()
    findings.model = {
        "architecture": model.architecture,
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": model.quantization,
    }
    if model.word_embeddings_untied_by_checkpoint:
        judge_stored_head(checkpoint, findings)
    with judged(Cause.CONFIG, checkpoint.store.path):
        digest, generation = checkpoint.digest(), model.try_get_generation_config()

    with judged(Cause.TOKENIZER):
        key = inputs_key(model, generation, digest)
    if not (inputs := known.get(key or "")):
        inputs, is_covered = check_inputs(model, generation)
        if key and is_covered:
            result.reusable[key] = inputs
    findings.add(inputs)

    key = f"{digest} {model.max_model_len}"
    if not (layers := known.get(key)):
        layers = check_layers(engine, checkpoint.tensors)
        if engine.args.model not in str(layers):  # a message may name the folder
            result.reusable[key] = layers
    findings.add(layers)
