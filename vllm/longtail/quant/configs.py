"""Upstream's quantization configs, sending their layers to our kernels.

They are subclasses because models ask which kind of config they were given. Upstream
still parses the config and decides which layers it covers. By then settings.py has
refused the fields that no wheel reads.
"""

import copy
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.longtail.quant import backends, formats
from vllm.longtail.quant.backends import refusal
from vllm.longtail.quant.formats import Scheme
from vllm.longtail.quant.linear import WeightOnlyKernel, WeightOnlyLinearMethod
from vllm.longtail.quant.moe import WeightOnlyMoEMethod
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.compressed_tensors import (
    compressed_tensors,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils import gptq_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.scalar_type import scalar_types

_OTHER = "Use another quantization of this model"


class WeightOnlyConfig(QuantizationConfig):
    def scheme_of(self, layer: Any, name: str) -> Scheme | None:
        """None if the checkpoint leaves the layer unquantized."""
        raise NotImplementedError

    @classmethod
    def get_min_capability(cls) -> int:
        return WeightOnlyKernel.get_min_capability()

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | ParallelLMHead | RoutedExperts):
            return super().get_quant_method(layer, prefix)
        is_experts = isinstance(layer, RoutedExperts)
        if is_experts:
            flag, backend = "--moe-backend", layer.moe_config.moe_backend
        else:
            flag = "--linear-backend"
            backend = get_current_vllm_config().kernel_config.linear_backend
        if not (backends.is_selected(backend) or backends.is_default()):
            return self.upstream_method(layer, prefix, flag)

        if self.online_quantization_config is not None:
            # Our lower capability would let its kernels through too.
            reason = "they cannot quantize as the model loads. Remove the flag"
            raise refusal("--quantization-config", reason)
        if (scheme := self.scheme_of(layer, prefix)) is None:
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        if not backends.is_selected(backend):
            raise ValueError(
                f"{flag} {backend} cannot run {prefix}: this wheel has only the "
                f"{backends.family()} kernels for quantized weights. Remove the flag."
            )
        if envs.VLLM_BATCH_INVARIANT:
            reason = "their sums depend on the batch. Unset VLLM_BATCH_INVARIANT"
            raise refusal(prefix, reason)
        if is_experts:
            return WeightOnlyMoEMethod(scheme, prefix, layer.moe_config)
        return WeightOnlyLinearMethod(scheme, prefix)

    def upstream_method(self, layer: Any, name: str, flag: str) -> Any:
        """For the cpu wheel's own kernels. Refuses what only we let through."""
        dtype = get_current_vllm_config().model_config.dtype
        if dtype not in super().get_supported_act_dtypes():
            raise ValueError(
                f"{name} needs {flag} {backends.family()} to run in {dtype}. "
                "Or pass --dtype float16."
            )
        return super().get_quant_method(layer, name)


class WeightOnlyAWQConfig(WeightOnlyConfig, AutoAWQConfig):
    def scheme_of(self, layer: Any, name: str) -> Scheme | None:
        if isinstance(layer, ParallelLMHead) and not self.lm_head_quantized:
            return None
        skipped, fused = self.modules_to_not_convert, self.packed_modules_mapping
        if is_layer_skipped(name, skipped, fused, match_mode="substring"):
            return None
        # Zero points are stored even when the config says that there are none.
        return Scheme(formats.AWQ, 4, _group(self.group_size), is_symmetric=False)


class WeightOnlyGPTQConfig(WeightOnlyConfig, AutoGPTQConfig):
    TYPE_MAP = AutoGPTQConfig.TYPE_MAP | {
        (4, False): scalar_types.uint4,
        (8, False): scalar_types.uint8,
    }

    def scheme_of(self, layer: Any, name: str) -> Scheme | None:
        if (config := self._overridden(layer, name)) is None:
            return None
        fields = self.full_config
        version = fields.get("checkpoint_format") or fields.get("format") or "gptq"
        writer = str((fields.get("meta") or {}).get("quantizer"))
        layout = formats.GPTQ_V1 if "gptqmodel" in writer else formats.AUTOGPTQ
        if version.lower() == "gptq_v2":
            layout = formats.GPTQ_V2
        group_size = _group(config.group_size)
        return Scheme(layout, config.weight_bits, group_size, 1, config.is_sym)

    def upstream_method(self, layer: Any, name: str, flag: str) -> Any:
        config = self._overridden(layer, name)
        if config is not None and not config.is_sym:
            raise ValueError(
                f"{name} is GPTQ with zero points, which needs "
                f"{flag} {backends.family()}."
            )
        return super().upstream_method(layer, name, flag)

    def _with_stored_fusions(self) -> AutoGPTQConfig:
        """Upstream looks for a fused layer's parts, which GLM-4's checkpoints lack."""
        listed = gptq_utils.flatten_list(self.modules_in_block_to_quantize)
        stored = {module.rpartition(".")[2] for module in listed}
        config = copy.copy(self)
        config.packed_modules_mapping = {
            fused: parts
            for fused, parts in self.packed_modules_mapping.items()
            if fused not in stored
        }
        return config

    def _overridden(self, layer: Any, name: str) -> AutoGPTQConfig | None:
        """This config after its `dynamic` rules, or None for an unquantized layer."""
        if not isinstance(layer, RoutedExperts):
            own = self._with_stored_fusions()
            found = gptq_utils.get_linear_quant_method(own, layer, name, lambda c: c)
            return found if isinstance(found, AutoGPTQConfig) else None
        listed = self.modules_in_block_to_quantize
        excluded = gptq_utils.get_dynamic_override(self, name) is False
        if excluded or not gptq_utils.is_moe_layer_gptq_quantized(name, listed):
            return None
        config = copy.copy(self)
        gptq_utils.override_config(config, name)
        return config


class WeightOnlyFp8Config(WeightOnlyConfig, Fp8Config):
    def scheme_of(self, layer: Any, name: str) -> Scheme | None:
        if isinstance(layer, ParallelLMHead) or is_layer_skipped(
            name,
            self.ignored_layers,
            self.packed_modules_mapping,
            match_mode=self.ignored_layers_match_mode,
        ):
            return None
        if isinstance(layer, RoutedExperts) and self.store_dtype not in (None, "fp8"):
            raise refusal(name, f"they are stored as {self.store_dtype}. {_OTHER}")
        if self.weight_block_size:
            rows, columns = self.weight_block_size
            return Scheme(formats.FLOAT8_BLOCKS, 8, columns, rows)
        ignored = ("input_scale",) if self.activation_scheme == "static" else ()
        return Scheme(formats.FLOAT8, 8, None, ignored=ignored)


class WeightOnlyCompressedConfig(
    WeightOnlyConfig, compressed_tensors.CompressedTensorsConfig
):
    def scheme_of(self, layer: Any, name: str) -> Scheme | None:
        if self.transform_config and self.transform_config.config_groups:
            raise refusal(name, f"the checkpoint has transforms. {_OTHER}")
        names = [name]
        if isinstance(layer, RoutedExperts):
            self._add_fused_moe_to_target_scheme_map()
            projections = (
                layer.ckpt_gate_proj_name,
                layer.ckpt_up_proj_name,
                layer.ckpt_down_proj_name,
            )
            names = [f"{name}.0.{each}" for each in projections if each]
        found, *others = (self.get_scheme_dict(layer, each) for each in names)
        if any(other != found for other in others):
            raise refusal(name, f"their projections' schemes differ. {_OTHER}")
        if not found or found["weights"] is None:
            return None
        if scheme := _compressed_scheme(found):
            return scheme
        inputs = found["input_activations"]
        raise refusal(
            name,
            f"it has {_describe(found['weights'])} weights ({found['format']}) and "
            f"{_describe(inputs) if inputs else 'unquantized'} inputs. "
            "Use a W4A16, W8A16 or FP8 checkpoint",
        )


def _compressed_scheme(found: dict[str, Any]) -> Scheme | None:
    weights, inputs = found["weights"], found["input_activations"]
    if weights.dynamic or found.get("output_activations"):
        return None
    kind, strategy = (weights.type, weights.num_bits), weights.strategy
    if kind == ("float", 8) and weights.symmetric:
        # Inputs stay in float16, which is closer to the unquantized model.
        ignored = ("input_scale",) if inputs and not inputs.dynamic else ()
        if strategy == "block":
            rows, columns = weights.block_structure
            return Scheme(formats.FLOAT8, 8, columns, rows, ignored=ignored)
        if strategy in ("tensor", "channel"):
            return Scheme(formats.FLOAT8, 8, None, ignored=ignored)
    if (
        kind in (("int", 4), ("int", 8))
        and strategy in ("group", "channel")
        and found["format"] == "pack-quantized"
        and inputs is None
    ):
        return Scheme(
            formats.PACKED_SYMMETRIC if weights.symmetric else formats.PACKED,
            weights.num_bits,
            _group(weights.group_size),
            is_symmetric=weights.symmetric,
            ignored=("weight_shape",),
        )
    return None


def _describe(values: QuantizationArgs) -> str:
    return f"{values.type}{values.num_bits} per-{values.strategy}"


def _group(size: int | None) -> int | None:
    return None if size == -1 else size


SUBCLASSES: dict[type, type] = {
    AutoAWQConfig: WeightOnlyAWQConfig,
    AutoGPTQConfig: WeightOnlyGPTQConfig,
    Fp8Config: WeightOnlyFp8Config,
    compressed_tensors.CompressedTensorsConfig: WeightOnlyCompressedConfig,
}
