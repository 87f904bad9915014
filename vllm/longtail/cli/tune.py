"""`vllm tune`."""

import argparse
import json
import sys
from typing import TextIO

from vllm.entrypoints.cli.types import CLISubcommand

from .command import running

_USAGE = "vllm tune MODEL [--json] [flags of vllm serve]"


class TuneSubcommand(CLISubcommand):
    name = "tune"

    @staticmethod
    def cmd(args: argparse.Namespace) -> None:
        with running() as results:
            status = _run(args, results)
        sys.exit(status)

    def subparser_init(
        self, subparsers: argparse._SubParsersAction
    ) -> argparse.ArgumentParser:
        summary = "Check and time the kernels for a model, and keep the fastest."
        parser = subparsers.add_parser(
            self.name,
            help=summary,
            usage=_USAGE,
            description=f"{summary} Give it the flags that you give to `vllm serve`. "
            "Exits with 1 if a kernel fails, or could not be timed.",
            allow_abbrev=False,
        )
        parser.set_defaults(other_flags=[])
        parser.add_argument("model", metavar="MODEL", help="a folder or a hub name")
        parser.add_argument("--json", action="store_true", help="print one JSON report")
        return parser


def _run(args: argparse.Namespace, results: TextIO) -> int:
    from vllm.longtail.common import serve_flags
    from vllm.longtail.common.printable import printable
    from vllm.longtail.doctor.startup import MismatchError
    from vllm.longtail.tuning import report
    from vllm.longtail.tuning.tune import NothingToTuneError, tune

    try:
        ranks = tune(serve_flags.parse(args.model, args.other_flags))
    except (argparse.ArgumentError, NothingToTuneError) as error:
        print(f"usage: {_USAGE}\nvllm tune: error: {error}", file=sys.stderr)
        return 2
    except (ValueError, OSError, MismatchError) as error:
        lines = map(printable, str(error).splitlines())
        print("vllm tune: error:", "\n".join(lines), file=sys.stderr)
        return 1
    if args.json:
        print(json.dumps(report.as_json(args.model, ranks), indent=2), file=results)
    else:
        print(report.as_text(ranks), file=results)
    return 0 if report.is_ok(ranks) else 1
