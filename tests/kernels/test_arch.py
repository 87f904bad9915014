"""The arch layer itself: the host executor's rules, and mma against CuTe."""

import json
import subprocess
from pathlib import Path

import pytest

from tools.base import boost
from tools.base.toolchain import cxx_compiler
from tools.binaries.sass import disassemble
from tools.kernels import build
from tools.kernels.executor import Order
from tools.packaging.compile import CMakeProject
from tools.packaging.sm70 import cutlass_headers
from tools.sm70.toolkit import find_toolkit

pytestmark = [pytest.mark.own_build, pytest.mark.slow]

NATIVE = Path(__file__).with_name("native")
THREADS = list(range(128))  # of each of a probe's two blocks


@pytest.fixture(scope="module")
def cute_headers():
    return cutlass_headers()


@pytest.fixture(scope="module")
def programs(cute_headers):
    cuda_headers = next(find_toolkit().root.glob("**/cuda_runtime_api.h")).parent
    arguments = [f"-DCUTE_INCLUDE_DIRS={cute_headers};{cuda_headers}"]
    folder = build.OUTPUT / "arch-tests"
    arguments += boost.cmake_arguments()
    CMakeProject(NATIVE, folder, cxx_compiler(), arguments).build()
    return folder


@pytest.fixture
def probe(programs):
    def run(*names, lanes=32, order=Order.FORWARD):
        command = [programs / f"probes{lanes}", str(int(order)), *names]
        return [
            json.loads(line) for line in subprocess.check_output(command).splitlines()
        ]

    return run


@pytest.mark.parametrize("lanes", [32, 64])
@pytest.mark.parametrize("order", Order)
def test_shuffles_and_barriers_act_across_lanes(probe, lanes, order):
    shuffle, barrier, racy = probe(
        "shuffle", "barrier", "no-barrier", lanes=lanes, order=order
    )
    assert shuffle["seen"] == [thread ^ (lanes - 1) for thread in THREADS]
    assert barrier["seen"] == THREADS[lanes:] + THREADS[:lanes]
    assert racy["seen"] != barrier["seen"]


def test_threads_take_turns_in_the_chosen_order(probe):
    forward, reverse, shuffled = (
        probe("turns", order=each)[0]["seen"] for each in Order
    )
    assert forward == reverse[::-1] == sorted(shuffled) == THREADS
    assert shuffled not in (forward, reverse)


def test_each_block_finds_shared_memory_full_of_nan(probe):
    assert probe("fresh-shared")[0]["seen"] == [2] * len(THREADS)


@pytest.mark.parametrize(
    ("name", "counter", "per_warp"),
    [
        ("shared-rows", "shared", (1, 0)),  # wavefronts, conflicts
        ("shared-broadcast", "shared", (1, 0)),
        ("shared-one-bank", "shared", (32, 31)),
        ("shared-wide", "shared", (4, 0)),
        ("shared-wide-gaps", "shared", (8, 4)),
        ("global-rows", "loaded", (128, 4)),  # bytes, sectors
        ("global-strided", "loaded", (128, 32)),
        ("global-even-lanes", "stored", (64, 4)),
    ],
)
def test_traffic_counts(probe, name, counter, per_warp):
    assert probe(name)[0][counter] == [8 * count for count in per_warp]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("divergent-shuffle", "lanes diverged"),
        ("divergent-barrier", "others wait at a barrier"),
        ("misaligned", "misaligned access"),
        ("past-shared", "outside shared memory"),
    ],
)
def test_a_fault_fails_its_launch_and_no_other(probe, name, message):
    faulty, after = probe(name, "barrier")
    assert message in faulty["fault"]
    assert after == probe("barrier")[0]


def test_the_executors_mma_has_cutes_layouts(programs):
    output = subprocess.check_output([programs / "cute_layouts"])
    column, row, mismatched = map(int, output.split())
    assert column == row == 4 * 8 * 8
    assert mismatched < 32


def test_the_cards_mma_is_cutes_instruction(cute_headers, tmp_path):
    toolkit, cubin = find_toolkit(), tmp_path / "mma.cubin"
    flags = ["-std=c++20", "-arch=sm_70", "-cubin", "-DLONGTAIL_ARCH_SM70"]
    includes = [f"-I{build.SOURCE}", f"-I{cute_headers}"]
    source = NATIVE / "cute_instruction.cu"
    command = [*toolkit.command(), *flags, *includes, source, "-o", cubin]
    subprocess.run(command, check=True)
    code = {
        each.name: each.instructions for each in disassemble(cubin, toolkit.cuobjdump)
    }
    assert code["ours_column"] == code["cute_column"]
    assert code["ours_row"] == code["cute_row"]
    assert code["ours_column"] != code["ours_row"]
