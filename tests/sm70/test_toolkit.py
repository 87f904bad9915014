import pytest

from tools.base import toolchain
from tools.base.errors import BuildError
from tools.kernels import build as kernels
from tools.packaging import sm70 as build
from tools.sm70 import toolkit


def make_toolkit(root, release, tools=("cuobjdump", "nvdisasm")):
    (root / "bin").mkdir(parents=True)
    nvcc = root / "bin" / "nvcc"
    nvcc.write_text(
        f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V0'\n"
    )
    nvcc.chmod(0o755)
    for tool in tools:
        nvcc.with_name(tool).touch()
    return root


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine with no CUDA. Its PATH is on-path/bin, and /usr/local is local/."""
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "on-path" / "bin"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(toolkit, "cxx_compiler", lambda: "g++")
    monkeypatch.setattr(toolkit, "_SYSTEM_FOLDER", tmp_path / "local")
    monkeypatch.setattr(
        toolkit.conda,
        "install",
        lambda name, specs: make_toolkit(toolkit.conda.prefix_of(name, specs), "12.6"),
    )
    return tmp_path


def test_no_toolkit_names_the_remedy(machine):
    with pytest.raises(BuildError, match=r"(?s)none will do.*make cuda-toolkit"):
        toolkit.find_toolkit()


@pytest.mark.parametrize(
    ("release", "tools", "reason"),
    [
        ("13.0", ["cuobjdump", "nvdisasm"], "is CUDA 13.0, which cannot compile for"),
        ("11.8", ["cuobjdump", "nvdisasm"], "is CUDA 11.8, which is too old"),
        ("12.4", ["cuobjdump"], "has no nvdisasm"),
        ("unknown", [], "does not report a CUDA release"),
    ],
)
def test_a_wrong_toolkit_is_named_with_its_fault(machine, release, tools, reason):
    root = make_toolkit(machine / "on-path", release, tools)
    with pytest.raises(BuildError) as error:
        toolkit.find_toolkit()
    assert f"{root}/bin/nvcc {reason}" in str(error.value)
    assert "make cuda-toolkit" in str(error.value)


def test_a_mistyped_cuda_home_is_named(machine, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(machine / "typo"))
    with pytest.raises(BuildError, match="typo/bin/nvcc cannot be run"):
        toolkit.find_toolkit()


def test_the_users_toolkits_come_before_the_cache(machine, monkeypatch):
    cached = toolkit.install()
    assert toolkit.find_toolkit().root == cached
    system = make_toolkit(machine / "local" / "cuda-12.4", "12.4")
    assert toolkit.find_toolkit().root == system
    on_path = make_toolkit(machine / "on-path", "12.9")
    assert toolkit.find_toolkit().root == on_path
    monkeypatch.setenv("CUDA_HOME", str(make_toolkit(machine / "home", "12.2")))
    assert toolkit.find_toolkit().version == (12, 2)


def test_cuda_12_is_fetched_beside_cuda_13(machine, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(make_toolkit(machine / "on-path", "13.0")))
    assert toolkit.provide_toolkit().version == (12, 6)


def test_a_host_compiler_that_nvcc_rejects_is_named(tmp_path, monkeypatch):
    too_new = tmp_path / "g++-99"
    too_new.write_text('#!/bin/sh\nexec c++ -w -U__GNUC__ -D__GNUC__=99 "$@"\n')
    too_new.chmod(0o755)
    monkeypatch.setenv("CXX", str(too_new))
    with pytest.raises(BuildError, match=r"(?s)g\+\+-99.*unsupported GNU.*Unset CXX"):
        build.cmake_arguments()


def test_the_kernels_of_gpu_check_get_a_toolkit_and_the_named_compiler(
    machine, monkeypatch
):
    monkeypatch.setattr(toolkit, "cxx_compiler", toolchain.cxx_compiler)
    monkeypatch.setenv("CXX", "/bin/sh")
    monkeypatch.setattr(kernels, "_build", lambda *arguments: arguments[-1])
    assert "-DCMAKE_CUDA_HOST_COMPILER=/bin/sh" in kernels.build_for_sm70()
