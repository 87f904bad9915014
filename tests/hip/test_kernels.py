"""Reading compiled HIP code, and finding the kernels that are stubs."""

import subprocess

import pytest

from tests.support.samples import compile_once
from tools.base.checkout import Checkout
from tools.base.errors import BuildError
from tools.binaries.amdgcn import code_objects, disassemble
from tools.checks.hip_wheel import check_device_code, check_linkage
from tools.extensions import exclusions
from tools.extensions.check_kernels import Flaw
from tools.extensions.check_sources import check_sources
from tools.extensions.exclusions import Exclusion, Exclusions
from tools.extensions.language import HIP
from tools.hip.kernel_flaws import inspect_device_code
from vllm.longtail.doctor import fatbin

SOURCE = """
#include <cassert>
typedef _Float16 Pair __attribute__((ext_vector_type(2)));
__global__ __launch_bounds__(256) void works(float* sum, Pair* x, int count) {
  __shared__ float own[64];
  float total = 0;
  _Pragma("unroll 1") for (int i = 0; i < count; ++i)
    total = __builtin_amdgcn_fdot2(x[i + threadIdx.x], x[i], total, false);
  own[threadIdx.x] = total;
  __syncthreads();
  *sum = own[count];
}
__device__ __attribute__((noinline)) void store(int* p) { *p = 1; }
__global__ void delegates(int* p) { store(p); }
__global__ void needs_mfma(int* p) {
#ifdef __gfx90a__
  *p = 1;
#endif
}
__global__ void asserts(int* p) { assert(*p); *p = 2; }
#ifndef __HIP_DEVICE_COMPILE__
__global__ void host_only(int* p) { *p = 1; }
#endif
"""


@pytest.fixture(scope="module")
def build(real_toolkit):
    include = Checkout().root / "tools/hip/include"

    def library_for(*chips):
        compiler = [real_toolkit.compiler, *real_toolkit.flags(chips)]
        folder = compile_once(
            "kernels.hip",
            f"#include <hip/hip_runtime.h>\n{SOURCE}",
            [
                *compiler,
                "-O2",
                "-fPIC",
                "-DNDEBUG",
                f"-I{include}",
                "-c",
                "kernels.hip",
            ],
            ["c++", "-shared", "kernels.o", "-o", "kernels.so"],
            headers=sorted(include.iterdir()),
        )
        return folder / "kernels.so"

    return library_for


@pytest.fixture(scope="module")
def library(build):
    return build("gfx906")


@pytest.fixture(scope="module")
def objdump(real_toolkit):
    return real_toolkit.tool("llvm-objdump")


def test_each_targets_code_and_resources_are_read(build, objdump):
    library = build("gfx906", "gfx90a")
    works = [k for k in disassemble(library, objdump) if "works" in k.name]
    assert [kernel.architecture for kernel in works] == ["gfx906", "gfx90a"]
    assert fatbin.architectures(library) == {"gfx906", "gfx90a"}
    for kernel in works:
        used = kernel.resources
        assert (used.lds_bytes, used.max_workgroup_size) == (256, 256)
        assert (used.scratch_bytes, used.wave_size) == (0, 64)
        loop = [each.opcode for each in kernel.hot_loop("v_dot2")]
        assert sum(opcode.startswith("v_dot2") for opcode in loop) == 1
        assert "s_barrier" not in loop
    problems = check_device_code([library], "gfx906", Exclusions(), objdump)
    assert "kernels.so holds code for gfx90a, not gfx906 alone" in problems


def test_stubs_are_found_even_under_ndebug(library, objdump):
    assert inspect_device_code(library, objdump).flaws == {
        "needs_mfma(int*)": Flaw.EMPTY,
        "asserts(int*)": Flaw.ABORTS,
        "host_only(int*)": Flaw.MISSING,
    }


def test_an_assert_needs_no_call_to_the_host(library):
    ((_, code),) = code_objects(library)
    assert b"__assert_fail" not in code


def test_a_stub_fails_the_wheel_check_until_it_is_accounted_for(library, objdump):
    table = Exclusions(checked_kernels=(Exclusion(("asserts", "needs_mfma"), ""),))
    problems = list(check_device_code([library], "gfx906", table, objdump))
    assert [problem.partition(".")[0] for problem in problems] == [
        "needs_mfma(int*) writes nothing",
        "host_only(int*) launches device code that was not compiled",
        "the pattern needs_mfma in exclusions",
    ]


def test_only_a_compile_check_may_link_torch_for_cuda(tmp_path):
    link = [
        "c++",
        "-shared",
        "-Wl,--no-as-needed",
        "-xc++",
        "/dev/null",
        f"-L{tmp_path}",
    ]
    subprocess.run([*link, "-o", tmp_path / "libtorch_cuda.so"], check=True)
    subprocess.run([*link, "-ltorch_cuda", "-o", tmp_path / "a.so"], check=True)
    assert list(check_linkage([tmp_path / "a.so"], is_compile_check=True)) == []
    (problem,) = check_linkage([tmp_path / "a.so"], is_compile_check=False)
    assert "links libtorch_cuda.so" in problem


def test_a_file_that_is_no_library_is_refused(tmp_path):
    (tmp_path / "text.so").write_text("text")
    with pytest.raises(BuildError, match=r"text\.so is not a library"):
        list(code_objects(tmp_path / "text.so"))


def test_every_upstream_source_and_op_is_built_or_excluded():
    table, staged = exclusions.load(language=HIP), Checkout().staged
    assert check_sources(staged, table, HIP) == []
    problems = check_sources(staged, Exclusions(table.sources[1:]), HIP)
    assert "the source csrc/cpu/utils.cpp is neither built nor excluded" in problems
    assert "the op _C::awq_gemm is neither built nor excluded" in problems
