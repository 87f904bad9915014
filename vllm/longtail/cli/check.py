"""The options of `vllm check`."""

import argparse
import sys

from vllm.entrypoints.cli.types import CLISubcommand

from .batch import add_batch_options
from .command import add_card_option, add_jobs_option, running, seconds

_USAGE = "vllm check PATH [PATH ...] [--card CARD] [options] [flags of vllm serve]"


class CheckSubcommand(CLISubcommand):
    name = "check"

    @staticmethod
    def cmd(args: argparse.Namespace) -> None:
        with running() as results:
            from . import check_run

            try:
                status = check_run.run(args, results)
            except argparse.ArgumentError as error:
                print(f"usage: {_USAGE}\nvllm check: error: {error}", file=sys.stderr)
                status = 2
        sys.exit(status)

    def subparser_init(
        self, subparsers: argparse._SubParsersAction
    ) -> argparse.ArgumentParser:
        summary = "Say for each model whether it will run on a card, and fit."
        parser = subparsers.add_parser(
            self.name,
            help=summary,
            usage=_USAGE,
            description=f"{summary} Needs no card, and loads no weights. Other flags "
            "are those of `vllm serve`, such as --max-model-len and "
            "--tensor-parallel-size. Exits with 1 if any model will not run.",
            allow_abbrev=False,
        )
        parser.set_defaults(other_flags=[])
        parser.add_argument(
            "paths",
            nargs="+",
            metavar="PATH",
            help="a model's folder, a folder of models at any depth, or a hub name",
        )
        add_card_option(parser, "the card to answer for")
        formats = parser.add_mutually_exclusive_group()
        formats.add_argument(
            "--json", action="store_true", help="print one JSON report"
        )
        formats.add_argument("--csv", action="store_true", help="print one CSV table")
        add_batch_options(parser)
        add_jobs_option(parser)
        parser.add_argument(
            "--timeout",
            type=seconds,
            default=600.0,
            metavar="SECONDS",
            help="time after which a model counts as broken (default: 600)",
        )
        return parser
