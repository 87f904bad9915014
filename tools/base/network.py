"""What every download shares: retries, and messages that hold no credentials.

The bootstrap imports this on Python 3.9, before anything is installed.
"""

import re
import sys
import time
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")

# Seconds before each further attempt.
PAUSES = (1, 3, 9)


def with_retries(
    attempt: Callable[[], _Result],
    may_pass: Callable[[Exception], bool],
    describe: Callable[[Exception], str] = str,
) -> _Result:
    """Return `attempt()`, calling it again after each fault that `may_pass`."""
    for pause in PAUSES:
        try:
            return attempt()
        except Exception as error:
            if not may_pass(error):
                raise
            fault = without_credentials(describe(error).strip().rpartition("\n")[2])
            print(f"    {fault}; trying again in {pause} s", file=sys.stderr)
        time.sleep(pause)
    return attempt()


def status_may_pass(status: int) -> bool:
    """Whether the same request may get a better answer a moment later."""
    return status in (408, 429) or status >= 500


def without_credentials(text: str) -> str:
    """Hide the logins, conda tokens and signed queries of the URLs in `text`."""
    text = re.sub(r"://\S*@", "://***@", text)
    text = re.sub(r"(://\S*?/t/)[^/\s]+", r"\1***", text)
    return re.sub(r"(://[^\s?]*)\?[^\s)'\"]*", r"\1", text)
