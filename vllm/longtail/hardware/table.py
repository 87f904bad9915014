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
    cuda_major: int | None = None
    # The index that has the torch that the wheel requires, if pip's default does not.
    torch_index: str | None = None
    # Whether FlashAttention and FlashInfer can be used with the wheel.
    has_flash_attention: bool = False


@dataclass(frozen=True, kw_only=True)
class Chip:
    name: str  # as its compiler knows it
    vendor: str
    cards: str
    target: str
    toolkit: Toolkit
    has_bfloat16: bool
    has_matrix_cores: bool  # for fp16: tensor cores, MFMA or Hygon's own instruction
    triton_uses_matrix_cores: bool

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


def read_table(text: str) -> tuple[dict[str, Chip], dict[str, Target]]:
    table = tomllib.loads(text)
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
        chips[name] = Chip(name=name, **row | {"target": target, "toolkit": toolkit})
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


CHIPS, TARGETS = read_table(Path(__file__).with_name("table.toml").read_text("utf-8"))


@cache
def installed_target() -> Target | None:
    """The target of the installed wheel, or None if its version names none."""
    local_version = version("vllm").partition("+")[2]
    return next((TARGETS[p] for p in local_version.split(".") if p in TARGETS), None)
