"""Which of a loaded layer's matrices go through kernels/matmul.py, for the timer."""

from typing import Any

import torch

from vllm.longtail.kernels.matmul import Matrix
from vllm.longtail.quant import few_rows, repacking
from vllm.longtail.quant.experts import GroupedExperts
from vllm.longtail.quant.linear import WeightOnlyLinearMethod
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead


def matrices_of(layer: Any) -> list[Matrix]:
    if isinstance(layer, LogitsProcessor):
        return [copy.matrix for copy in layer.quantized_heads.values()]
    method = getattr(layer, "quant_method", None)
    if isinstance(method, WeightOnlyLinearMethod):
        shard = method.kernel.shard
        packed = repacking.packed_weights(layer, shard)
        format, tensors = shard.scheme.kernel_format, (packed.weight, packed.scales)
        arguments = format, *tensors, packed.zeros, shard.group_size
        return [Matrix(shard.outputs, shard.inputs, *arguments)]
    experts = getattr(getattr(method, "moe_kernel", None), "fused_experts", None)
    if isinstance(experts, GroupedExperts):
        weights: list[Any] = [
            getattr(layer, name, None) for name in ("w13_weight", "w2_weight")
        ]
        # The module that runs the experts shows their method too, and has no weights.
        return [] if weights[0] is None else experts.matrices(*weights)
    weight = getattr(layer, "weight", None)
    if (
        few_rows.replaces_rocm_gemm()
        and isinstance(layer, LinearBase | ParallelLMHead)
        and isinstance(weight, torch.Tensor)
        and few_rows.takes_weights(weight)
    ):
        return [Matrix(len(weight), weight.size(1), "fp16", weight, None, None, 0)]
    return []
