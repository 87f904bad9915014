"""Reads the AMD GPU machine code in a library or object that was compiled as HIP."""

import re
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from tools.base.errors import BuildError

_BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
_TARGET = re.compile(rb"amdhsa-.*?(gfx\w+)")
_FUNCTION = re.compile(r"^([0-9a-f]+) <(\S+)>:$", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\t(\w+) ?(.*?) *// ([0-9A-F]+):", re.MULTILINE)
# In the YAML of a code object's notes: a kernel's start, and one of its own fields.
_KERNEL_ENTRY = re.compile(r"^  - ", re.MULTILINE)
_FIELD = re.compile(r"^(?: {4})?\.(\w+): +(\S+)$", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Instruction:
    address: int
    opcode: str  # with its encoding, where that is printed: "v_add_f32_e32"
    operands: str

    @property
    def branch_target(self) -> int | None:
        if not self.opcode.startswith(("s_branch", "s_cbranch")):
            return None
        # A signed 16-bit count of words, from the next instruction.
        words = (int(self.operands, 0) + 0x8000) % 0x10000 - 0x8000
        return self.address + 4 + 4 * words


@dataclass(frozen=True)
class Resources:
    vgprs: int
    sgprs: int
    scratch_bytes: int  # for each thread
    vgpr_spills: int
    sgpr_spills: int
    lds_bytes: int  # static: a launch may ask for more
    max_workgroup_size: int
    wave_size: int


@dataclass(frozen=True)
class Kernel:
    name: str  # mangled
    architecture: str
    instructions: tuple[Instruction, ...]
    resources: Resources
    # The functions that it calls, directly or not, with their instructions.
    callees: dict[str, tuple[Instruction, ...]]

    def loops(self) -> list[tuple[Instruction, ...]]:
        """The instructions that each backward branch repeats, itself included."""
        return [
            tuple(i for i in self.instructions if start <= i.address <= branch.address)
            for branch in self.instructions
            if (start := branch.branch_target) is not None and start <= branch.address
        ]

    def hot_loop(self, opcode: str) -> tuple[Instruction, ...]:
        """The tightest loop with the most opcodes that start so; empty if none has."""

        def count(loop: tuple[Instruction, ...]) -> int:
            return sum(each.opcode.startswith(opcode) for each in loop)

        candidates = [loop for loop in self.loops() if count(loop)]
        return max(candidates, key=lambda loop: (count(loop), -len(loop)), default=())


def disassemble(binary: Path, objdump: Path) -> Iterator[Kernel]:
    """Each kernel, once for each target. llvm-readelf must lie beside `objdump`."""
    for architecture, code in code_objects(binary):
        with tempfile.NamedTemporaryFile() as file:
            file.write(code)
            file.flush()
            notes = _dump(objdump.with_name("llvm-readelf"), "--notes", file.name)
            listing = _dump(objdump, "-d", f"--mcpu={architecture}", file.name)
        parts = _FUNCTION.split(listing)
        starts = {int(a, 16): n for a, n in zip(parts[1::3], parts[2::3], strict=True)}
        bodies = dict(zip(parts[2::3], map(_instructions, parts[3::3]), strict=True))
        for entry in _KERNEL_ENTRY.split(notes.partition("amdhsa.target")[0])[1:]:
            fields = dict(_FIELD.findall(entry))
            name = fields["name"]
            callees = _callees(bodies[name], starts, bodies)
            yield Kernel(name, architecture, bodies[name], _resources(fields), callees)


def named_targets(binary: Path) -> set[str]:
    """The chips that its bundles name. DTK's do too, in a format of their own."""
    found = re.findall(rb"amdgcn-amd-amdhsa--(gfx[0-9a-f]+)", binary.read_bytes())
    return {name.decode() for name in found}


def code_objects(binary: Path) -> Iterator[tuple[str, bytes]]:
    """The target and the ELF image of each source's code for each chip."""
    try:
        with binary.open("rb") as file:
            section = ELFFile(file).get_section_by_name(".hip_fatbin")
            bundles = section.data() if section else b""
    except (ELFError, OSError) as error:
        raise BuildError(f"{binary} is not a library or object: {error}") from error
    if bundles and not bundles.startswith(_BUNDLE_MAGIC):
        raise BuildError(f"the device code in {binary} is compressed, or is not HIP's.")
    for bundle in re.finditer(_BUNDLE_MAGIC, bundles):
        (count,) = struct.unpack_from("<Q", bundles, bundle.end())
        position = bundle.end() + 8
        for _ in range(count):
            offset, size, length = struct.unpack_from("<3Q", bundles, position)
            position += 24 + length
            if target := _TARGET.search(bundles[position - length : position]):
                start = bundle.start() + offset
                yield target[1].decode(), bundles[start : start + size]


def _instructions(code: str) -> tuple[Instruction, ...]:
    return tuple(
        Instruction(int(address, 16), opcode, operands)
        for opcode, operands, address in _INSTRUCTION.findall(code)
    )


def _resources(fields: dict[str, str]) -> Resources:
    return Resources(
        vgprs=int(fields["vgpr_count"]),
        sgprs=int(fields["sgpr_count"]),
        scratch_bytes=int(fields["private_segment_fixed_size"]),
        vgpr_spills=int(fields.get("vgpr_spill_count", 0)),
        sgpr_spills=int(fields.get("sgpr_spill_count", 0)),
        lds_bytes=int(fields["group_segment_fixed_size"]),
        max_workgroup_size=int(fields["max_flat_workgroup_size"]),
        wave_size=int(fields["wavefront_size"]),
    )


def _callees(
    body: tuple[Instruction, ...],
    starts: dict[int, str],
    bodies: dict[str, tuple[Instruction, ...]],
) -> dict[str, tuple[Instruction, ...]]:
    found: dict[str, tuple[Instruction, ...]] = {}
    waiting = [body]
    while waiting:
        for address in _addresses_taken(waiting.pop()):
            if (name := starts.get(address)) and name not in found:
                found[name] = bodies[name]
                waiting.append(bodies[name])
    return found


def _addresses_taken(body: tuple[Instruction, ...]) -> Iterator[int]:
    """An address is made by s_getpc_b64 and then s_add_u32 of a signed offset."""
    for before, add in pairwise(body):
        if before.opcode == "s_getpc_b64" and add.opcode == "s_add_u32":
            offset = re.search(r"0x\w+|-?\d+$", add.operands)
            if offset:
                yield (add.address + int(offset[0], 0)) % 2**32


def _dump(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise BuildError(f"{command[0]} cannot read a code object: {result.stderr}")
    return result.stdout
