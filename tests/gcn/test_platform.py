"""What the engine makes of the card and its flags. No checkpoint here has weights."""

import os
from unittest import mock

import pytest

from tests.rehearsal.test_import_guards import import_as_a_trainer_would, rotate
from tests.rehearsal.test_settings import SPARSE_DEEPSEEK, settle
from tools.rehearsal.families import GEMMA3, QWEN3, QWEN3_5
from tools.rehearsal.machine import Cards


@pytest.fixture
def on(mi50, k100_ai):
    machines = {"mi50": mi50, "k100_ai": k100_ai}

    def run(machine, function, *arguments, cards=None, **keywords):
        return machines[machine].run(function, *arguments, cards=cards, **keywords)

    return run


def describe_platform():
    from vllm._aiter_ops import is_aiter_found_and_supported
    from vllm.platforms import current_platform as platform

    return {
        "name": platform.get_device_name(),
        "GiB": platform.get_device_total_memory() >> 30,
        "cards": platform.device_count(),
        "dtypes": [str(d).removeprefix("torch.") for d in platform.supported_dtypes],
        "newer": [
            platform.supports_fp8(),
            platform.has_device_capability(89),
            platform.is_device_capability_family(90),
            platform.is_fully_connected([0, 1]),
            is_aiter_found_and_supported(),
        ],
    }


@pytest.mark.parametrize(
    ("machine", "name", "memory", "dtypes"),
    [
        ("mi50", "AMD Instinct MI50/MI60", 32, ["float16", "float32"]),
        ("k100_ai", "K100_AI", 64, ["bfloat16", "float16", "float32"]),
    ],
)
def test_the_card_is_known_without_amdsmi(on, machine, name, memory, dtypes):
    record = on(machine, describe_platform, cards=Cards(2))
    assert record.problems == []
    expected = {"name": name, "GiB": memory, "cards": 2, "dtypes": dtypes}
    assert record.result == expected | {"newer": [False] * 5}


@pytest.mark.parametrize(
    ("machine", "family", "flags", "expected"),
    [
        ("mi50", GEMMA3, {}, ["float16", "auto", "GCN"]),
        ("mi50", QWEN3, {"dtype": "float32"}, ["float32", "auto", "TRITON_ATTN"]),
        (
            "mi50",
            QWEN3,
            {"dtype": "float32", "kv_cache_dtype": "float16"},
            ["float32", "float16", "GCN"],
        ),
        ("k100_ai", GEMMA3, {}, ["bfloat16", "auto", "TRITON_ATTN"]),
        ("k100_ai", QWEN3, {"kv_cache_dtype": "fp8"}, ["bfloat16", "fp8", "GCN"]),
    ],
)
def test_what_is_chosen(on, machine, family, flags, expected):
    record = on(
        machine, settle, family, cards=Cards(2), tensor_parallel_size=2, **flags
    )
    assert record.problems == []
    assert list(record.result.values()) == [*expected, False]


@pytest.mark.parametrize(
    ("machine", "family", "flags", "remedy"),
    [
        ("mi50", QWEN3, {"dtype": "bfloat16"}, "gfx906 has no bfloat16. Remove"),
        ("mi50", QWEN3, {"attention_backend": "ROCM_ATTN"}, "backend for gfx906"),
        ("mi50", QWEN3, {"attention_backend": "VOLTA"}, "Pass GCN or TRITON_ATTN"),
        ("mi50", QWEN3, {"linear_backend": "volta"}, "only the sm70 and cpu wheels"),
        ("k100_ai", QWEN3, {"moe_backend": "aiter"}, "backend for gfx928"),
        ("k100_ai", QWEN3, {"attention_backend": "GCN"}, "pass --dtype float16"),
        (
            "k100_ai",
            QWEN3,
            {"attention_backend": "TRITON_ATTN", "kv_cache_dtype": "fp8"},
            "--kv-cache-dtype fp8. Pass GCN,",
        ),
        ("k100_ai", SPARSE_DEEPSEEK, {}, "with dense attention"),
    ],
)
def test_what_is_refused(on, machine, family, flags, remedy):
    assert remedy in on(machine, settle, family, **flags).error


def test_the_vendors_flash_attn_is_left_to_others(k100_ai):
    assert k100_ai.run(import_as_a_trainer_would).problems == []
    assert k100_ai.run(rotate).problems == []
    record = k100_ai.run(import_as_a_trainer_would, "flash_attn")
    assert record.problems == ["flash_attn was imported"]


def start_worker_on(architecture):
    import torch

    from vllm.platforms import current_platform

    card = torch.cuda.get_device_properties(0)
    card.gcnArchName = architecture
    with mock.patch.object(torch.cuda, "get_device_properties", return_value=card):
        current_platform.check_if_supports_dtype(torch.float16)


def test_a_worker_refuses_another_chip(on):
    error = on("mi50", start_worker_on, "gfx908:xnack-").error
    assert "is gfx908. Install the gfx908 wheel, or choose cards" in error


def load_model_classes(*architectures):
    from vllm.platforms import current_platform

    for architecture in architectures:
        current_platform.verify_model_arch(architecture)


def test_model_code_for_an_mi300_is_called_untried(on):
    others = ("Qwen3ForCausalLM", "Qwen3_5ForCausalLM")
    record = on("k100_ai", load_model_classes, "DeepseekV4ForCausalLM", *others)
    assert record.log.count("is untried on gfx928") == 1
    assert "DeepseekV4ForCausalLM is written for an MI300" in record.log


def shut_down_under_torch_2_11():
    import torch

    from vllm.distributed import cleanup_dist_env_and_memory

    vars(torch.accelerator).pop("empty_host_cache", None)
    cleanup_dist_env_and_memory()


def test_the_engine_stops_cleanly_under_torch_2_11(on):
    assert on("k100_ai", shut_down_under_torch_2_11).problems == []


def split_under_torch_2_11():
    import torch
    from torch.fx.passes import split_module
    from torch.torch_version import TorchVersion

    from vllm.compilation.backends import split_graph

    split = split_module.split_module

    def older(graph, root, callback, keep_original_order):
        return split(graph, root, callback, keep_original_order=keep_original_order)

    torch.__version__, split_module.split_module = TorchVersion("2.11.0+das"), older
    graph, _ = split_graph(torch.fx.symbolic_trace(lambda x: x + 1), [])
    return graph(2)


def test_a_graph_is_split_under_torch_2_11(on):
    record = on("k100_ai", split_under_torch_2_11)
    assert (record.problems, record.result) == ([], 3)


def buffer_ops_under(triton_version, family):
    import triton

    triton.__version__ = triton_version
    settle(family)
    return os.environ.get("AMDGCN_USE_BUFFER_OPS")


@pytest.mark.parametrize(
    ("triton", "family", "expected"),
    [("3.6.0", QWEN3_5, "0"), ("3.6.0", QWEN3, None), ("3.8.0", QWEN3_5, None)],
)
def test_triton_3_6_compiles_qwen3_5_without_buffer_ops(on, triton, family, expected):
    record = on("k100_ai", buffer_ops_under, triton, family)
    assert (record.problems, record.result) == ([], expected)
