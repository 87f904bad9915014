"""Apply every part of a LoRA adapter, or refuse it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from .adapter_folder import ADAPTER_FILES
from .findings import Finding, WeightsError, describe
from .headers import read_header, read_tensor
from .heads import ROUNDING
from .log import log_repairs
from .names import Places, find_renaming, without_nesting
from .places import places_of
from .store import Store

_UNAPPLIED = "Parts of the adapter that would not be applied"
_EMBEDDING = Finding(_UNAPPLIED, "They need --enable-lora-embedding-modules.")
_TOWER = Finding(
    _UNAPPLIED,
    "They are on a tower or its connector, and need --enable-tower-connector-lora. "
    "Where the model or the card lacks that, merge the adapter with PEFT.",
)
_UNTARGETED = Finding(_UNAPPLIED, "--lora-target-modules leaves them out. Add them.")
_NO_PLACE = Finding(
    _UNAPPLIED,
    "The adapter is for another model, or adapts layers that vLLM cannot. Serve the "
    "base that its adapter_config.json names, or merge it with PEFT.",
)
_MISFIT = Finding(
    "Parts of the adapter that lack a factor, or have another size than their layer",
    "The adapter is damaged, or is for another size of this model.",
)
_OTHER_MATRIX = Finding(
    "Matrices saved with the adapter that differ from the model's",
    "They were trained or resized, which an adapter cannot carry. Merge it with "
    "PEFT's merge_and_unload(), and serve the result.",
)


def account_for_adapter(
    manager: Any, adapter: Any, name: str, path: str | None
) -> None:
    """`manager` and `adapter` are upstream's LoRAModelManager and LoRAModel."""
    places = places_of(manager.model, for_adapter=True)
    # The names in `adapter` have been through the model's mapper once.
    strays = [f"{part}.weight" for part in _unplaced(manager, adapter)]
    renaming = find_renaming(strays, places)
    for stray in strays if renaming else ():
        new = places.mapper(renaming(stray) or stray) or stray
        old, new = (each.removesuffix(".weight") for each in (stray, new))
        if new not in adapter.loras:
            adapter.loras[new] = adapter.loras.pop(old)
            adapter.loras[new].module_name = new

    faults: dict[Finding, list[str]] = {_MISFIT: list(_misfits(manager, adapter))}
    for part in _unplaced(manager, adapter):
        up = adapter.loras[part].lora_b
        # A part that training never reached still has the zeros that it began with.
        if (up is None or up.any()) and (why := _why_unapplied(manager, places, part)):
            faults.setdefault(why, []).append(part)
    if path:
        faults[_OTHER_MATRIX] = list(_other_matrices(manager.model, Path(path)))
    if findings := [fault.about(parts) for fault, parts in faults.items() if parts]:
        opening = f"The adapter {name} does not match the model, which would ignore it."
        raise WeightsError(describe(opening, findings))
    if len(_unplaced(manager, adapter)) < len(strays):
        log_repairs(path or name, renaming.repairs)


def _placed(manager: Any, adapter: Any) -> Iterator[tuple[Any, Any, bool]]:
    """Each layer with a part that it takes, and whether that is for all of it."""
    for name, layer in manager.modules.items():
        for piece in (name, *manager.packed_modules.get(name, ())):
            if part := manager._get_lora_layer_weights(adapter, piece):
                yield layer, part, piece == name


def _unplaced(manager: Any, adapter: Any) -> list[str]:
    placed = {id(part) for _, part, _ in _placed(manager, adapter)}
    # Fused experts take their parts under several names.
    experts = tuple(
        f"{each}."
        for name in manager.modules
        if name.endswith(".experts")
        for each in (
            name,
            name.removeprefix("model."),
            *manager._get_text_lora_names(name),
        )
    )
    return [
        name
        for name, part in adapter.loras.items()
        if id(part) not in placed and not f"{name}.".startswith(experts)
    ]


def _why_unapplied(manager: Any, places: Places, part: str) -> Finding | None:
    if part.rpartition(".")[2] in manager.disabled_embedding_modules:
        return _EMBEDDING
    if places.is_absent(part):
        return None
    if manager.supports_mm:
        mapping = manager.mm_mapping
        if part.startswith((*mapping.tower_model, *mapping.connector)):
            return _TOWER
    is_there = part.rpartition(".")[0] in places.paths
    return _UNTARGETED if is_there and manager.lora_config.target_modules else _NO_PLACE


def _misfits(manager: Any, adapter: Any) -> Iterator[str]:
    """Upstream copies a smaller factor into a corner of its buffer."""
    halves = {
        n for n, p in adapter.loras.items() if p.lora_a is None or p.lora_b is None
    }
    yield from halves
    for layer, part, is_whole in () if halves else _placed(manager, adapter):
        base = getattr(layer, "base_layer", None)
        if isinstance(base, LinearBase):
            # The size of fused attention counts its repeated KV heads.
            is_sized = is_whole and not isinstance(base, QKVParallelLinear)
            if part.lora_a.shape[-1] != base.input_size or (
                is_sized and len(part.lora_b) != base.output_size
            ):
                yield part.module_name


def _other_matrices(model: torch.nn.Module, folder: Path) -> Iterator[str]:
    """PEFT saves an embedding or head that it adapts, and upstream skips that."""
    store = Store(str(folder), folder)
    if not (file := next(filter(store.has, ADAPTER_FILES), None)):
        return
    tables = {
        without_nesting(f"{name}.weight"): module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, VocabParallelEmbedding) and hasattr(module, "weight")
    }
    for name in read_header(store, file) or ():
        if name.endswith(".base_layer.weight") and (
            table := tables.get(without_nesting(name))
        ):
            saved, shard = read_tensor(folder / file, name), table.shard_indices
            rows = saved[shard.org_vocab_start_index : shard.org_vocab_end_index]
            if saved.shape != (table.org_vocab_size, table.embedding_dim) or not all(
                torch.allclose(a.float(), b.float().cpu(), **ROUNDING)
                for a, b in zip(
                    rows.split(4096), table.weight[: len(rows)].split(4096), strict=True
                )
            ):
                yield name
