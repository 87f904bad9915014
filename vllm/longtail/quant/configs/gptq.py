"""AutoGPTQ's and GPTQModel's checkpoints."""

from collections.abc import Mapping
from typing import Any

from vllm.longtail.quant import formats
from vllm.longtail.quant.backends import refusal
from vllm.longtail.quant.configs.base import (
    OTHER,
    ExpertSchemes,
    Schemes,
    WeightOnlyConfig,
    group_size,
    schemes_by_projection,
)
from vllm.longtail.quant.configs.stored_matrices import ReadsHeaders
from vllm.longtail.quant.formats import Scheme
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.utils import gptq_utils
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper
from vllm.scalar_type import scalar_types

Fields = Mapping[str, Any]


class WeightOnlyGPTQConfig(WeightOnlyConfig, ReadsHeaders, AutoGPTQConfig):
    TYPE_MAP = AutoGPTQConfig.TYPE_MAP | {
        (4, False): scalar_types.uint4,
        (8, False): scalar_types.uint8,
    }
    stated: dict[str, Any]
    rules: dict[str, Any]
    has_activation_order: bool

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "WeightOnlyGPTQConfig":
        rules = {k: v or {} for k, v in (config.get("dynamic") or {}).items()}
        # Upstream refuses activation order.
        unordered = {"desc_act": False}
        plain_rules = {pattern: rule | unordered for pattern, rule in rules.items()}
        self = super().from_config(config | unordered | {"dynamic": plain_rules})
        self.stated, self.rules = config, rules
        self.has_activation_order = any(map(_is_ordered, self._all_fields()))
        return self

    def _all_fields(self) -> list[Fields]:
        return [self.stated, *(self.stated | rule for rule in self.rules.values())]

    def needs_headers(self) -> bool:
        return bool(self.rules)

    def get_checkpoint_weight_mapper(self) -> WeightsMapper:
        if self.has_activation_order:
            return WeightsMapper()  # upstream's drops g_idx
        return super().get_checkpoint_weight_mapper()

    def beyond_upstream(self) -> str | None:
        if self.has_activation_order:
            return "GPTQ with desc_act"
        is_symmetric = all(fields["sym"] for fields in self._all_fields())
        return None if is_symmetric else "GPTQ with zero points"

    def linear_schemes(self, layer: Any, name: str) -> Schemes:
        fused = "." + name.rpartition(".")[2]
        listed = gptq_utils.flatten_list(self.modules_in_block_to_quantize)
        # GLM-4's checkpoints store it whole, though the model declares its parts.
        if name in self.stored or any(module.endswith(fused) for module in listed):
            return super().linear_schemes(layer, name)
        return self.schemes_by_part(layer, name)

    def expert_schemes(self, layer: RoutedExperts, name: str) -> ExpertSchemes:
        is_excluded = gptq_utils.match_dynamic_override(self.rules, name) is False
        listed = self.modules_in_block_to_quantize
        if is_excluded or not gptq_utils.is_moe_layer_gptq_quantized(name, listed):
            return None
        experts = None if self.rules else 1
        return schemes_by_projection(layer, name, self._scheme_by_rules, experts)

    def scheme_of(self, layer: Any, name: str) -> Scheme | None:
        if isinstance(layer, ParallelLMHead) and not self.lm_head_quantized:
            return None
        listed = self.modules_in_block_to_quantize
        if not gptq_utils.is_layer_gptq_quantized(name, listed):
            return None
        return self._scheme_by_rules(name)

    def _scheme_by_rules(self, name: str) -> Scheme | None:
        rule = gptq_utils.match_dynamic_override(self.rules, self.stored_name(name))
        if rule is False:
            return None
        fields = self.stated | (rule or {})
        if fields["bits"] not in (4, 8):
            raise refusal(
                name, f"a dynamic rule gives it {fields['bits']} bits. {OTHER}"
            )
        is_ordered = _is_ordered(fields)
        return Scheme(
            _format(fields),
            fields["bits"],
            group_size(fields["group_size"]),
            is_symmetric=fields["sym"],
            ignored=("g_idx",) * (self.has_activation_order and not is_ordered),
            is_ordered=is_ordered,
        )


def _is_ordered(fields: Fields) -> bool:
    """Static groups are formed before the inputs are reordered."""
    has_groups = fields["group_size"] != -1 and not fields.get("static_groups")
    return bool(fields.get("desc_act")) and has_groups


def _format(fields: Fields) -> formats.Format:
    version = fields.get("checkpoint_format") or fields.get("format") or "gptq"
    if version.lower() == "gptq_v2":
        return formats.GPTQ_V2
    writer = str((fields.get("meta") or {}).get("quantizer"))
    return formats.GPTQ_V1 if "gptqmodel" in writer else formats.AUTOGPTQ
