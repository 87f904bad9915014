"""AutoAWQ's checkpoints, and others in its layout."""

from typing import Any

from vllm.longtail.quant import formats
from vllm.longtail.quant.configs.base import WeightOnlyConfig, group_size
from vllm.longtail.quant.formats import Scheme
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead


class WeightOnlyAWQConfig(WeightOnlyConfig, AutoAWQConfig):
    def scheme_of(self, layer: Any, name: str) -> Scheme | None:
        if isinstance(layer, ParallelLMHead) and not self.lm_head_quantized:
            return None
        skipped, fused = self.modules_to_not_convert, self.packed_modules_mapping
        if is_layer_skipped(name, skipped, fused, match_mode="substring"):
            return None
        # Zero points are stored even when the config says that there are none.
        return Scheme(formats.AWQ, 4, group_size(self.group_size), is_symmetric=False)
