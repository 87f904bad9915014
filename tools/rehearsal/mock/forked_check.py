"""The check of the kernels, in a fork: a new interpreter would not have the mocks."""

import dataclasses
import faulthandler
import os
import traceback
from multiprocessing.connection import Connection
from typing import IO, Any
from unittest import mock

import psutil

from vllm.longtail.tuning.check import child, supervisor
from vllm.longtail.tuning.check.case import Result

_run = supervisor.run


def install() -> None:
    """With the least work that reaches every kernel."""

    def run(request: child.Request, *others: Any) -> list[Result]:
        return _run(dataclasses.replace(request, multiprocessors=1), *others)

    mock.patch.multiple(supervisor, run=run, spawn=fork_child).start()


def fork_child(connection: Connection, log: IO[bytes]) -> psutil.Process:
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
