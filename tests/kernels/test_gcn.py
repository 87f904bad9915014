"""The kernel suite again, on GCN's kernels: the executor with 64 lanes.

Every test of this folder runs, unless it is marked `only_on("volta")` or `own_build`.
"""

import pytest

from tests.kernels.other_builds import run_tests
from tools.kernels import build
from tools.kernels.executor import MATRIX_INSTRUCTIONS

pytestmark = [pytest.mark.own_build, pytest.mark.slow]


@pytest.mark.parametrize(
    "tier", ["not exhaustive", pytest.param("exhaustive", marks=pytest.mark.exhaustive)]
)
def test_the_suite_passes_with_64_lanes(tier):
    library = build.build_for_host(family="gcn")
    result = run_tests(library, "-m", tier, "--verbosity=0", family="gcn")
    assert result.returncode == pytest.ExitCode.OK, result.stdout
    # One file for both families, and one for GCN alone.
    assert "test_attention.py" in result.stdout
    assert "test_few_rows.py" in result.stdout


@pytest.mark.exhaustive
@pytest.mark.parametrize("instruction", MATRIX_INSTRUCTIONS)
def test_the_suite_passes_with_matrix_cores(instruction):
    """They are then the built-in choice. test_matrix_cores.py names their variants."""
    options = "-m", "not exhaustive", f"--matrix-cores={instruction}"
    result = run_tests(build.build_for_host(family="gcn"), *options, family="gcn")
    assert result.returncode == pytest.ExitCode.OK, result.stdout
