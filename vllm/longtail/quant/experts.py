"""The grouped kernel as the experts of upstream's modular mixture-of-experts layer.

Routing, shared experts and the exchange of tokens between ranks stay upstream's.
"""

from typing import Any, NamedTuple

import torch

from vllm.config import get_current_vllm_config
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.longtail import kernels
from vllm.longtail.kernels import matmul
from vllm.longtail.kernels.routes import Routes
from vllm.longtail.quant import backends, headroom
from vllm.longtail.quant.shard import unsupported_size
from vllm.model_executor.layers.activation import SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.activation import (
    MoEActivation,
    apply_moe_activation_supported,
)
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEQuantConfig,
)
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import (
    LoRAExpertsMixin,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceNoOP,
)
from vllm.platforms import current_platform

# The cpu wheel has kernels for the first three, and for no others.
_HOST_ACTIVATIONS = (
    *(MoEActivation.SILU, MoEActivation.GELU, MoEActivation.GELU_TANH),
    MoEActivation.SWIGLUOAI,
)
# What LoRA's first product returns, as its second names it.
_LORA_ROUTING = (
    *("sorted_token_ids_lora", "expert_ids_lora", "num_tokens_post_padded_lora"),
    "token_lora_mapping",
)


class Projection(NamedTuple):
    """What the packed tensors do not show of each expert's matrix."""

    format: str
    columns: int
    inner: int
    group_size: int
    gain: torch.Tensor | None = None  # headroom.py's, for activations other than fp16
    orders: torch.Tensor | None = None  # of the inputs, as repacking.py gives them


class GroupedExperts(LoRAExpertsMixin, modular_kernel.FusedMoEExpertsModular):
    def __init__(
        self,
        moe_config: FusedMoEConfig,
        quant_config: FusedMoEQuantConfig,
        up: Projection | None = None,
        down: Projection | None = None,
    ) -> None:
        """`up` is the gate and up projections together. Without them, all is fp16."""
        super().__init__(moe_config, quant_config)
        hidden, part = moe_config.hidden_dim, moe_config.intermediate_size_per_partition
        width = moe_config.w13_num_shards * part
        self.up = up or Projection("fp16", width, hidden, hidden)
        self.down = down or Projection("fp16", hidden, part, part)
        if moe_config.activation == MoEActivation.SWIGLUOAI:
            self._swiglu_in_torch = SwigluOAIAndMul().forward_native
        kernels.load(backends.family())

    @classmethod
    def unsupported_reason(
        cls, moe: FusedMoEConfig, format: str = "fp16"
    ) -> str | None:
        """Why the kernel cannot run this layer, and the remedy."""
        is_scaled = format != "fp16" and moe.in_dtype in backends.scaled_dtypes()
        if moe.in_dtype != torch.float16 and not is_scaled:
            return f"their activations are {moe.in_dtype}. Pass --dtype float16"
        if moe.is_lora_enabled and current_platform.is_cpu() and _adapts_experts():
            return (
                "LoRA on experts needs a card. Adapt only attention, as with "
                "--lora-target-modules qkv_proj o_proj"
            )
        _, reason = cls.is_supported_config(cls, moe, None, None, moe.activation_format)
        sizes = moe.hidden_dim, moe.intermediate_size_per_partition
        return (
            reason
            or unsupported_size(*sizes)
            or backends.failure(format, for_experts=True)
        )

    def matrices(self, w1: torch.Tensor, w2: torch.Tensor) -> list[matmul.Matrix]:
        """The gate and up projections, and the down projection."""
        top_k = self.moe_config.experts_per_token
        return [
            matmul.Matrix(
                *(each.columns, each.inner, each.format, *tensors, each.group_size),
                top_k=top_k,
                has_input_per_route=each is self.down or each.orders is not None,
            )
            for each, tensors in (
                (self.up, (w1, self.w1_scale, self.w1_zp)),
                (self.down, (w2, self.w2_scale, self.w2_zp)),
            )
        ]

    @staticmethod
    def activation_format() -> modular_kernel.FusedMoEActivationFormat:
        return modular_kernel.FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_current_device() -> bool:
        return backends.has_kernels()

    @staticmethod
    def _supports_expert_bias() -> bool:
        return True

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return activation_key is None

    @staticmethod
    def _supports_activation(activation: MoEActivation) -> bool:
        if current_platform.is_cpu():
            return activation in _HOST_ACTIVATIONS
        return apply_moe_activation_supported(activation)

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        return not moe_parallel_config.use_moonep_kernels

    def finalize_weight_and_reduce_impl(self) -> modular_kernel.TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def moe_problem_size(
        self,
        a1: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_ids: torch.Tensor,
    ) -> tuple[int, int, int, int, int]:
        # Packed weights no longer show their sizes.
        return w1.size(0), a1.size(0), self.up.columns, a1.size(1), topk_ids.size(1)

    def workspace_shapes(
        self, M: int, N: int, K: int, topk: int, *unused: Any
    ) -> tuple[tuple[int, ...], ...]:
        """The activated rows, which share memory with the output; either product; and
        the output."""
        routes = M * topk
        activated = routes, self.moe_config.intermediate_size_per_partition
        return activated, (routes * max(N, K),), (M, K)

    def apply(
        self,
        *,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        activation: MoEActivation,
        expert_map: torch.Tensor | None,
        workspace13: torch.Tensor,
        workspace2: torch.Tensor,
        apply_router_weight_on_input: bool,
        **unused: Any,
    ) -> None:
        experts, tokens, width, hidden, top_k = self.moe_problem_size(
            hidden_states, w1, w2, topk_ids
        )
        routes, rows, local_ids = tokens * top_k, hidden_states.contiguous(), topk_ids
        if expert_map is not None:
            # Upstream routes padding to expert -1.
            local_ids = torch.where(topk_ids < 0, -1, expert_map[topk_ids])
        chosen = Routes(local_ids.int().contiguous(), experts)
        if apply_router_weight_on_input:
            topk_weights = torch.ones_like(topk_weights)

        up, down = (matrix.arguments for matrix in self.matrices(w1, w2))
        gate_up = workspace2[: routes * width].view(routes, width)
        _multiply(gate_up, rows, self.up, up, chosen, None, self.w1_bias)
        if lora := self._lora_context:
            # Of the weights, upstream reads only the shapes, to choose its tiles.
            common = {
                "w1": rows.new_empty(()).expand(experts, width, hidden),
                "w2": rows.new_empty(()).expand(experts, hidden, workspace13.size(1)),
                "topk_weights": topk_weights,
                "num_tokens": tokens,
                "top_k_num": top_k,
            }
            routing = self.apply_w13_lora(
                lora,
                y=gate_up,
                x=rows,
                topk_ids=topk_ids,
                expert_map=expert_map,
                **common,
            )
        self._activate(activation, workspace13, gate_up)

        # Routes to other ranks' experts, and those of padding, get zeros.
        products = workspace2[: routes * hidden].view(routes, hidden)
        own, inputs = self._operands_of_down(products, workspace13)
        route_weights = topk_weights.float().contiguous()
        _multiply(own, inputs, self.down, down, chosen, route_weights, self.w2_bias)
        by_token = products.view(tokens, top_k, hidden)
        if lora:
            state = dict(zip(_LORA_ROUTING, routing, strict=True))
            self.apply_w2_lora(lora, y=by_token, x=workspace13, **state, **common)
        torch.sum(by_token, dim=1, out=output)

    def _activate(
        self, activation: MoEActivation, output: torch.Tensor, rows: torch.Tensor
    ) -> None:
        if activation == MoEActivation.SWIGLUOAI and current_platform.is_cpu():
            output.copy_(self._swiglu_in_torch(rows))
        else:
            self.activation(activation, output, rows)

    def _operands_of_down(
        self, products: torch.Tensor, activated: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Where shard.py has split it by outputs, a rank computes some from all the
        inputs, and leaves zeros for the all-reduce to fill."""
        if (columns := self.down.columns) == products.size(1):
            return products, activated
        own = products.zero_().narrow(1, self.moe_config.tp_rank * columns, columns)
        return own, tensor_model_parallel_all_gather(activated)


def _multiply(
    output: torch.Tensor,
    rows: torch.Tensor,
    projection: Projection,
    weights: matmul.Arguments,
    routes: Routes,
    route_weights: torch.Tensor | None,
    bias: torch.Tensor | None,
) -> None:
    """Write a row for each route. `rows` has one for each token, or for each route."""
    if projection.orders is not None:
        orders = projection.orders[routes.expert_ids.flatten(), 0]
        by_route = rows[:, None].expand(-1, len(orders) // max(1, len(rows)), -1)
        rows = by_route.gather(2, orders.view_as(by_route)).flatten(0, 1)
    if projection.gain is None or matmul.takes(rows.dtype, projection.format, True):
        matmul.experts(output, rows, *weights, routes, route_weights, bias)
        return
    factors = headroom.row_factors(rows, projection.gain)
    halves = torch.empty_like(output, dtype=torch.half)
    matmul.experts(halves, (rows / factors).half(), *weights, routes)
    products = (halves.unflatten(0, (len(rows), -1)) * factors[:, None]).flatten(0, 1)
    if bias is not None:
        ids = routes.expert_ids
        products += bias[ids.flatten()] * (ids.view(-1, 1) >= 0)
    if route_weights is not None:
        products *= route_weights.view(-1, 1)
    output.copy_(products)


def _adapts_experts() -> bool:
    targets = get_current_vllm_config().lora_config.target_modules
    return targets is None or any("experts" in name.split(".") for name in targets)
