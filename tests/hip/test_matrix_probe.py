"""The build finds whichever of Hygon's builtins the compiler has, or does without."""

import subprocess
from pathlib import Path

import cmake
import pytest

from tests.support.parameters import tiered
from tools.checks.dtk_build import clang_17
from tools.hip import fake_dtk
from tools.kernels.build import SOURCE

pytestmark = pytest.mark.slow

SCRIPT = f"""
include({SOURCE}/arch/gcn/matrix.cmake)
set(CMAKE_CXX_FLAGS "${{CMAKE_CXX_FLAGS_INIT}}")
foreach(activations IN LISTS wanted)
  find_matrix_builtin(builtin ${{activations}})
  message("${{activations}}: ${{builtin}}")
endforeach()
"""
BUILTINS = {
    "gfx938": "LT_BUILTIN_HCU_LIT_LTS",
    "gfx928": "LT_BUILTIN_HCU",
    "older": "LT_BUILTIN_MMAC",
}


def probe(toolkit, folder, header, *activations):
    """As for a K100-AI, with a compiler that has only what the header defines."""
    (folder / "builtins.h").write_text(header)
    (folder / "probe.cmake").write_text(SCRIPT)
    arguments = [
        each.replace("=gfx928", f"={fake_dtk.NEAREST_CHIP};-include{folder}/builtins.h")
        for each in toolkit.cmake_arguments(["gfx928"])
    ]
    program = Path(cmake.CMAKE_BIN_DIR, "cmake")
    wanted = f"-Dwanted={';'.join(activations)}"
    command = [program, *arguments, wanted, "-P", "probe.cmake"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [line.partition(":")[2].strip() for line in result.stderr.splitlines()]


@pytest.mark.parametrize("builtins", tiered(BUILTINS, ["gfx928"]))
def test_each_name_is_found_without_its_bfloat16_form(real_toolkit, tmp_path, builtins):
    header = fake_dtk.stand_ins(builtins, has_bfloat16=False)
    assert probe(real_toolkit, tmp_path, header, "Float16") == [BUILTINS[builtins]]


@pytest.mark.exhaustive
def test_a_compiler_with_none_is_no_error(real_toolkit, tmp_path):
    assert probe(real_toolkit, tmp_path, "", "Bfloat16") == [""]
    log = (tmp_path / "matrix_probe_Bfloat16.log").read_text()
    assert all(names[1] in log for names in fake_dtk.MATRIX_BUILTINS.values())


@pytest.mark.exhaustive
@pytest.mark.parametrize("builtins", BUILTINS)
def test_hygons_variant_compiles_under_clang_17(tmp_path, builtins):
    header = fake_dtk.stand_ins(builtins)
    found = probe(clang_17(), tmp_path, header, "Float16", "Bfloat16")
    assert found == [BUILTINS[builtins]] * 2
