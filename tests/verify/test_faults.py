"""SmolLM2 with its real weights, in fp16: healthy, and with a fault in the engine."""

import pytest

from tests.support.servers import SMALL_CHAT_MODEL
from tests.verify.recordings import judge, record

pytestmark = pytest.mark.engine

FAULTS = ("dropped_norm", "wrong_rope_base", "swapped_projections")


@pytest.fixture(scope="module")
def found():
    flags = ("--dtype=float16", "--max-model-len=88")
    return record(SMALL_CHAT_MODEL, *flags, faults=[*FAULTS, "overflow"])


def test_the_healthy_model_passes(found):
    verdict = judge(found.transcript)
    print(verdict)
    assert (verdict.status, verdict.notes) == ("pass", ())
    prompts = [difference.prompt for difference in verdict.differences]
    assert prompts == ["text, prompt", "text", "chat", "text again"]


@pytest.mark.parametrize(
    "fault",
    [FAULTS[0], *(pytest.param(f, marks=pytest.mark.exhaustive) for f in FAULTS[1:])],
)
def test_wrong_numbers_are_caught(found, fault):
    verdict = judge(found.planted[fault])
    print(verdict)
    assert (verdict.status, verdict.stage) == ("mismatch", "model")
    assert "are off by" in verdict.reason


def test_an_overflow_is_caught(found):
    verdict = judge(found.planted["overflow"])
    assert (verdict.status, verdict.stage) == ("mismatch", "model")
    assert "finite" in verdict.reason
