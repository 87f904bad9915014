"""Every start takes the same choices, whatever happened to the first."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.tuning.test_store import V100
from vllm.longtail.tuning import card, checking, model, startup
from vllm.longtail.tuning.check.supervisor import CardFaultError
from vllm.longtail.tuning.timing.search import Timing

TRIALS = [SimpleNamespace(shape="int4 8 x 32", rows=rows) for rows in (1, 2, 4)]


def start():
    timings = startup._timings(SimpleNamespace(vllm_config=None, device=None))
    return {timing.rows: timing.chosen for timing in timings if timing.chosen}


def fastest(trial, timer):
    return Timing(trial.shape, trial.rows, "new", "old", {"new": 1, "old": 2})


def raising(error):
    def call(*arguments):
        raise error

    return call


@pytest.fixture(autouse=True)
def engine(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setattr(card, "describe", lambda device: V100)
    monkeypatch.setattr(model, "matrix_trials", lambda worker: TRIALS)
    for name in ("attention_shapes", "gated_delta_shapes"):
        monkeypatch.setattr(model, name, lambda config: [])
    monkeypatch.setattr(startup, "has_weights_on_host", lambda config: False)
    monkeypatch.setattr(startup, "new_timer", lambda config: None)
    monkeypatch.setattr(startup, "_TIMING_SECONDS", 3600)
    monkeypatch.setattr(startup, "decide", fastest)


def test_what_had_no_time_stays_built_in(monkeypatch):
    now = [0]

    def slowly(trial, timer):
        now[0] += 2000
        return fastest(trial, timer)

    monkeypatch.setattr(startup, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(startup, "decide", slowly)
    assert start() == start() == {1: "new", 2: "new"}
    assert now == [4000]


def test_timing_that_killed_a_start_is_not_tried_again(monkeypatch):
    monkeypatch.setattr(startup, "decide", raising(SystemExit()))
    with pytest.raises(SystemExit):
        start()
    assert start() == {}


def test_an_engine_that_starts_meanwhile_waits_for_the_choices(monkeypatch):
    has_read, others = threading.Event(), []
    read = startup.store.Store.read

    def read_and_tell(cache):
        entries = read(cache)
        has_read.set()
        return entries

    def while_another_starts(trial, timer):
        if not others:
            has_read.clear()
            others.append(pool.submit(start))
            has_read.wait()
        return fastest(trial, timer)

    monkeypatch.setattr(startup.store.Store, "read", read_and_tell)
    monkeypatch.setattr(startup, "decide", while_another_starts)
    with ThreadPoolExecutor(1) as pool:
        assert start() == others[0].result() == dict.fromkeys((1, 2, 4), "new")


def test_only_a_faulted_card_makes_the_check_itself_fatal(monkeypatch):
    monkeypatch.setattr(checking, "check_card", raising(AttributeError("uuid")))
    assert startup._failures_on(None, []) == {}
    monkeypatch.setattr(checking, "check_card", raising(CardFaultError()))
    with pytest.raises(CardFaultError):
        startup._failures_on(None, [])
