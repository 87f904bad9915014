"""Which variant serves, after failures and timings."""

from functools import partial

import pytest
import torch

from vllm.longtail.kernels import attention, choices, matmul
from vllm.longtail.kernels.testing.matmul import Weights
from vllm.longtail.kernels.variants import matmul_variants
from vllm.longtail.tuning.timing import matmul_trials
from vllm.longtail.tuning.timing.search import decide, winner
from vllm.longtail.tuning.timing.timer import Samples

pytestmark = pytest.mark.usefixtures("library")

DENSE = matmul.Shape("int4", 64, 256, 128)
EXPERTS = DENSE._replace(experts=4, top_k=2)
choose = partial(matmul.choose, peer=torch.empty(0))


def fail(*names):
    choices.add_failures(dict.fromkeys(names, "gave wrong results"))


def test_a_timing_serves_the_rows_down_to_the_one_before():
    choices.add_timed(str(DENSE), 8, "int4_torch")
    taken = [choose(DENSE, rows) == "int4_torch" for rows in (4, 5, 8, 9)]
    assert taken == [False, True, True, False]
    assert choose(DENSE._replace(inner=512), 8) != "int4_torch"
    choices.add_timed(str(DENSE), 4096, "int4_torch")
    assert choose(DENSE, 10_000) == "int4_torch"


def test_a_failure_outranks_a_timing():
    choices.add_timed(str(DENSE), 1, "int4_rows32")
    fail("int4_rows32")
    assert choose(DENSE, 1) == "int4_rows8"


def test_ours_then_the_twins_then_an_error():
    tilings, taken = list(matmul_variants("int4")), []
    for _ in range(len(tilings) + 2):
        taken.append(choose(DENSE, 1))
        fail(taken[-1])
    assert sorted(taken[:-2]) == sorted(tilings)
    assert taken[-2:] == ["int4_dequantize", "int4_torch"]
    with pytest.raises(RuntimeError, match=r"No kernel is left.*check_kernels"):
        choose(DENSE, 1)


def test_a_tiling_that_fails_with_routes_still_serves_dense_layers():
    first = choose(EXPERTS, 1)
    fail(f"experts_{first}")
    second = choose(EXPERTS, 1)
    assert second != first
    assert first in matmul.candidates(DENSE)
    fail(second)
    assert choose(EXPERTS, 1) not in (first, second)


@pytest.mark.parametrize(
    "failed", [["head64_fp16"], ["head64_fp16_adjusted"], ["cache_write_fp16"]]
)
def test_attention_is_declined_only_where_it_failed(failed):
    fail(*failed)
    assert f"{failed[0]} gave wrong results" in attention.failure(56, False)
    assert attention.failure(56, True) is None


@pytest.mark.parametrize(
    ("challenger", "wins"),
    [
        ((8, 8, 8, 8, 8), True),
        ((8, 8, 8, 8, 50), True),  # one interruption
        ((9.5, 9.5, 9.5, 9.5, 9.5), False),
        ((5, 6, 8, 11, 12), False),  # within the noise
    ],
)
def test_a_challenger_must_win_by_more_than_the_noise(challenger, wins):
    samples = {"old": Samples((10, 10, 10, 10.5, 9.8)), "new": Samples(challenger)}
    assert winner(samples, built_in="old") == ("new" if wins else None)


class Favouring:
    def __init__(self, favourite):
        self.favourite = favourite

    def measure(self, works):
        return {name: Samples((1 if name == self.favourite else 2,)) for name in works}


def matrix(shape, top_k=0):
    weights = Weights("int4", shape, group_size=128)
    return matmul.Matrix(*shape[-2:], *weights.arguments, top_k)


@pytest.mark.parametrize("layer", [((64, 256),), ((4, 64, 256), 2), ((1, 64, 256), 2)])
def test_the_fastest_is_chosen(layer):
    timing = decide(matmul_trials.trial([matrix(*layer)], 2), Favouring("int4_rows32"))
    assert (timing.chosen, timing.wrong) == ("int4_rows32", ())


@pytest.mark.parametrize("faulty", ["int4_rows32", "int4_rows8"])
def test_a_variant_that_is_wrong_on_these_weights_is_not(monkeypatch, faulty):
    def idles(op, *arguments, variant):
        if variant != faulty:
            op(*arguments, variant=variant)

    op = partial(idles, torch.ops.longtail.weight_only_matmul)
    monkeypatch.setattr(torch.ops.longtail, "weight_only_matmul", op)
    timing = decide(matmul_trials.trial([matrix((64, 256))], 2), Favouring(faulty))
    assert timing.wrong == (faulty,)
    assert (timing.chosen or timing.built_in) != faulty


def test_calls_rotate_through_the_layers():
    layers = [matrix((64, 256)), matrix((64, 256))]
    layers[1].scales.zero_()
    trial = matmul_trials.trial(layers, 1)
    call = trial.prepare(trial.calls)[trial.built_in]
    assert [bool(call(turn).any()) for turn in range(3)] == [True, False, True]
