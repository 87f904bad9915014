"""The GPU engine on a mocked MI50 and K100-AI, with no flag to choose a kernel. Every
answer is held to transformers. The vendors' add-ons are installed, and importing one
is a fault; the MI50's amdsmi says gfx9006, and the K100-AI has none."""

import dataclasses
import os
import re
from functools import partial
from unittest import mock

import pytest

from tests.quant.checkpoints import write_quantized
from tests.quant.recipes import AWQ, GPTQ, preset
from tools.base.checkout import Checkout
from tools.rehearsal import families, gcn, plan
from tools.rehearsal.checkpoints import write_checkpoint

EAGER = {"enforce_eager": True}
# From a guide for another chip. The runs in eager mode have it.
LEFT_OVER = {"VLLM_ROCM_USE_AITER": "1"}
FEW_ROWS, WEIGHT_ONLY, EXPERTS = (
    f"longtail::{name}_matmul" for name in ("few_row", "weight_only", "expert")
)


def answer(family, pair, arguments, feature):
    from tests.quant import rehearsed
    from tools.rehearsal import features

    rehearsed.answer(family, pair, arguments, getattr(features, feature))


def rehearse(
    machine,
    folder,
    has_matrix_cores,
    family,
    feature,
    recipe=None,
    answer=answer,
    **flags,
):
    """The checkpoints are in bf16."""
    write_checkpoint(family, folder / "source")
    pair = write_quantized(folder / "source", recipe, folder)
    if has_matrix_cores and "dtype" not in flags:
        # bf16 rounds more coarsely than fp16.
        family = dataclasses.replace(family, tolerance=2 * family.tolerance)
    on_triton = has_matrix_cores and "attention_backend" not in flags
    scenario = plan.Scenario("", plan.SMALL | flags, {feature: feature}, on_triton)
    call = partial(answer, family, pair, scenario.arguments, feature)
    left_over = LEFT_OVER if "enforce_eager" in flags else {}
    record = machine.run(
        call, cards=scenario.cards, environment=plan.ONE_PROCESS | left_over
    )
    assert plan.problems(record, scenario) == []
    assert "Failed to" not in record.log
    return record


@pytest.fixture
def on_mi50(mi50, tmp_path):
    return partial(rehearse, mi50, tmp_path, False)


@pytest.fixture
def on_k100_ai(k100_ai, tmp_path):
    return partial(rehearse, k100_ai, tmp_path, True)


def our_products(record):
    return record.names("op") & {FEW_ROWS, WEIGHT_ONLY, EXPERTS}


def assert_used_rccl(record):
    assert "nccl" in record.names("process_group")
    assert not any(
        "custom_ar::" in op and "meta" not in op for op in record.names("op")
    )


def test_mi50_decodes_fp16_with_the_few_row_kernel_compiled_and_in_graphs(on_mi50):
    """Reported: 1.5 tokens/s from rocBLAS. The prompts take 27 rows, the answers 2."""
    record = on_mi50(families.QWEN3, "text")
    assert our_products(record) == {FEW_ROWS}
    assert any(name.startswith("triton_") for name in record.names("launch"))


@pytest.mark.exhaustive
def test_mi50_awq_with_many_requests(on_mi50):
    record = on_mi50(
        families.QWEN2_5, "many_requests", AWQ(128), **EAGER, max_num_seqs=20
    )
    assert our_products(record) == {WEIGHT_ONLY, FEW_ROWS}


def test_mi50_experts_on_two_cards(on_mi50):
    record = on_mi50(families.QWEN3_MOE, "text", **EAGER, tensor_parallel_size=2)
    assert our_products(record) == {EXPERTS, FEW_ROWS}
    assert_used_rccl(record)


def test_mi50_quantized_experts(on_mi50):
    """Reported: Triton failed to compile."""
    record = on_mi50(families.QWEN3_MOE, "text", GPTQ(4, 128), **EAGER)
    assert our_products(record) == {WEIGHT_ONLY, EXPERTS, FEW_ROWS}
    assert not any("moe" in name for name in record.names("triton"))


def test_mi50_vision(on_mi50):
    on_mi50(families.QWEN2_VL, "image", **EAGER)


def test_k100_ai_dense_in_bf16_compiled_and_in_graphs(on_k100_ai):
    record = on_k100_ai(families.QWEN3, "text")
    assert our_products(record) == set()
    assert any(name.startswith("triton_") for name in record.names("launch"))


@pytest.mark.exhaustive
def test_k100_ai_awq_with_many_requests(on_k100_ai):
    """Reported: a crash in a vendor kernel. AWQ checkpoints are mostly in fp16."""
    flags = EAGER | {"max_num_seqs": 8, "dtype": "float16"}
    record = on_k100_ai(families.QWEN2_5, "many_requests", AWQ(128), **flags)
    assert our_products(record) == {WEIGHT_ONLY, FEW_ROWS}


def test_k100_ai_experts_on_two_pcie_cards(on_k100_ai):
    """Reported: garbage from a launch of 1,024 threads, and a hang in all-reduce."""
    record = on_k100_ai(families.QWEN3_MOE, "text", **EAGER, tensor_parallel_size=2)
    assert "fused_moe_kernel" in record.names("launch")
    assert_used_rccl(record)


def answer_with_wheel(wheel):
    from tools.rehearsal import engine
    from tools.rehearsal.mock import ops

    ops.route_upstreams(wheel)
    return engine.try_features(families.QWEN3_MOE, plan.SMALL | EAGER, ["text"])


def test_k100_ai_does_not_start_if_built_with_dtks_own_limit_on_threads(k100_ai):
    wheel = gcn.as_built_by_dtk(gcn.hip_wheel(gcn.K100_AI), flags=[])
    record = k100_ai.run(answer_with_wheel, wheel, environment=plan.ONE_PROCESS)
    assert "threads, and was compiled for 256" in record.error


@pytest.mark.parametrize(("op", "threads"), gcn.THREADS_BY_OP.items())
def test_the_mocks_block_sizes_are_those_of_upstreams_launchers(op, threads):
    """A launcher's text is its function, and the macros that this calls."""
    function = re.compile(rf"^void {op.partition('::')[2]}\(.*?^}}", re.M | re.S)
    sources = (path.read_text() for path in Checkout().staged.glob("csrc/**/*.cu"))
    (found,) = filter(None, map(function.search, sources))
    macros = re.findall(r"^#define (\w+)((?:.*\\\n)*.*)", found.string, re.M)
    launcher = found[0] + "".join(body for name, body in macros if name in found[0])
    sizes = re.findall(r"(?:dim3 block\(|max_block_size =|threads =)[^;]*", launcher)
    assert max(map(int, re.findall(r"\b\d+\b", " ".join(sizes)))) == threads


def take_bfloat16(record):
    """For each of our products. Only the matrix cores' variants take bf16."""
    ours = (e for e in record.events["op"] if e["name"] in (WEIGHT_ONLY, EXPERTS))
    return {"torch.bfloat16" in each["dtypes"] for each in ours}


@pytest.mark.parametrize(
    ("family", "recipe", "flags"),
    [
        pytest.param(families.QWEN3_MOE, AWQ(128), plan.UNCOMPILED, id="awq"),
        pytest.param(families.QWEN3, preset("W8A8"), EAGER, id="w8a8"),
        pytest.param(
            *(families.QWEN3, preset("W8A8"), {}),
            id="w8a8, compiled",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_k100_ai_quantized_models_stay_in_bf16_on_the_matrix_cores(
    on_k100_ai, family, recipe, flags
):
    record = on_k100_ai(family, "text", recipe, **flags)
    assert (EXPERTS in our_products(record)) == (family is families.QWEN3_MOE)
    assert take_bfloat16(record) == {True}


def answer_with_amds_layout(cache, *arguments):
    """Of the check, only that of the 4-bit kernels on the matrix cores is run."""
    from tools.kernels.executor import Executor
    from vllm.longtail.tuning.check import case, supervisor

    def run(request):
        return [
            case.check(each, request.device, multiprocessors=1)
            if "int4_matrix" in each.name
            else case.Result(each.name, failure=None)
            for each in request.kernels
        ]

    os.environ["VLLM_CACHE_ROOT"] = str(cache)  # other jobs have stored a pass
    Executor().set_matrix_cores("mmac", compiled_for="mfma")
    with mock.patch.object(supervisor, "run", run):
        answer(*arguments)


@pytest.mark.exhaustive
def test_k100_ai_answers_rightly_if_the_layout_was_a_wrong_guess(on_k100_ai, tmp_path):
    planted = partial(answer_with_amds_layout, tmp_path / "cache")
    record = on_k100_ai(families.QWEN3_MOE, "text", AWQ(128), planted, **EAGER)
    assert "int4_matrix16_bf16" in record.log
    assert False in take_bfloat16(record)


def test_k100_ai_vision(on_k100_ai):
    on_k100_ai(families.QWEN2_VL, "image", **EAGER)


@pytest.mark.exhaustive
def test_k100_ai_takes_our_attention_when_asked(on_k100_ai):
    flags = {"attention_backend": "GCN", "mm_encoder_attn_backend": "GCN"}
    on_k100_ai(families.QWEN3_VL, "image", **EAGER, **flags, dtype="float16")


@pytest.mark.exhaustive
def test_k100_ai_gated_delta_layers_and_heads_of_256(on_k100_ai):
    on_k100_ai(families.QWEN3_5, "text", **EAGER, language_model_only=True)
