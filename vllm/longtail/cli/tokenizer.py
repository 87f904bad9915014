"""The options of `vllm tokenizer`."""

import argparse
import sys

from vllm.entrypoints.cli.types import CLISubcommand

from .command import add_copy_options, add_jobs_option, running, seconds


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
        add_jobs_option(check)
        check.add_argument(
            "--timeout",
            type=seconds,
            default=60.0,
            metavar="SECONDS",
            help="time after which a model counts as broken (default: 60)",
        )

        summary = "Write a copy of a model that stock vLLM and transformers load right."
        fix = actions.add_parser("fix", help=summary, description=summary)
        add_copy_options(fix)

        for action in (check, fix):
            action.add_argument("--revision", help="the revision of a hub name")
            action.add_argument(
                "--trust-remote-code",
                action="store_true",
                help="run tokenizer code that comes with a checkpoint",
            )
        return parser
