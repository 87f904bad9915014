"""Quantized mixture-of-experts layers on the grouped kernel."""

from typing import Any

import torch

from vllm.longtail.quant import formats, headroom, parameters
from vllm.longtail.quant.backends import refusal
from vllm.longtail.quant.experts import GroupedExperts
from vllm.longtail.quant.shard import Shard
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEQuantConfig,
)
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.utils import refill_derived, set_weight_attrs

# Upstream's prefixes for the gate and up projections, and for the down projection.
_UP, _DOWN = "w13_", "w2_"


class WeightOnlyMoEMethod(FusedMoEMethodBase):
    moe_kernel: Any

    def __init__(self, scheme: formats.Scheme, name: str, moe: FusedMoEConfig) -> None:
        super().__init__(moe)
        self.scheme, self.name = scheme, name
        if reason := GroupedExperts.unsupported_reason(moe, scheme.kernel_format):
            raise refusal(name, reason)

    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        part, whole = intermediate_size_per_partition, self.moe.intermediate_size
        name, scheme, fused = self.name, self.scheme, (part,) * self.moe.w13_num_shards
        self.shards = {
            _UP: Shard(name, scheme, fused, hidden_size, whole, hidden_size),
            _DOWN: Shard(name, scheme, (hidden_size,), part, hidden_size, whole),
        }
        if whole % scheme.block_rows:
            # Upstream halves the scales of a gate and up projection stored as one.
            problem = f"their width of {whole} ends inside a block of scales"
            raise refusal(name, f"{problem}. Use a checkpoint with other scales")
        loader = extra_weight_attrs.pop("weight_loader")
        attributes = extra_weight_attrs | {
            "is_transposed": scheme.format.is_transposed,
            # Either way, upstream's loader shards scales as it does their weights.
            "quant_method": "block" if scheme.block_rows > 1 else "group",
        }
        # GPTQ's writers may store biases that the architecture does not declare.
        is_gptq = scheme.format in (formats.AUTOGPTQ, formats.GPTQ_V1, formats.GPTQ_V2)
        for prefix, shard in self.shards.items():
            if reason := shard.unsupported_reason():
                raise refusal(name, reason)
            placeholders = parameters.placeholders(shard, loader, num_experts)
            if self.moe.has_bias or is_gptq:
                bias = torch.zeros(num_experts, shard.outputs, dtype=params_dtype)
                placeholders["bias"] = parameters.Placeholder(bias, loader, None)
            for suffix, placeholder in placeholders.items():
                parameter = torch.nn.Parameter(placeholder.data, requires_grad=False)
                set_weight_attrs(parameter, attributes)
                set_weight_attrs(parameter, {"weight_loader": placeholder.loader})
                layer.register_parameter(prefix + suffix, parameter)
            parameters.accept_ignored(layer, shard, prefix)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        for prefix, shard in self.shards.items():
            gain = None
            if self.moe.in_dtype != torch.float16:
                scales = getattr(layer, prefix + self.scheme.format.scales).data
                gain = headroom.largest_gain(shard, scales)
            refill_derived(layer, prefix + "largest_gain", gain)
            parameters.repack(layer, shard, prefix)
            bias = prefix + "bias"
            if not self.moe.has_bias and bias not in layer._loaded_expert_biases:
                layer.register_parameter(bias, None)
        if self.moe_kernel is not None:
            return  # a reload, which ends in the parameters that the kernel holds
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        group_sizes = self.shards[_UP].group_size, self.shards[_DOWN].group_size
        gains = layer.w13_largest_gain, layer.w2_largest_gain
        self.moe_kernel = make_moe_kernel(
            self.moe_quant_config,
            self.moe,
            GroupedExperts,
            layer._expert_routing_tables(),
            experts_kwargs={
                "format": self.scheme.kernel_format,
                "group_sizes": group_sizes,
                "gains": gains,
            },
        )

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> FusedMoEQuantConfig:
        up, down = (
            parameters.packed_weights(layer, shard, prefix)
            for prefix, shard in self.shards.items()
        )
        return FusedMoEQuantConfig.make(
            w1_scale=up.scales,
            w2_scale=down.scales,
            w1_zp=up.zeros,
            w2_zp=down.zeros,
            w1_bias=layer.w13_bias,
            w2_bias=layer.w2_bias,
            gemm1_alpha=layer.swiglu_alpha,
            gemm1_beta=layer.swiglu_beta,
            gemm1_clamp_limit=layer.swiglu_limit,
        )

    def apply(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        weight = self.scheme.format.weight
        return self.moe_kernel.apply(
            hidden_states=x,
            w1=getattr(layer, _UP + weight),
            w2=getattr(layer, _DOWN + weight),
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )
