"""Every field that the writers of our formats put in a quantization_config.

One that is ignored can change what the weights mean, so each is honoured, a mere note,
or refused by name. The lists are from the sources of AutoGPTQ 0.7.1, AutoAWQ 0.2.9,
GPTQModel 7.7, auto-round 0.16, Optimum 2.3, transformers 5 and compressed-tensors.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from vllm.logger import init_logger

logger = init_logger(__name__)

Config = Mapping[str, Any]

# By upstream's parsers or by configs/, which also refuse the values that cannot run.
_HONOURED = """
    activation_scheme bits config_groups desc_act dynamic expert_dtype group_size ignore
    ignored_layers kv_cache_scheme lm_head method modules_in_block_to_quantize
    modules_to_not_convert moe_sparsity_config q_group_size quant_method
    quantization_status scale_fmt sparsity_config store_dtype sym total_num_heads
    total_num_kv_heads transform_config w_bit weight_block_size zero_point
    block_name_to_quantize extra_config packing_format to_quant_block_names
"""
# How the weights were found, or which kernel the writer would run them on. Settings for
# activations are among them: with 16-bit activations, the same weights are more exact.
_NOTES = """
    act_bits act_data_type act_dynamic act_group_aware act_group_size act_per_tensor
    act_sym activation amp autoround_version backend batch_size
    cache_block_outputs damp_auto_increment damp_percent dataset dequantize
    disable_exllama do_fuse enable_minmax_tuning enable_norm_bias_tuning
    enable_quanted_input exllama_config fuse_max_seq_len
    global_compression_ratio gradient_accumulate_steps iters layer_config
    low_gpu_mem_usage lr max_input_length meta minmax_lr model_file_base_name
    model_name_or_path model_seqlen module_name_preceding_first_block modules_to_fuse
    mse nsamples pad_token_id provider quant_block_list run_compressed
    scale_dtype seqlen static_attention_dtype static_groups static_kv_dtype
    static_attention_granularity static_kv_granularity
    supported_types tokenizer true_sequential use_cuda_fp16
    use_exllama use_optimized_inference version weight_per_tensor weight_scale_method
"""
# Harmless only when unset, with what each means otherwise.
_MUST_BE_UNSET = {
    "adapter": "the weights need an adapter beside them",
    "awq_gemm_checkpoint": "the weights are in AWQ's layout",
    "is_marlin_format": "the weights are in Marlin's layout",
    "modules_to_convert": "other layers than linear ones are quantized",
    "rotation": "activations must be rotated as the model runs",
    "rotation_config": "activations must be rotated as the model runs",
    "spinquant_config": "activations must be rotated as the model runs",
    "super_bits": "the scales are quantized too",
    "super_group_size": "the scales are quantized too",
    "weight_scale_semantics": "the weights are divided by their scales",
}
_E4M3 = ("e4m3", "float8_e4m3fn", "fp8")
_GPTQ = ("gptq", "gptq_v2")
# transformers names ExLlama's and Intel's kernels here, and they read `gemm`.
_AWQ = ("gemm", "exllama", "ipex")
_INTEGERS = {"data_type": ("int", "int_sym", "int_asym"), "pack_dtype": ("int32",)}
# The values that we read, by method.
_VALUES: dict[str, dict[str, tuple[str, ...]]] = {
    "gptq": _INTEGERS | {"format": _GPTQ, "checkpoint_format": _GPTQ},
    "awq": _INTEGERS | dict.fromkeys(("format", "checkpoint_format", "version"), _AWQ),
    "fp8": dict.fromkeys(("fmt", "format", "checkpoint_format"), _E4M3),
    "compressed-tensors": {},
    "auto-round": {},
}
_KNOWN = {*_HONOURED.split(), *_NOTES.split(), *_MUST_BE_UNSET, "format"}
_KNOWN_BY_METHOD = {"auto-round": ("data_type", "fmt")}


def check_settings(config: Config) -> None:
    """Other methods run only on upstream's kernels, and are left to it."""
    if problem := first_problem(config):
        raise ValueError(
            f"This checkpoint cannot be served: its {problem}. Use another "
            "quantization of this model."
        )
    if (method := _method(config)) not in _VALUES:
        return
    read = {*_KNOWN, *_VALUES[method], *_KNOWN_BY_METHOD.get(method, ())}
    if unknown := sorted(key for key in config.keys() - read if config[key]):
        logger.warning_once(
            "No quantizer that we know writes %s in a quantization_config, so it is "
            "taken for a note.",
            ", ".join(unknown),
        )


def first_problem(config: Config) -> str | None:
    if _method(config) not in _VALUES:
        return None
    return next(
        (f"quantization_config has {problem}" for problem in _problems(config)), None
    )


def _method(config: Config) -> str:
    return str(config.get("quant_method")).lower()


def _problems(config: Config) -> Iterator[str]:
    method = _method(config)
    for key, meaning in _MUST_BE_UNSET.items():
        if config.get(key):
            yield f"{key} {config[key]!r}, so {meaning}"
    rules = {k: v for k, v in (config.get("dynamic") or {}).items() if v}
    for fields in (config, *rules.values()):
        for key, known in _VALUES[method].items():
            # transformers' own classes hold enumerations, which print their names.
            value = getattr(fields.get(key), "value", fields.get(key))
            if value and str(value).lower() not in known:
                yield f"{key} {value!r}, where only {' or '.join(known[:2])} is read"
    if method == "awq":
        yield from _awq_problems(config, rules)
    elif method == "compressed-tensors":
        yield from _uncompressed(config)


def _awq_problems(config: Config, rules: Mapping[str, Config]) -> Iterator[str]:
    if config.get("backend") == "llm-awq":
        yield "backend 'llm-awq', whose layout is not gemm"
    for pattern, rule in rules.items():
        for key in rule.keys() & {"bits", "group_size"}:
            if rule[key] != config.get(key) and not pattern.startswith("-:"):
                yield f"a dynamic rule for {key}, which is read only for GPTQ"


def _uncompressed(config: Config) -> Iterator[str]:
    """As llm-compressor writes with save_compressed=False."""
    if (status := config.get("quantization_status")) == "compressed":
        return
    for group in (config.get("config_groups") or {}).values():
        if not isinstance(group, Mapping) or not group.get("weights"):
            continue
        if (group.get("format") or config.get("format")) == "dense":
            yield (
                f"format 'dense' and quantization_status {status!r}, so the weights "
                "were saved before they were rounded"
            )
