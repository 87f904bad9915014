"""Save a checkpoint's tensors again: each once, under the name that the model takes."""

import fnmatch
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tqdm import tqdm

from vllm.longtail.checkpoint.adapter_folder import Update
from vllm.longtail.checkpoint.headers import read_tensors
from vllm.longtail.checkpoint.names import Renaming
from vllm.longtail.checkpoint.report import CheckpointError, Kind, Report
from vllm.longtail.checkpoint.selection import PICKLES, SAFETENSORS
from vllm.longtail.checkpoint.view import Changes
from vllm.longtail.checkpoint.weight_files import WeightFiles
from vllm.longtail.tokenizer.copying import require_space
from vllm.longtail.tokenizer.rewrite import as_json

# One is held in memory at a time.
_SHARD_BYTES = 2 * 10**9
_WHOLE = "model.safetensors"
_FOUND_WITHOUT_INDEX = {_WHOLE, "pytorch_model.bin"}


def replaced_files(files: WeightFiles) -> list[str]:
    """Those that `rewrite` outdates, with the same weights in another format."""
    others = (
        name
        for pattern in ("pytorch_model*.bin", "model*.safetensors", "*.index.json")
        for name in fnmatch.filter(files.store.files, pattern)
    )
    return [*files.selection.files, *others]


def missing_index(files: WeightFiles, report: Report) -> Changes:
    """transformers finds shards only through an index that is right."""
    selection = files.selection
    if selection.layout not in (SAFETENSORS, PICKLES) or not files.tensors:
        return {}
    if selection.index:
        if not selection.missing:
            return {}
    elif _FOUND_WITHOUT_INDEX.intersection(selection.files):
        return {}
    homes = {name: file for file, each in files.headers.items() for name in each or ()}
    report.repair(Kind.WEIGHTS, selection.layout.index, "wrote it for the files here")
    size = sum(entry.nbytes for entry in files.tensors.values())
    return {selection.layout.index: _index(homes, size)}


def _index(homes: Mapping[str, str], size: int) -> bytes:
    return as_json({"metadata": {"total_size": size}, "weight_map": homes})


def rewrite(
    files: WeightFiles, renaming: Renaming, updates: Mapping[str, Update], target: Path
) -> None:
    size = sum(each.nbytes for name, each in files.tensors.items() if renaming(name))
    require_space(size, target)
    shards: dict[Path, list[str]] = {}
    with tqdm(desc="Writing", total=size, unit="B", unit_scale=True, delay=1) as bar:
        for shard in _in_shards(_repaired(files, renaming, updates)):
            path = target / f".shard-{len(shards)}"
            _save(shard, path)
            shards[path] = list(shard)
            bar.update(sum(tensor.nbytes for tensor in shard.values()))
    homes: dict[str, str] = {}
    for number, (path, names) in enumerate(shards.items(), 1):
        numbered = f"model-{number:05}-of-{len(shards):05}.safetensors"
        path.rename(target / (numbered if len(shards) > 1 else _WHOLE))
        homes |= dict.fromkeys(names, numbered)
    if len(shards) > 1:
        (target / SAFETENSORS.index).write_bytes(_index(homes, size))


def _repaired(
    files: WeightFiles, renaming: Renaming, updates: Mapping[str, Update]
) -> Iterator[tuple[str, torch.Tensor]]:
    folder = files.store.download(files.selection.files)
    stored = (
        pair for file in files.headers for pair in read_tensors(folder / file).items()
    )
    for name, tensor in files.each_once(stored):
        if update := updates.get(name):
            tensor = update(tensor).to(tensor.dtype)
        if new := renaming(name):
            # A pickle's tensors may share their memory, which safetensors refuses.
            yield new, tensor.detach().clone(memory_format=torch.contiguous_format)


def _in_shards(
    tensors: Iterator[tuple[str, torch.Tensor]],
) -> Iterator[dict[str, torch.Tensor]]:
    """Each is emptied when the next is asked for."""
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard


def _save(shard: dict[str, torch.Tensor], path: Path) -> None:
    # The library makes a file that only its owner can read.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(shard, path, {"format": "pt"})
    except SafetensorError as error:
        raise CheckpointError(path.parents[2], f"cannot be written: {error}") from None
    path.chmod(mode)
