"""`vllm doctor`: as installed here, and on a mocked V100."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from vllm.longtail.doctor.examination import SelfTest
from vllm.longtail.doctor.report import _choice_rows
from vllm.longtail.doctor.self_test import Choice

pytestmark = pytest.mark.engine

EXHAUSTIVE = pytest.mark.exhaustive
V100 = ("Tesla V100-SXM2-32GB", (7, 0))


def codes(report):
    """Without those that tell of the machine that runs the tests."""
    found = [finding["code"] for finding in report["findings"]]
    return [c for c in found if c not in ("small-shared-memory", "all-reduce-slow")]


def test_the_cpu_wheel_tests_the_host_executor_and_says_so():
    command = [Path(sys.executable).with_name("vllm"), "doctor"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result
    rows = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert "attention CPU_ATTN" in rows
    assert "target cpu" in rows[1]
    assert any(row.startswith("host executor passed") for row in rows)
    assert "no card was tested" in result.stdout
    assert "NumPy passed (host)" in rows


def test_healthy_v100s_get_the_engines_own_choices(machine):
    real = {"real_paths": True, "triton_target": ("cuda", 70, 32)}
    result = machine("doctor", "--json", cards=[V100] * 4, **real)
    report = json.loads(result.stdout)
    assert not codes(report), report["findings"]
    assert (result.returncode, report["ok"], report["version"]) == (0, True, 1)
    assert report["wheel"]["target"] == {
        "name": "sm70",
        "hardware": "V100, Titan V",
        "cards": ["sm70"],
        "cuda_major": 12,
        "torch_index": "https://download.pytorch.org/whl/cu126",
        "compiled": True,
        "needs_dtk": False,
    }
    assert report["wheel"]["libraries"] == {"vllm/_C_stable_libtorch.abi3.so": ["sm70"]}
    assert (report["driver"]["version"], report["driver"]["cuda"]) == (
        "570.172.08",
        "12.8",
    )
    assert report["paths"].pop("sampler") != "FlashInfer"
    assert report["paths"] == {
        "attention": "VOLTA",
        "vision_attention": "VOLTA",
        "dtype": "float16",
        "all_reduce": "NCCL",
    }
    tests = report["self_tests"]
    assert [test["device"] for test in tests] == [f"card {n}" for n in range(4)]
    assert {check["name"]: check["passed"] for check in tests[3]["checks"]} == {
        "prefill": True,
        "decode": True,
        "vision": True,
        "4-bit matmul": True,
    }
    assert "longtail/kernels" in tests[3]["cache"]
    assert report["library_tests"] == [
        {"library": "NumPy", "device": "host", "failure": None},
        {"library": "Triton", "device": "card 0", "failure": None},
    ]
    all_reduce = report["all_reduces"][0]
    assert all_reduce.pop("seconds") > 0
    assert all_reduce == {"cards": [0, 1, 2, 3], "p2p_disabled": False, "failure": None}


def test_one_wrong_number_fails_the_self_test_of_that_card(machine):
    result = machine("doctor", cards=[V100] * 2, fault=("wrong", "1"))
    assert result.returncode == 0
    assert "warning [kernels-replaced]" in result.stdout
    rows = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert "card 0 passed" in rows
    assert "card 1 FAILED" in rows
    assert "(card 1) found that head64_fp16 gave wrong results." in result.stdout


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("crash", "kernels-replaced", "crashed its process (Aborted)."),
        pytest.param("hang", "kernels-replaced", "hung for 10 s.", marks=EXHAUSTIVE),
        ("CUDA error: illegal address", "kernels-replaced", "illegal address."),
        ("CUDA error: out of memory", "card-busy", "out of memory."),
    ],
)
def test_the_report_survives_the_self_test(machine, fault, code, words):
    result = machine("doctor", "--json", fault=(fault, "0"))
    report = json.loads(result.stdout)
    is_fatal = code != "kernels-replaced"
    assert (result.returncode, report["ok"]) == (is_fatal, not is_fatal)
    assert codes(report) == [code]
    assert words in report["findings"][0]["problem"]
    assert report["driver"]["cards"][0]["name"] == V100[0]


def test_what_was_chosen_is_shown():
    choices = [Choice("int4 8 x 32", n, "int4_rows16") for n in (8, 4)]
    test = SelfTest("card 0", (), None, "/cache", (*choices, Choice("fp16", 1, None)))
    assert [text for _, text in _choice_rows(test)] == [
        "/cache",
        "int4 8 x 32: int4_rows16 for rows 4, 8",
        "the built-in choice stands in 1 of 3 timed cases",
    ]


def test_the_report_survives_a_driver_that_hangs(machine):
    result = machine("doctor", "--timeout", "0.5", driver=("hangs", 0))
    assert result.returncode == 1
    assert "took more than 0.5 s" in result.stdout


def test_another_package_without_sm70_code_is_named(machine, cuda_library):
    packages = {"bitsandbytes": cuda_library(80, "sm_80,compute_80")}
    result = machine("doctor", packages=packages)
    assert result.returncode == 0
    assert "The package bitsandbytes has no sm70 code" in result.stdout


def test_an_extension_that_does_not_load_is_reported(machine):
    result = machine("doctor", "--json", extensions_load=False, real_paths=True)
    report = json.loads(result.stdout)
    assert (result.returncode, codes(report)) == (1, ["engine-fails"])
    assert "ImportError" in report["findings"][0]["problem"]


def test_a_torch_that_cannot_reach_numpy_is_told_to_keep_numpy_1(machine):
    result = machine("doctor", broken=("numpy", "", "Numpy is not available"))
    assert result.returncode == 1
    assert "fatal [numpy-fails]" in result.stdout
    assert "pip install numpy==1.26.4" in result.stdout


def test_the_report_survives_triton_and_keeps_what_it_printed(machine):
    printed = "module attributes {}\nLLVM ERROR: Cannot select: intrinsic\n"
    result = machine("doctor", "--json", broken=("run", printed, None))
    report = json.loads(result.stdout)
    assert (result.returncode, codes(report)) == (1, ["triton-fails"])
    assert report["library_tests"][1]["failure"] == {
        "reason": "crashed its process (Aborted)",
        "printed": ["LLVM ERROR: Cannot select: intrinsic"],
    }
    assert "LLVM ERROR" in report["findings"][0]["problem"]
    assert report["paths"]


def test_an_all_reduce_that_fails_is_tried_without_p2p(machine):
    result = machine("doctor", cards=[V100] * 2, broken=("all_reduce", "", None))
    text = " ".join(result.stdout.split())
    assert result.returncode == 1
    assert "all-reduce FAILED (cards 0, 1) all-reduce " in text
    assert "ms (cards 0, 1, with NCCL_P2P_DISABLE=1)" in text
    assert "fatal [all-reduce-fails]" in text
