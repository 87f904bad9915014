"""`vllm check`."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import TextIO

from tqdm import tqdm

from vllm.longtail.check.machine import Machine, NoCardError, prepare
from vllm.longtail.check.verdict import WILL_RUN
from vllm.longtail.tokenizer.discovery import find_models

from . import check_report
from .batch import open_batch

# What these flags name is not looked at.
_UNCHECKED_FLAGS = {
    "speculative_config": "The draft model is neither checked nor counted.",
    "lora_modules": "--lora-modules are not checked. Give their folders as PATHs.",
}


def run(args: argparse.Namespace, results: TextIO) -> int:
    # argparse takes `--flag=two words` for a positional argument.
    words = [word for word in args.paths if word.startswith("--")]
    models = find_models(path for path in args.paths if path not in words)
    flags = words + args.other_flags
    try:
        machine = prepare(args.card)
    except NoCardError as error:
        raise argparse.ArgumentError(None, str(error)) from None
    serve_args = _parse(flags, machine)
    from vllm.longtail.check.run import check_models

    print(f"Checking for the {machine.title}.", file=sys.stderr)
    for caveat in (caveats := list(_caveats(serve_args, machine))):
        print(caveat, file=sys.stderr)
    is_text, is_terminal = not (args.json or args.csv), sys.stderr.isatty()
    settings = {"card": check_report.card_as_json(machine)}
    # A bar's own thread would not be safe to fork.
    tqdm.monitor_interval = 0
    with open_batch(args, "check", models, flags, settings) as batch:
        early = {entry["model"]: entry for entry in batch.kept}
        due = list(reversed(models))

        def print_those_due() -> None:
            while is_text and due and due[-1] in early:
                with tqdm.external_write_mode() if is_terminal else nullcontext():
                    text = check_report.describe(early.pop(due.pop()))
                    print(text, file=results, flush=True)

        with tqdm(
            initial=len(batch.kept),
            total=len(models),
            unit="model",
            mininterval=0.1 if is_terminal else 5,
        ) as progress:
            print_those_due()
            for model, findings in check_models(
                batch.pending, serve_args, machine, args.jobs, args.timeout
            ):
                early[model] = findings.as_json(model)
                batch.add(early[model])
                progress.update()
                print_those_due()
        entries = batch.entries()

    if args.json:
        check_report.print_json(entries, machine, caveats, results)
    elif args.csv:
        check_report.print_csv(entries, results)
    print(check_report.summary(entries), file=results if is_text else sys.stderr)
    return 0 if all(entry["status"] in WILL_RUN for entry in entries) else 1


def _parse(flags: list[str], machine: Machine) -> argparse.Namespace:
    from vllm.longtail.common import serve_flags

    try:
        args = serve_flags.parse("MODEL", flags)
    except argparse.ArgumentError as error:
        if "expected" in str(error) or "among the flags" in str(error):
            error.message += ". Every PATH goes before the flags of vllm serve"
        raise
    cards = args.tensor_parallel_size * args.pipeline_parallel_size
    if cards < 1:
        message = "--tensor-parallel-size and --pipeline-parallel-size must be positive"
        raise argparse.ArgumentError(None, message)
    is_one_machine = args.distributed_executor_backend != "ray" and args.nnodes == 1
    if machine.count and is_one_machine and cards > machine.count:
        raise argparse.ArgumentError(
            None,
            f"these flags need {cards} cards, and this machine shows {machine.count}. "
            "Pass --card to ask about another machine",
        )
    return args


def _caveats(args: argparse.Namespace, machine: Machine) -> Iterator[str]:
    if machine.may_lack_packages:
        yield (
            "This wheel lacks FlashInfer and the other libraries of the cuda wheel. A "
            "model that only they can run is reported as unsupported."
        )
    yield from (text for flag, text in _UNCHECKED_FLAGS.items() if getattr(args, flag))
