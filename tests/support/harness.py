"""The warm processes that all tests share. See docs/dev/testing.md.

Each starts when it is first asked for, and lasts as long as the Python that asked.
"""

import atexit
import sys
from contextlib import contextmanager
from functools import cache, partial
from unittest import mock

from tests.support import tiers
from tools.rehearsal import gcn, mocked_machine, warm_process
from tools.rehearsal.v100 import v100

MACHINES = {
    # On all but the bare one, packages that cannot run there are installed as stubs.
    "v100": v100,
    "bare_v100": partial(v100, foreign_packages_installed=False),
    "mi50": gcn.mi50,
    "k100_ai": gcn.k100_ai,
}
CPU_VARIABLES = {
    # The engine's core and its worker then run in the fork itself.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # The sampler's helpers take seconds to compile. The cold servers compile them.
    "TORCHDYNAMO_DISABLE": "1",
}
_CPU_MODULES = (
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.llm",
    "vllm.longtail.quant.configs",
    "vllm.model_executor.models.qwen2_vl",
    "vllm.model_executor.models.qwen3",
    "vllm.model_executor.models.qwen3_moe",
    "vllm.model_executor.models.transformers",
    "vllm.v1.engine.async_llm",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.v1.worker.cpu_worker",
)


class WarmProcess(warm_process.WarmProcess):
    """Refuses a test of the quick tier, and prints each fork's log for pytest."""

    @contextmanager
    def fork(self, environment=None):
        tiers.require_engine_marker()
        with super().fork(environment) as fork:
            try:
                yield fork
            finally:
                print(fork.log)


class MockedMachine(mocked_machine.MockedMachine, WarmProcess):
    def run(self, function, /, *args, **kwargs):
        record = super().run(function, *args, **kwargs)
        print(*record.problems, sep="\n")
        return record


def _shared(process):
    atexit.register(process.close)
    return process


@cache
def cpu():
    """Has imported the cpu engine and its server."""
    return _shared(WarmProcess("cpu", prepare_cpu, CPU_VARIABLES))


@cache
def mocked(name):
    return _shared(MockedMachine(MACHINES[name]()))


@cache
def importing(*modules):
    """Has imported only these, for tests that mock the rest or import vllm afresh."""
    return _shared(WarmProcess("cpu", partial(warm_process.import_all, modules)))


def vllm(*arguments):
    """The `vllm` command, to be run in a fork."""
    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", *map(str, arguments)]
    main()


def prepare_cpu():
    warm_process.import_all(_CPU_MODULES)
    # Upstream would start a new Python for each of these, and import everything again.
    sys.modules["vllm.envs"].VLLM_WORKER_MULTIPROC_METHOD = "fork"
    in_subprocess = "vllm.model_executor.models.registry._run_in_subprocess"
    mock.patch(in_subprocess, lambda call: call()).start()
