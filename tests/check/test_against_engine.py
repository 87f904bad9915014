"""The check's verdicts are what the engine then does, with the real weights."""

import functools
import re

import pytest

from tests.check.cases import CASES, QUANTIZED
from tests.check.commands import (
    OUTCOMES,
    by_name,
    cold,
    engines_outcome,
    engines_outcomes,
    on_cpu,
)
from tests.support import harness

pytestmark = pytest.mark.engine

FEW = ("qwen3", "torch.compile", "end of turn", "lost part", "two runs", "unknown type")
ON_CARDS = (
    *("qwen3", "llama", "experts", "gemma3", "qwen3_5", "qwen2_vl", "torch.compile"),
    *("lost expert", *QUANTIZED),
)
CARDS = {"v100": "v100-32gb", "mi50": "mi50-32gb", "k100_ai": "k100-ai"}


def assert_as_due(entry, case):
    assert entry["status"] == case.status, entry
    assert case.cause in (None, entry["cause"]), entry
    assert case.said in entry["reason"]
    assert not entry["unchecked"]


@pytest.fixture(scope="module")
def verdicts(farm):
    @functools.cache
    def of(names):
        return by_name(on_cpu("check", *(farm[name] for name in names), "--json"))

    return of


@pytest.fixture(scope="module")
def engine(warm_cpu):
    with warm_cpu.fork() as fork:
        yield functools.partial(fork.call, engines_outcome)


@pytest.mark.parametrize(
    "name",
    [
        *FEW,
        *(pytest.param(n, marks=pytest.mark.exhaustive) for n in CASES if n not in FEW),
    ],
)
def test_on_this_machine(farm, verdicts, engine, name):
    entry = verdicts(FEW if name in FEW else tuple(CASES))[name]
    assert_as_due(entry, CASES[name])
    outcome, error, _ = engine(farm[name])
    assert outcome == OUTCOMES[entry["status"]], error


@pytest.mark.exhaustive
@pytest.mark.parametrize("machine", CARDS)
def test_on_a_mocked_card(farm, request, machine):
    folders = [farm[name] for name in ON_CARDS]
    entries = by_name(cold("check", *folders, "--card", CARDS[machine], "--json"))
    record = request.getfixturevalue(machine).run(engines_outcomes, folders)
    for name, (outcome, error, size) in record.result.items():
        entry = entries[name]
        assert_as_due(entry, (CASES | QUANTIZED)[name])
        assert outcome == OUTCOMES[entry["status"]], (name, error)
        if entry["status"] == "unsupported":
            assert entry["reason"] in error
        elif size:
            assert entry["estimate"]["weights_bytes"] == pytest.approx(size, rel=0.03)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("machine", "flag", "value", "runs"),
    [
        ("v100", "dtype", "bfloat16", False),
        ("k100_ai", "dtype", "bfloat16", True),
        ("mi50", "attention_backend", "FLASH_ATTN", False),
    ],
)
def test_flags_on_a_mocked_card(farm, request, machine, flag, value, runs):
    arguments = "--card", CARDS[machine], f"--{flag}", value, "--json"
    entry = by_name(cold("check", farm["qwen3"], *arguments))["qwen3"]
    card = request.getfixturevalue(machine)
    outcome, error, _ = card.run(engines_outcome, farm["qwen3"], **{flag: value}).result
    assert (entry["status"], outcome) == (
        ("ok", "loads") if runs else ("unsupported", "refuses")
    )
    assert runs or entry["reason"].partition(": ")[2] in error


def longest_by_the_engine(folder, cache_bytes):
    from vllm import LLM

    with pytest.raises(ValueError, match="maximum model length") as refusal:
        LLM(
            str(folder),
            kv_cache_memory_bytes=cache_bytes,
            max_num_batched_tokens=512,
            enforce_eager=True,
            language_model_only=True,
        )
    return int(re.search(r"maximum model length is (\d+)", str(refusal.value))[1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["qwen3", "gemma3", "qwen3_5"])
def test_the_longest_request_is_the_engines(farm, name):
    flags = "--max-num-batched-tokens=512", "--language-model-only", "--json"
    size = 7 << 20
    run = on_cpu("check", farm[name], f"--kv-cache-memory-bytes={size}", *flags)
    entry = by_name(run)[name]
    assert (entry["status"], entry["cause"]) == ("too large", "KV cache")
    longest = harness.cpu().call(longest_by_the_engine, farm[name], size)
    assert entry["estimate"]["longest_request"] == longest
