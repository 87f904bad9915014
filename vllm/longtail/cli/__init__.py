"""The fork's subcommands of `vllm`.

To add one, list it in `cmd_init`. Its module is imported on every start of
`vllm`, so it imports what it needs only when it runs.
"""

import argparse
import sys

from vllm.entrypoints.cli.types import CLISubcommand

from .check import CheckSubcommand
from .doctor import DoctorSubcommand
from .fix import FixSubcommand
from .tokenizer import TokenizerSubcommand
from .tune import TuneSubcommand
from .verify import VerifySubcommand


def cmd_init() -> list[CLISubcommand]:
    return [
        CheckSubcommand(),
        DoctorSubcommand(),
        FixSubcommand(),
        TokenizerSubcommand(),
        TuneSubcommand(),
        VerifySubcommand(),
    ]


def run_if_ours() -> bool:
    """Run the command line if it names one of our subcommands.

    Upstream's parser imports the engine and needs a device; these must not.
    """
    command = next((c for c in cmd_init() if [c.name] == sys.argv[1:2]), None)
    if command is None:
        return False
    parser = argparse.ArgumentParser(prog="vllm")
    command.subparser_init(parser.add_subparsers())
    args, others = parser.parse_known_args()
    if "other_flags" in args:
        args.other_flags = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    command.validate(args)
    command.cmd(args)
    return True
