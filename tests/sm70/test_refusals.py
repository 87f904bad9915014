"""refuse_ops.h on sample ops, and the loading check that verifies it in a wheel."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tools.base.checkout import Checkout
from tools.checks.sm70_wheel import check_loading
from tools.extensions.exclusions import Exclusion, Exclusions, Refusal
from tools.extensions.generate import refusal_rows
from tools.extensions.language import SM70
from tools.extensions.ops import read_ops

pytestmark = pytest.mark.slow

BINDINGS = """
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>
using torch::stable::Tensor;

extern "C" int cuInit(unsigned);
namespace ns { Tensor left_out(Tensor x); }  // its source is not compiled
int64_t half_only(Tensor& x, const std::optional<Tensor>& bias, int64_t n) { return n; }
int64_t plain(const Tensor& x) { return cuInit(0); }

STABLE_TORCH_LIBRARY_FRAGMENT(sample, ops) {
  ops.def("left_out(Tensor x) -> Tensor");
  ops.def("half_only(Tensor! x, Tensor? bias, int n) -> int");
  ops.def("plain(Tensor x) -> int");
  ops.def("hopper(Tensor x) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(sample, CompositeExplicitAutograd, ops) {
  ops.impl("left_out", TORCH_BOX(&ns::left_out));
  ops.impl("half_only", TORCH_BOX(&half_only));
  ops.impl("plain", TORCH_BOX(&plain));
}
"""
REFUSALS = (
    Refusal(("sample::left_out",), False, (), 'it needs "sm75"', "sm70"),
    Refusal(("sample::half_only",), True, (), "it needs sm80", "sm70"),
)
CALLS = """
import ctypes, sys, torch
ctypes.CDLL(sys.argv[1])
torch.ops.load_library(sys.argv[2])
half, bf16 = torch.ones(1).half(), torch.ones(1).bfloat16()
for call in sys.argv[3:]:
    try:
        print(eval("torch.ops.sample." + call))
    except RuntimeError as error:
        print(error)
print("references", bf16._use_count())
"""


@pytest.fixture(scope="module")
def library(build_library, toolkit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    (folder / "bindings.cpp").write_text(BINDINGS)
    implemented = read_ops(folder, ["bindings.cpp"], SM70).implemented
    (folder / "refusals.inc").write_text(refusal_rows(REFUSALS, implemented))
    torch = Path(find_spec("torch").origin).parent
    return build_library(
        "bindings.cpp",
        BINDINGS,
        f"-include{Checkout().root / 'tools/extensions/refuse_ops.h'}",
        f"-I{folder}",
        f"-I{torch / 'include'}",
        torch / "lib" / "libtorch_cpu.so",
        toolkit.library("stubs/libcuda.so"),
    )


def test_refused_calls_raise_and_others_go_through(library, toolkit):
    left_out = 'sample::left_out cannot run on sm70: it needs "sm75".'
    half_only = (
        "sample::half_only cannot take bfloat16 tensors on sm70: it needs sm80. "
        "Use --dtype float16."
    )
    expected = {
        "left_out(half)": left_out,
        "half_only(half, None, 7)": "7",
        "half_only(half, half, 8)": "8",
        "half_only(bf16, None, 7)": half_only,
        "half_only(half, bf16, 7)": half_only,
        "plain(bf16)": "34",  # CUDA_ERROR_STUB_LIBRARY
    }
    stub = toolkit.library("stubs/libcuda.so")
    command = [sys.executable, "-c", CALLS, stub, library, *expected]
    output = subprocess.check_output(command, text=True)
    assert output.splitlines() == [*expected.values(), "references 1"]


def test_a_library_that_matches_the_table_passes(library, toolkit):
    table = Exclusions(ops=(Exclusion(("sample::hop*",), "sm90"),), refusals=REFUSALS)
    assert list(check_loading([library], table, toolkit)) == []


def test_an_unlisted_op_and_a_refusal_that_is_not_built_in_fail(library, toolkit):
    table = Exclusions(
        refusals=(Refusal(("sample::plain",), True, (), "sm80", "sm70"),)
    )
    assert list(check_loading([library], table, toolkit)) == [
        "the op sample::hopper has no implementation, and is not excluded",
        "the op sample::plain does not raise its refusal",
    ]


def test_a_missing_symbol_or_module_entry_point_fails(build_library, toolkit):
    libraries = [
        build_library("lazy.c", "void absent(void); void late(void) { absent(); }"),
        build_library("empty.c", "", output="module.abi3.so"),
    ]
    symbol, entry_point = check_loading(libraries, Exclusions(), toolkit)
    assert "undefined symbol: absent" in symbol
    assert "PyInit_module" in entry_point
