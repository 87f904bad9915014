"""The all-reduce between real processes over gloo, with faults planted in it."""

import os
import time
from dataclasses import replace

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.doctor.mocked_machine import mock_nccl
from tests.support.kfd import K100_AI, write_machine
from vllm.longtail.doctor import all_reduce, amd, gather
from vllm.longtail.doctor.all_reduce import NO_P2P, AllReduce, time_all_reduce
from vllm.longtail.doctor.step_rules import bad_all_reduce
from vllm.longtail.doctor.steps import Failure
from vllm.longtail.hardware.table import TARGETS


@pytest.fixture
def dcus(tmp_path, monkeypatch):
    """The facts of K100-AIs on the given sockets."""
    monkeypatch.setattr(amd, "ROOT", tmp_path)
    for variable in (*amd.VARIABLES, NO_P2P):
        monkeypatch.delenv(variable, raising=False)

    def describe(*sockets):
        write_machine(
            tmp_path, [K100_AI | {"device": {"numa_node": s}} for s in sockets]
        )
        facts = gather.gather(amd.read_driver(), {})
        return replace(facts, wheel=replace(facts.wheel, target=TARGETS["gfx928"]))

    return describe


@pytest.fixture
def plant(monkeypatch):
    """Call `fault(tensor)` after each all-reduce on the second card."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    mock_nccl(monkeypatch.setattr)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, _device: tensor)
    # How fast this machine is must not decide a test.
    monkeypatch.setattr(all_reduce, "SLOW_SECONDS", 60)
    reduce = dist.all_reduce

    def install(fault, needs_p2p=True):
        def faulty(tensor):
            reduce(tensor)
            if dist.get_rank() == 1 and not (needs_p2p and NO_P2P in os.environ):
                fault(tensor)

        monkeypatch.setattr(dist, "all_reduce", faulty)

    before = psutil.Process().children(recursive=True)
    yield install
    assert set(psutil.Process().children(recursive=True)) <= set(before)


def findings(attempts, facts):
    return list(bad_all_reduce(attempts, facts, facts.wheel.target))


def delay_by_the_clock(monkeypatch):
    """A fault that takes an hour, without the wait."""
    lost, clock = [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * len(lost))
    return lost


def test_a_slow_start_and_a_few_slow_rounds_do_not_count(dcus, plant, monkeypatch):
    lost = delay_by_the_clock(monkeypatch)
    # Over half of all rounds, and under half of those that are timed.
    plant(lambda _: len(lost) < 10 and lost.append(1))
    facts = dcus(0, 0, 0)
    (attempt,) = time_all_reduce(facts, 120)
    assert (attempt.cards, attempt.failure) == ((0, 1, 2), None)
    assert findings([attempt], facts) == []


def test_a_crawl_is_a_warning_and_its_cure_is_named(dcus, plant, monkeypatch):
    plant(delay_by_the_clock(monkeypatch).append)
    facts = dcus(0, 1)
    (finding,) = findings(time_all_reduce(facts, 120), facts)
    assert (finding.severity, finding.code) == ("warning", "all-reduce-slow")
    assert "NCCL_P2P_DISABLE=1 cures it" in finding.problem
    assert finding.command == "export NCCL_P2P_DISABLE=1"


def test_a_hang_is_ended_and_its_cure_is_named(dcus, plant, monkeypatch):
    plant(lambda _: time.sleep(3600))
    limits, run = [1, 120], all_reduce.run_together
    monkeypatch.setattr(all_reduce, "run_together", lambda s, _: run(s, limits.pop(0)))
    facts = dcus(0, 0)
    (finding,) = findings(time_all_reduce(facts, 120), facts)
    assert (finding.severity, finding.code) == ("fatal", "all-reduce-fails")
    assert "took more than 1 s" in finding.problem
    assert finding.command == "export NCCL_P2P_DISABLE=1"


def test_one_wrong_sum_on_one_card_is_found(dcus, plant):
    plant(lambda tensor: tensor[-1].add_(1), needs_p2p=False)
    facts = dcus(0, 0)
    (finding,) = findings(time_all_reduce(facts, 120), facts)
    assert finding.severity == "fatal"
    assert "gave wrong sums. NCCL_P2P_DISABLE=1 does not cure it" in finding.problem


def test_an_abort_ends_the_cards_that_wait_for_it(dcus, plant, monkeypatch):
    monkeypatch.setenv(NO_P2P, "1")
    monkeypatch.setattr(
        torch.cuda, "set_device", lambda rank: os.abort() if rank else time.sleep(3600)
    )
    facts = dcus(0, 0)
    (attempt,) = time_all_reduce(facts, 3600)
    (finding,) = findings([attempt], facts)
    assert "(Aborted). NCCL_P2P_DISABLE=1 is set already." in finding.problem


@pytest.mark.parametrize(
    ("sockets", "selected"),
    [((0, 1, 1, 1), "1,2,3"), ((0, 0, 1, 1), "0,1"), ((0, 1), "0"), ((-1, -1), "0")],
)
def test_with_no_cure_the_cards_of_one_socket_are_advised(dcus, sockets, selected):
    facts = dcus(*sockets)
    attempts = [AllReduce((0, 1), disabled, 0.416, None) for disabled in (False, True)]
    (finding,) = findings(attempts, facts)
    assert finding.command.endswith(f"export HIP_VISIBLE_DEVICES={selected}")


def test_a_full_card_is_not_taken_for_a_fault_of_the_bus(dcus):
    full = Failure("raised OutOfMemoryError: HIP out of memory")
    attempts = [AllReduce((0, 1), disabled, None, full) for disabled in (False, True)]
    (finding,) = findings(attempts, dcus(0, 0))
    assert (finding.code, finding.command) == ("card-busy", "hy-smi")
