"""gpt-oss, whose experts are MXFP4 and whose other layers are unquantized."""

from dataclasses import replace
from typing import Any

import torch

from vllm.longtail.quant import formats
from vllm.longtail.quant.configs.base import WeightOnlyConfig
from vllm.longtail.quant.formats import Scheme
from vllm.longtail.quant.moe import WeightOnlyMoEMethod
from vllm.longtail.quant.parameters import Loader, Placeholder
from vllm.longtail.quant.shard import Shard
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.utils.math_utils import round_up

_GROUP_SIZE = 32


class GptOssMoEMethod(WeightOnlyMoEMethod):
    """The model's own loader cuts the tensors, in whole groups, before ours sees them.
    The last rank's part may be short, and the rest of it stays zero."""

    weight_dtype = "gpt_oss_mxfp4"  # which that loader asks for

    def maybe_roundup_sizes(
        self, hidden_size: int, part: int, act_dtype: torch.dtype, parallel: Any
    ) -> tuple[int, int]:
        whole_groups = round_up(part, _GROUP_SIZE)
        return super().maybe_roundup_sizes(
            hidden_size, whole_groups, act_dtype, parallel
        )

    def _placeholders(
        self, shard: Shard, loader: Loader, experts: int
    ) -> dict[str, Placeholder]:
        found = super()._placeholders(shard, loader, experts)
        return {name: replace(each, loader=loader) for name, each in found.items()}


class WeightOnlyGptOssConfig(WeightOnlyConfig, GptOssMxfp4Config):
    moe_method = GptOssMoEMethod

    def scheme_of(self, layer: Any, name: str) -> Scheme | None:
        is_experts = isinstance(layer, RoutedExperts)
        return Scheme(formats.MXFP4, 4, _GROUP_SIZE) if is_experts else None
