"""Hygon's W4A8: int4 experts and int8 linear layers, with a scale for each output.

Upstream has no class for it. Its configs often list no layers, so the headers decide.
"""

from typing import Any

from vllm.longtail.quant import formats
from vllm.longtail.quant.configs.base import WeightOnlyConfig
from vllm.longtail.quant.configs.stored_matrices import ReadsHeaders
from vllm.longtail.quant.formats import Scheme
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.compressed_tensors.utils import (
    should_ignore_layer,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead


class SlimQuantConfig(WeightOnlyConfig, ReadsHeaders):
    def __init__(self, unquantized: list[str]) -> None:
        super().__init__()
        self.unquantized = unquantized

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SlimQuantConfig":
        return cls(config.get("ignore") or config.get("modules_to_not_convert") or [])

    @classmethod
    def get_name(cls) -> str:
        return "slimquant_w4a8"

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def beyond_upstream(self) -> str:
        return self.get_name()

    def method_for_other(self, layer: Any, name: str) -> None:
        return None

    def linear_schemes(self, layer: Any, name: str) -> dict[str, Scheme | None]:
        if name in self.stored:
            return super().linear_schemes(layer, name)
        return self.schemes_by_part(layer, name)

    def scheme_of(self, layer: Any, name: str) -> Scheme | None:
        if isinstance(layer, RoutedExperts):
            down = layer.ckpt_down_proj_name
            names = [f"{name}.{down}", f"{name}.0.{down}"]
            scheme = Scheme(formats.SLIMQUANT, 4, None)
        else:
            names, scheme = [name], Scheme(formats.INT8, 8, None)
        for each in self.stored.keys() & names:
            return scheme if self.stored[each].is_quantized else None
        is_listed = should_ignore_layer(names[-1], ignore=self.unquantized)
        return None if is_listed or isinstance(layer, ParallelLMHead) else scheme
