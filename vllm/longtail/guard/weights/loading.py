"""Stop start-up unless the checkpoint and the model account for each other."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.longtail.checkpoint.findings import Finding, WeightsError, describe, name_gaps
from vllm.longtail.checkpoint.loader_hooks import (
    adopt_renaming,
    weight_files,
    weight_repairs,
)
from vllm.longtail.checkpoint.log import log_repairs
from vllm.longtail.checkpoint.weight_files import MISSING, WeightFiles
from vllm.longtail.common.switches import flag_to_turn_off, is_on
from vllm.longtail.guard.weights.filling import slots_of
from vllm.longtail.guard.weights.ledger import Ledger
from vllm.longtail.guard.weights.leftovers import Leftovers, SharedHead
from vllm.longtail.guard.weights.updates import Updates
from vllm.longtail.guard.weights.watcher import is_plain, overflowing_peak
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

_UNFILLED = "Parameters that nothing filled"
_LOST = Finding(
    _UNFILLED,
    "The checkpoint is incomplete, or config.json describes another model (look at its "
    "architectures, its number of layers and its bias settings).",
)
_NOT_QUANTIZED = Finding(
    _UNFILLED,
    "The checkpoint is incomplete, or its quantization_config does not match it, as "
    "when a layer that was left unquantized is not listed there.",
)
_NO_HEAD = Finding(
    _UNFILLED,
    'The checkpoint has no output head. If it is the embedding, set "tie_word_'
    'embeddings": true in config.json. If this is an embedding model, use --runner '
    "pooling.",
)
_NO_TOWER = Finding(
    _UNFILLED,
    "The checkpoint was saved without its tower. Serve its text alone with "
    "--language-model-only, or copy the tower's tensors from the base model.",
)
_NO_PLACE = Finding(
    "The model's loader failed at this checkpoint tensor",
    "config.json describes another model than these weights. Look at its "
    "architectures, its sizes and its quantization_config.",
)
# What loaders raise for a name or a shape that they do not expect.
_MISMATCHES = (ValueError, KeyError, AttributeError, AssertionError)
_QUOTED_CHARACTERS = 300


def load_accounted(
    loader: BaseModelLoader,
    model: torch.nn.Module,
    vllm_config: VllmConfig,
    model_config: ModelConfig,
) -> None:
    """Load under the names as written, and failing that under repaired ones.

    Only the model's own code knows every name that it takes. In this order a sound
    checkpoint is never renamed, and a renaming has to fill every parameter.
    """
    if not hasattr(model, "load_weights"):  # a bare module, which its loader fills
        loader.load_weights(model, model_config)
        return

    def load() -> None:
        with _accounted_for(model, vllm_config, model_config):
            loader.load_weights(model, model_config)

    def files_read() -> WeightFiles | None:
        return weight_files(model, model_config, loader.load_config)

    def needs_other_names() -> bool:
        try:
            load()
        except _MISMATCHES:
            if (files := files_read()) and adopt_renaming(files, model, model_config):
                return True
            raise
        return False

    try:
        if needs_other_names():
            load()
    except WeightsError as error:
        if (files := files_read()) and files.selection.missing:
            raise files.refusal(MISSING.about(files.selection.missing)) from error
        raise
    if files := files_read():
        log_repairs(model_config.model, weight_repairs(files, model, model_config))


@contextmanager
def _accounted_for(
    model: torch.nn.Module, vllm_config: VllmConfig, model_config: ModelConfig
) -> Iterator[None]:
    checks = is_on(vllm_config, "check_weights")
    if _is_draft(vllm_config, model_config) or not (
        checks or is_on(vllm_config, "check_updates")
    ):
        yield
        return
    ledger = Ledger(model, _leftovers(model, vllm_config, model_config))
    ledger.watch()
    try:
        yield
    except Exception as error:
        if checks:
            _explain(error, ledger, model, vllm_config, model_config)
        raise
    ledger.drop_removed()
    if vllm_config.load_config.load_format == "dummy" and not ledger.calls:
        return
    if checks:
        _refuse_faults(ledger, model, vllm_config, model_config)
    ledger.accept_as_loaded()


def guard_updates(
    model: torch.nn.Module, vllm_config: VllmConfig, model_config: ModelConfig
) -> None:
    """Runs once the weights are in their final form."""
    if (ledger := Ledger.of(model)) is None:
        return
    if not is_on(vllm_config, "check_updates"):
        ledger.close()
        return
    ledger.note_ties()
    ledger.probe()
    ledger.leftovers.head = _shared_head(model, model_config)
    Updates.attach(model, ledger, is_on(vllm_config, "check_weights"))


def _is_draft(vllm_config: VllmConfig, model_config: ModelConfig) -> bool:
    """Drafts borrow the target's layers. The target checks each token of theirs."""
    speculation = vllm_config.speculative_config
    return model_config.runner_type == "draft" or (
        speculation is not None
        and model_config is speculation.draft_model_config
        and model_config is not speculation.target_model_config
    )


def _leftovers(
    model: Any, vllm_config: VllmConfig, model_config: ModelConfig
) -> Leftovers:
    ignored = {
        pattern
        for module in model.modules()
        if hasattr(type(module), "_keys_to_ignore_on_load_unexpected")
        for pattern in module._keys_to_ignore_on_load_unexpected or ()
    }
    # Some tensors are for the first rank alone, and every rank is shown all of them.
    is_first_rank = get_tensor_model_parallel_rank() == 0
    parallel = vllm_config.parallel_config
    # Experts may be dealt out over the replicas too, and unevenly.
    slots = {} if parallel.data_parallel_rank else slots_of(model)
    return Leftovers(
        _shared_head(model, model_config),
        ignored,
        is_first_rank,
        matrices=frozenset(name for name, slot in slots.items() if slot.is_matrix),
        ranks=parallel.tensor_parallel_size
        * parallel.prefill_context_parallel_size
        * parallel.data_parallel_size,
    )


def _shared_head(model: torch.nn.Module, model_config: ModelConfig) -> SharedHead:
    if model_config.runner_type != "generate" or not get_pp_group().is_last_rank:
        return SharedHead()
    tables = [m for m in model.modules() if isinstance(m, VocabParallelEmbedding)]
    heads = [table for table in tables if isinstance(table, ParallelLMHead)]
    embeddings = [table for table in tables if table not in heads]
    shared = {id(p) for embedding in embeddings for p in embedding.parameters()}
    is_tied = any(id(p) in shared for head in heads for p in head.parameters())
    if heads and not is_tied:
        return SharedHead()
    shapes = frozenset((e.org_vocab_size, e.embedding_dim) for e in embeddings)
    return SharedHead(shapes, is_tied)


def _refuse_faults(
    ledger: Ledger,
    model: torch.nn.Module,
    vllm_config: VllmConfig,
    model_config: ModelConfig,
) -> None:
    if ledger.calls:
        findings = ledger.leftovers.findings()
        if gaps := ledger.unfilled():
            findings.append(_cause_of(gaps, model, model_config).about(name_gaps(gaps)))
    else:  # this loader restores a state dict, and has checked its names itself
        findings = []
        ledger.peaks = {
            name: peak
            for name, tensor in model.named_parameters()
            if is_plain(tensor) and tensor.dtype == torch.float16 and tensor.numel()
            if (peak := overflowing_peak(tensor, tensor)) is not None
        }
    if findings := findings + ledger.overflows():
        way_out = f"To start regardless: {flag_to_turn_off('check_weights')}"
        raise WeightsError(describe(_opening(model, model_config), findings, way_out))


def _cause_of(
    gaps: dict[str, list[str]], model: torch.nn.Module, model_config: ModelConfig
) -> Finding:
    towers = tuple(f"{name}." for name in getattr(model, "_tower_model_names", ()))
    if towers and all(name.startswith(towers) for name in gaps):
        return _NO_TOWER
    if all(name.endswith("lm_head.weight") for name in gaps):
        return _NO_HEAD
    return _NOT_QUANTIZED if model_config.quantization else _LOST


def _explain(
    error: Exception,
    ledger: Ledger,
    model: torch.nn.Module,
    vllm_config: VllmConfig,
    model_config: ModelConfig,
) -> None:
    """Raise a clearer error than the loader's, where we have one."""
    if not isinstance(error, _MISMATCHES) or isinstance(error, WeightsError):
        return
    if ledger.failed_at:
        quoted = f"{type(error).__name__}: {error}"[:_QUOTED_CHARACTERS]
        finding = _NO_PLACE.about([ledger.failed_at])
        message = describe(_opening(model, model_config), [finding], quoted)
        raise WeightsError(message) from error
    if ledger.has_returned:  # the error is from upstream's own, narrower check
        ledger.drop_removed()
        _refuse_faults(ledger, model, vllm_config, model_config)


def _opening(model: torch.nn.Module, model_config: ModelConfig) -> str:
    return (
        f"The weights of {model_config.model} do not match its model, "
        f"{type(model).__name__}, which would answer wrongly."
    )
