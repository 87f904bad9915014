"""The check of every target's wheel can fail: each rule, on a planted fault."""

import subprocess
import zipfile
from importlib.metadata import Distribution

import pytest

from tools.base.checkout import Checkout
from tools.base.errors import BuildError
from tools.checks import any_wheel
from tools.packaging.metadata import Metadata

INFO = "vllm-1.0+longtail1.cpu.dist-info"
EMPTY = "sha256=47DEQpj8HBSa-_TImW-5JCeuQeRkm5NMpJWZG3hSuFU,0"


@pytest.mark.parametrize(
    ("files", "listed", "problem"),
    [
        ({"vllm/a.py": ""}, ["vllm/a.py"], None),
        ({"vllm/a.py": ""}, None, "Unable to retrieve `RECORD`"),
        ({"vllm/a.py": "x"}, ["vllm/a.py"], "hash / size of vllm/a.py didn't match"),
        ({"vllm/a.py": ""}, [], "vllm/a.py is not mentioned in RECORD"),
        ({}, ["vllm/a.py"], "RECORD lists vllm/a.py, which is missing"),
    ],
)
def test_record_must_match_the_files(tmp_path, files, listed, problem):
    with zipfile.ZipFile(tmp_path / "vllm-1.0-py3-none-any.whl", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
        if listed is not None:
            rows = [f"{name},{EMPTY}" for name in listed] + [f"{INFO}/RECORD,,"]
            archive.writestr(f"{INFO}/RECORD", "\n".join(rows))
        problems = list(any_wheel.check_record(archive))
    assert [each.startswith(problem) for each in problems] == [True] * bool(problem)


def test_bytecode_and_files_outside_the_package_are_named():
    names = ["vllm/good.py", f"{INFO}/RECORD", "vllm/stale.pyc", "tests/stray.py"]
    assert list(any_wheel.check_names(names)) == [
        "vllm/stale.pyc is bytecode",
        "tests/stray.py is outside the vllm package",
    ]


def test_tags_and_search_paths_follow_the_libraries(tmp_path):
    library = tmp_path / "a.cpython-311-x86_64-linux-gnu.so"
    # glibc has had this function since 2.25.
    source = b"#include <unistd.h>\nint f(void* p) { return getentropy(p, 1); }"
    flags = ["-shared", "-fPIC", "-Wl,-rpath=$ORIGIN/lib:/opt/cuda/lib"]
    subprocess.run(["cc", *flags, "-xc", "-", "-o", library], input=source, check=True)
    (tmp_path / "WHEEL").write_text("Tag: cp311-abi3-linux_x86_64\n")
    name = "vllm-1.0-cp311-abi3-manylinux_2_17_x86_64.whl"
    in_name, in_file, one_python = any_wheel.check_tags(name, tmp_path, [library])
    assert "2_17_x86_64, but it should be cp311-abi3-manylinux_2_2" in in_name
    assert in_file.startswith("WHEEL has the tag cp311-abi3-linux_x86_64, but")
    assert "one Python release" in one_python
    [problem] = any_wheel.check_search_paths([library])
    assert "searches '/opt/cuda/lib'" in problem


def test_metadata_and_licences_are_the_targets(tmp_path):
    required = ["numpy>=2", "torch", "new @ https://example.invalid/n ; extra == 'a'"]
    lines = ["Version: 1.0", *(f"Requires-Dist: {line}" for line in required)]
    (tmp_path / "METADATA").write_text("\n".join(lines))
    (tmp_path / "licenses").mkdir()
    (tmp_path / "licenses/NOTICE").write_text("an older one")
    expected = Metadata("1.1", "", ["numpy >= 2", "torch==2.14.0+cu126"], {}, {})
    assert list(any_wheel.check_metadata(Distribution.at(tmp_path), expected)) == [
        "the version is 1.0, not 1.1",
        "torch==2.14.0+cu126 is not required",
        "torch is required, but not by this target",
        'new @ https://example.invalid/n ; extra == "a" does not come from a package '
        "index",
        "there is no vllm command",
    ]
    assert list(any_wheel.check_licences(tmp_path, Checkout().root)) == [
        "the licence is not declared as Apache-2.0",
        "the checkout's LICENSE is not among the licences",
        "the checkout's NOTICE is not among the licences",
    ]


@pytest.mark.parametrize(
    ("content", "is_named"),
    [
        (b"\0/src/csrc/ops.cpp\0", True),
        (b"failed at /src/a.h", True),
        (b"\0csrc/src/a.h\0../src/b.h\0/srcs/c.h", False),
    ],
)
def test_build_machines_path_is_found(tmp_path, content, is_named):
    (tmp_path / "_C.so").write_bytes(content)
    problems = list(any_wheel.check_paths([tmp_path / "_C.so"], ["/cache", "/src"]))
    assert ["_C.so names /src/" in problem for problem in problems] == [True] * is_named


@pytest.mark.parametrize("target", ["cpu", "sm7O"])
def test_what_is_not_our_wheel_is_named_with_the_remedy(tmp_path, target):
    wheel = tmp_path / f"vllm-1.0+longtail1.{target}-cp311-abi3-linux_x86_64.whl"
    wheel.write_bytes(b"PK\x03\x04")
    with pytest.raises(BuildError, match=f"{target}-cp311.*make wheel"):
        any_wheel.check_wheel(wheel, Checkout())
