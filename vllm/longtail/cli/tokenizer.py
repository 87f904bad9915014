"""The options of `vllm tokenizer`."""

import argparse
import os
import sys
from pathlib import Path

from vllm.entrypoints.cli.types import CLISubcommand

from .command import positive, running, seconds

_MAX_JOBS = 256


class TokenizerSubcommand(CLISubcommand):
    name = "tokenizer"

    @staticmethod
    def cmd(args: argparse.Namespace) -> None:
        with running() as results:
            from . import tokenizer_check, tokenizer_fix

            action = tokenizer_check if args.action == "check" else tokenizer_fix
            status = action.run(args, results)
        sys.exit(status)

    def subparser_init(
        self, subparsers: argparse._SubParsersAction
    ) -> argparse.ArgumentParser:
        summary = "Check tokenizers, or write a repaired copy of one."
        parser = subparsers.add_parser(self.name, help=summary, description=summary)
        actions = parser.add_subparsers(dest="action", required=True)

        summary = "Say for each model whether its tokenizer is ok, repaired or broken."
        check = actions.add_parser(
            "check",
            help=summary,
            description=f"{summary} Reads no weights. Exits with 1 if any is broken.",
        )
        check.add_argument(
            "paths",
            nargs="+",
            metavar="PATH",
            help="a model's folder, a folder of models at any depth, or a hub name",
        )
        check.add_argument("--json", action="store_true", help="print one JSON report")
        check.add_argument(
            "--jobs",
            type=positive(int, _MAX_JOBS),
            default=min(len(os.sched_getaffinity(0)), 8),
            metavar="N",
            help="models to check at once (default: one per core, at most 8)",
        )
        check.add_argument(
            "--timeout",
            type=seconds,
            default=60.0,
            metavar="SECONDS",
            help="time after which a model counts as broken (default: 60)",
        )

        summary = "Write a copy of a model that stock vLLM and transformers load right."
        fix = actions.add_parser("fix", help=summary, description=summary)
        fix.add_argument("model", metavar="MODEL", help="a model's folder or hub name")
        fix.add_argument(
            "--output",
            type=Path,
            required=True,
            metavar="DIR",
            help="a new or empty folder",
        )
        fix.add_argument(
            "--link",
            action="store_true",
            help="link the weights instead of copying them. Saving over them then "
            "overwrites the original's too",
        )

        for action in (check, fix):
            action.add_argument("--revision", help="the revision of a hub name")
            action.add_argument(
                "--trust-remote-code",
                action="store_true",
                help="run tokenizer code that comes with a checkpoint",
            )
        return parser
