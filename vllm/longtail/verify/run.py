"""Verify models: the engine in one process and, once that is gone, the reference in
another. This module imports neither, so its process stays small and off the card."""

import argparse
import asyncio
import errno
import os
import shutil
import tempfile
import traceback
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path

from vllm.longtail.checkpoint.log import logged_repairs
from vllm.longtail.checkpoint.report import is_library_failure, summarize
from vllm.longtail.common.isolation import Limits, Processes, Stopped

from .logs import root_cause
from .prompts import Chat
from .share import Share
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


@dataclass
class _Job:
    model: str
    share: Share
    log: Path
    # Once the engine has answered.
    transcript: Transcript | None = None


def verify(
    models: Iterable[str], options: Options, shares: Sequence[Share]
) -> Generator[tuple[str, Verdict], None, None]:
    """Verify one model on each share at a time, and yield the verdicts as they come.

    Raises ArgumentError if the flags are wrong. A pass leaves no log behind.
    """
    waiting, free = iter(models), deque(shares)
    unclaimed_logs: set[Path] = set()
    try:
        with Processes[_Job](Limits(options.seconds, memory_bytes=None)) as processes:
            while True:
                while free and (model := next(waiting, None)) is not None:
                    job = _Job(model, free.popleft(), _new_log())
                    unclaimed_logs.add(job.log)
                    processes.start(job, partial(_run_engine, job, options), job.log)
                if not processes:
                    return
                job, result = processes.next_result()
                if isinstance(result, argparse.ArgumentError):
                    raise result
                if isinstance(result, Transcript):
                    job.transcript = result
                    processes.start(job, partial(_compare, job, options), job.log)
                    continue
                verdict = _conclude(job, result)
                unclaimed_logs.remove(job.log)
                free.append(job.share)
                yield job.model, verdict
    finally:
        for log in unclaimed_logs:
            log.unlink(missing_ok=True)


def _new_log() -> Path:
    with tempfile.NamedTemporaryFile(
        prefix="vllm-verify-", suffix=".log", delete=False
    ) as file:
        return Path(file.name)


def _conclude(job: _Job, result: Verdict | Stopped) -> Verdict:
    if not isinstance(result, Stopped):
        verdict = result
    elif job.transcript:
        verdict = Verdict(Status.UNVERIFIED, f"the reference {result.reason}")
    else:
        verdict = Verdict(Status.ERROR, f"the engine {result.reason}")
    if job.transcript:
        repairs = logged_repairs(job.log.read_text(errors="replace"), job.model)
        notes = (
            *(f"repaired {each}" for each in repairs),
            *job.transcript.notes,
            *verdict.notes,
        )
        verdict = replace(verdict, dtype=job.transcript.dtype, notes=notes)
    if verdict.status is Status.PASS:
        job.log.unlink()
        return verdict
    # Then the log has no room for the cause.
    if not shutil.disk_usage(job.log).free:
        full = f"{job.log.parent}: {os.strerror(errno.ENOSPC)}"
        verdict = replace(verdict, reason=f"{verdict.reason} ({full})")
    return replace(verdict, log=str(job.log))


def _run_engine(
    job: _Job, options: Options
) -> Transcript | Verdict | argparse.ArgumentError:
    async def ask() -> Transcript:
        from . import engine

        args = engine.parse_flags(job.model, [*job.share.flags, *options.serve_flags])
        job.share.require_fit(args)
        async with engine.started(args) as server:
            return await engine.question(server, options.chats)

    job.share.enter()
    _start_resource_tracker()
    try:
        return asyncio.run(ask())
    except argparse.ArgumentError as error:
        return error
    except CannotCompare as error:
        return Verdict(Status.UNVERIFIED, str(error))
    except Exception as error:
        traceback.print_exc()
        log = job.log.read_text(errors="replace")
        return Verdict(Status.ERROR, root_cause(error, log))


def _start_resource_tracker() -> None:
    """Outside our process group, it survives to free the engine's shared memory."""
    os.setpgid(0, os.getpgid(os.getppid()))
    resource_tracker.ensure_running()
    os.setpgid(0, 0)


def _compare(job: _Job, options: Options) -> Verdict:
    assert job.transcript
    job.share.enter()
    return run_reference(job.transcript, options)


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
