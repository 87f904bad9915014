"""The one error that build tools raise for a problem that the user can fix."""

import re
from collections.abc import Sequence

# Compilers and linkers, CMake, pip, Python and the kernel's memory killer.
_ERROR_LINE = re.compile(
    r"\berror( #?[\w-]+)? ?:|undefined reference|cannot find -l|^CMake Error"
    r"|^\w+Error:|^Killed|\bfatal +:",
    re.IGNORECASE,
)


class BuildError(SystemExit):
    """Says what was found and what to do next.

    As a SystemExit it ends any tool, or a build run by pip, with the message alone
    and status 1. `except Exception` therefore does not catch it.
    """

    def __init__(self, message: str) -> None:
        super().__init__(f"error: {message}")


class CommandError(BuildError):
    """Another program failed. What it printed goes into the failure report."""

    def __init__(self, message: str, command: Sequence[str], output: str) -> None:
        super().__init__(message)
        self.commands = [command]  # with any that set it up first
        self.output = output


def first_error(output: str) -> list[str]:
    """A program's output from its first error on, or all of it if none stands out."""
    lines = [line.rstrip() for line in output.strip().splitlines()] or ["no message"]
    start = next((i for i, line in enumerate(lines) if _ERROR_LINE.search(line)), 0)
    return lines[start:]
