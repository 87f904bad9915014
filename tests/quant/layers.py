"""Build upstream's layers as one rank of several would, with no engine."""

import copy
import functools
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
from vllm.longtail.quant.selection import config_class
from vllm.longtail.quant.settings import check_settings
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.utils.torch_utils import set_default_torch_dtype


def read_config(fields):
    check_settings(fields)
    method = fields["quant_method"]
    return config_class(method, get_quantization_config(method)).from_config(fields)


@functools.cache
def _default_config():
    return VllmConfig()


@contextmanager
def as_rank(rank=0, ranks=1, dtype=torch.half, backend="volta", **sections):
    config = copy.copy(_default_config())
    config.compilation_config.static_forward_context.clear()
    config.kernel_config = KernelConfig(linear_backend=backend, moe_backend=backend)
    vars(config).update(sections)
    alone = SimpleNamespace(rank_in_group=0, world_size=1)
    group = SimpleNamespace(rank_in_group=rank, world_size=ranks)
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


def build_experts(fields, *sizes, **options):
    """`sizes` are the experts, top k, hidden size and intermediate size."""
    config = fields and read_config(fields)
    runner = FusedMoEFactory(
        *sizes, quant_config=config, prefix="mlp.experts", **options
    )
    return runner.routed_experts


def load(layer, tensors, *shard):
    for name, tensor in tensors.items():
        if name != "g_idx":  # which upstream drops before any layer sees it
            parameter = getattr(layer, name)
            parameter.weight_loader(parameter, tensor, *shard)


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
