"""Build upstream's layers as one rank of several would, with no engine."""

import copy
import functools
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
from vllm.longtail.quant.selection import check_method, config_class
from vllm.longtail.quant.settings import check_settings
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.utils.torch_utils import set_default_torch_dtype

# Upstream's names, by ModelOpt's algorithm or else by the writer's method.
_METHODS = {
    **dict.fromkeys(("NVFP4", "MXFP4"), "modelopt_fp4"),
    "MIXED_PRECISION": "modelopt_mixed",
    "auto-round": "inc",
    "mxfp4": "gpt_oss_mxfp4",
}
# gate_up_proj is left undeclared, as some models leave it.
_FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "in_proj_qkvz": ["in_proj_qkv", "in_proj_z"],
}


def read_config(fields):
    check_settings(fields)
    stated = fields["quant_method"]
    method = _METHODS.get(fields.get("quant_algo", stated), stated)
    check_method(SimpleNamespace(quantization=method))
    config = config_class(method, get_quantization_config(method)).from_config(fields)
    config.packed_modules_mapping = _FUSED
    return config


@functools.cache
def _default_config():
    return VllmConfig()


@contextmanager
def as_rank(
    rank=0, ranks=1, dtype=torch.half, backend="volta", gather=None, **sections
):
    config = copy.copy(_default_config())
    config.compilation_config.static_forward_context.clear()
    config.kernel_config = KernelConfig(linear_backend=backend, moe_backend=backend)
    vars(config).update(sections)
    alone = SimpleNamespace(rank_in_group=0, world_size=1)
    group = SimpleNamespace(rank_in_group=rank, world_size=ranks, all_gather=gather)
    with (
        mock.patch.multiple(
            "vllm.distributed.parallel_state",
            _TP=group,
            _EP=group,
            _DP=alone,
            _PCP=alone,
        ),
        set_current_vllm_config(config),
        set_default_torch_dtype(dtype),
        torch.no_grad(),
    ):
        yield


def sum_over_ranks(ranks, build, **sections):
    """`build` gives a function for the current rank. Add up what those return.

    If they exchange inputs, a first round collects them."""
    functions, collected = [], []

    def collect(rows, dim):
        collected.append(rows.clone())
        return torch.cat([rows] * ranks, dim)

    total = 0
    for rank in range(ranks):
        with as_rank(rank, ranks, gather=collect, **sections):
            functions.append(build(rank))
            total += functions[-1]().float()
    if not collected:
        return total
    with as_rank(gather=lambda _, dim: torch.cat(collected, dim), **sections):
        return sum(function().float() for function in functions)


def build_experts(fields, *sizes, prefix="mlp.experts", **options):
    """`sizes` are the experts, top k, hidden size and intermediate size."""
    config = read_config(fields) if isinstance(fields, dict) else fields
    runner = FusedMoEFactory(*sizes, quant_config=config, prefix=prefix, **options)
    return runner.routed_experts


def load(layer, tensors, *shard):
    for name, tensor in as_given(layer, tensors):
        parameter = getattr(layer, name)
        parameter.weight_loader(parameter, tensor, *shard)


def as_given(layer, tensors):
    """What is left of a checkpoint's tensors when they reach a layer."""
    if not (config := getattr(layer, "quant_config", None)):
        return tensors.items()
    dotted = [(f".{name}", tensor) for name, tensor in tensors.items()]
    mapped = config.get_checkpoint_weight_mapper().apply(dotted)
    return [(name[1:], tensor) for name, tensor in mapped]


def finish(layer):
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def random_matrix(outputs, inputs):
    """Scales differ along both sides, so that a misplaced one shows."""
    sizes = torch.rand(outputs, 1) * torch.linspace(0.3, 2, inputs) + 0.1
    return torch.randn(outputs, inputs) * sizes * inputs**-0.5


def assert_close(found, expected, tolerance=4e-3):
    error = (found.float() - expected).abs().amax(-1) / expected.abs().amax(-1)
    assert error.max() < tolerance
