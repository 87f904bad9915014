"""`vllm tokenizer fix`."""

import argparse
import shlex
import sys
from typing import TextIO

from vllm.longtail.checkpoint.locate import require_folder
from vllm.longtail.checkpoint.report import CheckpointError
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
    lines = [f"repaired  {repair}" for repair in report.repairs]
    lines += [f"note      {warning}" for warning in report.warnings]
    lines += [f"Wrote {args.output}. Use it with: {shlex.join(command)}"]
    print("\n".join(map(printable, lines)), file=results)
    return 0
