"""The kernels under AddressSanitizer, which guards both ends of every tensor."""

import subprocess

import pytest

from tests.kernels.other_builds import QUICK_COMPILE, mutated_source, run_tests
from tests.support.parameters import tiered
from tools.base.toolchain import cxx_compiler
from tools.kernels import build

pytestmark = [pytest.mark.own_build, pytest.mark.slow]

SELECTION = (
    "test_more_sequences or (test_short_turns and 72) or (number_of_drafts and 3-8) or "
    "test_mixed_batch or test_empty or test_unpaged_keys or test_table_entries"
    " or test_latent_sizes or test_values_narrower"
    " or test_writes_its_slots or (test_feature and (all or 8-bit or clipped))"
    " or (page_edge and 64-16) or (test_ragged and 40-) or (test_experts and True-17)"
    " or absent_experts or mostly_idle or number_of_few_rows or test_every_variant"
    " or test_delta_variants or test_delta_checkpoints or test_delta_with_no_tokens"
    " or (test_splits_add_up and 29-32) or one_sort or dequantize_is_exact"
    " or splits_of_fp4 or test_matrix_variants"
)


def run_sanitized(name, source, family="volta"):
    settings = ["-DCMAKE_CXX_FLAGS=-fsanitize=address -g1", QUICK_COMPILE]
    library = build.build_for_host(name, source, settings, family)
    # The sanitizer looks for __cxa_throw as it starts, before Python has loaded C++.
    preloads = [
        subprocess.check_output([cxx_compiler(), f"-print-file-name={each}"], text=True)
        for each in ("libasan.so", "libstdc++.so")
    ]
    return run_tests(
        library,
        *("-k", SELECTION),
        family=family,
        LD_PRELOAD=":".join(each.strip() for each in preloads),
        ASAN_OPTIONS="detect_leaks=0",
    )


@pytest.mark.parametrize("family", tiered(["volta", "gcn"], ["volta"]))
def test_no_access_is_out_of_bounds(family):
    result = run_sanitized("asan", build.SOURCE, family)
    assert result.returncode == pytest.ExitCode.OK, result.stdout


@pytest.mark.exhaustive
def test_a_read_past_the_block_table_is_caught():
    """Its result is never used, so only the sanitizer can see this bug."""
    source = mutated_source(
        "asan-mutant", "attention/pages.h", "page), needed)", "page), true)"
    )
    result = run_sanitized("asan-mutant", source)
    assert "AddressSanitizer: heap-buffer-overflow" in result.stdout
