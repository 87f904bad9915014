"""The rows of table.toml."""

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Toolkit:
    """What a wheel's binaries are built with."""

    name: str
    # Those of our kernels that the wheel holds. With none, it has upstream's binaries.
    kernel_families: tuple[str, ...] = ()
    is_hip: bool = False
    is_dtk: bool = False  # Hygon's, whose compiler and Triton alone know its chips
    cuda_major: int | None = None
    # The index that has the torch that the wheel requires, if pip's default does not.
    torch_index: str | None = None
    # Whether FlashAttention and FlashInfer can be used with the wheel.
    has_flash_attention: bool = False

    @property
    def is_compiled(self) -> bool:
        """If not, the wheel has upstream's binaries and none of our kernels."""
        return bool(self.kernel_families)


@dataclass(frozen=True, kw_only=True)
class Chip:
    name: str  # as its compiler knows it
    vendor: str
    cards: str
    target: str
    toolkit: Toolkit
    has_bfloat16: bool
    has_matrix_cores: bool  # for fp16: tensor cores, MFMA or Hygon's own instruction
    # By which our `gcn` kernels reach them: AMD's "mfma" or Hygon's "mmac".
    matrix_instruction: str | None = None
    triton_uses_matrix_cores: bool
    # NVIDIA's last driver branch for it, if later ones have dropped it.
    last_driver_branch: int | None = None
    # A compiler's target for several chips, whose code runs on this one too.
    generic_target: str | None = None
    # An image with torch, rocBLAS and Triton for it, if the vendor's have dropped it.
    torch_image: str | None = None
    # How its wheel has been checked, in the words that docs/hardware.md explains.
    checks: tuple[str, ...] = ()

    @property
    def kernel_family(self) -> str | None:
        """Which of our kernels run on it, if any."""
        return next(iter(self.toolkit.kernel_families), None)


@dataclass(frozen=True, kw_only=True)
class Target:
    """One wheel."""

    name: str  # also ends the wheel's local version
    hardware: str
    toolkit: Toolkit
    chips: tuple[Chip, ...]

    @property
    def architectures(self) -> tuple[str, ...]:
        """The names of its chips. The cpu wheel has none."""
        return tuple(chip.name for chip in self.chips)


@dataclass(frozen=True, kw_only=True)
class Card:
    title: str
    chip: Chip
    memory_gib: float  # what a program can have, which is less than the label says

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * 2**30)


@dataclass(frozen=True, kw_only=True)
class UnsupportedChip:
    """One that would start with another chip's wheel, and must not."""

    cards: str
    reason: str


def _read_rows(table: dict[str, Any]) -> tuple[dict[str, Chip], dict[str, Target]]:
    toolkits = {
        name: Toolkit(name=name, **_with_tuples(row))
        for name, row in table["toolkits"].items()
    }
    target_rows = table["targets"] | {
        name: {"toolkit": row["toolkit"], "hardware": row["cards"]}
        for name, row in table["chips"].items()
        if "target" not in row
    }
    chips = {}
    for name, row in table["chips"].items():
        target = row.get("target", name)
        toolkit = toolkits[target_rows[target]["toolkit"]]
        fields = _with_tuples(row | {"target": target, "toolkit": toolkit})
        chips[name] = Chip(name=name, **fields)
    targets = {
        name: Target(
            name=name,
            hardware=row["hardware"],
            toolkit=toolkits[row["toolkit"]],
            chips=tuple(chip for chip in chips.values() if chip.target == name),
        )
        for name, row in target_rows.items()
    }
    return chips, targets


def _with_tuples(row: dict[str, Any]) -> dict[str, Any]:
    return {k: tuple(v) if isinstance(v, list) else v for k, v in row.items()}


_TABLE = tomllib.loads(Path(__file__).with_name("table.toml").read_text("utf-8"))
CHIPS, TARGETS = _read_rows(_TABLE)
CARDS = {
    name: Card(**row | {"chip": CHIPS[row["chip"]]})
    for name, row in _TABLE["cards"].items()
}
UNSUPPORTED_CHIPS = {
    name: UnsupportedChip(**row) for name, row in _TABLE["unsupported"].items()
}


def target_of(wheel_version: str) -> Target | None:
    """The target that a version such as 0.36.0+longtail1.sm70 names, if any."""
    local_version = wheel_version.partition("+")[2]
    return next((TARGETS[p] for p in local_version.split(".") if p in TARGETS), None)


@cache
def installed_target() -> Target | None:
    """The target of the installed wheel, or None if its version names none."""
    return target_of(version("vllm"))
