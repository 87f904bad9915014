"""The process that runs the check, and says what it is about to do.

It is started as `python -m`, with the number of a connection to its parent, and with
a file for its output.
"""

import os
import resource
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch

from vllm.longtail import kernels
from vllm.longtail.common.complaints import complaints, told_as_raised
from vllm.longtail.tuning.check.case import Kernel, Result, check

# How long the process may be silent. Our kernels need milliseconds. Imports, a
# library's first call and Triton's compiler can take minutes on a busy machine.
LAUNCH_SECONDS, OTHER_SECONDS = 10.0, 300.0
_LOG = 2  # standard error


@dataclass(frozen=True)
class Request:
    family: str | None
    device: str
    multiprocessors: int
    kernels: Sequence[Kernel]


@dataclass(frozen=True)
class Silence:
    """The process has the card, and may now be silent for so long."""

    seconds: float


@dataclass(frozen=True)
class OutOfMemory:
    """The card has no room for a second process. That is no kernel's fault."""


def attempt(
    kernel: Kernel,
    request: Request,
    expect_silence: Callable[[float], None] = lambda seconds: None,
) -> Result:
    """Check a kernel in this process. Only a full card raises."""

    def watch(is_launching: bool) -> None:
        is_quick = is_launching and not kernel.calls_library
        expect_silence(LAUNCH_SECONDS if is_quick else OTHER_SECONDS)

    try:
        return check(kernel, request.device, request.multiprocessors, watch)
    except Exception as error:
        if "out of memory" in str(error):
            raise torch.OutOfMemoryError(str(error)) from error
        reason, rest = told_as_raised(error)
        return Result(kernel.name, reason, printed=complaints("\n".join(rest), reason))


def card_answers(device: str) -> bool:
    """After an illegal access, every later call in the process fails."""
    try:
        return torch.ones(1).to(device).cpu().item() == 1
    except RuntimeError:
        return False


def serve(parent: Connection) -> None:
    def expect_silence(seconds: float) -> None:
        # In case the parent is killed, and cannot end this process.
        signal.alarm(int(seconds) + 30)
        parent.send(Silence(seconds))

    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Each rank has a process like this one.
    torch.set_num_threads(1)
    request: Request = parent.recv()
    if request.device != "cpu":
        torch.cuda.set_device(request.device)
    kernels.load(request.family)
    if not card_answers(request.device):
        return
    for kernel in request.kernels:
        # The parent's log then holds only what this kernel printed.
        os.ftruncate(_LOG, 0)
        os.lseek(_LOG, 0, os.SEEK_SET)
        expect_silence(OTHER_SECONDS)
        try:
            result = attempt(kernel, request, expect_silence)
        except torch.OutOfMemoryError:
            parent.send(OutOfMemory())
            return
        # Asked first, so that a fault which shows late counts against this kernel.
        goes_on = not result.failure or card_answers(request.device)
        parent.send((result, goes_on))
        if not goes_on:
            return


if __name__ == "__main__":
    # By its name, so that the parent knows the classes of the messages.
    from vllm.longtail.tuning.check import child

    child.serve(Connection(int(sys.argv[1])))
