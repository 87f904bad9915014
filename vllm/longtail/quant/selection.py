"""Where upstream's choice of quantization and expert kernels reaches ours.

Upstream imports this while it builds its configuration, so layers are imported late.
"""

from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger
from vllm.longtail.common.device import current_chip
from vllm.longtail.common.models import needs_tritons_experts
from vllm.longtail.kernels import FAMILIES, choices, matmul
from vllm.longtail.quant import backends
from vllm.longtail.quant.backends import refusal

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

logger = init_logger(__name__)

_WHEELS_WITH = {"volta": "sm70", "gcn": "HIP"}
_FORMATS = "AWQ, GPTQ, AutoRound, compressed-tensors, ModelOpt or FP8"
_SLIMQUANT = "slimquant_w4a8"


def check_method(model: "ModelConfig") -> None:
    """Add the one method that upstream lacks, and refuse those that are unknown."""
    from vllm.model_executor.layers import quantization

    if model.quantization in quantization.QUANTIZATION_METHODS:
        return
    if model.quantization == _SLIMQUANT and backends.has_kernels():
        from vllm.longtail.quant.configs.slimquant import SlimQuantConfig

        quantization.register_quantization_config(_SLIMQUANT)(SlimQuantConfig)
    elif backends.is_default():
        raise _unknown_method(_writers_name(model))


def config_class(method: str, upstream: type) -> type:
    """The class that reads the checkpoint's quantization_config."""
    if not backends.has_kernels():
        return upstream
    from vllm.longtail.quant.configs import SUBCLASSES, WeightOnlyConfig

    # A plugin's method brings its own kernels.
    is_built_in = upstream.__module__.startswith("vllm.")
    is_known = upstream in SUBCLASSES or issubclass(upstream, WeightOnlyConfig)
    if backends.is_default() and is_built_in and not is_known:
        raise _unknown_method(method)
    return SUBCLASSES.get(upstream, upstream)


def register_config_class(model: "ModelConfig") -> None:
    """Have upstream read the checkpoint's quantization_config with `config_class`."""
    from vllm.model_executor.layers import quantization

    check_method(model)  # perhaps in another process than at first
    registered = quantization.get_quantization_config(model.quantization)
    if (ours := config_class(_writers_name(model), registered)) is not registered:
        quantization.register_quantization_config(model.quantization)(ours)


def check_backends(config: "VllmConfig") -> None:
    """Upstream passes over a requested backend that has no kernel. We refuse."""
    flags = config.kernel_config
    per_scheme = (flags.linear_backend_per_quant or {}).values()
    for name in set(per_scheme).intersection(FAMILIES):
        raise refusal("one scheme alone", f"pass --linear-backend {name}", name)
    asked = [n for n in FAMILIES if n in (flags.linear_backend, flags.moe_backend)]
    if not asked:
        return
    for name in asked:
        if not backends.has_kernels(name):
            wheels = f"only the {_WHEELS_WITH[name]} and cpu wheels have them"
            reason = f"{wheels}. Remove the backend's flag"
            raise refusal("from this wheel", reason, name)
    if len(asked) > 1:
        first, second = asked
        raise refusal(f"beside the {first} ones", "give both flags one value", second)
    from vllm.longtail.quant.configs import WeightOnlyConfig

    if not isinstance(config.quant_config, WeightOnlyConfig | None):
        raise _unknown_method(_writers_name(config.model_config), *asked)


def _writers_name(model: "ModelConfig") -> str:
    """As the checkpoint has it. Upstream renames some methods."""
    stated = model.model_arch_config.quantization_config or {}
    method = stated.get("quant_method") or ""
    if method.startswith("modelopt"):
        algorithm = stated.get("quantization", stated).get("quant_algo")
        return f"modelopt with quant_algo {algorithm}"
    # With these, it is a flag or the architecture that has chosen another reader.
    is_read = method in ("", "awq", "gptq", "compressed-tensors", "fp8")
    return model.quantization if is_read else method


def _unknown_method(method: str, backend: str | None = None) -> ValueError:
    return refusal(
        f"the quantization method {method}",
        f"they read {_FORMATS} checkpoints. Use one, with no --quantization flag",
        backend,
    )


def unquantized_experts(moe: Any) -> type | None:
    """Our experts class, or None to let upstream choose, which gives Triton's."""
    triton_failure = choices.failure_in(choices.TRITON_EXPERTS)
    if triton_failure and moe.moe_backend == "triton":
        raise ValueError(f"Remove --moe-backend triton: {triton_failure}.")
    if not backends.is_selected(moe.moe_backend):
        return None
    is_asked_for, chip = moe.moe_backend != "auto", current_chip()
    may_take_triton = not (is_asked_for or triton_failure)
    if may_take_triton and chip and chip.triton_uses_matrix_cores:
        return None  # only Triton's kernel reaches them
    if may_take_triton and needs_tritons_experts():
        return None
    from vllm.longtail.quant.experts import GroupedExperts

    if (reason := GroupedExperts.unsupported_reason(moe)) is None:
        has_only_twin = matmul.failure("fp16", for_experts=True, twins_may_serve=False)
        # Triton's kernel is faster than the twin.
        return None if has_only_twin and may_take_triton else GroupedExperts
    if is_asked_for:
        raise refusal("these experts", reason)
    if triton_failure:
        raise refusal("these experts", f"{reason}. Nor can Triton: {triton_failure}")
    logger.warning_once(
        "The experts run on Triton, %ssince the %s kernel cannot take them: %s.",
        "with the tensor cores idle, " if chip and chip.has_matrix_cores else "",
        backends.family(),
        reason,
    )
    return None
