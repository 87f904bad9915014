"""`vllm verify`."""

import argparse
import hashlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TextIO

from vllm.entrypoints.cli.types import CLISubcommand

from .batch import add_batch_options, open_batch
from .command import positive, print_report, running, seconds
from .results_file import Entry

FORMAT_VERSION = 1
_MAX_JOBS = 256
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
        add_batch_options(parser)
        parser.add_argument(
            "--jobs",
            type=positive(int, _MAX_JOBS),
            default=1,
            metavar="N",
            help="models to verify at once, each on its own share of the cards",
        )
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

    from .jobs import divide_machine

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
    shares = divide_machine(args.jobs)
    reference = ["--reference", str(args.reference)] if args.reference else []
    image = args.image and hashlib.sha256(args.image).hexdigest()
    settings = {"prompts": args.prompt, "image": image, "tolerance": args.tolerance}

    def show(entry: Entry) -> None:
        if not args.json:
            print(_describe(entry), file=results, flush=True)

    inputs = [*options.serve_flags, *reference]
    with open_batch(args, "verify", models, inputs, settings) as batch:
        for entry in batch.kept:
            show(entry)
        pending = _announced(batch.pending, len(models))
        with closing(verify(pending, options, shares)) as verdicts:
            for model, verdict in verdicts:
                batch.add(entry := {"model": model, **verdict.as_json()})
                show(entry)

    entries = batch.entries()
    print_report(entries, Status, FORMAT_VERSION if args.json else None, results)
    return exit_status({entry["status"] for entry in entries})


def _announced(pending: Sequence[str], total: int) -> Iterator[str]:
    for number, model in enumerate(pending, total - len(pending) + 1):
        print(f"Verifying {model!r} ({number}/{total})", file=sys.stderr)
        yield model


def _describe(entry: Entry) -> str:
    from vllm.longtail.common.printable import printable

    stage = f"{entry['stage']}: " if entry.get("stage") else ""
    lines = [f"{entry['status']:10} {entry['model']}: {stage}{entry['reason']}"]
    lines += [f"{'':10} note: {note}" for note in entry.get("notes", ())]
    lines += [f"{'':10} log: {entry['log']}"] if entry.get("log") else []
    return "\n".join(map(printable, lines))
