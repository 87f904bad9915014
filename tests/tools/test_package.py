"""What goes into the vllm package, for a wheel and for development."""

import hashlib
import io
import os
import subprocess
import sys
import zipfile

import pytest

from tools.base.errors import BuildError
from tools.packaging import cpu
from tools.packaging.libtorch import Torch
from tools.packaging.metadata import Metadata
from tools.packaging.package import Package, build_editable, copy_python, link_python
from tools.packaging.recipes import RECIPES
from tools.upstream.stage import export, has_unexported_work, stage

VERSION = "1.2.3+longtail4.cpu"


@pytest.fixture
def checkout(fork):
    checkout = fork.checkout
    stage(checkout)
    fork.edit("step_5 = 5", "step_5 = 'five'")
    fork.commit("topic/five.patch")
    export(checkout)
    checkout.overlay.mkdir(parents=True)
    (checkout.overlay / "__init__.py").touch()
    return checkout


def evaluate(module, expression, site, cwd):
    """The value of `expression` with only `site` and `cwd` to import from."""
    code = f"import sys; sys.path.append(sys.argv[1]); import {module}"
    command = [sys.executable, "-S", "-c", f"{code}; print({expression})", site]
    env = {**os.environ, "PYTHONPATH": ""}
    return subprocess.check_output(command, cwd=cwd, env=env, text=True).strip()


def test_copy_has_patched_upstream_and_ours_but_no_leftovers(checkout, tmp_path):
    (checkout.overlay / "_C.so").write_text("built for another target")
    (checkout.staged / "vllm/_C.abi3.so").write_text("built for another target")
    site = tmp_path / "site"
    (site / "vllm").mkdir(parents=True)
    (site / "vllm/stale.py").touch()
    copy_python(checkout, VERSION, site)

    files = {str(p.relative_to(site / "vllm")) for p in site.rglob("*") if p.is_file()}
    assert files == {
        "__init__.py",
        "_version.py",
        "configs/tuned.json",
        "engine.py",
        "windows.txt",
        "longtail/__init__.py",
        "longtail/provenance/upstream.toml",
        "longtail/provenance/patches/series",
        "longtail/provenance/patches/topic/five.patch",
    }
    assert evaluate("vllm.engine", "vllm.engine.step_5", site, tmp_path) == "five"
    assert evaluate("vllm._version as v", "v.__version__", site, tmp_path) == VERSION


def test_wheel_is_never_built_from_unexported_work(fork, checkout, tmp_path):
    fork.edit("step_30 = 30", "step_30 = 'experiment'")
    with pytest.raises(BuildError, match="patches export"):
        copy_python(checkout, VERSION, tmp_path / "site")


def test_links_show_new_files_even_from_the_checkouts_root(checkout):
    link_python(checkout, VERSION)
    (checkout.overlay / "later.py").write_text("answer = 42\n")
    modules = "vllm.engine as upstream, vllm.longtail.later as ours"
    values = "upstream.step_5, ours.answer"
    assert evaluate(modules, values, checkout.editable, checkout.root) == "five 42"
    assert not has_unexported_work(checkout.staged)


def test_new_requirement_from_a_git_host_is_refused(tmp_path):
    (tmp_path / "requirements").mkdir()
    (tmp_path / "requirements/common.txt").write_text("numpy  # arrays\n")
    (tmp_path / "requirements/cpu.txt").write_text("new @ https://example.invalid/n\n")
    with pytest.raises(BuildError, match="takes new from"):
        cpu.requirements(tmp_path, "2.14.1")


def pin_wheel(fork, index, release, files):
    """Make a wheel of `files` the pinned one, and put it in the index."""
    name, content = "vllm-1.2.3-py3-none-any.whl", io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path in (*files, f"vllm-{release}.dist-info/METADATA"):
            archive.writestr(path, "built by upstream")
    index.files[name] = content.getvalue()
    digest = hashlib.sha256(content.getvalue()).hexdigest()
    with (fork.checkout.root / "upstream.toml").open("a") as pin:
        pin.write(f'[wheel]\nfilename = "{name}"\nsha256 = "{digest}"\n')


def cuda_package(checkout):
    metadata = Metadata(VERSION, "", [], {}, {})
    return Package(checkout, RECIPES["cuda"], Torch("2.14.0"), metadata)


def test_upstreams_binaries_join_the_view_but_not_the_staged_tree(
    fork, checkout, index
):
    added = ["vllm/_C.abi3.so", "vllm/configs/kernels/fast.py"]
    pin_wheel(fork, index, "1.2.3", ["vllm/engine.py", *added])
    (checkout.overlay / "_C.so").write_text("built for another target")
    for _ in range(2):
        build_editable(cuda_package(checkout))
    view = checkout.editable
    assert {(view / name).read_text() for name in added} == {"built by upstream"}
    assert "'five'" in (view / "vllm/engine.py").read_text()
    assert (view / "vllm/configs/tuned.json").exists()
    assert not (checkout.overlay / "_C.so").exists()
    assert not has_unexported_work(checkout.staged)

    link_python(checkout, VERSION)  # as for a compiled target
    assert not (view / "vllm/configs/kernels").exists()


def test_binary_wheel_must_be_pinned_and_of_the_same_release(fork, checkout, index):
    with pytest.raises(BuildError, match="pins no binary wheel"):
        build_editable(cuda_package(checkout))
    pin_wheel(fork, index, "1.2.2", [])
    with pytest.raises(BuildError, match="of another release"):
        build_editable(cuda_package(checkout))
