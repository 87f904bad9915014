"""The modelled targets for gfx906 hold. Nothing here is timed."""

import multiprocessing

import pytest

from benchmarks import gcn_ceilings, gcn_model, matrix_ceilings
from benchmarks.gcn_kernels import GcnKernels
from tools.binaries.amdgcn import Instruction
from tools.kernels import build
from tools.kernels.gcn_check import read_kernels


def loop(*lines):
    return [Instruction(0, *f"{line} ".split(" ", 1)) for line in lines]


def misses():
    code = read_kernels(build.build_for_gcn())
    ours = GcnKernels(code)
    rows = [
        *gcn_ceilings.prefill_rows(ours),
        *gcn_ceilings.decode_rows(ours, [(1, 4096)]),
        *gcn_ceilings.few_row_rows(ours),
        *gcn_ceilings.format_rows(ours),
    ]
    missed = {(row.work, row.case): row.misses for row in rows if row.misses}
    others = [row for each in matrix_ceilings.all_tables(code).values() for row in each]
    missed |= {str(row.cells): row.misses for row in others if row.misses}
    return len(rows) + len(others), missed


@pytest.mark.slow
def test_every_kernel_meets_its_targets():
    # This process may hold Volta's kernels.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(misses) == (114, {})


def test_dot_products_alone_reach_the_published_peak():
    bound = gcn_model.bound_loop(loop("v_dot2_f32_f16"), waves=4)
    assert bound.per_second(64 * 4) == pytest.approx(26.5e12, rel=0.01)


@pytest.mark.parametrize(
    ("opcode", "waves", "pipe", "cycles"),
    [
        ("v_exp_f32_e32", 4, "vector", 16),
        ("ds_read_b128", 4, "LDS", 32),
        ("ds_write_b128", 4, "LDS", 64),
        ("ds_read2_b64", 4, "LDS", 32),
        ("global_load_dwordx4", 4, "cache", 64),
        ("v_mfma_f32_16x16x16f16", 4, "matrix", 32),
        ("s_waitcnt", 4, "issue", 4),
        ("s_waitcnt", 8, "issue", 2),
    ],
)
def test_each_instruction_is_charged_to_its_pipe(opcode, waves, pipe, cycles):
    bound = gcn_model.bound_loop(loop(opcode), waves)
    assert (bound.limiting_pipe, bound.cycles_of_pipe[pipe]) == (pipe, cycles)


@pytest.mark.parametrize(
    ("registers", "threads", "lds_bytes", "waves"),
    [(129, 256, 0, 4), (128, 256, 0, 8), (64, 256, 33000, 4), (20, 64, 0, 40)],
)
def test_registers_and_lds_limit_the_waves(registers, threads, lds_bytes, waves):
    assert gcn_model.resident_waves(registers, threads, lds_bytes) == waves


@pytest.mark.parametrize(("left", "lead"), [(1, 0.25), (2, 1.0)])
def test_a_wait_covers_all_but_the_latest_loads(left, lead):
    dot, load = "v_dot2_f32_f16", "global_load_dwordx4"
    code = loop(load, load, dot, f"s_waitcnt vmcnt({left})", dot, dot, dot)
    assert gcn_model.prefetch_distance(code) == lead
