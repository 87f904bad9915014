"""The 4-bit copy of a drafter's head: alone, and in the engine on mocked cards."""

from types import SimpleNamespace

import pytest
import torch

from tests.quant import drafting
from tests.quant.layers import as_rank
from tools.kernels.executor import Executor
from tools.rehearsal import plan
from tools.rehearsal.machine import Cards
from vllm.config import get_current_vllm_config
from vllm.longtail.quant import draft_head
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

TOKENS, SIZE = 1100, 128  # padded to 1,152, which is two chunks


class Model(torch.nn.Module):
    def __init__(self, head, **options):
        super().__init__()
        self.lm_head = head
        self.logits_processor = LogitsProcessor(TOKENS, **options)

    def forward(self, hidden, bias=None):
        return self.logits_processor(self.lm_head, hidden, bias, skip_gather=True)


def new_head(kind=ParallelLMHead, size=SIZE):
    head = kind(TOKENS, size)
    head.weight.weight_loader(head.weight, torch.randn(TOKENS, size) / size**0.5)
    return head


def speculating(option=None, **sections):
    speculation = SimpleNamespace(
        draft_lm_head_quantization=option, prefill_context_kv_only=False
    )
    return as_rank(speculative_config=speculation, **sections)


def pair(head, **options):
    """A target, and a drafter that shares its head."""
    target, drafter = Model(head, **options), Model(head, **options)
    draft_head.quantize_draft_heads(drafter, target, get_current_vllm_config())
    return target, drafter


def assert_drafts_as(target, drafter, bias=None, real=TOKENS):
    hidden = torch.randn(32, SIZE)
    exact, drafted = (model(hidden, bias)[:, :real] for model in (target, drafter))
    best = exact.argmax(1, keepdim=True)
    agrees = drafted.argmax(1, keepdim=True) == best
    # Now and then the two best tokens compete to be one candidate.
    assert agrees.sum() >= 30
    torch.testing.assert_close(*(e.gather(1, best)[agrees] for e in (drafted, exact)))
    assert 0.02 < (drafted - exact).float().std() / exact.float().std() < 0.15


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ParallelLMHead, {}),
        (VocabParallelEmbedding, {}),  # tied
        (ParallelLMHead, {"soft_cap": 5.0, "scale": 0.5}),
    ],
)
def test_drafts_are_the_fp16_heads_and_the_target_keeps_its_logits(kind, options):
    with speculating():
        head, hidden = new_head(kind), torch.randn(3, SIZE)
        before = Model(head, **options)(hidden)
        target, drafter = pair(head, **options)
        assert torch.equal(target(hidden), before)
        assert_drafts_as(target, drafter)
        assert drafter.state_dict().keys() == {"lm_head.weight"}


def test_a_draft_reads_a_quarter_of_the_bytes():
    with speculating():
        _, drafter = pair(new_head())
        executor = Executor()
        executor.reset(count_traffic=True)
        drafter(torch.randn(1, SIZE))
        read = executor.traffic("weight_only_matmul").loaded_bytes
        executor.reset()
        assert 0.25 < read / drafter.lm_head.weight.nbytes < 0.3


@pytest.mark.parametrize(("rank", "real"), [(0, 288), (3, 236)])
def test_a_rank_drafts_from_its_own_tokens_and_never_from_padding(rank, real):
    with speculating(rank=rank, ranks=4):
        target, drafter = pair(new_head())
        # Every real logit is then below the padding's zero.
        bias = torch.zeros(288)
        bias[:real] = -5
        assert_drafts_as(target, drafter, bias, real)


def test_refreshing_follows_new_weights_at_the_same_addresses():
    with speculating():
        target, drafter = pair(new_head())
        [copy] = draft_head.quantized_heads(drafter)
        addresses = [tensor.data_ptr() for tensor in copy._tensors]
        # A layerwise reload may leave a new parameter.
        target.lm_head.weight = new_head().weight
        draft_head.refresh_draft_heads(drafter)
        assert_drafts_as(target, drafter)
        assert [tensor.data_ptr() for tensor in copy._tensors] == addresses


def test_many_rows_take_the_fp16_head():
    with speculating():
        target, drafter = pair(new_head())
        hidden = torch.randn(65, SIZE)
        assert torch.equal(drafter(hidden), target(hidden))


@pytest.mark.parametrize(
    "setting",
    [
        {"additional_config": {"longtail": {"quantize_draft_head": False}}},
        {"option": "fp8"},
        {"backend": "auto"},  # the cpu wheel's own kernels
        {"dtype": torch.bfloat16},
        {"model_config": SimpleNamespace(head_dtype=torch.float32)},
    ],
)
def test_a_users_setting_leaves_the_head_alone(setting):
    with speculating(**setting):
        assert not draft_head.quantized_heads(pair(new_head())[1])


def test_a_size_that_the_kernel_cannot_take_leaves_the_head_alone():
    with speculating():
        assert not draft_head.quantized_heads(pair(new_head(size=136))[1])


def test_a_processor_that_the_target_uses_too_is_left_alone():
    with speculating():
        target, drafter = Model(head := new_head()), Model(head)
        drafter.logits_processor = target.logits_processor
        draft_head.quantize_draft_heads(drafter, target, get_current_vllm_config())
        assert not draft_head.quantized_heads(target)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("machine", "arguments"),
    [
        ("v100", {}),
        ("v100", {"tensor_parallel_size": 2}),
        ("mi50", {}),
    ],
)
def test_the_engine_drafts_with_it_through_a_sleep_and_a_reload(
    request, machine, arguments
):
    record = request.getfixturevalue(machine).run(
        drafting.sleep_and_reload,
        arguments,
        cards=Cards(arguments.get("tensor_parallel_size", 1)),
        environment=plan.ONE_PROCESS,
    )
    # On ROCm, upstream warms up two copying kernels in bf16, for AITER's sake.
    assert [p for p in record.problems if "_states_kernel uses bf16" not in p] == []
    # The model is not quantized, so nothing else launches it.
    assert "longtail::weight_only_matmul" in record.names("op")
