"""The gated-delta kernels' modelled target holds. Nothing here is timed."""

from collections import Counter

import pytest

from benchmarks import gated_delta_ceilings
from benchmarks.gated_delta_ceilings import Launch
from benchmarks.volta_kernels import VoltaKernels


@pytest.mark.slow
def test_gated_delta_has_four_times_tritons_ceiling(v100):
    rows = list(gated_delta_ceilings.rows(VoltaKernels().gated_delta(), v100))
    assert [row.misses for row in rows] == [[]] * 6
    assert all(row.ours.rate > 4 * row.upstream.rate for row in rows)


def test_the_busiest_multiprocessor_sets_the_bound():
    def cycles(blocks, warps):
        return Launch(blocks, warps, Counter(tensor=10, shared=8)).bound.cycles_of_pipe

    assert cycles(1, 4) == cycles(80, 4) == {"tensor": 10, "shared": 8}
    assert cycles(81, 4) == {"tensor": 20, "shared": 16}
    assert cycles(80, 2) == {"tensor": 10, "shared": 4}
