"""`vllm tokenizer fix`."""

import argparse
import shlex
import sys
from pathlib import Path
from typing import TextIO

from vllm.longtail.checkpoint.locate import require_folder
from vllm.longtail.checkpoint.report import CheckpointError, Report
from vllm.longtail.common.printable import printable
from vllm.longtail.tokenizer.discovery import WEIGHT_SUFFIXES
from vllm.longtail.tokenizer.fix import write_fixed_copy


def run(args: argparse.Namespace, results: TextIO) -> int:
    try:
        model = require_folder(args.model, args.revision)
        report = write_fixed_copy(
            model, args.output, trust_remote_code=args.trust_remote_code, link=args.link
        )
    except (CheckpointError, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 1

    command = ["vllm", "serve", str(args.output)]
    if not any(path.name.endswith(WEIGHT_SUFFIXES) for path in args.output.iterdir()):
        command[2:] = [args.model, "--tokenizer", str(args.output)]
    print(describe_copy(report, args.output, command), file=results)
    return 0


def describe_copy(report: Report, output: Path, command: list[str]) -> str:
    lines = [f"repaired  {repair}" for repair in report.repairs]
    lines += [f"note      {warning}" for warning in report.warnings]
    lines += [f"Wrote {output}. Use it with: {shlex.join(command)}"]
    return "\n".join(map(printable, lines))
