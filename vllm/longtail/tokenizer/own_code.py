"""Checkpoints that bring a tokenizer class of their own."""

from dataclasses import replace

import msgspec
from tokenizers import Tokenizer

from vllm.longtail.checkpoint.folder import CONFIG, MODEL_CONFIG, PIPELINE, Folder
from vllm.longtail.checkpoint.report import CheckpointError, Kind, quote

from .classes import Classes, usual_class_name
from .definition import define
from .repair import Load, Repaired, UnrepairableError, adopt_pipeline, load_as_defined
from .sources.word_lists import class_pipeline
from .verify import backend_of, pipeline_differences, splitting_of

_TRUST_HINT = "If you trust the checkpoint's code, pass --trust-remote-code."


def load_by_own_code(folder: Folder, classes: Classes, load: Load) -> Repaired:
    definition = define(folder, classes, by_own_code=True)
    try:
        return _held_to_pipeline(load_as_defined(definition, load))
    except UnrepairableError as error:
        if PIPELINE not in folder:
            raise
        # Code written for another release of transformers often no longer runs.
        name = quote(classes.code or classes.name)
        detail = f"{name} is unusable ({error.symptom}), so used {PIPELINE}"
    folder.report.repair(Kind.CLASS, CONFIG, detail)
    classes = replace(classes, named=None, unknown=True)
    definition = define(folder, classes, by_own_code=False)
    return load_as_defined(definition, load, skip_original=True)


def load_without_code(folder: Folder, classes: Classes, load: Load) -> Repaired:
    is_known = classes.named or usual_class_name(folder.table(MODEL_CONFIG))
    if PIPELINE not in folder and not is_known:
        cause = f"its class is in the checkpoint's code, {quote(classes.code)}."
        raise folder.error(CONFIG, f"{cause} {_TRUST_HINT}")
    detail = f"{quote(classes.code)} was not run, as --trust-remote-code is off"
    folder.report.warn(CONFIG, detail)
    try:
        return load_as_defined(define(folder, classes, by_own_code=False), load)
    except CheckpointError as error:
        raise CheckpointError(error.path, f"{error.cause} {_TRUST_HINT}") from None


def _held_to_pipeline(repaired: Repaired) -> Repaired:
    """Code may split text as it likes, but not by inheriting a class's rebuilding."""
    tokenizer, folder = repaired.tokenizer, repaired.definition.folder
    backend = backend_of(tokenizer)
    if not backend or PIPELINE not in folder:
        return repaired
    classes = replace(repaired.definition.classes, named=None, usual=None)
    try:
        definition = define(Folder(folder.path), classes, by_own_code=False)
        difference = next(pipeline_differences(tokenizer, definition), None)
    except CheckpointError:
        return repaired
    if difference is None:
        return repaired

    parent = next(
        c for c in type(tokenizer).__mro__ if c.__module__.startswith("transformers.")
    )
    inherited = class_pipeline(parent, definition.settings, {})
    if inherited and splitting_of(backend) == splitting_of(
        Tokenizer.from_buffer(msgspec.json.encode(inherited))
    ):
        adopt_pipeline(tokenizer, definition)
        if not any(pipeline_differences(tokenizer, definition)):
            folder.report.repairs.append(difference)
            return repaired
    folder.report.warn(difference.file, difference.detail)
    return repaired
