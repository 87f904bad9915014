"""What is wrong with a model's weights, and how it is put to the user."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

_NAMES_SHOWN = 8
_PARTS_SHOWN = 4


class WeightsError(ValueError):
    pass


@dataclass(frozen=True)
class Finding:
    problem: str
    cause: str  # the likely one, and its remedy
    names: tuple[str, ...] = ()

    def about(self, names: Iterable[str]) -> Finding:
        return replace(self, names=tuple(sorted(names, key=_natural_order)))

    def __str__(self) -> str:
        lines = [f"{self.problem} ({len(self.names)}):"]
        lines += [f"    {name}" for name in self.names[:_NAMES_SHOWN]]
        if (others := len(self.names) - _NAMES_SHOWN) > 0:
            lines.append(f"    and {others} more")
        return "\n".join([*lines, f"  Likely cause: {self.cause}"])


def describe(opening: str, findings: Iterable[Finding], *closing: str) -> str:
    return "\n".join([opening, *map(str, findings), *closing])


def name_gaps(gaps: Mapping[str, list[str]]) -> Iterator[str]:
    """Each parameter, with its missing parts if it has some of them."""
    for name, parts in gaps.items():
        shown = parts if len(parts) <= _PARTS_SHOWN else [*parts[:_PARTS_SHOWN], "…"]
        yield f"{name} (lacks {', '.join(shown)})" if parts else name


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(8), name)
