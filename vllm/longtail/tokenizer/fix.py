"""Write a copy of a model whose tokenizer needs no repair, on any release."""

import json
from pathlib import Path

import msgspec
from transformers import AutoTokenizer

from vllm.longtail.checkpoint.adapter_folder import ADAPTER_FILES
from vllm.longtail.checkpoint.configs import repair_configs
from vllm.longtail.checkpoint.findings import WeightsError
from vllm.longtail.checkpoint.folder import (
    ADAPTER_CONFIG,
    CONFIG,
    PIPELINE,
    PREPROCESSOR_CONFIG,
    TEKKEN,
    Folder,
    Json,
)
from vllm.longtail.checkpoint.report import (
    Repair,
    Report,
    is_library_failure,
    summarize,
)
from vllm.longtail.checkpoint.store import Store
from vllm.longtail.checkpoint.view import Changes
from vllm.longtail.checkpoint.weight_files import examine

from .classes import TokenizerClass, frames_prompts_itself
from .copying import check_output, copy_model, creating
from .definition import Definition
from .load import load_repaired
from .loaders import bind, model_config_option
from .repair import Load, Repaired, load_changed
from .rewrite import as_json, rewritten_files
from .verify import backend_of, differences


def write_fixed_copy(
    model: Path, output: Path, *, trust_remote_code: bool, link: bool = False
) -> Report:
    """Create `output` whole or not at all."""
    check_output(model, output)
    folder = Folder(model)
    changes = fixed_files(folder, trust_remote_code)
    with creating(output) as copy:
        copy_model(folder, changes, copy, link=link)
    return folder.report


def fixed_files(folder: Folder, trust_remote_code: bool) -> Changes:
    """Every repair that needs no model built and no weights rewritten."""
    repairs, left_out = _beyond_the_tokenizer(folder)
    changes = {**_changes(folder, trust_remote_code), **dict.fromkeys(left_out)}
    for repair in repairs:
        folder.report.repair(repair.kind, repair.file, repair.detail)
    return changes


def _beyond_the_tokenizer(folder: Folder) -> tuple[list[Repair], list[str]]:
    """The repairs of configs and of the choice of files, and the files to leave out."""
    try:
        files = examine(Store(str(folder.path), folder.path))
    except WeightsError as error:
        files = None
        folder.report.warn(
            "weights", f"copied as they are. {' '.join(str(error).split())}"
        )
    repairs = repair_configs(folder, files.tensors if files else None)
    if files is None:
        return repairs, []
    # With its config, an adapter is whole, and other tools may want it.
    kept = ADAPTER_FILES if ADAPTER_CONFIG in folder else ()
    strays = [each for each in files.selection.repairs if each.file not in kept]
    return repairs + strays, [each.file for each in strays]


def _changes(folder: Folder, trust_remote_code: bool) -> Changes:
    if "params.json" in folder and CONFIG not in folder:
        # Mistral's own format, which vLLM gives to Mistral's own library.
        folder.table(TEKKEN)
        return dict(folder.resaved)
    options = {"trust_remote_code": trust_remote_code, "mistral_format": False}
    options |= model_config_option(folder, trust_remote_code)
    load = bind(AutoTokenizer.from_pretrained, str(folder.path), (), options)
    repaired = load_repaired(folder, load, trust_remote_code=trust_remote_code)
    return _portable_changes(repaired, load)


def _portable_changes(repaired: Repaired, load: Load) -> Changes:
    """The files that stock transformers loads as the definition, with no help."""
    definition = repaired.definition
    symptom = ""
    for cls in _classes_to_try(definition):
        changes = _for_old_releases(rewritten_files(definition, cls), repaired)
        try:
            tokenizer = load_changed(definition.folder, changes, load)
            found = [] if definition.by_own_code else differences(tokenizer, definition)
        except BaseException as error:
            if not is_library_failure(error):
                raise
            symptom = summarize(error)
            continue
        if not found:
            return changes
        symptom = found[0].detail
    raise definition.folder.error(
        definition.source.file,
        f"has no form that stock transformers loads correctly ({symptom}). "
        "Serve the model with this build of vLLM.",
    )


def _classes_to_try(definition: Definition) -> list[TokenizerClass | None]:
    source = definition.source
    if not source.pipeline or frames_prompts_itself(source.cls):
        return [source.cls]
    # Only the generic class is the same in all releases, but a processor may
    # call the methods of its own.
    is_multimodal = PREPROCESSOR_CONFIG in definition.folder
    return [source.cls, None] if is_multimodal and source.cls else [None]


def _for_old_releases(changes: Changes, repaired: Repaired) -> Changes:
    files = dict(changes)
    config: Json = json.loads(files[CONFIG] or b"{}")
    backend = backend_of(repaired.tokenizer)
    if backend and repaired.definition.source.file == TEKKEN:
        files[PIPELINE] = backend.to_str().encode()
    # Defaults that belong to a class, or that differ between releases.
    for key in ("padding_side", "model_input_names", "clean_up_tokenization_spaces"):
        config[key] = getattr(repaired.tokenizer, key)
    pipeline = msgspec.json.decode(files.get(PIPELINE) or b"{}")
    if "merges" in (pipeline.get("model") or {}):
        # transformers 4 would take out the space before punctuation.
        config["clean_up_tokenization_spaces"] = False
        files[PIPELINE] = _with_merges_as_text(files[PIPELINE] or b"")
    files[CONFIG] = as_json(config)
    return files


def _with_merges_as_text(content: bytes) -> bytes:
    """`tokenizers` before 0.20 cannot read a merge that is written as a pair."""
    pipeline = msgspec.json.decode(content)
    merges = [
        merge if isinstance(merge, str) else " ".join(merge)
        for merge in pipeline["model"]["merges"]
    ]
    if all(merge.count(" ") == 1 for merge in merges):
        pipeline["model"]["merges"] = merges
    return msgspec.json.encode(pipeline)
