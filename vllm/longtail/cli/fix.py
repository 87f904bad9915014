"""`vllm fix`."""

import argparse
import logging
import sys
from typing import TextIO

from vllm.entrypoints.cli.types import CLISubcommand

from .command import add_card_option, add_copy_options, running


class FixSubcommand(CLISubcommand):
    name = "fix"

    @staticmethod
    def cmd(args: argparse.Namespace) -> None:
        with running() as results:
            status = _run(args, results)
        sys.exit(status)

    def subparser_init(
        self, subparsers: argparse._SubParsersAction
    ) -> argparse.ArgumentParser:
        summary = "Write a copy of a model with every repair, for stock vLLM."
        parser = subparsers.add_parser(
            self.name,
            help=summary,
            description=f"{summary} Repairs its tokenizer, configs and weights, and "
            "merges an adapter into its base. Needs no card.",
        )
        add_copy_options(parser)
        add_card_option(
            parser, "a card that runs the model, to find its tensors' names"
        )
        parser.add_argument("--revision", help="the revision of a hub name")
        parser.add_argument(
            "--trust-remote-code",
            action="store_true",
            help="run code that comes with the checkpoint",
        )
        return parser


def _run(args: argparse.Namespace, results: TextIO) -> int:
    # The engine's log would say again what the report says.
    logging.disable(logging.WARNING)
    from vllm.longtail.check.machine import prepare_any

    machine = prepare_any(args.card)
    from vllm.longtail.check.engine import Engine
    from vllm.longtail.check.failures import RefusedError
    from vllm.longtail.checkpoint.findings import WeightsError
    from vllm.longtail.checkpoint.report import CheckpointError
    from vllm.longtail.common import serve_flags
    from vllm.longtail.common.printable import printable
    from vllm.longtail.fix.model import write_fixed_model

    from .tokenizer_fix import describe_copy

    flags = ["--trust-remote-code"] * args.trust_remote_code
    flags += [f"--revision={args.revision}"] * bool(args.revision)
    engine = Engine(serve_flags.parse("MODEL", flags), machine).for_model(args.model)
    try:
        report = write_fixed_model(engine, args.output, link=args.link)
    except RefusedError as error:
        problem = f"{args.model}: {error.refusal.reason}"
    except (CheckpointError, WeightsError, OSError) as error:
        problem = " ".join(str(error).split())
    else:
        command = ["vllm", "serve", str(args.output)]
        command += ["--trust-remote-code"] * args.trust_remote_code
        print(describe_copy(report, args.output, command), file=results)
        return 0
    print(printable(f"vllm fix: error: {problem}"), file=sys.stderr)
    return 1
