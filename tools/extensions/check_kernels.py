"""Hold the flawed kernels in a wheel to the reasons that exclusions.toml gives."""

import re
import subprocess
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from tools.base.commands import require
from tools.extensions.exclusions import Exclusions


class Flaw(Enum):
    EMPTY = "writes nothing"
    ABORTS = "can trap or fail an assert"
    MISSING = "launches device code that was not compiled"


@dataclass(frozen=True)
class DeviceCode:
    architectures: frozenset[str]  # such as "sm_70" and "gfx906"; "PTX" for any PTX
    kernel_count: int
    flaws: dict[str, Flaw]  # by demangled name; on sm70 the caller's, where MISSING


@dataclass(frozen=True)
class _Excuse:
    pattern: str
    flaws: frozenset[Flaw] = frozenset(Flaw)
    only_bfloat16: bool = False

    def covers(self, kernel: str, flaw: Flaw) -> bool:
        # A missing kernel goes by its caller's name, which need not hold the type.
        may_be_bfloat16 = "bfloat16" in kernel.lower() or flaw is Flaw.MISSING
        return (
            flaw in self.flaws
            and (may_be_bfloat16 or not self.only_bfloat16)
            and re.search(self.pattern, kernel) is not None
        )


def check_kernels(
    flaws: Mapping[str, Flaw], table: Exclusions, report_idle: bool = True
) -> list[str]:
    """Return the flaws that `table` does not account for, and its idle patterns."""
    excuses = list(_excuses(table))
    used = set()
    unexcused = defaultdict(list)
    for kernel, flaw in flaws.items():
        covering = {excuse for excuse in excuses if excuse.covers(kernel, flaw)}
        used |= covering
        if not covering:
            unexcused[kernel.partition("<")[0], flaw].append(kernel)
    problems = [
        f"{kernels[0]} {flaw.value}"
        + (f" (and {len(kernels) - 1} more like it)" if len(kernels) > 1 else "")
        + ". Refuse its op, or account for it, in exclusions.toml"
        for (_, flaw), kernels in unexcused.items()
    ]
    return problems + [
        f"the pattern {excuse.pattern} in exclusions.toml matches no flawed kernel"
        for excuse in excuses
        if report_idle and excuse not in used
    ]


def _excuses(table: Exclusions) -> Iterator[_Excuse]:
    for refusal in table.refusals:
        for pattern in refusal.kernels:
            yield _Excuse(pattern, only_bfloat16=refusal.only_bfloat16)
    for row in table.unused_kernels:
        yield from map(_Excuse, row.patterns)
    for row in table.checked_kernels:
        for pattern in row.patterns:
            yield _Excuse(pattern, frozenset({Flaw.ABORTS}))


def demangle(names: Collection[str], llvm_filter: Path | None = None) -> list[str]:
    """binutils cannot read all the names that a recent clang makes."""
    return subprocess.run(
        [llvm_filter]
        if llvm_filter
        else [require("c++filt", "binutils"), "--no-recurse-limit"],
        input="".join(f"{name}\n" for name in names),
        capture_output=True,
        text=True,
        check=True,
    ).stdout.splitlines()
