"""The few words of an error, or of a process's output, that say what went wrong."""

import re

_COMPLAINT = re.compile(r"error|fatal|\bfault\b|NCCL WARN", re.IGNORECASE)
_KEPT_LINES, _KEPT_COLUMNS = 8, 400


def told_as_raised(error: Exception) -> tuple[str, list[str]]:
    """The end of a sentence, and the lines of the error that it leaves out."""
    lines = str(error).strip().splitlines()
    # torch follows a card's error with lines of general advice.
    if re.search("(CUDA|HIP) error", str(error)):
        lines = lines[:1]
    summary = " ".join(lines[:3]).rstrip(".")
    return f"raised {type(error).__name__}: {summary}", lines[3:]


def complaints(printed: str, reason: str) -> tuple[str, ...]:
    """The lines that name an error, unless `reason` has them already."""
    lines = (line.strip() for line in printed.splitlines() if _COMPLAINT.search(line))
    new = dict.fromkeys(line[:_KEPT_COLUMNS] for line in lines if line not in reason)
    return tuple(new)[:_KEPT_LINES]
