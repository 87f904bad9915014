"""Each of these planted bugs turns the matmul tests red."""

import pytest

from tests.kernels.other_builds import QUICK_COMPILE, mutated_source, run_tests
from tools.kernels import build

pytestmark = [pytest.mark.own_build, pytest.mark.exhaustive]

# The test that must fail, the file, and its text before and after.
MUTATIONS = {
    "no barrier before weights are written": (
        "test_dequantize_is_exact",
        "quant/dequantize.h",
        "arch::block_barrier();  // the tile is unpacked",
        "",
    ),
    "two of fp4's signs change places": (
        "test_dequantize_is_exact",
        "quant/formats.h",
        "word << (pair - 1), kSign",
        "word << (4 - pair), kSign",
    ),
    "NVFP4's second group takes the first one's scale": (
        "test_fp4_is_exact",
        "quant/formats.h",
        "step & 1 : chunk / 2",
        "step & 1 : 0",
    ),
    "a split runs into the next": (
        "test_splits_add_up",
        "quant/kernel.h",
        "begin + params.splits.steps)",
        "begin + params.splits.steps + 1)",
    ),
    "the last split is not added": (
        "test_splits_add_up",
        "quant/splits.h",
        "split < params.splits.count",
        "split + 1 < params.splits.count",
    ),
    "a block takes code for too few rows": (
        "test_every_variant_with_fewer_rows",
        "quant/kernel.h",
        "rows.count() <= kFewer",
        "rows.count() <= kFewer + 1",
    ),
    "routes with no expert get no tile": (
        "test_one_sort_serves_every_variant",
        "quant/sort.h",
        "min_of(size, rows - skipped)",
        "expert < layout.experts ? min_of(size, rows - skipped) : 0",
    ),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_planted_matmul_bug_is_caught(mutation):
    selection, *change = MUTATIONS[mutation]
    source = mutated_source("mutant", *change)
    library = build.build_for_host("mutant", source, [QUICK_COMPILE])
    result = run_tests(library, "-k", selection)
    assert result.returncode == pytest.ExitCode.TESTS_FAILED, result.stdout
    assert "AssertionError: inaccurate" in result.stdout
