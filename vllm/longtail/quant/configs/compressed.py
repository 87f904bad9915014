"""compressed-tensors, which llm-compressor writes.

Inputs stay in 16 bits whatever the checkpoint asks for, which is closer to the
unquantized model.
"""

import copy
import functools
from dataclasses import replace
from typing import Any

from compressed_tensors.quantization import QuantizationArgs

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
from vllm.longtail.quant.formats import Scheme
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.compressed_tensors import (
    compressed_tensors,
)

# The values of `actorder` that come with a weight_g_idx.
_ORDERED = (True, "group", "dynamic")
_FOR_INPUTS = ("input_scale", "input_global_scale", "input_zero_point")
_FLOAT4 = {
    ("tensor_group", 16): formats.NVFP4_PACKED,
    ("group", 32): formats.MXFP4_PACKED,
}


class WeightOnlyCompressedConfig(
    WeightOnlyConfig, compressed_tensors.CompressedTensorsConfig
):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "WeightOnlyCompressedConfig":
        # The library has dropped activation order, and rejects the field.
        config, ordered = copy.deepcopy(config), []
        for group in config.get("config_groups", {}).values():
            if (group.get("weights") or {}).get("actorder") in _ORDERED:
                group["weights"]["actorder"] = None
                ordered += group["targets"]
        self = super().from_config(config)
        for target in ordered:
            self.target_scheme_map[target]["is_ordered"] = True
        return self

    def beyond_upstream(self) -> str | None:
        is_ordered = any("is_ordered" in s for s in self.target_scheme_map.values())
        return "compressed-tensors with actorder group" if is_ordered else None

    def linear_schemes(self, layer: Any, name: str) -> Schemes:
        return self.schemes_by_part_or_whole(layer, name)

    def expert_schemes(self, layer: RoutedExperts, name: str) -> ExpertSchemes:
        self._add_fused_moe_to_target_scheme_map()
        scheme_of = functools.partial(self.scheme_of, layer)
        return schemes_by_projection(layer, name, scheme_of, experts=1)

    def scheme_of(self, layer: Any, name: str) -> Scheme | None:
        if self.transform_config and self.transform_config.config_groups:
            raise refusal(name, f"the checkpoint has transforms. {OTHER}")
        found = self.get_scheme_dict(layer, name)
        if not found or (weights := found["weights"]) is None:
            return None
        if found.get("output_activations"):
            raise refusal(name, f"it has output_activations. {OTHER}")
        if (scheme := _scheme(weights, found["format"])) is None:
            kind = f"{weights.type}{weights.num_bits} per-{weights.strategy}"
            raise refusal(name, f"it has {kind} weights ({found['format']}). {OTHER}")
        inputs = found["input_activations"]
        has_input_scales = inputs is not None and inputs.dynamic is not True
        return replace(
            scheme,
            ignored=scheme.ignored + _FOR_INPUTS * has_input_scales,
            is_ordered="is_ordered" in found and scheme.group_size is not None,
        )


def _scheme(weights: QuantizationArgs, format: str) -> Scheme | None:
    bits, strategy = weights.num_bits, weights.strategy
    if weights.dynamic or bits not in (4, 8):
        return None
    rows, size = 1, group_size(weights.group_size)
    if strategy == "block":
        rows, size = weights.block_structure
    if weights.type == "int":
        return _integers(weights, format, size, rows)
    if not weights.symmetric:
        return None
    if bits == 4:
        layout = _FLOAT4.get((strategy, size or 0))
        return Scheme(layout, bits, size) if layout else None
    is_read = strategy in ("tensor", "channel", "block")
    return Scheme(formats.FLOAT8, bits, size, rows) if is_read else None


def _integers(
    weights: QuantizationArgs, format: str, size: int | None, rows: int
) -> Scheme | None:
    bits, zeros = weights.num_bits, "weight_zero_point"
    if format == "pack-quantized" and weights.strategy in ("group", "channel"):
        layout, ignored = formats.PACKED, ["weight_shape"]
    elif format in ("int-quantized", "naive-quantized"):
        layout = formats.INT8 if bits == 8 else formats.INT4_IN_BYTES
        # Early releases wrote them for symmetric weights too.
        ignored = [zeros] * weights.symmetric
    else:
        return None
    if not weights.symmetric:
        layout = replace(layout, zeros=zeros)
    return Scheme(layout, bits, size, rows, weights.symmetric, tuple(ignored))
