"""The check and the timing of kernels. Both take long on the host executor, so they
are stood in for until a job asks for them."""

import math

from tools.rehearsal.mock import forked_check
from tools.rehearsal.mock.runtime import replace
from vllm.longtail.tuning import startup
from vllm.longtail.tuning.check import child, supervisor
from vllm.longtail.tuning.check.case import Result


def _pass_unseen(request: child.Request) -> list[Result]:
    return [Result(kernel.name, failure=None) for kernel in request.kernels]


def install() -> None:
    replace(supervisor, run=_pass_unseen)
    replace(startup, _TIMING_SECONDS=0)


def check_for_real() -> None:
    forked_check.install()


def time_for_real() -> None:
    replace(startup, _TIMING_SECONDS=math.inf)
