"""The Triton kernel's check can fail, and the errors that owners quote get remedies."""

import subprocess
from dataclasses import replace

import pytest
import torch
import triton.language as tl
from triton.runtime.build import compile_module_from_src

from tests.doctor.mocked_machine import mock_triton
from vllm.longtail.doctor import gather, triton_kernel
from vllm.longtail.doctor.facts import Driver
from vllm.longtail.doctor.step_rules import triton_fails
from vllm.longtail.doctor.steps import Failure, run_each
from vllm.longtail.hardware.table import TARGETS

FACTS = gather.gather(Driver(), {})


def finding(failure, target):
    facts = replace(FACTS, wheel=replace(FACTS.wheel, target=TARGETS[target]))
    return triton_fails("card 0", failure, facts, TARGETS[target])


def test_a_wrong_exp_and_a_launch_that_does_nothing_fail():
    def run(change):
        torch.set_num_threads(1)  # other tests' OpenMP threads do not survive the fork
        mock_triton(None)
        torch.Tensor.to = lambda tensor, _device: tensor
        change()
        return triton_kernel.computes_right()

    changes = [
        lambda: None,
        lambda: setattr(tl, "exp", lambda x: tl.exp2(x * 1.4)),
        lambda: setattr(triton_kernel._attention_weights, "run", lambda *_, **__: None),
    ]
    steps = [lambda change=change: run(change) for change in changes]
    assert run_each(steps, 120) == [True, False, False]


def test_a_header_that_tritons_module_lacks_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    (failure,) = run_each(
        [lambda: compile_module_from_src("#include <no.h>", "m")], 120
    )
    assert subprocess.CalledProcessError.__name__ in failure.reason
    assert "no.h" in finding(failure, "sm70").problem.partition("It printed")[2]
    assert "libc6-dev" in finding(failure, "sm70").command


@pytest.mark.parametrize(
    ("target", "error", "advice"),
    [
        ("gfx928", "HSACOError: File operation failed: /tmp/a.s", "bash dtk_llvm.run"),
        (
            "gfx936",
            "Exception: ROCm compiler not found under /opt/dtk/aillvm/bin/clang",
            "--dtk_dir /opt/dtk",
        ),
        ("gfx926", "ValueError: Unknown arch: gfx926", "leave out the K100"),
        (
            "gfx928",
            "ImportError: libgalaxyhip.so.5: cannot open shared object file",
            "source /opt/dtk/env.sh",
        ),
        (
            "gfx936",
            "RuntimeError: 2 active drivers ([<class 'triton.backends.hcu.driver.",
            "libcuda.so.1",
        ),
        ("gfx928", "KeyError: 'unforeseen'", "Triton of Hygon's image"),
        ("sm70", "KeyError: 'unforeseen'", "https://download.pytorch.org/whl/cu126"),
    ],
)
def test_each_error_has_its_remedy(target, error, advice):
    found = finding(Failure(f"raised {error}"), target)
    assert error in found.problem
    assert advice in f"{found.remedy} {found.command}"
