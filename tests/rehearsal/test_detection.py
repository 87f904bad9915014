"""The rehearsal can fail: on upstream as released, and on faults planted here."""

import subprocess
import sys
from functools import partial
from unittest import mock

import pytest

from tests.support.harness import MACHINES, MockedMachine
from tools.base.checkout import Checkout
from tools.rehearsal import families, plan
from tools.rehearsal.plan import ONE_PROCESS
from tools.upstream import history

SCENARIO = plan.Scenario("eager", {"enforce_eager": True}, {"Text": "text"})


@pytest.fixture(scope="module")
def unpatched(tmp_path_factory):
    tree = tmp_path_factory.mktemp("unpatched")
    archive = ["git", "-C", Checkout().staged, "archive", history.BASE, "vllm"]
    files = subprocess.run(archive, check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", tree], input=files, check=True)
    with MockedMachine(MACHINES["bare_v100"](), tree) as opened:
        yield opened


def answer():
    from tools.rehearsal.engine import try_features

    return try_features(families.QWEN3, plan.SMALL | SCENARIO.arguments, ["text"])


def answer_with_flash_attn_built():
    sys.modules["vllm.vllm_flash_attn"] = mock.MagicMock()
    return answer()


@pytest.mark.exhaustive
def test_upstream_needs_flash_attn(unpatched):
    record = unpatched.run(answer, environment=ONE_PROCESS)
    assert (
        "vllm_flash_attn requires the CUDA flash attention" in record.log + record.error
    )


@pytest.mark.exhaustive
def test_upstream_then_needs_flashinfer(unpatched):
    record = unpatched.run(answer_with_flash_attn_built, environment=ONE_PROCESS)
    assert "topk_topp_sampler.py" in record.error
    assert "import of flashinfer halted" in record.error


@pytest.mark.exhaustive
def test_upstream_then_falls_back_to_triton_attention(unpatched):
    environment = ONE_PROCESS | {"VLLM_USE_FLASHINFER_SAMPLER": "0"}
    record = unpatched.run(answer_with_flash_attn_built, environment=environment)
    assert "attention went to kernel_unified_attention" in plan.failures(
        record, SCENARIO
    )


def answer_with_rotary_left_out():
    from tools.rehearsal.mock import op_models

    op_models.rotary_embedding = lambda *arguments: None
    return answer()


def test_a_wrong_answer_is_noticed(v100):
    (failure,) = plan.failures(v100.run(answer_with_rotary_left_out), SCENARIO)
    assert "a log-probability is off by" in failure


def call_op(name, dtype):
    import torch

    namespace, op = name.split("::")
    tensor = torch.zeros(8, dtype=getattr(torch, dtype), device="cuda")
    getattr(getattr(torch.ops, namespace), op)(tensor)


def multiply_in_triton(size, dtype):
    import torch

    from tests.rehearsal.kernels import square

    square[(1,)](torch.ones(size**2, dtype=getattr(torch, dtype), device="cuda"), size)


def import_flash_attn():
    import flash_attn  # noqa: F401


def run_nvcc():
    with pytest.raises(FileNotFoundError):
        subprocess.run(["/nonexistent/nvcc"])


def read_a_value_during_capture():
    import torch

    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.ones(1, device="cuda").item()


def read_the_cache(index, *, released=False):
    from vllm.utils.extensible_tensor import ExtensibleTensor

    cache = ExtensibleTensor(4 << 20, device="cuda")
    cache.resize_per_segment_(2 << 20, zero_new=True)
    if released:
        cache.release_physical()
    return cache.full_view()[index].item()


def read_what_nothing_wrote():
    import torch

    types = (torch.half, torch.float, torch.float8_e4m3fn)
    tensors = [torch.empty(4, dtype=dtype, device="cuda") for dtype in types]
    workspace = torch.empty(4, dtype=torch.uint8, device="cuda").view(torch.half)
    return [bool(each.float().isnan().all()) for each in (*tensors, workspace)]


def test_memory_that_was_never_written_holds_nan(v100):
    assert v100.run(read_what_nothing_wrote).result == [True] * 4


def test_the_last_mapped_byte_of_the_cache_can_be_read(v100):
    assert v100.run(read_the_cache, (2 << 20) - 1).result == 0


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (partial(call_op, "_C::awq_gemm", "half"), "cannot run on sm70"),
        (partial(call_op, "_C::gptq_marlin_repack", "half"), "gptq_marlin_repack"),
        (
            partial(call_op, "_C::fused_qk_norm_rope", "bfloat16"),
            "cannot take bfloat16",
        ),
        (partial(multiply_in_triton, 512, "float"), "Hardware limit: 98304"),
        (partial(multiply_in_triton, 16, "bfloat16"), "square uses bf16"),
        (import_flash_attn, "flash_attn was imported"),
        (partial(read_the_cache, 2 << 20), "ended with status -11"),
        (partial(read_the_cache, 0, released=True), "ended with status -11"),
        (run_nvcc, "nvcc was run"),
        (read_a_value_during_capture, "during CUDA graph capture"),
    ],
)
def test_planted_fault(v100, fault, problem):
    assert problem in "\n".join(v100.run(fault).problems)


def replay_after_changing_both_operands():
    import torch

    graph, x, scale = torch.cuda.CUDAGraph(), torch.ones(1, device="cuda"), [2]
    with torch.cuda.graph(graph):
        y = x * scale[0]
    x.fill_(5)
    scale[0] = 3
    graph.replay()
    return y.item()


def test_a_replayed_graph_reads_tensors_anew_but_not_python_values(v100):
    assert v100.run(replay_after_changing_both_operands).result == 10


def count_launches():
    from tools.kernels.executor import Executor
    from tools.rehearsal import features
    from tools.rehearsal.engine import start

    engine = start(families.QWEN3, plan.SMALL | SCENARIO.arguments)
    executor = Executor()
    executor.reset()
    engine.generate("A prompt of more tokens than a decode step", features.parameters())
    return [executor.launches(k) for k in ("prefill_attention", "write_kv_cache")]


def test_our_ops_reach_the_host_executor(v100):
    layers, steps = 2, 3
    record = v100.run(count_launches, environment=ONE_PROCESS)
    assert record.problems == []
    assert record.result == [layers, layers * steps]
