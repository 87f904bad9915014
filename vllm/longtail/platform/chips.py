"""The AMD and Hygon chips that have a wheel. This module needs no torch."""

from dataclasses import dataclass
from functools import cache
from importlib.metadata import version


@dataclass(frozen=True)
class Chip:
    """Each has waves of 64 and 64 KB of LDS, and none is given an FP8 path."""

    name: str  # the compiler's target, and the wheel's
    cards: str
    has_matrix_cores: bool  # for fp16: AMD's MFMA, or Hygon's own instruction
    has_bfloat16: bool

    @property
    def capability(self) -> tuple[int, int]:
        """That of the NVIDIA card with the same number formats.

        HIP reports 9.x for all these chips. Upstream compares the figure with NVIDIA's
        in some hundred places, where 9.x promises bf16, FP8 and Hopper's kernels.
        """
        return (8, 0) if self.has_bfloat16 else (7, 0)


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("gfx906", "MI50, MI60", False, False),
        Chip("gfx908", "MI100", True, True),
        Chip("gfx90a", "MI210, MI250", True, True),
        Chip("gfx926", "Hygon K100", False, False),
        Chip("gfx928", "Hygon K100-AI", True, True),
        Chip("gfx936", "Hygon BW1000", True, True),
        Chip("gfx938", "Hygon BW1101", True, True),
    )
}


@cache
def wheel_chip() -> Chip | None:
    """The chip that the installed wheel is for, or None if it is no HIP wheel."""
    local_version = version("vllm").partition("+")[2]
    return next((CHIPS[p] for p in local_version.split(".") if p in CHIPS), None)
