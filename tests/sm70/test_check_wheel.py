import zipfile

import pytest

from tests.support.samples import cuda_library
from tools.base.errors import BuildError
from tools.checks.gpu_wheel import OUR_KERNELS
from tools.checks.sm70_wheel import check_wheel
from tools.extensions.exclusions import Exclusions


def make_wheel(folder, target, files):
    version = f"1.0+longtail1.{target}"
    wheel = folder / f"vllm-{version}-cp311-abi3-linux_x86_64.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        metadata = f"Version: {version}\nRequires-Dist: flashinfer-python\n"
        archive.writestr(f"vllm-{version}.dist-info/METADATA", metadata)
        for name, path in files.items():
            archive.write(path, name)
    return wheel


@pytest.mark.slow
def test_one_run_reports_every_kind_of_problem(build_library, toolkit, tmp_path):
    files = {
        OUR_KERNELS: cuda_library(
            toolkit,
            "__global__ void prefill() {}",
            "-gencode=arch=compute_70,code=sm_70",
            "-Xlinker=-rpath=/build",
        ),
        "vllm/_C_stable_libtorch.abi3.so": build_library("empty.c", ""),
    }
    problems = check_wheel(make_wheel(tmp_path, "sm70", files), Exclusions(), toolkit)
    for expected in (
        "vllm/cumem_allocator.abi3.so is missing",
        "does not require torch==2.14.0+cu126",
        "requires flashinfer-python",
        "is tagged linux_x86_64",
        "_C.so searches '/build'",
        "_C_stable_libtorch.abi3.so does not load",
        "_C_stable_libtorch.abi3.so holds no kernel",
        "prefill() writes nothing",
        "there is no decode_attention kernel",
    ):
        assert expected in "\n".join(problems)


def test_what_is_not_an_sm70_wheel_is_named_with_the_remedy(toolkit, tmp_path):
    (tmp_path / "cut.whl").write_bytes(b"PK\x03\x04")
    zipfile.ZipFile(tmp_path / "empty.whl", "w").close()
    cpu = make_wheel(tmp_path, "cpu", {})
    for name in ("absent.whl", "cut.whl", "empty.whl", cpu.name):
        with pytest.raises(BuildError) as error:
            check_wheel(tmp_path / name, Exclusions(), toolkit)
        assert name in str(error.value)
        assert "make wheel TARGET=sm70" in str(error.value)
