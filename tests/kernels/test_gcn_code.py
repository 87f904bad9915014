"""Our kernels as a HIP compiler builds them for gfx906, gfx908 and gfx90a."""

import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tools.hip.toolkit import ROCM_TARGETS, find_toolkit
from tools.kernels import build
from tools.kernels.gcn_check import check_kernels, is_matrix_kernel, read_kernels

pytestmark = [pytest.mark.own_build, pytest.mark.slow]

LANES = range(64)
# The lane that each lane reads, by the disassembler's name for the pattern.
SOURCE_LANE = {
    r"quad_perm:\[(\d),(\d),(\d),(\d)\]": lambda n, *order: n & ~3 | order[n & 3],
    r"row_half_mirror": lambda n: n & ~7 | 7 - (n & 7),
    r"row_ror:(\d+)": lambda n, by: n & ~15 | (n - by) & 15,
    r"swizzle\(SWAP,(\d+)\)": lambda n, size: n + (-size if n // size % 2 else size),
}


@pytest.fixture(scope="module")
def probes(tmp_path_factory):
    toolkit, output = find_toolkit(), tmp_path_factory.mktemp("gcn") / "probes.o"
    flags = [*toolkit.flags(["gfx906"]), "-std=c++20", "-O3", "-DLONGTAIL_ARCH_GCN"]
    source = Path(__file__).with_name("native") / "gcn_primitives.hip"
    command = [toolkit.compiler, *flags, f"-I{build.SOURCE}", "-c", source]
    subprocess.run([*command, "-o", output], check=True)
    return {kernel.name: kernel for kernel in read_kernels(output)}


def test_products_and_no_scratch_on_every_target():
    kernels = read_kernels(build.build_for_gcn())
    assert {kernel.architecture for kernel in kernels} == set(ROCM_TARGETS)
    assert check_kernels(kernels) == []
    # Three tilings of four formats, in fp16 and in bf16.
    chips = Counter(k.architecture for k in kernels if is_matrix_kernel(k))
    assert chips == {"gfx908": 24, "gfx90a": 24}


def test_the_check_finds_each_flaw(probes):
    assert set(check_kernels(list(probes.values()))) == {
        "there is no few_row_matmul kernel for gfx906",
        "prefill_attention for gfx906 has no packed dot product in a loop",
        "decode_attention for gfx906 does not accumulate in fp32",
        "write_kv_cache for gfx906 spills to scratch memory",
        "sort_routes for gfx906 has no launch bounds",
        "weight_only_matmul_Matrix16 for gfx906 has no matrix instruction in a loop",
        "decode_merge_splits for gfx906 makes a call or a flat memory access",
    }


@pytest.mark.parametrize("mask", [1, 2, 4, 8, 16])
def test_a_shuffle_reads_the_lane_that_the_executor_reads(probes, mask):
    held = list(LANES)
    for instruction in probes[f"shuffle_{mask}"].instructions:
        for pattern, source in SOURCE_LANE.items():
            if found := re.search(pattern, instruction.operands):
                held = [held[source(n, *map(int, found.groups()))] for n in LANES]
    assert held == [lane ^ mask for lane in LANES]


@pytest.mark.parametrize("selector", ["5410", "7632", "1404"])
def test_bytes_are_permuted_as_on_the_executor(probes, selector):
    expected = "0x" + "".join(f"1{byte}" for byte in selector)
    instructions = probes[f"permute_{selector}"].instructions
    assert any(expected in each.operands for each in instructions)
