"""The gated-delta kernels, against the recurrence in fp64."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.checks import guarded
from tests.support.parameters import tiered
from tools.kernels.executor import Order
from vllm.longtail.kernels.gated_delta import HEAD_SIZE
from vllm.longtail.kernels.testing.gated_delta import (
    DeltaBatch,
    DeltaResult,
    DeltaShape,
)
from vllm.longtail.kernels.testing.matmul import UNTOUCHED

pytestmark = pytest.mark.only_on("volta")

UPSTREAM_CHUNK = 64
RAGGED = DeltaShape((33, 0, 1, 70), key_heads=2, value_heads=4)


def rounded(tensor):
    return tensor.half().float()


def chunk_as_upstream(state, query, key, value, log_decay, beta):
    """One chunk, heads first, in fp32 but rounded to fp16 wherever Triton's is."""
    total = log_decay.cumsum(1)
    decay = (total - total.mT).tril().exp().tril()
    identity = torch.eye(key.shape[1])
    system = identity + (beta * decay * (key @ key.mT)).tril(-1)
    inverse = rounded(torch.linalg.solve_triangular(system, identity, upper=False))
    weights = rounded(inverse @ rounded(beta * total.exp() * key))
    updates = rounded(inverse @ rounded(beta * value)) - weights @ rounded(state).mT
    output = total.exp() * (query @ rounded(state).mT)
    output += rounded(decay * (query @ key.mT)) @ rounded(updates)
    last = total[:, -1:]
    return output, last.exp() * state + rounded((last - total).exp() * updates).mT @ key


def as_upstream(batch):
    group = batch.shape.value_heads // batch.shape.key_heads
    tensors = [each.repeat_interleave(group, 1) for each in (batch.query, batch.key)]
    tensors += [batch.value, batch.log_decay[..., None], batch.beta[..., None]]
    tensors = [each.cpu().float().transpose(0, 1) for each in tensors]
    states = torch.zeros(batch.state_shape)
    if batch.initial_state is not None:
        states.copy_(batch.initial_state)
    output = torch.zeros_like(tensors[2])
    for index, span in enumerate(batch.token_spans):
        for first in range(span.start, span.stop, UPSTREAM_CHUNK):
            chunk = slice(first, min(first + UPSTREAM_CHUNK, span.stop))
            output[:, chunk], states[index] = chunk_as_upstream(
                states[index], *(each[:, chunk] for each in tensors)
            )
    return DeltaResult(rounded(batch.scale * output).transpose(0, 1), states)


def run_guarded(batch, **options):
    sequences, *state_shape = batch.state_shape
    states = torch.full((sequences + 2, *state_shape), UNTOUCHED, device=batch.device)

    def write(output):
        batch.run(DeltaResult(output, states[1:-1]), **options)

    output = guarded(batch.value.shape, batch.device, write, torch.nan)
    assert (states[[0, -1]] == UNTOUCHED).all(), "the kernel wrote outside its states"
    return DeltaResult(output, states[1:-1])


def assert_accurate(batch, result):
    """For each sequence, the error is at most twice that of upstream's roundings."""
    exact, upstream = batch.reference(), as_upstream(batch)
    for index, span in enumerate(batch.token_spans):
        for name, part in (("output", span), ("final_state", index)):
            ours, theirs, wanted = (
                getattr(each, name)[part].cpu() for each in (result, upstream, exact)
            )
            if wanted.numel() == 0:
                continue
            error, allowed = (ours - wanted).abs(), 2 * (theirs - wanted).abs()
            assert allowed.isfinite().all(), "the inputs overflow upstream's kernels"
            what = f"inaccurate {name} of sequence {index}"
            assert error.max() <= allowed.max(), what
            assert error.mean() <= allowed.mean(), what


def check(batch, **options):
    result = run_guarded(batch, **options)
    assert_accurate(batch, result)
    return result


def assert_same_bits(first, second):
    for one, other in zip(first, second, strict=True):
        assert torch.equal(one, other)


def test_delta_variants_are_accurate_and_give_the_same_bits(device):
    batch = DeltaBatch(RAGGED, device)
    built_in = check(batch)
    variants = torch.ops.longtail.gated_delta_variants()
    assert len(variants) > 1
    for variant in variants:
        assert_same_bits(run_guarded(batch, variant=variant), built_in)


@pytest.mark.parametrize(
    "heads", tiered([(1, 1), (2, 6), (1, 4), (2, 10)], [(2, 10)]), ids=str
)
def test_delta_heads_share_keys(device, heads):
    check(DeltaBatch(DeltaShape((35,), *heads, has_initial_state=False), device))


@pytest.mark.exhaustive
def test_delta_lengths_round_each_edge(device):
    lengths = (31, 32, 0, 0, 33, 15, 16, 17, 63, 64, 65, 1, 1, 1, 96, 0)
    check(DeltaBatch(DeltaShape(lengths, value_heads=1), device))


ONE_HEAD = DeltaShape((130,), value_heads=1)
MAGNITUDES = {
    "strong decay": {"decay_rate": 30.0},
    "no decay": {"decay_rate": 0.0},
    "repeated keys": {"key_spread": 0.0, "decay_rate": 1e-6, "beta_logit": 8.0},
    "similar keys": {"key_spread": 0.1, "decay_rate": 1e-4, "beta_logit": 4.0},
    "beta near 0": {
        "beta_logit": -12.0,
        "magnitude": 100.0,
        "has_initial_state": False,
    },
    "large values": {"magnitude": 5000.0, "beta_logit": 4.0, "decay_rate": 1e-4},
    "small values": {"magnitude": 1e-4},
}


@pytest.mark.parametrize("name", MAGNITUDES)
def test_delta_magnitudes(device, name):
    check(DeltaBatch(replace(ONE_HEAD, **MAGNITUDES[name]), device))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MAGNITUDES)
def test_delta_magnitudes_over_thousands_of_tokens(device, name):
    check(DeltaBatch(replace(ONE_HEAD, lengths=(4100,), **MAGNITUDES[name]), device))


def test_delta_beta_up_to_2(device):
    """Models with `linear_allow_neg_eigval` double it."""
    batch = DeltaBatch(replace(ONE_HEAD, **MAGNITUDES["similar keys"]), device)
    batch.beta *= 2
    check(batch)


def test_delta_weak_decays_after_a_total_one(device):
    """A difference of running sums would lose them, or give NaN."""
    batch = DeltaBatch(ONE_HEAD, device)
    batch.log_decay[100] = -100
    moderate = check(batch)
    for log_decay in (-1e9, -torch.inf):
        batch.log_decay[100] = log_decay
        for ours, wanted in zip(run_guarded(batch), moderate, strict=True):
            torch.testing.assert_close(ours, wanted, atol=1e-30, rtol=0)


def test_delta_overflow_is_visible_and_stays_in_its_sequence(device):
    batch = DeltaBatch(DeltaShape((5, 40, 5), value_heads=1), device)
    clean = run_guarded(batch)
    batch.initial_state[1] *= 1e6
    batch.key[44] = batch.value[5] = torch.nan
    spoiled = run_guarded(batch)
    assert not spoiled.output[5:45].isfinite().any()
    for index in (0, 2):
        span = batch.token_spans[index]
        assert torch.equal(spoiled.output[span], clean.output[span])
        assert torch.equal(spoiled.final_state[index], clean.final_state[index])


def test_delta_checkpoints(device):
    """Only a multiple of 64 that lies inside its sequence is stored."""
    lengths, offsets = (130, 64, 70, 33), (128, 64, 0, 32)
    batch = DeltaBatch(DeltaShape(lengths, value_heads=1), device)
    states = torch.full(batch.state_shape, UNTOUCHED, device=device)
    offsets = torch.tensor(offsets, dtype=torch.int32, device=device)
    check(batch, checkpoint_state=states, checkpoint_offsets=offsets)
    assert (states[1:] == UNTOUCHED).all()

    batch.query_start_loc[1:] = 128
    assert torch.equal(states[0], run_guarded(batch).final_state[0])


def test_delta_strided_inputs_and_a_state_updated_in_place(device):
    batch = DeltaBatch(replace(RAGGED, lengths=(40,)), device)
    wanted = run_guarded(batch)
    joined = torch.cat([batch.query, batch.key, batch.value], dim=1)
    batch.query, _, batch.value = joined.split([2, 2, 4], dim=1)
    batch.key = batch.key.transpose(0, 1).contiguous().transpose(0, 1)
    result = DeltaResult(torch.empty_like(wanted.output), batch.initial_state)
    assert_same_bits(batch.run(result), wanted)


@pytest.mark.parametrize("lengths", [(), (0,)], ids=str)
def test_delta_with_no_tokens(device, lengths):
    batch = DeltaBatch(DeltaShape(lengths), device)
    assert torch.equal(run_guarded(batch).final_state, batch.initial_state)


@pytest.mark.no_card
@pytest.mark.parametrize("order", [Order.REVERSE, Order.SHUFFLED])
def test_delta_thread_order(executor, order):
    batch = DeltaBatch(DeltaShape((70,), value_heads=1))
    forward = check(batch)
    executor.reset(order)
    result = check(batch)
    assert_same_bits(result, forward)


def zeros(*size, dtype=torch.float):
    return torch.zeros(size, dtype=dtype)


def starts(*values):
    return torch.tensor(values, dtype=torch.int32)


ILLEGAL = {
    "query must have dtype": {"query": zeros(3, 2, HEAD_SIZE)},
    "query must have size 128": {"query": zeros(3, 2, 64, dtype=torch.half)},
    "key must have size 3": {"key": zeros(4, 2, HEAD_SIZE, dtype=torch.half)},
    "multiple of key's 2 heads": {"value": zeros(3, 3, HEAD_SIZE, dtype=torch.half)},
    "output must have size 4": {"output": zeros(3, 2, HEAD_SIZE, dtype=torch.half)},
    "log_decay must have dtype": {"log_decay": zeros(3, 4, dtype=torch.half)},
    "beta must have size 4": {"beta": zeros(3, 2)},
    "final_state must have size 1": {"final_state": zeros(2, 4, HEAD_SIZE, HEAD_SIZE)},
    "initial_state must have dtype": {"initial_state": zeros(1, dtype=torch.half)},
    "query_start_loc must not be empty": {"query_start_loc": starts()},
    "at most 65535": {"query_start_loc": zeros(65537, dtype=torch.int32)},
    "given together": {"checkpoint_offsets": starts(0)},
    "checkpoint_offsets must have size 1": {
        "checkpoint_state": zeros(1, 4, HEAD_SIZE, HEAD_SIZE),
        "checkpoint_offsets": starts(0, 0),
    },
}


def run_with(device, **changes):
    batch = DeltaBatch(replace(RAGGED, lengths=(3,)), device)
    names = ("query", "key", "value", "log_decay", "beta", "query_start_loc", "scale")
    arguments = {name: getattr(batch, name) for name in names}
    arguments |= batch.new_result()._asdict() | changes
    torch.ops.longtail.gated_delta_prefill(**arguments)


@pytest.mark.parametrize("message", ILLEGAL)
def test_delta_refuses_illegal_arguments(device, message):
    changes = {name: each.to(device) for name, each in ILLEGAL[message].items()}
    with pytest.raises(RuntimeError, match=message):
        run_with(device, **changes)


def test_delta_refuses_other_layouts_and_unknown_variants(device):
    wide = zeros(3, 2, HEAD_SIZE + 4, dtype=torch.half).to(device)
    with pytest.raises(RuntimeError, match="key must have contiguous rows aligned"):
        run_with(device, key=wide[..., 4:])
    with pytest.raises(RuntimeError, match="beta must be contiguous"):
        run_with(device, beta=zeros(3, 8).to(device)[:, :4])
    with pytest.raises(RuntimeError, match="no gated-delta variant named values7"):
        run_with(device, variant="values7")


@pytest.mark.no_card
@pytest.mark.parametrize("values", [(0, 4), (2, 1), (-1, 3)], ids=str)
def test_delta_refuses_starts_outside_the_tokens(device, values):
    with pytest.raises(RuntimeError, match="query_start_loc must rise"):
        run_with(device, query_start_loc=starts(*values))
