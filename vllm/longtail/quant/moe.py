"""Quantized mixture-of-experts layers on the grouped kernel."""

import functools
from typing import Any

import torch

from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.longtail.quant import formats, parameters, repacking
from vllm.longtail.quant.backends import refusal
from vllm.longtail.quant.experts import GroupedExperts, Projection
from vllm.longtail.quant.formats import Scheme
from vllm.longtail.quant.parameters import Loader, Placeholder
from vllm.longtail.quant.shard import Shard
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEQuantConfig,
)
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.utils import set_weight_attrs

# Upstream's prefixes for the gate and up projections, and for the down projection.
_UP, _DOWN = "w13_", "w2_"
# Their writers may store biases that the architecture does not declare.
_WITH_BIASES = (formats.AUTOGPTQ, formats.GPTQ_V1, formats.GPTQ_V2)


class WeightOnlyMoEMethod(FusedMoEMethodBase):
    moe_kernel: Any

    def __init__(
        self, up: Scheme, down: Scheme, name: str, moe: FusedMoEConfig
    ) -> None:
        """`up` is for the gate projection too."""
        super().__init__(moe)
        self.up, self.down, self.name = up, down, name
        for scheme in (up, down):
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
        self.shards = self._shards(hidden_size, intermediate_size_per_partition)
        loader = extra_weight_attrs.pop("weight_loader")
        for prefix, shard in self.shards.items():
            if reason := shard.unsupported_reason():
                raise refusal(self.name, reason)
            scheme, layout = shard.scheme, shard.scheme.format
            placeholders = self._placeholders(shard, loader, num_experts)
            if self.moe.has_bias or layout in _WITH_BIASES:
                bias = torch.zeros(num_experts, shard.outputs, dtype=params_dtype)
                placeholders["bias"] = _bias(layer, shard, bias, loader)
            if scheme.is_ordered:
                ids = parameters.group_ids(shard, num_experts)
                placeholders[layout.group_ids] = self._group_ids(prefix, ids, loader)
            attributes = extra_weight_attrs | {
                # This says which side upstream's loader cuts.
                "is_transposed": layout.is_transposed != shard.is_split_by_outputs,
                # Either way, it shards scales as it does their weights.
                "quant_method": "block" if scheme.block_rows > 1 else "group",
            }
            for suffix, placeholder in placeholders.items():
                parameter = torch.nn.Parameter(placeholder.data, requires_grad=False)
                set_weight_attrs(parameter, attributes | placeholder.attributes)
                set_weight_attrs(parameter, {"weight_loader": placeholder.loader})
                layer.register_parameter(prefix + suffix, parameter)
            parameters.accept_ignored(layer, shard, prefix)

    def _shards(self, hidden: int, part: int) -> dict[str, Shard]:
        name, whole = self.name, self.moe.intermediate_size
        if whole % self.up.block_rows:
            # Upstream halves the scales of a gate and up projection stored as one.
            problem = f"their width of {whole} ends inside a block of scales"
            raise refusal(name, f"{problem}. Use a checkpoint with other scales")
        fused = (part,) * self.moe.w13_num_shards
        down = Shard(
            name, self.down, (hidden,), part, hidden, whole
        ).with_whole_groups()
        if down.ranks_with_all_inputs > get_tensor_model_parallel_world_size():
            problem = "activation order cannot be split across data-parallel ranks"
            raise refusal(name, f"{problem}. Pass --enable-expert-parallel")
        return {_UP: Shard(name, self.up, fused, hidden, whole, hidden), _DOWN: down}

    def _placeholders(
        self, shard: Shard, loader: Loader, experts: int
    ) -> dict[str, Placeholder]:
        return parameters.placeholders(shard, loader, experts)

    def _group_ids(
        self, prefix: str, data: torch.Tensor, loader: Loader
    ) -> Placeholder:
        """Loaded as a matrix with a row for each rank, so that each gets them all."""
        ranks = self.moe.tp_size

        @functools.wraps(loader)
        def load(
            param: Any, loaded_weight: Any, weight_name: str, *args: Any, **kwargs: Any
        ) -> Any:
            rows = loaded_weight.expand(ranks, -1)
            return loader(param, rows, "weight", *args, **kwargs)

        return Placeholder(data, load, attributes={"is_transposed": prefix == _DOWN})

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        projections = []
        for prefix, shard in self.shards.items():
            repacking.repack(layer, shard, self.moe.in_dtype, prefix)
            bias = prefix + "bias"
            if not self.moe.has_bias and bias not in layer._loaded_expert_biases:
                layer.register_parameter(bias, None)
            projections.append(self._projection(layer, shard, prefix))
        if self.moe_kernel is not None:
            return  # a reload, which ends in the parameters that the kernel holds
        for prefix, shard in self.shards.items():
            if (name := shard.scheme.format.weight) != "weight":
                # Upstream's LoRA layer looks under this name, whatever the format.
                vars(layer)[f"{prefix}weight"] = getattr(layer, prefix + name)
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        self.moe_kernel = make_moe_kernel(
            self.moe_quant_config,
            self.moe,
            GroupedExperts,
            layer._expert_routing_tables(),
            experts_kwargs=dict(zip(("up", "down"), projections, strict=True)),
        )

    def _projection(
        self, layer: RoutedExperts, shard: Shard, prefix: str
    ) -> Projection:
        orders = repacking.input_orders(layer, shard, prefix)
        if orders is not None and not repacking.has_one_order(orders):
            problem = "an expert's gate and up projections differ in activation order"
            raise refusal(self.name, f"{problem}. Use another quantization")
        sizes = shard.outputs, shard.inputs, shard.group_size
        gain = getattr(layer, f"{prefix}largest_gain")
        return Projection(shard.scheme.kernel_format, *sizes, gain, orders)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> FusedMoEQuantConfig:
        up, down = (
            repacking.packed_weights(layer, shard, prefix)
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
        return self.moe_kernel.apply(
            hidden_states=x,
            w1=layer.w13_weight,
            w2=layer.w2_weight,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )


def _bias(
    layer: RoutedExperts, shard: Shard, data: torch.Tensor, loader: Loader
) -> Placeholder:
    if not shard.is_split_by_outputs:
        return Placeholder(data, loader)

    # Upstream would give all of it to the first rank. As a weight, it is cut.
    @functools.wraps(loader)
    def load(
        param: Any, loaded_weight: Any, weight_name: str, *args: Any, **kwargs: Any
    ) -> Any:
        layer._loaded_expert_biases.add(f"{_DOWN}bias")
        return loader(param, loaded_weight, "weight", *args, **kwargs)

    return Placeholder(data, load, attributes={"is_transposed": True})
