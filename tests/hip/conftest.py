import shlex
from pathlib import Path

import pytest
import torch

from tools.base import installed
from tools.hip import toolkit


@pytest.fixture(scope="session")
def real_toolkit():
    return toolkit.find_toolkit()


@pytest.fixture
def opt(tmp_path, monkeypatch):
    """An empty /opt, on a machine that names no toolkit and has none in its cache."""
    monkeypatch.setattr(toolkit, "_SYSTEM_FOLDER", tmp_path / "opt")
    monkeypatch.setattr(toolkit, "_CROSS_PACKAGES", ("not fetched",))
    monkeypatch.setattr(toolkit.shutil, "which", without_hipcc)
    for name in ("ROCM_PATH", "ROCM_HOME"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "opt"


def without_hipcc(name, *arguments, which=toolkit.shutil.which, **options):
    return None if name == "hipcc" else which(name, *arguments, **options)


def write_dtk(root, release, real_toolkit):
    """Lay out a folder as DTK is. Its compiler is a real clang, made to accept
    Hygon's chips as gfx906 and to limit a kernel to 256 threads unless told more."""
    for folder in ("dcc/bin", ".info", "hip/lib", "include/hipcub"):
        (root / folder).mkdir(parents=True)
    for folder in ("include/hipblas", "include/rocprim"):
        (root / folder).mkdir()
    (root / "llvm").symlink_to("dcc")
    (root / ".info/rocm_version").write_text(f"{release}\n")
    (root / "include/hip").symlink_to(real_toolkit.headers / "hip")
    (root / "hip/lib/libamdhip64.so").symlink_to(real_toolkit.runtime)
    own = [f for f in real_toolkit.flags([]) if "hip-version" in f or "-lib-" in f]
    (root / "dcc/bin/clang++").write_text(
        f"""#!/bin/bash
[[ "$*" == *-xhip* ]] &&
  set -- --gpu-max-threads-per-block=256 {shlex.join(own)} "${{@/=gfx9[23]?/=gfx906}}"
exec {shlex.quote(str(real_toolkit.compiler))} "$@"
"""
    )
    (root / "dcc/bin/clang++").chmod(0o755)
    return root


@pytest.fixture
def install_dtk(real_toolkit, opt):
    """Install a DTK that the test may change."""
    return lambda release="26.10": write_dtk(
        opt / f"dtk-{release}", release, real_toolkit
    )


@pytest.fixture(scope="session")
def shared_dtk(real_toolkit, tmp_path_factory):
    return write_dtk(tmp_path_factory.mktemp("dtk"), "26.10", real_toolkit)


@pytest.fixture
def dtk(shared_dtk, opt):
    """The machine's DTK. It is the same for every test, so it is probed only once."""
    opt.mkdir()
    (opt / "dtk").symlink_to(shared_dtk)
    return shared_dtk


@pytest.fixture
def packages(tmp_path, monkeypatch):
    """Make a folder the build's environment, and return a way to install into it."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.setattr(installed, "_package_folders", lambda: [str(site)])

    def install(name, version, library=None):
        info = site / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        if library:
            (site / "torch/lib").mkdir(parents=True)
            (site / "torch/lib" / library).touch()
            (site / "torch/__init__.py").write_text("raise OSError('no driver')\n")
            for folder in ("include", "utils"):
                real = Path(torch.__file__).parent / folder
                (site / "torch" / folder).symlink_to(real)
        return site

    return install
