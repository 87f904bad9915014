"""Write a copy of a model that needs no repair."""

import copy
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from vllm.longtail.check.engine import Engine
from vllm.longtail.check.failures import CannotTellError, RefusedError, judged
from vllm.longtail.check.files import UNTIED, Checkpoint, read_checkpoint
from vllm.longtail.check.verdict import Cause, Findings, Status
from vllm.longtail.checkpoint.adapter_folder import Update, merge_repair, updates_from
from vllm.longtail.checkpoint.config_hooks import end_of_turn_repairs
from vllm.longtail.checkpoint.folder import (
    CONFIG,
    GENERATION_CONFIG,
    MODEL_CONFIG,
    Folder,
    Json,
)
from vllm.longtail.checkpoint.heads import embedding_and_head
from vllm.longtail.checkpoint.loader_hooks import renaming_of
from vllm.longtail.checkpoint.model_config import text_model_configs
from vllm.longtail.checkpoint.names import Renaming
from vllm.longtail.checkpoint.report import CheckpointError, Repair, Report
from vllm.longtail.checkpoint.trained_head import trained_head_name
from vllm.longtail.checkpoint.view import make_view
from vllm.longtail.checkpoint.weight_files import WeightFiles
from vllm.longtail.tokenizer.copying import check_output, copy_model, creating
from vllm.longtail.tokenizer.fingerprint import is_tokenizer_file
from vllm.longtail.tokenizer.fix import fixed_files
from vllm.tokenizers import cached_tokenizer_from_config

from . import weights


@dataclass
class _EngineRepairs:
    """Those that take the engine's config, tokenizer or model to find."""

    renaming: Renaming = field(default_factory=Renaming)
    has_stored_head: bool = False  # under a tied config
    code_lacks_head: bool = False
    generation: Json = field(default_factory=dict)
    end_of_turn: list[Repair] = field(default_factory=list)
    # Why the engine did not get to the end.
    failure: str | None = None


def write_fixed_model(engine: Engine, output: Path, *, link: bool = False) -> Report:
    """Create `output` whole or not at all."""
    check_output(Path(engine.args.model), output)
    checkpoint = read_checkpoint(engine.args, Findings())
    store, files, adapter = checkpoint.store, checkpoint.files, checkpoint.adapter
    check_output(store.path, output)
    if files is None:
        raise CheckpointError(store.path, "has no weights yet. Download them first.")
    found = _ask(engine, checkpoint)
    with judged(Cause.TENSORS):
        updates = updates_from(adapter, files.tensors) if adapter else {}
    source = store.download(files.selection.files)

    with tempfile.TemporaryDirectory(prefix="vllm-fix-") as scratch:
        if adapter and CONFIG in adapter.files:
            source = _with_tokenizer_of(Folder(adapter.path), source, Path(scratch))
        folder = Folder(source)
        report = folder.report
        _repair_configs(folder, found, files, updates)
        changes = dict(fixed_files(folder, bool(engine.args.trust_remote_code)))
        rewrites = bool(found.renaming or updates or files.stored_twice)
        if rewrites:
            changes |= dict.fromkeys(weights.replaced_files(files))
        else:
            changes |= weights.missing_index(files, report)
        with creating(output) as target:
            copy_model(folder, changes, target, link=link)
            if rewrites:
                weights.rewrite(files, found.renaming, updates, target)

    # Files that the copy leaves out are in the report already.
    repairs = [each for each in files.repairs if each not in files.selection.repairs]
    repairs += found.renaming.repairs + (
        [merge_repair(adapter.name)] if adapter else []
    )
    for each in repairs:
        report.repair(each.kind, each.file, each.detail)
    if found.failure:
        report.warn(
            "weights",
            "their names and the output head are as they were, since the model could "
            f"not be built for the {engine.machine.title}. If another card runs it, "
            f"name that with --card. {found.failure}",
        )
    return report


def _ask(engine: Engine, checkpoint: Checkpoint) -> _EngineRepairs:
    found = _EngineRepairs()
    try:
        model_config = engine.model_config()
        with judged(Cause.TOKENIZER, checkpoint.store.path):
            tokenizer = cached_tokenizer_from_config(model_config)
            found.generation = model_config.try_get_generation_config()
            # transformers stops only at what the file lists.
            if found.generation.get("eos_token_id") is None:
                found.generation["eos_token_id"] = tokenizer.eos_token_id
            found.end_of_turn = end_of_turn_repairs(
                model_config, tokenizer, found.generation
            )
        if not checkpoint.tensors:
            raise CannotTellError("A pickle does not list its tensors.")
        config = engine.config()
        with engine.built(config, stage=0) as model:
            engine.load(model, config, checkpoint.tensors)
            found.renaming = renaming_of(model)
            found.code_lacks_head = trained_head_name(model) is not None
        found.has_stored_head = config.model_config.word_embeddings_untied_by_checkpoint
    except CannotTellError as error:
        found.failure = str(error)
    except RefusedError as error:
        if error.refusal.status is Status.BROKEN:
            raise
        found.failure = error.refusal.reason
    return found


def _with_tokenizer_of(adapter: Folder, base: Path, scratch: Path) -> Path:
    bases = dict.fromkeys(filter(is_tokenizer_file, Folder(base).names))
    own = {n: adapter.read_bytes(n) for n in filter(is_tokenizer_file, adapter.names)}
    return make_view(base, bases | own, scratch)


def _repair_configs(
    folder: Folder,
    found: _EngineRepairs,
    files: WeightFiles,
    updates: Mapping[str, Update],
) -> None:
    repairs = list(found.end_of_turn)
    if found.end_of_turn:
        stated = folder.table(GENERATION_CONFIG) or found.generation
        ends = {"eos_token_id": found.generation["eos_token_id"]}
        folder.replace(GENERATION_CONFIG, stated | ends)
    if found.has_stored_head and not _head_is_a_copy(files, updates):
        config = copy.deepcopy(folder.table(MODEL_CONFIG))
        for each in text_model_configs(config):
            each["tie_word_embeddings"] = False
        folder.replace(MODEL_CONFIG, config)
        repairs.append(UNTIED)
        if found.code_lacks_head:
            folder.report.warn(
                MODEL_CONFIG,
                "stock vLLM has no output head for this architecture, and cannot serve "
                "the trained one. transformers can",
            )
    for repair in repairs:
        folder.report.repair(repair.kind, repair.file, repair.detail)


def _head_is_a_copy(files: WeightFiles, updates: Mapping[str, Update]) -> bool:
    embedding, head = embedding_and_head(files.tensors)
    if not (embedding and head) or updates.keys() & {embedding, head}:
        return False
    stored = files.read(embedding)
    return torch.equal(stored, files.read(head).to(stored.dtype))
