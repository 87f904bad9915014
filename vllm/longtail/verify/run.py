"""Verify one model: the engine in one process and, once that is gone, the reference in
another. This module imports neither, so its process stays small and off the card."""

import argparse
import asyncio
import os
import tempfile
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

from vllm.longtail.checkpoint.log import logged_repairs
from vllm.longtail.checkpoint.report import is_library_failure, summarize
from vllm.longtail.common.isolation import Limits, Stopped, run_isolated

from .logs import root_cause
from .prompts import Chat
from .transcript import Transcript
from .verdict import CannotCompare, Status, Verdict


@dataclass(frozen=True)
class Options:
    serve_flags: Sequence[str]
    chats: Sequence[Chat]
    # For each side.
    seconds: float
    tolerance: float | None = None
    # A checkpoint to take as the reference, in place of the model's own.
    reference: Path | None = None


def verify(model: str, options: Options) -> Verdict:
    """Raises ArgumentError if the flags are wrong. A pass leaves no log behind."""
    with tempfile.NamedTemporaryFile(
        prefix="vllm-verify-", suffix=".log", delete=False
    ) as file:
        log = Path(file.name)
    try:
        verdict = _run_both(model, options, log)
    except BaseException:
        log.unlink()
        raise
    if verdict.status is not Status.PASS:
        return replace(verdict, log=str(log))
    log.unlink()
    return verdict


def _run_both(model: str, options: Options, log: Path) -> Verdict:
    def isolated(function: Callable[[str], Any]) -> Any:
        limits = Limits(options.seconds, memory_bytes=None)
        ((_, result),) = run_isolated(function, [model], 1, limits, log)
        return result

    transcript = isolated(partial(_run_engine, options, log))
    match transcript:
        case argparse.ArgumentError():
            raise transcript
        case Stopped(reason):
            return Verdict(Status.ERROR, f"the engine {reason}")
        case Verdict():
            return transcript
    verdict = isolated(lambda _: run_reference(transcript, options))
    if isinstance(verdict, Stopped):
        verdict = Verdict(Status.UNVERIFIED, f"the reference {verdict.reason}")
    repairs = logged_repairs(log.read_text(errors="replace"), model)
    notes = (
        *(f"repaired {each}" for each in repairs),
        *transcript.notes,
        *verdict.notes,
    )
    return replace(verdict, dtype=transcript.dtype, notes=notes)


def _run_engine(
    options: Options, log: Path, model: str
) -> Transcript | Verdict | argparse.ArgumentError:
    async def ask() -> Transcript:
        from . import engine

        args = engine.parse_flags(model, options.serve_flags)
        async with engine.started(args) as server:
            return await engine.question(server, options.chats)

    _start_resource_tracker()
    try:
        return asyncio.run(ask())
    except argparse.ArgumentError as error:
        return error
    except CannotCompare as error:
        return Verdict(Status.UNVERIFIED, str(error))
    except Exception as error:
        traceback.print_exc()
        return Verdict(Status.ERROR, root_cause(error, log.read_text(errors="replace")))


def _start_resource_tracker() -> None:
    """Outside our process group, it survives to free the engine's shared memory."""
    os.setpgid(0, os.getpgid(os.getppid()))
    resource_tracker.ensure_running()
    os.setpgid(0, 0)


def run_reference(transcript: Transcript, options: Options) -> Verdict:
    checkpoint = transcript.checkpoint
    if options.reference:
        checkpoint = replace(checkpoint, model=str(options.reference))
    try:
        from .compare import compare
        from .reference import Reference

        reference = Reference(checkpoint)
        verdict = compare(transcript, reference, options.tolerance)
    except CannotCompare as error:
        return Verdict(Status.UNVERIFIED, str(error))
    except BaseException as error:
        if not is_library_failure(error):
            raise
        traceback.print_exc()
        return Verdict(Status.UNVERIFIED, f"the reference failed: {summarize(error)}")
    return replace(verdict, notes=tuple(reference.notes))
