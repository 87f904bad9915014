"""The check and the timing of kernels. Both take long on the host executor, so they
are stood in for until a job asks for them."""

import dataclasses
import faulthandler
import math
import os
import traceback
from multiprocessing.connection import Connection
from typing import IO, Any

import psutil

from tools.rehearsal.mock.runtime import replace
from vllm.longtail.tuning import startup
from vllm.longtail.tuning.check import child, supervisor
from vllm.longtail.tuning.check.case import Result

_check = supervisor.run


def install() -> None:
    """Every kernel passes, and no time is left for timing."""
    replace(
        supervisor, run=lambda request: [Result(k.name, None) for k in request.kernels]
    )
    replace(startup, _TIMING_SECONDS=0)


def check_for_real() -> None:
    """With the least work that reaches every kernel."""

    def check(request: child.Request, *others: Any) -> list[Result]:
        return _check(dataclasses.replace(request, multiprocessors=1), *others)

    replace(supervisor, run=check, spawn=fork_child)


def time_for_real() -> None:
    replace(startup, _TIMING_SECONDS=math.inf)


def fork_child(connection: Connection, log: IO[bytes]) -> psutil.Process:
    """A new interpreter would not have the mocks."""
    if pid := os.fork():
        return psutil.Process(pid)
    try:
        faulthandler.disable()
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        child.serve(connection)
    except BaseException:
        os.write(2, traceback.format_exc().encode())
        os._exit(1)
    os._exit(0)
