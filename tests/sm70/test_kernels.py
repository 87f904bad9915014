import pytest

from tests.support.samples import cuda_library
from tools.checks.sm70_wheel import check_device_code
from tools.extensions.check_kernels import Flaw, check_kernels
from tools.extensions.exclusions import Exclusion, Exclusions, Refusal
from tools.sm70.kernel_flaws import inspect_device_code

SM70 = "-gencode=arch=compute_70,code=sm_70"
SOUND = "__global__ void sound(float* x) { x[threadIdx.x] += 1; }\n"
# Each of the ways in which upstream leaves a kernel unable to work on an old card.
FLAWED = """
#include <cassert>
__global__ void only_atomic(int* x) { atomicAdd(x, 1); }
__global__ void compiled_out(float* x) {
#if __CUDA_ARCH__ >= 750
  *x = 1;
#endif
}
__global__ void only_shared(float* x) {
  __shared__ volatile float tile[32];
  tile[threadIdx.x] = *x;
}
__global__ void only_asserts(float* x) { assert(false); }
__global__ void half_asserts(float* x, bool wide) { if (wide) assert(false); *x = 1; }
__global__ void writes_then_traps(float* x) { *x = 1; asm volatile("trap;"); }
template <typename T> __global__ void typed(T* x) { *x = 1; }
void sound_launch(float* x) { typed<<<1, 1>>>(x); }
void launch(void* x) {
  typed<<<1, 1>>>(static_cast<float*>(x));
#if __CUDA_ARCH__ >= 800 || !defined(__CUDA_ARCH__)
  typed<<<1, 1>>>(static_cast<short*>(x));
#endif
}
"""


@pytest.mark.slow
def test_each_kind_of_flaw_is_found_in_real_machine_code(toolkit):
    library = cuda_library(toolkit, SOUND + FLAWED, SM70, "-O3")
    assert inspect_device_code(library, toolkit.cuobjdump).flaws == {
        "compiled_out(float*)": Flaw.EMPTY,
        "only_shared(float*)": Flaw.EMPTY,
        "only_asserts(float*)": Flaw.EMPTY,
        "half_asserts(float*, bool)": Flaw.ABORTS,
        "writes_then_traps(float*)": Flaw.ABORTS,
        "launch(void*)": Flaw.MISSING,
    }
    assert len(list(check_device_code([library], Exclusions(), toolkit))) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "problems"),
    [
        ([SM70], []),
        (["-arch=sm_70"], ["sample.so holds code for PTX, not sm_70 alone"]),
        (
            [SM70, "-gencode=arch=compute_80,code=sm_80"],
            ["sample.so holds code for sm_80, not sm_70 alone"],
        ),
    ],
)
def test_only_sm70_machine_code_passes(toolkit, flags, problems):
    library = cuda_library(toolkit, SOUND, *flags)
    assert list(check_device_code([library], Exclusions(), toolkit)) == problems


def test_a_bfloat16_refusal_does_not_excuse_the_fp16_kernel():
    table = Exclusions(
        refusals=(Refusal(("_C::norm",), True, ("norm<",), "no bf16", "sm70"),)
    )
    assert check_kernels({"void norm<c10::BFloat16>()": Flaw.EMPTY}, table) == []
    both = {"void norm<c10::BFloat16>()": Flaw.EMPTY, "void norm<Half>()": Flaw.EMPTY}
    (problem,) = check_kernels(both, table)
    assert "norm<Half>() writes nothing" in problem


def test_a_kernel_that_checks_its_input_may_abort_but_not_be_empty():
    table = Exclusions(checked_kernels=(Exclusion(("gather",), "bounds check"),))
    assert check_kernels({"gather()": Flaw.ABORTS}, table) == []
    assert (
        "gather() writes nothing" in check_kernels({"gather()": Flaw.EMPTY}, table)[0]
    )


def test_a_pattern_that_excuses_nothing_is_reported():
    table = Exclusions(unused_kernels=(Exclusion(("wide",), "never launched"),))
    assert check_kernels({"wide()": Flaw.EMPTY}, table) == []
    assert check_kernels({}, table) == [
        "the pattern wide in exclusions.toml matches no flawed kernel"
    ]
