"""What the card itself can do, by the same timer, to set beside a kernel's time."""

from dataclasses import dataclass

import torch

from vllm.longtail.kernels.testing.seeded import Seeded
from vllm.longtail.tuning.timing.timer import Timer
from vllm.longtail.tuning.timing.trial import Trial

_COPIED_BYTES = 128 << 20
_MATRIX_SIDE = 4096


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float  # read and written by a large copy
    flops_per_second: float  # of the library's fp16 product of two large matrices

    def seconds(self, trial: Trial) -> float:
        moving = trial.bytes / self.bytes_per_second
        return max(moving, trial.flops / self.flops_per_second)


def measure(timer: Timer) -> Limits:
    source = torch.zeros(_COPIED_BYTES, dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    copy = timer.measure({"copy": lambda: target.copy_(source)})["copy"]
    # Not zeros, which draw less power and so run at a higher clock.
    matrix = Seeded("cuda").normal(_MATRIX_SIDE, _MATRIX_SIDE)
    product = timer.measure({"product": lambda: matrix @ matrix.T})["product"]
    return Limits(2 * _COPIED_BYTES / copy.median, 2 * _MATRIX_SIDE**3 / product.median)
