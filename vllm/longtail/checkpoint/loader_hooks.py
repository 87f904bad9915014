"""What upstream's loader calls as it reads a checkpoint's weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from .adapter_folder import ADAPTER_FIELD, Update, merge_repair, updates_from
from .findings import WeightsError
from .headers import Header
from .heads import embedding_and_head, is_tied
from .names import Renaming, find_renaming
from .places import places_of
from .report import Repair
from .selection import select
from .store import Repository, Store, find_store
from .trained_head import trained_head_name
from .weight_files import WeightFiles, Weights, examine

if TYPE_CHECKING:
    from vllm.config import LoadConfig, ModelConfig

# On the model, so that a reload from disk reads the files the same way.
_RENAMING = "_longtail_renaming"


def chosen_files(
    model: str, revision: str | None, load: LoadConfig
) -> tuple[str, list[str], bool, str] | None:
    """As upstream's `_prepare_weights`, or None to leave it to that."""
    from vllm.model_executor.model_loader.weight_utils import get_lock

    store = _store(model, revision, load)
    if store is None or (selection := select(store, load.load_format)) is None:
        return None
    if isinstance(store, Repository):
        if not (selection.left_out or selection.missing):
            return None
        with get_lock(model, load.download_dir):
            folder = store.download(selection.files)
    else:
        folder = store.path
    paths = [str(folder / file) for file in selection.files]
    is_safetensors = selection.layout.pattern.endswith(".safetensors")
    return str(folder), paths, is_safetensors, selection.layout.index


def weight_files(
    model: torch.nn.Module, model_config: ModelConfig, load: LoadConfig
) -> WeightFiles | None:
    """None where the model names its own files."""
    if getattr(model, "allow_patterns_overrides", None) is not None:
        return None
    store = _store(model_config.model, model_config.revision, load)
    return examine(store, load.load_format) if store else None


def _store(model: str, revision: str | None, load: LoadConfig) -> Store | None:
    return find_store(model, revision, load.download_dir, load.ignore_patterns)


def repaired_weights(
    weights: Weights,
    model: torch.nn.Module,
    model_config: ModelConfig,
    load: LoadConfig,
) -> Iterator[tuple[str, torch.Tensor]]:
    files = weight_files(model, model_config, load)
    tensors = files.tensors if files else {}
    updates = _adapter_updates(model_config, tensors, load)
    renaming = renaming_of(model)
    moved = {}
    if place := trained_head_name(model):
        moved[embedding_and_head(tensors)[1]] = place
    if files and not _is_on_meta(load):
        weights = files.each_once(weights)
    for name, tensor in weights:
        if update := updates.get(name):
            tensor = update(tensor)
        if new := moved.get(name) or (renaming(name) if renaming else name):
            yield new, tensor


def renaming_of(model: torch.nn.Module) -> Renaming:
    return vars(model).get(_RENAMING, Renaming())


def _is_on_meta(load: LoadConfig) -> bool:
    """As `vllm check` loads: from the headers, with no value read or fetched."""
    return load.device == "meta"


def _adapter_of(model_config: object) -> list[Any] | None:
    """Its name and revision. To read weights, a config need only name their folder."""
    return getattr(getattr(model_config, "hf_config", None), ADAPTER_FIELD, None)


def _adapter_updates(
    model_config: ModelConfig, tensors: Header, load: LoadConfig
) -> dict[str, Update]:
    if not (adapter := _adapter_of(model_config)):
        return {}
    name, revision = adapter
    if (store := _store(name, revision, load)) is None:
        raise WeightsError(f"The adapter {name} is no longer there.")
    return updates_from(store, tensors, on_meta=_is_on_meta(load))


def adopt_renaming(
    files: WeightFiles, model: torch.nn.Module, model_config: ModelConfig
) -> bool:
    """After the names as written have failed: whether there are others to try."""
    embedding = None
    if is_tied(model_config.hf_config):
        embedding, _ = embedding_and_head([n for n, _ in model.named_parameters()])
    renaming = find_renaming(files.tensors, places_of(model), embedding)
    if _quantizes_as_it_loads(model) and any(renaming(n) == n for n in files.tensors):
        return False  # a layer that has been quantized cannot be loaded again
    if renaming:
        vars(model)[_RENAMING] = renaming
    return bool(renaming)


def _quantizes_as_it_loads(model: torch.nn.Module) -> bool:
    methods = (vars(module).get("quant_method") for module in model.modules())
    return any(getattr(method, "uses_meta_device", False) for method in methods)


def weight_repairs(
    files: WeightFiles, model: torch.nn.Module, model_config: ModelConfig
) -> list[Repair]:
    repairs = files.repairs + renaming_of(model).repairs
    if adapter := _adapter_of(model_config):
        repairs.append(merge_repair(adapter[0]))
    return repairs
