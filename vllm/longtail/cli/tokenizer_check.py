"""`vllm tokenizer check`."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import TextIO

from tqdm import tqdm

from vllm.longtail.common.isolation import Limits, Stopped, run_isolated
from vllm.longtail.common.printable import printable
from vllm.longtail.tokenizer.check import Status, Verdict, check_model, preload
from vllm.longtail.tokenizer.discovery import find_models

from .command import print_report

FORMAT_VERSION = 1
# Well above what a tokenizer of 250,000 tokens needs.
MEMORY_PER_MODEL = 4 * 2**30


def run(args: argparse.Namespace, results: TextIO) -> int:
    models = find_models(args.paths)
    verdicts = []
    # A bar's own thread would not be safe to fork.
    tqdm.monitor_interval = 0
    is_terminal = sys.stderr.isatty()
    interval = 0.1 if is_terminal else 5
    with tqdm(total=len(models), unit="model", mininterval=interval) as progress:
        for verdict in _check_in_order(models, args, progress):
            verdicts.append(verdict)
            if not args.json:
                with tqdm.external_write_mode() if is_terminal else nullcontext():
                    print(_describe(verdict), file=results, flush=True)

    entries = [verdict.as_json() for verdict in verdicts]
    print_report(entries, Status, FORMAT_VERSION if args.json else None, results)
    return 1 if any(verdict.status is Status.BROKEN for verdict in verdicts) else 0


def _check_in_order(
    models: list[str], args: argparse.Namespace, progress: tqdm
) -> Iterator[Verdict]:
    preload()
    # Each new process inherits the verdicts so far.
    known: dict[str, Verdict] = {}
    options = {"trust_remote_code": args.trust_remote_code, "revision": args.revision}
    check = partial(check_model, known=known, **options)
    limits = Limits(args.timeout, MEMORY_PER_MODEL)
    early: dict[int, Verdict] = {}
    due = 0
    for index, result in run_isolated(check, models, args.jobs, limits):
        progress.update()
        if isinstance(result, Stopped):
            result = Verdict(models[index], Status.BROKEN, result.reason)
        elif result.fingerprint:
            known[result.fingerprint] = result
        early[index] = result
        while due in early:
            yield early.pop(due)
            due += 1


def _describe(verdict: Verdict) -> str:
    lines = [f"{verdict.status:9} {verdict.model}: {verdict.reason}"]
    lines += [f"{'':9} note: {warning}" for warning in verdict.report.warnings]
    return "\n".join(map(printable, lines))
