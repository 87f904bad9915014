"""Our kernels as CUDA 12 compiles them for sm70."""

import subprocess

import pytest

from tools.kernels import build
from tools.kernels.sass_check import check_library
from tools.sm70.toolkit import find_toolkit

pytestmark = [pytest.mark.own_build, pytest.mark.slow]

FAULTY_KERNELS = r"""
extern "C" __global__ void prefill_attention(float* data, int count) {
  for (int i = 0; i < count; ++i) data[i] *= 2;
}
extern "C" __global__ void decode_attention(unsigned* d, int count) {
  unsigned a = d[0], b = d[1], c = d[2], e = d[3];
  for (int i = 0; i < count; ++i)
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f16.f16.f16.f16 "
                 "{%0,%1,%2,%3}, {%4,%4}, {%4,%4}, {%0,%1,%2,%3};"
                 : "+r"(a), "+r"(b), "+r"(c), "+r"(e) : "r"(i));
  d[0] = a + b + c + e;
}
extern "C" __global__ void write_kv_cache(int* data) {
  int table[1024];
  for (int i = 0; i < data[0]; ++i) table[data[i]] = i;
  data[0] = table[data[1]];
}
"""


def test_tensor_cores_and_no_spills():
    assert check_library(build.build_for_sm70()) == []


def test_the_check_finds_each_fault(tmp_path):
    (tmp_path / "faulty.cu").write_text(FAULTY_KERNELS)
    command = [*find_toolkit().command(), "-arch=sm_70", "-cubin", "faulty.cu"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert set(check_library(tmp_path / "faulty.cubin")) == {
        "there is no decode_merge_splits kernel",
        "there is no gated_delta_prepare kernel",
        "there is no gated_delta_scan kernel",
        "there is no sort_routes kernel",
        "there is no weight_only_matmul kernel",
        "prefill_attention has no HMMA.884 in a loop",
        "decode_attention does not accumulate in fp32",
        "write_kv_cache spills to local memory",
    }
