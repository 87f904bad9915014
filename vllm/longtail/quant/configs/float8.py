"""Checkpoints whose quant_method is fp8."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from vllm.longtail.quant import formats
from vllm.longtail.quant.backends import refusal
from vllm.longtail.quant.configs.base import OTHER, WeightOnlyConfig
from vllm.longtail.quant.formats import Scheme
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper

Weights = Iterable[tuple[str, torch.Tensor]]


class WeightOnlyFp8Config(WeightOnlyConfig, Fp8Config):
    def scheme_of(self, layer: Any, name: str) -> Scheme | None:
        if isinstance(layer, ParallelLMHead) or is_layer_skipped(
            name,
            self.ignored_layers,
            self.packed_modules_mapping,
            match_mode=self.ignored_layers_match_mode,
        ):
            return None
        if isinstance(layer, RoutedExperts) and self.store_dtype not in (None, "fp8"):
            raise refusal(name, f"they are stored as {self.store_dtype}. {OTHER}")
        if self.weight_block_size:
            rows, columns = self.weight_block_size
            return Scheme(formats.FLOAT8_BLOCKS, 8, columns, rows)
        ignored = ("input_scale",) if self.activation_scheme == "static" else ()
        return Scheme(formats.FLOAT8, 8, None, ignored=ignored)

    def get_checkpoint_weight_mapper(self) -> WeightsMapper:
        mapper = super().get_checkpoint_weight_mapper()
        if self.weight_block_size or not self.runs_on_our_kernels:
            return mapper
        # transformers keeps its names for blocks where there is one scale to a tensor.
        return mapper | WeightsMapper(
            weights_transforms=[_with_a_scale_for_each_projection],
            orig_to_new_suffix={
                "_scale_inv": "_scale",
                ".activation_scale": ".input_scale",
                "_proj_activation_scale": None,
            },
        )


def _with_a_scale_for_each_projection(
    weights: Weights,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Upstream halves whatever belongs to a stack of gate and up projections."""
    for name, tensor in weights:
        is_stacked = name.endswith(("gate_up_proj_scale", "gate_up_proj_scale_inv"))
        if is_stacked and tensor.numel() == len(tensor):
            tensor = tensor.reshape(-1, 1, 1).expand(-1, 2, 1)
        yield name, tensor
