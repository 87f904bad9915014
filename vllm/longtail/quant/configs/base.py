"""From the schemes of a layer's matrices to the method that runs it."""

from collections.abc import Callable
from typing import Any

import torch

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.longtail.quant import backends
from vllm.longtail.quant.backends import refusal
from vllm.longtail.quant.formats import Scheme
from vllm.longtail.quant.linear import WeightOnlyKernel, WeightOnlyLinearMethod
from vllm.longtail.quant.mixed import MixedLinearMethod
from vllm.longtail.quant.moe import WeightOnlyMoEMethod
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    StackedColumnParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

# By the names of a linear layer's matrices. None for one that is left unquantized.
Schemes = dict[str, Scheme | None]
# Of the gate and up projections, and of the down projection.
ExpertSchemes = tuple[Scheme, Scheme] | None

OTHER = "Use another quantization of this model"
# Some models fuse these without declaring it, as Qwen3-MoE does in a dense layer.
_USUAL_PARTS = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
}


class WeightOnlyConfig(QuantizationConfig):
    moe_method: type[WeightOnlyMoEMethod] = WeightOnlyMoEMethod
    runs_on_our_kernels = False  # in the cpu wheel, only if a flag asks

    def scheme_of(self, layer: Any, name: str) -> Scheme | None:
        """Of the layer, or of one matrix in it. None if that is left unquantized."""
        raise NotImplementedError

    def linear_schemes(self, layer: Any, name: str) -> Schemes:
        return {name: self.scheme_of(layer, name)}

    def expert_schemes(self, layer: RoutedExperts, name: str) -> ExpertSchemes:
        scheme = self.scheme_of(layer, name)
        return (scheme, scheme) if scheme else None

    def beyond_upstream(self) -> str | None:
        """What the checkpoint has that upstream's methods would misread."""
        return None

    def method_for_other(self, layer: Any, name: str) -> Any:
        """For attention, which may have scales for its cache, and for embeddings."""
        return super().get_quant_method(layer, name)

    @classmethod
    def get_min_capability(cls) -> int:
        return WeightOnlyKernel.get_min_capability()

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | ParallelLMHead | RoutedExperts):
            return self.method_for_other(layer, prefix)
        is_experts = isinstance(layer, RoutedExperts)
        if is_experts:
            flag, backend = "--moe-backend", layer.moe_config.moe_backend
        else:
            flag = "--linear-backend"
            backend = get_current_vllm_config().kernel_config.linear_backend
        if not (backends.is_selected(backend) or backends.is_default()):
            return self._upstream_method(layer, prefix, flag)

        if self.online_quantization_config is not None:
            # Our lower capability would let its kernels through too.
            reason = "they cannot quantize as the model loads. Remove the flag"
            raise refusal("--quantization-config", reason)
        if (method := self._our_method(layer, prefix)) is None:
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        if not backends.is_selected(backend):
            raise ValueError(
                f"{flag} {backend} cannot run {prefix}: this wheel has only the "
                f"{backends.family()} kernels for quantized weights. Remove the flag."
            )
        if envs.VLLM_BATCH_INVARIANT:
            reason = "their sums depend on the batch. Unset VLLM_BATCH_INVARIANT"
            raise refusal(prefix, reason)
        self.runs_on_our_kernels = True
        return method

    def _our_method(self, layer: Any, name: str) -> Any:
        if isinstance(layer, RoutedExperts):
            pair = self.expert_schemes(layer, name)
            return pair and self.moe_method(*pair, name, layer.moe_config)
        schemes = self.linear_schemes(layer, name)
        scheme, *others = set(schemes.values())
        if not others:
            return scheme and WeightOnlyLinearMethod(scheme, name)
        if not isinstance(layer, StackedColumnParallelLinear):
            raise refusal(name, f"its fused matrices' schemes differ. {OTHER}")
        return MixedLinearMethod(schemes)

    def _upstream_method(self, layer: Any, name: str, flag: str) -> Any:
        """For the cpu wheel's own kernels. Refuses what only we let through."""
        if feature := self.beyond_upstream():
            raise ValueError(
                f"This checkpoint is {feature}, which needs {flag} {backends.family()}."
            )
        dtype = get_current_vllm_config().model_config.dtype
        if dtype not in super().get_supported_act_dtypes():
            raise ValueError(
                f"{name} needs {flag} {backends.family()} to run in {dtype}. "
                "Or pass --dtype float16."
            )
        return super().get_quant_method(layer, name)

    def schemes_by_part(self, layer: Any, name: str) -> Schemes:
        """For a checkpoint that stores a fused layer's matrices one by one."""
        parent, dot, fused = name.rpartition(".")
        parts = (_USUAL_PARTS | self.packed_modules_mapping).get(fused, [fused])
        names = [parent + dot + part for part in parts]
        return {each: self.scheme_of(layer, each) for each in names}

    def schemes_by_part_or_whole(self, layer: Any, name: str) -> Schemes:
        """For a config that may name either, where upstream understands both."""
        schemes = self.schemes_by_part(layer, name)
        if len(set(schemes.values())) > 1:
            return schemes
        return {name: self.scheme_of(layer, name)}


def schemes_by_projection(
    layer: RoutedExperts,
    name: str,
    scheme_of: Callable[[str], Scheme | None],
    experts: int | None = None,
) -> ExpertSchemes:
    """Asks about the matrices of the first `experts`, or of all."""

    def shared_by(*projections: str | None) -> Scheme | None:
        found = {
            scheme_of(matrix := f"{name}.{expert}.{projection}"): matrix
            for expert in range(experts or layer.moe_config.num_logical_experts)
            for projection in filter(None, projections)
        }
        if len(found) > 1:
            first, second, *_ = found.values()
            problem = f"{first} and {second} are quantized differently"
            raise refusal(name, f"{problem}, and one product takes both. {OTHER}")
        return next(iter(found))

    up = shared_by(layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name)
    down = shared_by(layer.ckpt_down_proj_name)
    if bool(up) != bool(down):
        raise refusal(name, f"only some of their projections are quantized. {OTHER}")
    return (up, down) if up and down else None


def group_size(stated: int | None) -> int | None:
    return None if stated == -1 else stated
