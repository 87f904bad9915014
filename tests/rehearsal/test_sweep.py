"""Every row of docs/models.md for the V100, run again."""

import pytest

from tests.support.sweep import assert_as_listed, listed
from tools.rehearsal.sweep import outcomes, page, registry
from tools.rehearsal.sweep.outcomes import Outcome, Status

ROWS = listed("v100")
ONE_OF_EACH_KIND = {
    "BloomForCausalLM": "ALiBi",
    "GptOssForCausalLM": "sinks, a window and experts with a bias",
    "Llama4ForCausalLM": "chunked attention",
    "NemotronHForCausalLM": "state-space layers",
    "Gemma3ForConditionalGeneration": "an image",
    "WhisperForConditionalGeneration": "a sound, and cross-attention",
    "ApertusForCausalLM": "a mended layer",
    "LagunaForCausalLM": "a mended loader",
    "FlintForCausalLM": "transformers' code in place of upstream's",
    "InklingForCausalLM": "a refusal by name",
    "DeepseekV32ForCausalLM": "a refusal by its config",
}


@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(
            name, marks=[pytest.mark.exhaustive] * (name not in ONE_OF_EACH_KIND)
        )
        for name in ROWS
    ],
)
def test_architecture(v100, architecture):
    assert_as_listed(v100, "v100", architecture)


def test_the_page_lists_the_whole_registry(v100):
    shared, others = v100.call(registry.generating)
    stale = "run `python -m tools.rehearsal.sweep`"
    assert list(ROWS) == shared, stale
    assert page.others(page.PATH.read_text()) == others, stale


def test_a_small_change_to_the_engines_model_is_noticed(v100):
    window = {"hf_overrides": {"sliding_window": 17}}
    record = outcomes.rehearse(v100, "MistralForCausalLM", window)
    assert outcomes.judge(record) == Outcome(Status.FAILS, "at a request")
    assert "a log-probability is off by" in record.error


@pytest.mark.parametrize("card", ["v100", "mi50", "k100_ai"])
def test_none_fails_and_the_popular_ones_are_right(card):
    rows = listed(card)
    assert [name for name, row in rows.items() if row.status == Status.FAILS] == []
    assert {rows[name].status for name in registry.POPULAR} == {Status.RIGHT}


def test_the_page_is_as_the_command_writes_it():
    text = page.PATH.read_text()
    assert page.with_outcomes(text, "v100", ROWS) == text


@pytest.mark.exhaustive
def test_ergo_is_right_on_two_cards(v100):
    record = outcomes.rehearse(v100, "ErgoForCausalLM", {"tensor_parallel_size": 2})
    assert record.problems == []
