"""A fake of Hygon's DTK and its torch, made from a public clang and torch.

It has each quirk that owners' build logs and Hygon's sources show. What it builds is
code for gfx906, linked against empty libraries: it is for checking the build alone.
"""

import shlex
import shutil
import subprocess
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from tools.base.errors import BuildError
from tools.hip.hipify import convert_torch_headers
from tools.hip.toolkit import Toolkit

# Hygon's chips have none of the instructions that later AMD chips add to this one.
NEAREST_CHIP = "gfx906"
TORCH_VERSION = "2.11.0+das.opt1.dtk2604"

_COMPILER = """#!/bin/bash
[[ "$*" == *-xhip* ]] &&
  set -- --gpu-max-threads-per-block=256 {hip_flags} "${{@/=gfx9[23]?/={chip}}}"
exec {compiler} "$@"
"""
# What DTK's headers have beyond those of the HIP release that they claim to be.
_ADDITIONS = {
    "hip_version.h": """
#undef HIP_VERSION_MAJOR
#undef HIP_VERSION_MINOR
#define HIP_VERSION_MAJOR 6
#define HIP_VERSION_MINOR 3
""",
    "hip_runtime_api.h": """
typedef hipDeviceProp_t hipDeviceProp_t_v2;
#define hipGetDeviceProperties_v2 hipGetDeviceProperties
""",
}
_ADDITIONS_BEFORE_HIP_7 = {
    "hip_runtime.h": """
#if defined(__HIP__) && defined(HIP_ENABLE_WARP_SYNC_BUILTINS)
__device__ inline void __syncwarp() { __builtin_amdgcn_wave_barrier(); }
template <typename Mask> __device__ inline void __syncwarp(Mask) { __syncwarp(); }
#endif
""",
    "hip_fp16.h": """
#ifdef __HIP__
__device__ inline __half atomicAdd(__half* sum, __half term) { return *sum += term; }
__device__ inline __half2 atomicAdd(__half2* sum, __half2 term) { return *sum += term; }
#endif
""",
}
# In DTK 26.04, clang's own <new> adds no operators for device code.
_HOST_ONLY_NEW = """#pragma push_macro("__device__")
#undef __device__
#include_next <new>
#pragma pop_macro("__device__")
"""
_DTK_MACROS = """#if defined(TORCH_STABLE_ONLY) || defined(TORCH_TARGET_VERSION)
#error "dtk_macros.h is not for the stable ABI"
#endif
#define __DTK_ARCH__ 520
#define DTK_VERSION 11800
"""
# Hygon's builtins for the matrix instruction: those for fp16 and for bf16, and what
# they take after the operands and the sums.
MATRIX_BUILTINS = {
    "gfx938": (
        "__builtin_hcu_mmac_f32_16x16x16_f16_lit_lts",
        "__builtin_hcu_mmac_f32_16x16x16_bf16_lit_lts",
        ", bool, bool",
    ),
    "gfx928": (
        "__builtin_hcu_mmac_f32_16x16x16_f16",
        "__builtin_hcu_mmac_f32_16x16x16_bf16",
        "",
    ),
    "older": (
        "__builtin_amdgcn_mmac_f32_16x16x16f16",
        "__builtin_amdgcn_mmac_f32_16x16x16bf16",
        "",
    ),
}
_VECTOR = "template <class T> using DtkFour = T __attribute__((ext_vector_type(4)));"
# It has the builtin's types and needs the same registers, but computes nothing useful.
_STAND_IN = """
__attribute__((device, always_inline)) inline DtkFour<float> {name}(
    DtkFour<{type}> a, DtkFour<{type}> b, DtkFour<float> c{others}) {{
  asm("v_nop" : "+v"(c) : "v"(a), "v"(b));
  return c;
}}
"""
# Its torch 2.11 keeps only the first letter of each new name in CUDAMACROS_MAP.
_HIPIFY_TABLES = """
HIPIFY_HEADER_FILE = "#include <ATen/dtk_macros.h>\\n"
CUDAMACROS_MAP = {"CUDA_VERSION": "D", "__CUDA_ARCH__": "_"}
CUDATODTK_DICT = {"__CUDA_ARCH__": "__DTK_ARCH__"}
PYTORCH_MAP["cudaDeviceProp"] = "hipDeviceProp_t_v2"
PYTORCH_MAP["cudaGetDeviceProperties"] = "hipGetDeviceProperties_v2"
"""
_HIPIFY_EDITS = {
    "HIPIFY_C_BREADCRUMB + ": "HIPIFY_C_BREADCRUMB + HIPIFY_HEADER_FILE + ",
    "return PYTORCH_MAP[": "return (PYTORCH_MAP | CUDAMACROS_MAP)[",
    "RE_PYTORCH_PREPROCESSOR.sub(pt_repl, output_source)": (
        "functools.reduce(lambda text, names: text.replace(*names), "
        "CUDATODTK_DICT.items(), RE_PYTORCH_PREPROCESSOR.sub(pt_repl, output_source))"
    ),
}


def stand_ins(builtins: str = "gfx928", has_bfloat16: bool = True) -> str:
    """A header that gives a public clang one row of MATRIX_BUILTINS."""
    half, bfloat16, others = MATRIX_BUILTINS[builtins]
    types = {half: "_Float16"} | ({bfloat16: "short"} if has_bfloat16 else {})
    functions = (
        _STAND_IN.format(name=name, type=type, others=others)
        for name, type in types.items()
    )
    return _VECTOR + "".join(functions)


def install_toolkit(root: Path, base: Toolkit, release: str = "26.04") -> None:
    """Lay `root` out as DTK is, round the compiler and the headers of `base`."""
    _write(root / ".info/rocm_version", f"{release}\n")
    _install_headers(root / "include", base)
    _write(root / "dcc/include/new", _HOST_ONLY_NEW)
    builtins = _write(root / "dcc/include/builtins.h", stand_ins())
    hip_flags = [f"-isystem{root}/dcc/include", f"-include{builtins}"]
    hip_flags += base.own_hip_flags
    script = _COMPILER.format(
        hip_flags=shlex.join(hip_flags),
        chip=NEAREST_CHIP,
        compiler=shlex.join([str(base.compiler), *base.host_flags]),
    )
    _write(root / "dcc/bin/clang++", script).chmod(0o755)
    for name in ("llvm-cxxfilt", "llvm-objdump", "llvm-readelf"):
        (root / "dcc/bin" / name).symlink_to(base.tool(name))
    (root / "llvm").symlink_to("dcc")
    _empty_library(
        root / "hip/lib/libgalaxyhip.so.5", base, base.runtime, ("hip", "__hip")
    )
    (root / "hip/lib/libamdhip64.so").symlink_to("libgalaxyhip.so.5")


def install_torch(site: Path, base: Toolkit) -> None:
    """Make the folder `site` hold Hygon's torch and its NumPy, as a build sees them."""
    spec = find_spec("torch")
    public, torch = Path((spec and spec.origin) or "").parent, site / "torch"
    if not (public / "lib/libtorch_cuda.so").exists():
        raise BuildError("the fake DTK is made from a torch for CUDA. Run `make dev`.")
    for name, version in (("torch", TORCH_VERSION), ("numpy", "1.26.4")):
        _write(
            site / f"{name}-{version}.dist-info/METADATA",
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        )
    _write(torch / "__init__.py", "raise ImportError('libgalaxyhip.so.5')\n")
    shim = ("aoti_torch_", "torch_")
    _empty_library(
        torch / "lib/libtorch_hip.so", base, public / "lib/libtorch_cuda.so", shim
    )
    (torch / "lib/libtorch_cpu.so").symlink_to(public / "lib/libtorch_cpu.so")
    hipify = import_module("torch.utils.hipify.hipify_python")
    convert_torch_headers(hipify, public, torch / "include")
    _write(torch / "include/ATen/dtk_macros.h", _DTK_MACROS)
    shutil.copytree(public / "utils/hipify", torch / "utils/hipify")
    _edit_hipify(torch / "utils/hipify/hipify_python.py")


def _install_headers(include: Path, base: Toolkit) -> None:
    shutil.copytree(base.headers / "hip", include / "hip")
    for folder in base.headers.iterdir():
        if folder.name != "hip":
            (include / folder.name).symlink_to(folder)
    older = _ADDITIONS_BEFORE_HIP_7 if base.hip_version < (7, 0) else {}
    for name, addition in (_ADDITIONS | older).items():
        header = include / "hip" / name
        text = header.read_text()
        if name == "hip_version.h":
            # The build reads the first definitions.
            header.write_text(f"#pragma once\n{addition}{text}{addition}")
        else:
            header.write_text(f"#pragma once\n{text}{addition}")


def _edit_hipify(script: Path) -> None:
    text = script.read_text()
    for old, new in _HIPIFY_EDITS.items():
        if text.count(old) != 1:
            raise BuildError(
                f"torch's hipify no longer has {old!r}. Update {__file__}."
            )
        text = text.replace(old, new)
    script.write_text(text + _HIPIFY_TABLES)


def _empty_library(
    path: Path, base: Toolkit, original: Path, prefixes: tuple[str, ...]
) -> None:
    """A library that defines those of `original`'s symbols that start so."""
    symbols = ["--dynamic", "--defined-only", "--just-symbol-name", str(original)]
    listed = subprocess.check_output([base.tool("llvm-nm"), *symbols], text=True)
    names = {name.partition("@")[0] for name in listed.split()}
    source = "".join(f".globl {n}\n{n}:\n" for n in names if n.startswith(prefixes))
    path.parent.mkdir(parents=True, exist_ok=True)
    link = ["-shared", "-nostdlib", f"-Wl,-soname,{path.name}", "-o", str(path)]
    subprocess.run(
        [base.compiler, *base.host_flags, "-w", *link, "-xassembler", "-"],
        input=source.encode(),
        check=True,
    )


def _write(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path
