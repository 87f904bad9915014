"""`make gpu-check` times our few-row kernel beside torch's."""

import subprocess
import sys

import pytest

from tools.base.checkout import Checkout

# A process holds one kernel family. The host executor stands in for the card.
PROGRAM = """
from benchmarks import shapes, timings
from vllm.longtail.kernels.testing.matmul import Weights
from vllm.longtail import kernels

kernels.load("gcn")
timings.Weights = lambda name, shape, device: Weights(name, shape)
timings.attention_case = timings.matmul_case = lambda *_: None
shapes.MODELS = [shapes.Model("dense", 4, 2, 64, 128, 64)]
for case in filter(None, timings.all_cases()):
    print(*timings.time_case(case, True, lambda call: (call(), 1e-6)[1]), sep="|")
"""


@pytest.mark.slow
def test_the_few_row_cases_run():
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=Checkout().root, text=True
    )
    rows = [line for line in output.splitlines() if line.startswith("dense fp16")]
    assert len(rows) == 4
    # 128 by 64 weights of two bytes, in a microsecond.
    assert rows[-1] == "dense fp16 down, 8 rows|1 us|16.4 GB/s|||1 us|16.4 GB/s"
