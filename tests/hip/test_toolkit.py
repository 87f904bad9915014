"""Finding ROCm and DTK, and what the build asks of their compilers."""

import json
import shlex
import subprocess

import pytest

from tools.base.checkout import Checkout
from tools.base.errors import BuildError
from tools.binaries.amdgcn import disassemble
from tools.hip import toolkit
from tools.packaging import compile as compiling
from tools.packaging.recipes import RECIPES

UNBOUNDED = "__global__ void fill(int* p) { p[threadIdx.x] = 1; }\n"


@pytest.mark.slow
def test_the_newest_dtk_is_found_unless_another_is_named(install_dtk, monkeypatch):
    install_dtk("26.04")
    named, newest = install_dtk("26.10"), install_dtk("27.04.1")
    assert str(toolkit.find_toolkit(["gfx928"])) == f"DTK 27.04 in {newest}"
    monkeypatch.setenv("ROCM_PATH", str(named))
    assert toolkit.find_toolkit(["gfx928"]).root == named


@pytest.mark.slow
def test_dtk_26_04_will_do(install_dtk):
    root = install_dtk("26.04.3")
    assert toolkit.find_toolkit(["gfx928"]).root == root


def test_an_old_dtk_gets_one_message_that_names_the_release_needed(install_dtk):
    root = install_dtk("25.04.3")
    with pytest.raises(BuildError) as error:
        toolkit.find_toolkit(["gfx936"])
    assert "gfx936 needs Hygon's DTK 26.04 or newer" in str(error.value)
    assert f"{root} is DTK 25.04, which is too old" in str(error.value)


@pytest.mark.slow
def test_rocm_is_found_but_not_for_hygons_chips(install_dtk, opt):
    root = install_dtk().rename(opt / "rocm")
    (root / ".info/rocm_version").unlink()
    assert toolkit.find_toolkit(["gfx90a"]).kind == toolkit.ROCM
    with pytest.raises(BuildError, match="rocm is not DTK"):
        toolkit.find_toolkit(["gfx928"])


@pytest.mark.parametrize(
    ("file", "text", "complaint"),
    [
        ("llvm/bin/clang++", None, "has no llvm/bin/clang"),
        ("hip/lib/libamdhip64.so", None, "has no lib/libamdhip64.so"),
        (".info/rocm_version", "\xff", "does not say which DTK"),
        ("llvm/bin/clang++", "#!/bin/sh\necho 'error: no' >&2; exit 1", "error: no"),
    ],
)
def test_a_broken_toolkit_is_named(install_dtk, file, text, complaint):
    path = install_dtk() / file
    path.write_text(text) if text else path.unlink()
    with pytest.raises(BuildError, match=complaint):
        toolkit.find_toolkit(["gfx928"])


def test_an_old_rocm_names_the_release_needed(opt):
    for name in ("llvm/bin/clang++", "lib/libamdhip64.so", "include/hip/hip_version.h"):
        (opt / "rocm" / name).parent.mkdir(parents=True)
        (opt / "rocm" / name).write_text(
            "#define HIP_VERSION_MAJOR 5\n#define HIP_VERSION_MINOR 7\n"
        )
    with pytest.raises(BuildError, match=r"(?s)ROCm 6\.3 or newer.*5\.7, which is too"):
        toolkit.find_toolkit(["gfx906"])


@pytest.mark.slow
def test_a_kernel_without_bounds_may_have_1024_threads(dtk, real_toolkit, tmp_path):
    found = toolkit.find_toolkit(["gfx928"])
    (tmp_path / "fill.hip").write_text(f"#include <hip/hip_runtime.h>\n{UNBOUNDED}")
    command = [found.compiler, *found.flags(["gfx928"]), "-O2", "-c", "fill.hip"]
    subprocess.run(command, cwd=tmp_path, check=True)
    (kernel,) = disassemble(tmp_path / "fill.o", real_toolkit.tool("llvm-objdump"))
    assert kernel.resources.max_workgroup_size == 1024


@pytest.mark.slow
def test_every_kernel_of_a_dcus_wheel_is_compiled_by_dtk_for_its_chip(
    dtk, packages, tmp_path, monkeypatch
):
    class Elsewhere(Checkout):
        build, staged = tmp_path / "build", Checkout().staged

    def configure(project):
        subprocess.run(project._configure_command(), check=True, capture_output=True)

    monkeypatch.setattr(compiling.CMakeProject, "build", configure)
    recipe = RECIPES["gfx928"]
    packages("torch", "2.11.0+das.opt1.dtk2610", "libtorch_hip.so")
    folder = compiling.compile_target(Elsewhere(), recipe, recipe.find_torch()).folder
    listed = subprocess.check_output([compiling._NINJA, "-C", folder, "-t", "compdb"])
    steps = json.loads(listed)

    kernels = [step for step in steps if step["file"].endswith((".hip", ".cu"))]
    kernels = [step for step in kernels if step["output"].endswith(".o")]
    names = " ".join(step["file"] for step in kernels)
    for source in ("layernorm_kernels.hip", "moe_align_sum", "attention/launch.cu"):
        assert source in names
    for step in kernels:
        words = shlex.split(step["command"])
        assert str(dtk / "llvm/bin/clang++") in words[:2]
        assert [w for w in words if "offload-arch" in w] == ["--offload-arch=gfx928"]
        assert {"--gpu-max-threads-per-block=1024", f"--rocm-path={dtk}"} <= {*words}
    links = [step["command"] for step in steps if " -shared " in step["command"]]
    assert len(links) == 7  # with the probe
    for command in links:
        assert "-ltorch_hip" in command
        assert "amdhip64" in command
    converted = (folder / "generated/csrc/layernorm_kernels.hip").read_text()
    assert "hipStream_t" in converted
    assert "cudaStream_t" not in converted
