"""What is mocked, as data: a card, the wheel built for it, and the machine."""

from collections.abc import Mapping
from dataclasses import dataclass

from tools.base.hardware import table


@dataclass(frozen=True)
class Card:
    name: str
    chip: str  # its name in the hardware table
    capability: tuple[int, int]
    memory_bytes: int
    multiprocessors: int
    shared_memory_bytes: int  # the most that one block can opt in to
    warp_size: int
    triton_target: tuple[str, int | str]  # Triton's backend and architecture
    missing_float8_types: tuple[str, ...]  # by Triton's names

    @property
    def row(self) -> "table.Chip":
        return table.CHIPS[self.chip]

    @property
    def is_hip(self) -> bool:
        return self.row.toolkit.is_hip

    @property
    def missing_triton_types(self) -> tuple[str, ...]:
        """Triton emulates or rejects these here, so no kernel should use them."""
        return self.missing_float8_types + (() if self.row.has_bfloat16 else ("bf16",))


@dataclass(frozen=True)
class Wheel:
    version: str
    cuda_version: str | None
    extensions: tuple[str, ...]  # the compiled modules that register ops
    signatures: Mapping[str, str]  # of the ops that they declare
    # Declared ops that do no work: why, by op and then by dtype ("*" for all).
    unusable_ops: Mapping[str, Mapping[str, str]]
    # By import name. Another package may install these, but they cannot run here.
    foreign_packages: tuple[str, ...]
    # Upstream's other requirements that the wheel drops. They cannot be imported.
    dropped_packages: tuple[str, ...]
    hip_version: str | None = None


@dataclass(frozen=True)
class Cards:
    """How many cards a rehearsal has, how they are joined, and how full they are."""

    count: int = 1
    nvlink: bool = False  # or AMD's XGMI
    free_bytes: int | None = None  # on each, if other programs hold the rest


@dataclass(frozen=True)
class Machine:
    card: Card
    wheel: Wheel
    foreign_packages_installed: bool = False
    amdsmi_target: str | None = None  # what amdsmi calls the chip, if it is installed
