"""Which parameters a checkpoint must fill, and how much of each has been filled."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from vllm.longtail.guard.weights.watcher import Write, is_plain
from vllm.model_executor.layers.linear import LinearBase, StackedColumnParallelLinear
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

# Quantization methods make room for these, whether or not a checkpoint has them.
_OPTIONAL = re.compile(r"(w13_|w2_)?(input_\w+|weight_shape|\w*g_idx\w*)")
_EXPERT_MATRIX = re.compile(r"w(13|2)_(q?weight|weight_packed)")
_MATRIX = re.compile(r"q?weight|weight_packed")
_EXPERT_BIASES = ("w13_bias", "w2_bias")
_PROBED_BYTES = 8


@dataclass(frozen=True)
class Slot:
    """A parameter by module and name, since reloading replaces the tensor itself."""

    module: Any
    name: str

    @property
    def tensor(self) -> torch.Tensor | None:
        return self.module._parameters.get(self.name)

    @property
    def is_required(self) -> bool:
        tensor, method = self.tensor, vars(self.module).get("quant_method")
        if tensor is None or not is_plain(tensor):
            return False
        if method is not None and self._is_optional_for(method):
            return False
        if not getattr(tensor, "weight_loader_numel", tensor.numel()):
            return False
        if getattr(method, "uses_meta_device", False):  # it computes its own scales
            return tensor.is_meta or self.name.endswith("bias")
        return True

    @property
    def is_matrix(self) -> bool:
        """Whether it is the weight of a linear layer or of experts."""
        if isinstance(self.module, LinearBase):
            return bool(_MATRIX.fullmatch(self.name))
        return bool(_EXPERT_MATRIX.fullmatch(self.name))

    def _is_optional_for(self, method: object) -> bool:
        if self.name in _EXPERT_BIASES and _holds_experts(self.module):
            return not self.module.moe_config.has_bias  # GPTQ may bring its own
        if self.name.endswith("zero_point") and "Quark" in type(method).__name__:
            return True  # it has one even when symmetric
        return isinstance(method, BaseKVCacheMethod) or bool(
            _OPTIONAL.fullmatch(self.name)
        )

    @property
    def holder(self) -> torch.Tensor | None:
        """Where its values are now, which may be under another name once repacked."""
        tensors = [self.tensor, *self.module._parameters.values()]
        real = [t for t in tensors if t is not None and is_plain(t) and t.numel()]
        if real and real[0] is self.tensor:
            return real[0]
        return max(real, key=lambda tensor: tensor.nbytes, default=None)

    @property
    def first_bytes(self) -> torch.Tensor | None:
        """A view that any filling of the parameter changes."""
        if (holder := self.holder) is None or holder.is_meta:
            return None
        count = min(holder.numel(), max(1, _PROBED_BYTES // holder.itemsize))
        return holder.data.as_strided((count,), (1,)).view(torch.uint8)


def slots_of(model: torch.nn.Module) -> dict[str, Slot]:
    """By name. A tied parameter is there under each of its names."""
    return {
        f"{prefix}.{name}".removeprefix("."): Slot(module, name)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, parameter in module._parameters.items()
        if parameter is not None
    }


def first_names(slots: dict[str, Slot]) -> dict[str, str]:
    """For each name, the first under which the same parameter is found."""
    first: dict[int, str] = {}
    return {
        name: name if slot.tensor is None else first.setdefault(id(slot.tensor), name)
        for name, slot in slots.items()
    }


def forget_shards(slot: Slot) -> None:
    if isinstance(slot.module, StackedColumnParallelLinear):
        slot.module.loaded_shard_ids.clear()


@dataclass
class Filling:
    """What one parameter has received.

    It is judged by parts (a fused layer's shards, an expert's matrices) and not by
    bytes, because many layers are padded.
    """

    slot: Slot
    is_begun: bool = False
    _shards: set[str | int] = field(default_factory=set)
    # By expert: the size of each piece written, by where it starts.
    _pieces: dict[int, dict[int, int]] = field(default_factory=dict)
    _expert_count: int = 0
    _expert_size: int = 0

    def add(self, tensor: torch.Tensor, writes: Iterable[Write]) -> None:
        """`tensor` is the one that was in the slot when `writes` were made."""
        self.is_begun = True
        module = self.slot.module
        if isinstance(module, StackedColumnParallelLinear):
            self._shards |= module.loaded_shard_ids.get(self.slot.name, set())
        elif _is_stack_of_experts(module, tensor):
            self._expert_count = len(tensor)
            self._expert_size = tensor.nbytes // len(tensor)
            step = tensor.stride(0) * tensor.itemsize
            for write in writes:
                experts = range(write.start // step, (write.end - 1) // step + 1)
                for expert in experts:
                    pieces = self._pieces.setdefault(expert, {})
                    start, size = write.start % step, write.size // len(experts)
                    pieces[start] = max(size, pieces.get(start, 0))

    def missing_parts(self) -> list[str]:
        module = self.slot.module
        if self._shards:
            return [
                f"shard {shard}"
                for shard in module.shard_ids
                if shard not in self._shards and module._get_shard_size_mapping(shard)
            ]
        return self._missing_experts() if self._pieces else []

    def _missing_experts(self) -> list[str]:
        module = self.slot.module
        sizes = [
            sum(self._pieces.get(expert, {}).values())
            for expert in range(self._expert_count)
        ]
        is_padded = getattr(self.slot.tensor, "fill_on_reload", False)
        whole = self._expert_size
        if is_padded or not _EXPERT_MATRIX.fullmatch(self.slot.name):
            whole = min(whole, max(sizes))
        # One of gate_proj and up_proj is half of the parameter.
        short = {local: size for local, size in enumerate(sizes) if 2 * size <= whole}
        if not short:
            return []
        # A local slot that no expert maps to is unused, so it is not missing.
        return [
            f"{'half of ' if short[local] else ''}expert {expert}"
            for expert in range(module.moe_config.num_experts)
            if (local := module._map_global_expert_id_to_local_expert_id(expert))
            in short
        ]


def _holds_experts(module: Any) -> bool:
    # Some quantization methods import the loaders, which import this.
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    return isinstance(module, RoutedExperts)


def _is_stack_of_experts(module: Any, tensor: torch.Tensor) -> bool:
    return (
        _holds_experts(module)
        and tensor.dim() > 0
        and len(tensor) >= module.moe_config.num_local_experts
        and tensor.stride(0) == max(tensor.stride()) > 0
    )
