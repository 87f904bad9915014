"""The grouped kernel as the experts of upstream's modular mixture-of-experts layer.

Routing, shared experts and the exchange of tokens between ranks stay upstream's.
"""

import copy
from typing import Any

import torch

from vllm.config import get_current_vllm_config
from vllm.longtail import kernels
from vllm.longtail.kernels import matmul
from vllm.longtail.kernels.routes import Routes
from vllm.longtail.quant import backends, headroom
from vllm.longtail.quant.shard import unsupported_size
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.activation import (
    MoEActivation,
    apply_moe_activation_supported,
)
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEQuantConfig,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceNoOP,
)
from vllm.platforms import current_platform

# The cpu wheel has kernels for no others.
_HOST_ACTIVATIONS = (MoEActivation.SILU, MoEActivation.GELU, MoEActivation.GELU_TANH)


class GroupedExperts(modular_kernel.FusedMoEExpertsModular):
    def __init__(
        self,
        moe_config: FusedMoEConfig,
        quant_config: FusedMoEQuantConfig,
        format: str = "fp16",
        group_sizes: tuple[int, int] | None = None,
        gains: tuple[torch.Tensor | None, ...] = (None, None),
    ) -> None:
        """`gains` are headroom.py's, for activations other than float16."""
        super().__init__(moe_config, quant_config)
        self.format = format
        self.group_sizes = group_sizes or (
            moe_config.hidden_dim,
            moe_config.intermediate_size_per_partition,
        )
        self.gains = gains
        kernels.load(backends.family())

    @classmethod
    def unsupported_reason(
        cls, moe: FusedMoEConfig, format: str = "fp16"
    ) -> str | None:
        """Why the kernel cannot run this layer, and the remedy."""
        is_scaled = format != "fp16" and moe.in_dtype in backends.scaled_dtypes()
        if moe.in_dtype != torch.float16 and not is_scaled:
            return f"their activations are {moe.in_dtype}. Pass --dtype float16"
        if moe.is_lora_enabled and _lora_reaches_experts():
            return (
                "LoRA on experts is not supported. Adapt only attention, as with "
                "--lora-target-modules qkv_proj o_proj"
            )
        without_lora = copy.copy(moe)
        without_lora.is_lora_enabled = False
        _, reason = cls.is_supported_config(
            cls, without_lora, None, None, moe.activation_format
        )
        sizes = moe.hidden_dim, moe.intermediate_size_per_partition
        return (
            reason
            or unsupported_size(*sizes)
            or backends.failure(format, for_experts=True)
        )

    def matrices(self, w1: torch.Tensor, w2: torch.Tensor) -> list[matmul.Matrix]:
        """The gate and up projections, and the down projection."""
        moe, (up_group, down_group) = self.moe_config, self.group_sizes
        hidden, part = moe.hidden_dim, moe.intermediate_size_per_partition
        up = self.format, w1, self.w1_scale, self.w1_zp, up_group
        down = self.format, w2, self.w2_scale, self.w2_zp, down_group
        top_k = moe.experts_per_token
        return [
            matmul.Matrix(moe.w13_num_shards * part, hidden, *up, top_k),
            matmul.Matrix(hidden, part, *down, top_k, has_input_per_route=True),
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
        moe = self.moe_config
        width = moe.w13_num_shards * moe.intermediate_size_per_partition
        return w1.size(0), a1.size(0), width, a1.size(1), topk_ids.size(1)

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
        _, tokens, width, hidden, top_k = self.moe_problem_size(
            hidden_states, w1, w2, topk_ids
        )
        routes = tokens * top_k
        if expert_map is not None:
            # Upstream routes padding to expert -1.
            topk_ids = torch.where(topk_ids < 0, -1, expert_map[topk_ids])
        chosen = Routes(topk_ids.int().contiguous(), len(w1))

        up_matrix, down_matrix = self.matrices(w1, w2)
        gate_up = workspace2[: routes * width].view(routes, width)
        _multiply(
            gate_up,
            hidden_states.contiguous(),
            up_matrix.arguments,
            *(chosen, None, self.w1_bias, self.gains[0]),
        )
        self.activation(activation, workspace13, gate_up)

        # Routes to other ranks' experts, and those of padding, get zeros.
        down = workspace2[: routes * hidden].view(routes, hidden)
        route_weights = topk_weights.float().contiguous()
        _multiply(
            down,
            workspace13,
            down_matrix.arguments,
            *(chosen, None if apply_router_weight_on_input else route_weights),
            *(self.w2_bias, self.gains[1]),
        )
        torch.sum(down.view(tokens, top_k, hidden), dim=1, out=output)


def _multiply(
    output: torch.Tensor,
    rows: torch.Tensor,
    weights: matmul.Arguments,
    routes: Routes,
    route_weights: torch.Tensor | None,
    bias: torch.Tensor | None,
    gain: torch.Tensor | None,
) -> None:
    """Write a row for each route. `rows` has one for each token, or for each route."""
    if gain is None:
        matmul.experts(output, rows, *weights, routes, route_weights, bias)
        return
    factors = headroom.row_factors(rows, gain)
    halves = torch.empty_like(output, dtype=torch.half)
    matmul.experts(halves, (rows / factors).half(), *weights, routes)
    products = (halves.unflatten(0, (len(rows), -1)) * factors[:, None]).flatten(0, 1)
    if bias is not None:
        ids = routes.expert_ids
        products += bias[ids.flatten()] * (ids.view(-1, 1) >= 0)
    if route_weights is not None:
        products *= route_weights.view(-1, 1)
    output.copy_(products)


def _lora_reaches_experts() -> bool:
    targets = get_current_vllm_config().lora_config.target_modules
    return targets is None or any("experts" in name.split(".") for name in targets)
