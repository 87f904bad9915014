"""NVIDIA ModelOpt's checkpoints. Inputs stay in 16 bits, whatever the algorithm."""

import copy
from typing import Any

from vllm.longtail.quant import backends, formats
from vllm.longtail.quant.backends import refusal
from vllm.longtail.quant.configs.base import (
    OTHER,
    ExpertSchemes,
    Schemes,
    WeightOnlyConfig,
    schemes_by_projection,
)
from vllm.longtail.quant.formats import Scheme
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import WeightsMapper

_FLOAT8 = ("FP8", "W8A16_FP8", "FP8_PER_CHANNEL_PER_TOKEN")
_FLOAT8_BLOCKS = ("FP8_PB_WO", "FP8_BLOCK_SCALES")
_NVFP4 = ("NVFP4", "W4A16_NVFP4")
_MXFP4 = ("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8")
_IGNORED = ("input_scale",)
# Releases before 0.39 left these unquantized without listing them.
_TOWERS = ("vision_tower", "vision_model", "vit_large_projector")


class _ModelOptConfig(WeightOnlyConfig):
    stated: dict[str, Any]  # as under "quantization" in hf_quant_config.json

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "_ModelOptConfig":
        stated = config.get("quantization", config)
        algorithm = _algorithm(stated) if isinstance(stated, dict) else ""
        if algorithm in _MXFP4:
            # Upstream's parser does not know these, and NVFP4's fields are the same.
            config = copy.deepcopy(config)
            config.get("quantization", config)["quant_algo"] = "NVFP4"
        elif algorithm and algorithm not in modelopt.QUANT_ALGOS:
            raise _unread("this checkpoint", f"quant_algo {algorithm}")
        self = super().from_config(config)
        self.stated = stated
        return self

    def beyond_upstream(self) -> str | None:
        is_mxfp4 = _algorithm(self.stated) in _MXFP4
        return "ModelOpt's MXFP4" if is_mxfp4 else None

    def get_checkpoint_weight_mapper(self) -> WeightsMapper:
        mapper = super().get_checkpoint_weight_mapper()
        if not self.runs_on_our_kernels:
            return mapper
        # Some mixes take their FP8 blocks from a checkpoint of another writer's.
        return mapper | WeightsMapper(orig_to_new_suffix={"_scale_inv": "_scale"})

    def linear_schemes(self, layer: Any, name: str) -> Schemes:
        return self.schemes_by_part_or_whole(layer, name)

    def scheme_of(self, layer: Any, name: str) -> Scheme | None:
        if self.is_layer_excluded(name) or any(tower in name for tower in _TOWERS):
            return None
        return _scheme(name, self.stated)


class WeightOnlyModelOptFp8Config(_ModelOptConfig, modelopt.ModelOptFp8Config):
    pass


class WeightOnlyModelOptFp4Config(_ModelOptConfig, modelopt.ModelOptNvFp4Config):
    pass


class WeightOnlyModelOptMixedConfig(
    _ModelOptConfig, modelopt.ModelOptMixedPrecisionConfig
):
    def method_for_other(self, layer: Any, name: str) -> Any:
        is_ours = backends.is_default() and isinstance(layer, VocabParallelEmbedding)
        if is_ours and (fields := self._fields(name)):
            raise _unread(name, f"an embedding in {fields['quant_algo']}")
        return super().method_for_other(layer, name)

    def expert_schemes(self, layer: RoutedExperts, name: str) -> ExpertSchemes:
        """The config lists either the experts together, or each of their matrices."""
        if not self._fields(f"{name}.0.{layer.ckpt_down_proj_name}"):
            return super().expert_schemes(layer, name)
        return schemes_by_projection(
            layer, name, lambda matrix: self.scheme_of(layer, matrix), experts=1
        )

    def scheme_of(self, layer: Any, name: str) -> Scheme | None:
        fields = self._fields(name)
        return _scheme(name, fields) if fields else None

    def _fields(self, name: str) -> dict[str, Any] | None:
        if self.is_layer_excluded(name) or not self._resolve_quant_algo(name):
            return None
        keys = ("quant_algo", "group_size", "weight_scale_encoding")
        return {key: self._resolve_layer_field(name, key) for key in keys}


def _algorithm(fields: dict[str, Any]) -> str:
    return str(fields.get("quant_algo") or "").upper()


def _scheme(name: str, fields: dict[str, Any]) -> Scheme:
    algorithm, size = _algorithm(fields), int(fields.get("group_size") or 0)
    if encoding := fields.get("weight_scale_encoding"):
        raise _unread(name, f"weight_scale_encoding {encoding}")
    if algorithm in _FLOAT8:
        return Scheme(formats.FLOAT8, 8, None, ignored=_IGNORED)
    if algorithm in _FLOAT8_BLOCKS:
        return Scheme(formats.FLOAT8, 8, size or 128, size or 128, ignored=_IGNORED)
    if algorithm in _NVFP4 and size in (0, 16, 32):
        return Scheme(formats.NVFP4, 4, size or 16, ignored=_IGNORED)
    if algorithm in _MXFP4 and size in (0, 32):
        return Scheme(formats.MXFP4, 4, 32, ignored=_IGNORED)
    groups = f" with group_size {size}" if size else ""
    raise _unread(name, f"quant_algo {algorithm}{groups}")


def _unread(what: str, feature: str) -> ValueError:
    return refusal(what, f"ModelOpt gave it {feature}. {OTHER}")
