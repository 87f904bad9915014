"""What the subcommands share."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from vllm.longtail.hardware.table import CARDS

_MAX_JOBS = 256


def positive(kind: Callable[[str], float], limit: int) -> Callable[[str], float]:
    """The type of an option that takes a number from above 0 to `limit`."""

    def number(text: str) -> float:
        if not 0 < (value := kind(text)) <= limit:
            raise argparse.ArgumentTypeError(f"must be above 0 and at most {limit}")
        return value

    return number


seconds = positive(float, 86400)


def add_card_option(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--card",
        type=lambda name: name.lower().replace("_", "-"),
        choices=CARDS,
        metavar="CARD",
        help=f"{purpose}: {', '.join(CARDS)} (default: this machine)",
    )


def add_jobs_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs",
        type=positive(int, _MAX_JOBS),
        default=min(len(os.sched_getaffinity(0)), 8),
        metavar="N",
        help="models to check at once (default: one per core, at most 8)",
    )


def add_copy_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model's folder or hub name")
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        metavar="DIR",
        help="a new or empty folder",
    )
    parser.add_argument(
        "--link",
        action="store_true",
        help="link the weights instead of copying them. Saving over them then "
        "overwrites the original's too",
    )


def print_report(
    models: Sequence[dict[str, Any]],
    statuses: Iterable[str],
    json_version: int | None,
    results: TextIO,
) -> None:
    """Count the models of each status. With a version, print them all as JSON."""
    summary = {name: sum(m["status"] == name for m in models) for name in statuses}
    if json_version:
        report = {"version": json_version, "models": models, "summary": summary}
        print(json.dumps(report, indent=2), file=results)
    else:
        print(", ".join(f"{n} {status}" for status, n in summary.items()), file=results)


@contextmanager
def running() -> Iterator[TextIO]:
    """Run a command's body, which prints its results to the stream that it gets.

    Whatever else is printed, by vLLM or a checkpoint's code, goes to standard error.
    """
    _exit_on_signals()
    sys.stdout.flush()
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        with os.fdopen(results, "w", errors="backslashreplace") as stream:
            yield stream
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)


def _exit_on_signals() -> None:
    """As exceptions, the signals let child processes and temporary files be removed."""

    def raise_again(dropped: "sys.UnraisableHookArgs") -> None:
        # Python drops an exception that arises in a finalizer or a fork handler.
        if isinstance(stop := dropped.exc_value, SystemExit):
            signal.signal(signal.SIGALRM, lambda *_: sys.exit(stop.code))
            signal.setitimer(signal.ITIMER_REAL, 0.05)
        else:
            sys.__unraisablehook__(dropped)

    sys.unraisablehook = raise_again
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
