"""`vllm verify`."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from vllm.entrypoints.cli.types import CLISubcommand

from .command import positive, print_report, running, seconds

if TYPE_CHECKING:
    from vllm.longtail.verify.verdict import Verdict

FORMAT_VERSION = 1
_USAGE = "vllm verify MODEL [MODEL ...] [options] [flags of vllm serve]"


class VerifySubcommand(CLISubcommand):
    name = "verify"

    @staticmethod
    def cmd(args: argparse.Namespace) -> None:
        with running() as results:
            try:
                status = _run(args, results)
            except argparse.ArgumentError as error:
                print(f"usage: {_USAGE}\nvllm verify: error: {error}", file=sys.stderr)
                status = 2
        sys.exit(status)

    def subparser_init(
        self, subparsers: argparse._SubParsersAction
    ) -> argparse.ArgumentParser:
        summary = "Check that the engine's answers agree with transformers."
        parser = subparsers.add_parser(
            self.name,
            help=summary,
            usage=_USAGE,
            description=f"{summary} Other flags go to the engine, as in `vllm serve`. "
            "Exits with 1 on a mismatch or an error, and with 3 if a model could not "
            "be compared.",
            allow_abbrev=False,
        )
        parser.set_defaults(other_flags=[])
        parser.add_argument(
            "models",
            nargs="+",
            metavar="MODEL",
            help="a model's folder, a folder of models at any depth, or a hub name",
        )
        parser.add_argument("--json", action="store_true", help="print one JSON report")
        parser.add_argument(
            "--prompt",
            action="append",
            default=[],
            metavar="TEXT",
            help="a chat message to try as well; may be repeated",
        )
        parser.add_argument(
            "--image",
            type=_image,
            metavar="FILE",
            help="the picture for a vision model (default: a drawing)",
        )
        parser.add_argument(
            "--reference",
            type=_checkpoint,
            metavar="FOLDER",
            help="compare with this checkpoint, such as the source of a conversion",
        )
        parser.add_argument(
            "--tolerance",
            type=positive(float, 100),
            metavar="NATS",
            help="the most that a prompt's log-probabilities may differ on average "
            "(default: by dtype)",
        )
        parser.add_argument(
            "--timeout",
            type=seconds,
            default=3600.0,
            metavar="SECONDS",
            help="time after which the engine or the reference counts as hung "
            "(default: 3600)",
        )
        return parser


def _image(path: str) -> bytes:
    from PIL import Image, ImageOps

    from vllm.longtail.verify.prompts import as_png

    try:
        with Image.open(path) as image:
            return as_png(ImageOps.exif_transpose(image))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error}") from None


def _checkpoint(path: str) -> Path:
    if not Path(path, "config.json").is_file():
        raise argparse.ArgumentTypeError(f"{path} is not a folder with a config.json")
    return Path(path)


def _run(args: argparse.Namespace, results: TextIO) -> int:
    from vllm.longtail.tokenizer.discovery import find_models
    from vllm.longtail.verify.prompts import chats
    from vllm.longtail.verify.run import Options, verify
    from vllm.longtail.verify.verdict import Status, exit_status

    # argparse takes `--flag=two words` for a positional argument.
    flags = [word for word in args.models if word.startswith("--")]
    models = find_models(word for word in args.models if word not in flags)
    options = Options(
        flags + args.other_flags,
        chats(args.prompt, args.image),
        args.timeout,
        args.tolerance,
        args.reference,
    )
    verdicts = {}
    for number, model in enumerate(models, 1):
        print(f"Verifying {model!r} ({number}/{len(models)})", file=sys.stderr)
        verdicts[model] = verify(model, options)
        if not args.json:
            print(_describe(model, verdicts[model]), file=results, flush=True)

    entries = [{"model": model, **v.as_json()} for model, v in verdicts.items()]
    print_report(entries, Status, FORMAT_VERSION if args.json else None, results)
    return exit_status({verdict.status for verdict in verdicts.values()})


def _describe(model: str, verdict: "Verdict") -> str:
    from vllm.longtail.common.printable import printable

    stage = f"{verdict.stage}: " if verdict.stage else ""
    lines = [f"{verdict.status:10} {model}: {stage}{verdict.reason}"]
    lines += [f"{'':10} note: {note}" for note in verdict.notes]
    lines += [f"{'':10} log: {verdict.log}"] if verdict.log else []
    return "\n".join(map(printable, lines))
