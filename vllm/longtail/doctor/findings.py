"""A mismatch, and the one wording of it that the doctor and the engine share."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from vllm.longtail.common.printable import printable


class Severity(StrEnum):
    FATAL = "fatal"
    WARNING = "warning"


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    problem: str
    remedy: str
    command: str

    def __str__(self) -> str:
        lines = (
            f"{self.severity} [{self.code}]: {self.problem}",
            f"  {self.remedy}:",
            f"    {self.command}",
        )
        return "\n".join(map(printable, lines))


def fatal(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity is Severity.FATAL]
