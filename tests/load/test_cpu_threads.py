"""Upstream's own binding of threads must accept what we set, on one NUMA node."""

import os
from types import SimpleNamespace

import pytest

from vllm.longtail.platform.cpu_threads import share_numa_nodes
from vllm.utils import cpu_resource_utils
from vllm.utils.ompmultiprocessing import OMPProcessManager

CORES = 8


@pytest.fixture(autouse=True)
def one_node(monkeypatch):
    cores = [cpu_resource_utils.LogicalCPUInfo(i, i, 0) for i in range(CORES)]
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(CORES)))
    monkeypatch.setattr(cpu_resource_utils, "get_allowed_cpu_list", lambda: cores)
    monkeypatch.setattr(cpu_resource_utils, "get_visible_memory_node", lambda *_: [0])


def cores_of_each(workers, prepare=share_numa_nodes):
    parallel = SimpleNamespace(
        world_size=workers,
        local_world_size=workers,
        data_parallel_rank_local=0,
        assigned_physical_gpu_ids=None,
        _api_process_count=1,
    )
    prepare(parallel)
    config = SimpleNamespace(parallel_config=parallel, kv_transfer_config=None)
    return OMPProcessManager(config).cpu_lists


def test_upstream_alone_has_too_few_nodes():
    with pytest.raises(AssertionError, match="Not enough allowed NUMA nodes"):
        cores_of_each(2, prepare=lambda parallel: None)


def test_workers_get_cores_of_their_own():
    first, second = cores_of_each(2)
    assert first and len(first) == len(second)
    assert not set(first) & set(second)


def test_more_workers_than_cores_are_left_unbound():
    assert cores_of_each(2 * CORES) == []


def test_a_binding_of_the_users_stands():
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "0|5-6"
    assert cores_of_each(2) == [[0], [5, 6]]
