"""Gated-delta layers on a mocked V100: our kernel, and Triton where it declines."""

from types import SimpleNamespace

import pytest
import torch

from tools.rehearsal import families, plan
from vllm.longtail.gated_delta.selection import reason_to_decline
from vllm.longtail.kernels.testing.gated_delta import DeltaBatch, DeltaShape

OURS, TRITON = "longtail::gated_delta_prefill", "chunk_fwd_kernel_o"
EAGER = {"enforce_eager": True}


@pytest.mark.parametrize(
    ("sizes", "dtype", "requested", "reason"),
    [
        ((128, 128), torch.half, "auto", None),
        ((128, 128), torch.half, "triton", "--gdn-prefill-backend is triton"),
        ((128, 256), torch.half, "auto", "it takes only key and value heads of 128"),
        ((96, 128), torch.half, "auto", "it takes only key and value heads of 128"),
        ((128, 128), torch.float, "auto", "it takes only float16"),
    ],
)
def test_what_is_declined(sizes, dtype, requested, reason):
    text = SimpleNamespace(linear_key_head_dim=sizes[0], linear_value_head_dim=sizes[1])
    model = SimpleNamespace(hf_text_config=text, dtype=dtype)
    assert reason_to_decline(model, requested) == reason


def call_both(is_packed):
    """Between them, the two cases pass each argument in each of its forms."""
    from vllm.longtail import kernels
    from vllm.longtail.gated_delta import prefill, triton_tiles
    from vllm.third_party.flash_linear_attention import ops as triton

    kernels.load()
    triton_tiles.register_tiles()
    lengths = (70, 5) if is_packed else (20, 20)
    batch = DeltaBatch(DeltaShape(lengths, 2, 4), "cuda")
    tensors = batch.query, batch.key, batch.value, batch.log_decay, batch.beta
    inputs = {
        name: each.unflatten(0, (1 if is_packed else 2, -1))
        for name, each in zip(("q", "k", "v", "g", "beta"), tensors, strict=True)
    }

    def call(module):
        if is_packed:
            written = torch.ones_like(batch.initial_state, dtype=torch.half)
            options = {
                "initial_state": batch.initial_state.half(),
                "cu_seqlens": batch.query_start_loc,
                "checkpoint_state": written,
                "checkpoint_offsets": batch.query_start_loc.new_tensor([64, 0]),
            }
        else:
            written = batch.value.new_zeros(batch.value.numel() + 128)
            options = {"core_attn_out": written, "use_qk_l2norm_in_kernel": True}
            options["k"] = 3 * inputs["k"]
        with torch.inference_mode():
            results = module.chunk_gated_delta_rule(
                **inputs | options, output_final_state=True
            )
        return [each.cpu() for each in (*results, written)]

    for ours, theirs in zip(call(prefill), call(triton), strict=True):
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=0.003 * theirs.abs().max()
        )


@pytest.mark.parametrize(
    "is_packed", [True, pytest.param(False, marks=pytest.mark.exhaustive)]
)
def test_ours_takes_and_returns_what_tritons_does(v100, is_packed):
    record = v100.run(call_both, is_packed)
    assert record.problems == []
    assert OURS in record.names("op") and TRITON in record.names("launch")


def rehearse(v100, feature, **arguments):
    scenario = plan.Scenario("gated delta", EAGER | arguments, {feature: feature})
    record = plan.rehearse(v100, families.QWEN3_5, scenario)
    failures = plan.failures(record, scenario)
    assert not failures, "\n".join(failures)
    return record


@pytest.mark.exhaustive
def test_a_cached_prefix_resumes_from_our_checkpoint(v100):
    """The whole prompt fits one step, so its block's state comes from inside it."""
    record = rehearse(v100, "prefix_caching", max_num_batched_tokens=512)
    assert "store_cache_checkpoints_kernel" in record.names("launch")
    assert OURS in record.names("op") and TRITON not in record.names("launch")


@pytest.mark.exhaustive
def test_the_flag_gives_triton_with_our_tiles(v100):
    record = rehearse(v100, "text", gdn_prefill_backend="triton")
    assert OURS not in record.names("op")
    assert "Not using the Volta GDN prefill kernel" in record.log
    compiled = [each for each in record.events["triton"] if each["name"] == TRITON]
    assert {each["constants"]["BV"] for each in compiled} == {32}
