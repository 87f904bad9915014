import pytest

from benchmarks.sass_model import bound_loop, prefetch_distance, resident_warps
from tools.binaries.sass import Instruction


def loop(*lines):
    return [Instruction(0, "", *line.partition(" ")[::2]) for line in lines]


def test_pure_loops_reach_the_v100s_published_peaks():
    mma = bound_loop(loop(*[f"HMMA.884.F32.F32.STEP{step}" for step in range(4)]))
    assert mma.per_second(2 * 1024) == pytest.approx(125e12, rel=0.01)
    assert bound_loop(loop("FFMA")).per_second(2 * 32) == pytest.approx(
        15.7e12, rel=0.01
    )


def test_each_pipe_is_charged():
    bound = bound_loop(
        loop("LDS.U.128", "STS.64", "SHFL.BFLY", "MUFU.EX2", "IMAD.WIDE", "BRA")
    )
    assert bound.cycles_of_pipe == {
        "issue": 6,
        "shared": 28,
        "special": 8,
        "integer": 2,
    }
    assert bound.limiting_pipe == "shared"


def test_prefetch_distance_ends_at_the_first_use_even_in_the_next_iteration():
    load, other, use = "LDG.E.128 R8, [R2]", "HMMA R20, R12, R14", "HMMA R20, R12, R10"
    assert prefetch_distance(loop(other, use, other, load, other)) == 0.5
    assert prefetch_distance(loop(load, "MOV R4, R11", other)) == 0


@pytest.mark.parametrize(
    ("registers", "warps_per_block", "shared_bytes", "warps"),
    [
        (255, 4, 0, 8),
        (128, 8, 0, 16),
        (129, 8, 0, 8),
        (32, 1, 0, 32),
        (64, 4, 50_000, 4),
    ],
)
def test_resident_warps(registers, warps_per_block, shared_bytes, warps):
    assert resident_warps(registers, warps_per_block, shared_bytes) == warps
