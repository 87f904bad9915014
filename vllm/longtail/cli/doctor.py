"""`vllm doctor`."""

import argparse
import json
import sys

from vllm.entrypoints.cli.types import CLISubcommand

from .command import running, seconds


class DoctorSubcommand(CLISubcommand):
    name = "doctor"

    @staticmethod
    def cmd(args: argparse.Namespace) -> None:
        with running() as results:
            from vllm.longtail.doctor import report
            from vllm.longtail.doctor.examination import examine
            from vllm.longtail.doctor.findings import fatal

            examination = examine(args.timeout)
            if args.json:
                print(json.dumps(report.as_json(examination), indent=2), file=results)
            else:
                print(report.as_text(examination), file=results)
        sys.exit(1 if fatal(examination.findings) else 0)

    def subparser_init(
        self, subparsers: argparse._SubParsersAction
    ) -> argparse.ArgumentParser:
        summary = "Check that the cards, driver, torch and wheel go together."
        parser = subparsers.add_parser(
            self.name,
            help=summary,
            description=f"{summary} Tests our kernels, Triton, NumPy and an all-reduce "
            "between the cards too. Exits with 1 if anything fatal is found.",
        )
        parser.add_argument("--json", action="store_true", help="print one JSON report")
        parser.add_argument(
            "--timeout",
            type=seconds,
            default=180.0,
            metavar="SECONDS",
            help="time after which a step counts as hung (default: 180)",
        )
        return parser
