"""The gated-delta kernel in the card's check, in `vllm tune` and among the choices."""

import json
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.tuning import rehearsed
from tests.tuning.rehearsed import Script
from tools.rehearsal import engine, families, plan
from tools.rehearsal.checkpoints import write_checkpoint
from tools.rehearsal.mock import interpreter
from tools.rehearsal.mock.runtime import replace
from vllm.longtail import kernels
from vllm.longtail.gated_delta import selection
from vllm.longtail.kernels import choices, gated_delta
from vllm.longtail.tuning.check import catalogue
from vllm.longtail.tuning.check.case import check

NARROW, USUAL, WIDE = (f"gated_delta_values{values}" for values in (16, 32, 64))
ON_FOUR_CARDS = gated_delta.Shape(4, 8)


def failure_of(name):
    (kernel,) = (each for each in catalogue.ours() if each.name == name)
    return check(kernel, "cpu", 1).failure


def test_every_variant_passes_the_check(library):
    assert set(gated_delta.variants()) == {NARROW, USUAL, WIDE}
    assert [failure_of(name) for name in gated_delta.variants()] == [None] * 3


@pytest.mark.parametrize("written", [0, 1, 10], ids=["output", "state", "checkpoint"])
def test_the_check_sees_all_that_is_written(library, monkeypatch, written):
    op = torch.ops.longtail.gated_delta_prefill

    def faulty(*arguments, **options):
        op(*arguments, **options)
        if written < len(arguments):
            arguments[written][0, -1] *= 1.02

    monkeypatch.setattr(torch.ops.longtail, "gated_delta_prefill", faulty)
    assert failure_of(USUAL) == "gave wrong results"


def test_blocks_are_narrow_while_each_has_a_multiprocessor(library):
    assert gated_delta.choose(ON_FOUR_CARDS, 100, 1, 80) == NARROW
    assert gated_delta.choose(ON_FOUR_CARDS, 100, 2, 80) == USUAL
    assert gated_delta.choose(gated_delta.Shape(4, 12), 100, 1, 80) == USUAL


def test_a_timed_variant_serves_until_it_fails(library):
    choose = partial(gated_delta.choose, ON_FOUR_CARDS, multiprocessors=80)
    choices.add_timed(str(ON_FOUR_CARDS), 256, WIDE)
    assert (choose(200, 1), choose(100, 1), choose(200, 2)) == (WIDE, NARROW, USUAL)
    choices.add_failures({WIDE: "hung", NARROW: "hung"})
    assert (choose(200, 1), gated_delta.failure()) == (USUAL, None)
    choices.add_failures({USUAL: "crashed"})
    with pytest.raises(RuntimeError, match=f"{USUAL} crashed"):
        choose(200, 1)


def test_a_layer_with_no_kernel_left_is_an_error(library, monkeypatch):
    monkeypatch.setattr(selection, "chip_kernel_family", lambda: "volta")
    text = SimpleNamespace(linear_key_head_dim=128, linear_value_head_dim=128)
    model = SimpleNamespace(hf_text_config=text, dtype=torch.half)
    choices.add_failures({gated_delta.TRITON: "hung"})
    assert selection.our_prefill(model, "auto")
    with pytest.raises(ValueError, match=r"backend is triton.*triton_gated_delta hung"):
        selection.our_prefill(model, "triton")


def answer(script):
    rehearsed.follow(script)
    # One sequence to a step, as in a trial.
    arguments = plan.SMALL | {"enforce_eager": True, "max_num_seqs": 1}
    return engine.try_features(families.QWEN3_5, arguments, ["text"])


@pytest.fixture
def environment(tmp_path):
    return plan.ONE_PROCESS | {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}


@pytest.mark.exhaustive
def test_triton_serves_when_every_variant_fails(v100, environment):
    faults = dict.fromkeys((NARROW, USUAL, WIDE), "wrong")
    script = Script(faults, times=False)
    record = v100.run(answer, script, environment=environment)
    assert (record.problems, record.result) == ([], {})
    assert not record.names("serving") & set(faults)
    assert f"Not using the Volta GDN prefill kernel: {USUAL} gave wrong" in record.log


def check_triton():
    kernels.load()
    wanted = catalogue.for_card(catalogue.Needs(torch.half, (), False, True))
    (twin,) = (each for each in wanted if each.name == gated_delta.TRITON)
    return check(twin, "cuda", 1).failure


@pytest.mark.exhaustive
def test_triton_passes_its_check(v100):
    record = v100.run(check_triton)
    assert (record.problems, record.result) == ([], None)


def tune(*arguments):
    # A start leaves Triton's kernels out, and the timer compares ours with them.
    replace(interpreter, starting_up=nullcontext)
    return rehearsed.tune(*arguments)


@pytest.mark.exhaustive
def test_tune_finds_the_variant_that_later_serves(v100, environment, tmp_path):
    write_checkpoint(families.QWEN3_5, tmp_path / "model")
    script = Script(seconds={WIDE: 1e-4}, checked=(WIDE,))
    flags = "--max-model-len=64", "--max-num-batched-tokens=8", "--max-num-seqs=2"
    flags += "--language-model-only", "--no-enable-prefix-caching", "--json"
    output = tmp_path / "report.json"
    call = partial(tune, script, output, tmp_path / "model", *flags)
    record = v100.run(call, environment=environment)
    assert (record.problems, record.result) == ([], 0)
    (rank,) = json.loads(output.read_text())["ranks"]
    cases = [case for case in rank["cases"] if case["twin"] == gated_delta.TRITON]
    assert [case["chosen"] for case in cases] == [WIDE] * 4
    assert all(gated_delta.TRITON in case["seconds"] for case in cases)

    record = v100.run(answer, Script(times=False), environment=environment)
    assert (record.problems, record.result) == ([], {})
    assert WIDE in record.names("serving")
