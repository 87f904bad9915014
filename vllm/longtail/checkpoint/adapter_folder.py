"""An adapter's folder that is given as the model: its base, with the adapter merged."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from .findings import Finding, WeightsError, describe
from .folder import ADAPTER_CONFIG, Folder
from .headers import PLAIN_FLOATS, DamagedError, Header, read_header, read_tensors
from .heads import embedding_and_head
from .names import unwrapped, without_nesting
from .report import Kind, Repair, quote
from .selection import DAMAGED, select
from .store import Store

# On the model's config, so that it reaches every process: the folder and its revision.
ADAPTER_FIELD = "merged_adapter"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

Update = Callable[[torch.Tensor], torch.Tensor]

_FACTORS = {
    ".lora_A.weight": ".lora_B.weight",
    ".lora_embedding_A": ".lora_embedding_B",
}
_UNMERGEABLE = Finding(
    "Parts of the adapter that cannot be merged into its base",
    "The base is quantized, shares this matrix or is another model. Serve the base "
    "with --enable-lora --lora-modules, or merge with PEFT's merge_and_unload().",
)


def base_of(store: Store) -> tuple[str, str | None] | None:
    """The base's name and revision, if the folder has an adapter and no model."""
    is_adapter = ADAPTER_CONFIG in store.files and any(map(store.has, ADAPTER_FILES))
    if not is_adapter or select(store):
        return None
    folder = Folder(store.path)
    config = folder.table(ADAPTER_CONFIG)
    base = config.get("base_model_name_or_path")
    if not isinstance(base, str) or not base or _is_missing_folder(base):
        raise folder.error(
            ADAPTER_CONFIG,
            f"names the base model {quote(base, 200)}, which is not on this machine. "
            "Correct base_model_name_or_path, or serve the base with --enable-lora "
            "--lora-modules.",
        )
    return base, config.get("revision")


def _is_missing_folder(name: str) -> bool:
    is_path = name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name
    return is_path and not Path(name).is_dir()


def adapter_header(store: Store) -> Header:
    file = next(filter(store.has, ADAPTER_FILES))
    with suppress(DamagedError):
        if header := read_header(store, file):
            return header
    opening = f"{store.name} cannot be loaded."
    raise WeightsError(describe(opening, [DAMAGED.about([file])]))


def merge_repair(adapter: str) -> Repair:
    detail = f"merged the adapter {quote(adapter, 200)} into this, its base"
    return Repair(Kind.WEIGHTS, ADAPTER_CONFIG, detail)


def updates_from(
    store: Store, base: Header, *, on_meta: bool = False
) -> dict[str, Update]:
    """What the adapter makes of each tensor of the base. All of it, or an error."""
    from vllm.lora.peft_helper import PEFTHelper

    settings = Folder(store.path).table(ADAPTER_CONFIG)
    lora = PEFTHelper.from_dict(settings)
    if unsupported := lora._validate_features():
        cause = f"{' '.join(unsupported)} Merge it with PEFT's merge_and_unload()."
        raise Folder(store.path).error(ADAPTER_CONFIG, cause)
    if on_meta:
        tensors = {name: each.on_meta() for name, each in adapter_header(store).items()}
    else:
        file = next(filter(store.has, ADAPTER_FILES))
        tensors = read_tensors(store.download([file]) / file)
    embedding, head = embedding_and_head(base)
    homes = {
        without_nesting(name): name
        for name, entry in base.items()
        if entry.dtype in PLAIN_FLOATS and (head or name != embedding)
    }
    updates: dict[str, Update] = {}
    left = set(tensors)
    for name, down in tensors.items():
        ending = next(filter(name.endswith, _FACTORS), "")
        module = name.removesuffix(ending)
        home = homes.get(without_nesting(f"{module}.weight"))
        if not ending or not home or module + _FACTORS[ending] not in tensors:
            continue
        up = tensors[module + _FACTORS[ending]]
        if "embedding" in ending or settings.get("fan_in_fan_out"):
            down, up = up.T, down.T
        # PEFT saves an embedding that it adapts, as it may have been trained too.
        saved = tensors.get(f"{module}.base_layer.weight")
        if base[home].shape == (len(up), down.shape[-1]):
            _, scale = lora.get_rank_and_scaling(unwrapped(module))
            updates[home] = partial(_merged, saved, scale * up.float(), down.float())
            left -= {name, module + _FACTORS[ending], f"{module}.base_layer.weight"}
    if left or not updates:
        opening = f"{store.name} cannot be served as a model."
        raise WeightsError(describe(opening, [_UNMERGEABLE.about(left)]))
    return updates


def _merged(
    saved: torch.Tensor | None, up: torch.Tensor, down: torch.Tensor, base: torch.Tensor
) -> torch.Tensor:
    """In fp32, as an update may be smaller than a step of the stored type."""
    weight = (base if saved is None else saved).float()
    return torch.addmm(weight, up.to(weight.device), down.to(weight.device))
