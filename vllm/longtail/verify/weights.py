"""Read a checkpoint's tensors without the engine's loaders."""

from functools import partial

import torch

from vllm.longtail.checkpoint.adapter_folder import Update
from vllm.longtail.checkpoint.headers import read_tensors
from vllm.longtail.checkpoint.names import Places, find_renaming
from vllm.longtail.checkpoint.weight_files import WeightFiles

from .lazy import LazyTensor

Tensors = dict[str, torch.Tensor]


def read_weights(files: WeightFiles, updates: dict[str, Update]) -> Tensors:
    """As they are stored, mapped from the files, under an adapter's `updates`."""
    folder = files.store.download(files.selection.files)
    stored = (
        pair for file in files.headers for pair in read_tensors(folder / file).items()
    )
    tensors = dict(files.each_once(stored))
    return tensors | {
        name: LazyTensor(tensors[name].shape, partial(update, tensors[name]))
        for name, update in updates.items()
    }


def in_float32(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.float32 or not tensor.is_floating_point():
        return tensor
    return (
        LazyTensor(tensor.shape, tensor.float) if tensor.dim() > 1 else tensor.float()
    )


def named_for(model: torch.nn.Module, tensors: Tensors) -> Tensors:
    """Under the names that transformers' `model` has, where that fits more of them."""
    own = model.state_dict().keys()
    renaming = find_renaming(tensors, Places({*own, *dict(model.named_modules())}))
    renamed = {new: each for old, each in tensors.items() if (new := renaming(old))}
    return renamed if len(own & renamed.keys()) > len(own & tensors.keys()) else tensors
