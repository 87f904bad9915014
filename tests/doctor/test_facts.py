"""Facts that are read from files."""

import random
import sys
import sysconfig

import pytest
import torch

from vllm.longtail import kernels
from vllm.longtail.doctor import fatbin, gather
from vllm.longtail.doctor.facts import Driver


@pytest.mark.slow
def test_a_librarys_code_is_what_nvcc_was_asked_for(cuda_library):
    assert fatbin.architectures(cuda_library(70, "sm_70")) == {"sm70"}
    library = cuda_library(80, "sm_80,compute_80")
    assert fatbin.architectures(library) == {"sm80", "compute80"}
    assert fatbin.architectures(kernels.LIBRARY) == set()


@pytest.mark.slow
def test_a_damaged_library_is_not_understood_and_does_no_harm(cuda_library, tmp_path):
    intact, path = cuda_library(70, "sm_70").read_bytes(), tmp_path / "damaged.so"
    assert fatbin.architectures(path) == set()
    for length in (0, 10, len(intact) // 2):
        path.write_bytes(intact[:length])
        assert fatbin.architectures(path) == set()
    start, chance = intact.index(b"\x50\xed\x55\xba"), random.Random(0)
    outcomes = []
    for _ in range(300):
        damaged = bytearray(intact)
        damaged[start + chance.randrange(48)] = chance.choice([0, 255])
        path.write_bytes(damaged)
        outcomes.append(fatbin.architectures(path))
    assert set() in outcomes
    assert {"sm70"} in outcomes


def test_a_missing_compiler_and_headers_are_noticed(monkeypatch, tmp_path):
    host = gather.gather(Driver(), {}).host
    assert host.c_compiler and host.python_headers
    for variable in ("CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "venv/python"))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    host = gather.gather(Driver(), {}).host
    assert (host.c_compiler, host.python_headers) == (None, None)

    fetched = tmp_path / "venv/gcc"
    fetched.parent.mkdir()
    fetched.touch(mode=0o755)
    assert gather.gather(Driver(), {}).host.c_compiler == str(fetched)


@pytest.mark.parametrize(("imported", "expected"), [(None, "1.0+cu130"), (sys, None)])
def test_torchvisions_build_is_read_unless_it_has_imported(
    monkeypatch, tmp_path, imported, expected
):
    (tmp_path / "torchvision-1.0.dist-info").mkdir()
    (tmp_path / "torchvision").mkdir()
    (tmp_path / "torchvision/version.py").write_text("__version__ = '1.0+cu130'\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "torchvision", imported)
    assert gather.gather(Driver(), {}).torch.companions.get("torchvision") == expected


def test_a_vendors_add_ons_are_read_beside_a_torch_for_hip(monkeypatch, tmp_path):
    for name in ("flash_attn", "lightop"):
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0+das\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert gather.gather(Driver(), {}).add_ons == {}
    monkeypatch.setattr(torch.version, "hip", "7.2.0")
    add_ons = gather.gather(Driver(), {}).add_ons
    assert add_ons == {"flash_attn": "1.0+das", "lightop": "1.0+das"}
