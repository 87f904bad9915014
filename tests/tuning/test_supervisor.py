"""No kernel can stop the check of the others. The child is a fork of the test."""

import os
import time
from functools import partial

import psutil
import pytest
import torch

from tools.rehearsal.mock.forked_check import fork_child
from vllm.longtail.tuning.check import child, supervisor
from vllm.longtail.tuning.check.case import Case, Kernel


def copies(output, x):
    output.copy_(x)


def is_wrong(output, x):
    output.copy_(-x)


def raises(output, x):
    raise RuntimeError("CUDA error: too many resources\nGeneral advice.")


def aborts(output, x):
    os.write(2, b"noise\nMemory access fault by GPU node-2\n")
    os.abort()


def hangs(output, x):
    time.sleep(3600)


def faults_the_context(output, x):
    child.card_answers = lambda device: False
    raise RuntimeError("CUDA error: an illegal memory access")


def needs_the_parent(parent, output, x):
    if os.getpid() != parent:
        raise RuntimeError("CUDA error: out of memory")
    output.copy_(x)


def cases(call, multiprocessors):
    yield Case("copy", call, torch.zeros(2, 4), (torch.ones(2, 4),), torch.ones(2, 4))


def failures(*calls, ops="abcdefgh"):
    kernels = [
        Kernel(str(index), op, partial(cases, call))
        for index, (call, op) in enumerate(zip(calls, ops, strict=False))
    ]
    results = supervisor.run(child.Request(None, "cpu", 1, kernels))
    assert not [p for p in psutil.Process().children() if p.pid in started]
    return [": ".join(filter(None, [r.failure, *r.printed])) for r in results]


started = []


@pytest.fixture(autouse=True)
def forked_child(monkeypatch, library):
    def spawn(connection, log):
        process = fork_child(connection, log)
        started.append(process.pid)
        return process

    started.clear()
    monkeypatch.setattr(supervisor, "spawn", spawn)


def test_each_fault_costs_one_kernel():
    assert failures(is_wrong, raises, copies, aborts, faults_the_context, copies) == [
        "gave wrong results",
        "raised RuntimeError: CUDA error: too many resources",
        "",
        "crashed its process (Aborted): Memory access fault by GPU node-2",
        "raised RuntimeError: CUDA error: an illegal memory access",
        "",
    ]
    assert len(started) == 3


def test_a_hang_is_ended(monkeypatch):
    monkeypatch.setattr(child, "LAUNCH_SECONDS", 0.2)
    assert failures(hangs) == ["hung for 0.2 s"]


def test_three_deaths_fail_the_whole_op_and_no_other():
    found = failures(copies, aborts, aborts, aborts, copies, copies, ops="aaaaab")
    assert found[0] == found[4] == "is like 3 others that crashed or hung"
    assert [bool(each) for each in found] == [True] * 5 + [False]


def test_a_full_card_is_not_blamed_on_a_kernel():
    assert failures(copies, partial(needs_the_parent, os.getpid())) == ["", ""]


def test_in_exclusive_mode_the_check_runs_in_this_process(monkeypatch):
    parent = os.getpid()
    monkeypatch.setattr(child, "card_answers", lambda device: os.getpid() == parent)
    assert failures(copies, is_wrong) == ["", "gave wrong results"]


def test_a_card_that_does_not_recover_is_an_error(monkeypatch):
    monkeypatch.setattr(child, "card_answers", lambda device: not started)
    with pytest.raises(supervisor.CardFaultError, match="Reset the card"):
        failures(aborts, copies)
