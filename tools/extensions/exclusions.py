"""The table of what a wheel leaves out or refuses, read from an exclusions.toml."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tools.extensions.language import Language


@dataclass(frozen=True)
class Exclusion:
    """Sources, ops or kernels, named by patterns, that share one reason."""

    patterns: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Refusal:
    """Ops that raise on the host instead of launching a kernel that cannot work."""

    ops: tuple[str, ...]
    only_bfloat16: bool
    # Regular expressions for the demangled names of the kernels so put out of reach.
    kernels: tuple[str, ...]
    reason: str
    hardware: str  # as the message names it

    def message(self, op: str) -> str:
        if self.only_bfloat16:
            return (
                f"{op} cannot take bfloat16 tensors on {self.hardware}: {self.reason}. "
                "Use --dtype float16."
            )
        return f"{op} cannot run on {self.hardware}: {self.reason}."


@dataclass(frozen=True)
class Exclusions:
    sources: tuple[Exclusion, ...] = ()
    ops: tuple[Exclusion, ...] = ()
    refusals: tuple[Refusal, ...] = ()
    unused_kernels: tuple[Exclusion, ...] = ()
    checked_kernels: tuple[Exclusion, ...] = ()


def load(language: Language) -> Exclusions:
    table = tomllib.loads(language.table.read_text())
    sources, ops, unused, checked = (
        tuple(
            Exclusion(tuple(row["patterns"]), row["reason"])
            for row in table.get(kind, ())
        )
        for kind in ("source", "op", "unused", "checked")
    )
    refusals = tuple(
        Refusal(
            tuple(row["ops"]),
            row.get("only_bfloat16", False),
            tuple(row.get("kernels", ())),
            row["reason"],
            language.hardware,
        )
        for row in table.get("refusal", ())
    )
    return Exclusions(sources, ops, refusals, unused, checked)


def unlisted(names: Iterable[str], rows: Iterable[Exclusion]) -> list[str]:
    """The `names` that match none of the rows' shell patterns, in their order."""
    patterns = [pattern for row in rows for pattern in row.patterns]
    return [
        name
        for name in names
        if not any(fnmatchcase(name, pattern) for pattern in patterns)
    ]
