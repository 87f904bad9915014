"""Reads the NVIDIA machine code (SASS) in a library, object or cubin."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tools.base.errors import BuildError

_FUNCTION = re.compile(r"^\s*Function : (\S+)\s*$", re.MULTILINE)
_SECTION = re.compile(r"^\s*code for (sm_\w+)\s*$", re.MULTILINE)
_INSTRUCTION = re.compile(
    r"^\s*/\*([0-9a-f]{4,})\*/\s+(?:(@!?U?P\w+)\s+)?([A-Z][\w.]*)\s*([^;]*);",
    re.MULTILINE,
)
_USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)")
_BRANCH_TARGET = re.compile(r"0x([0-9a-f]+)\s*$")


@dataclass(frozen=True, slots=True)
class Instruction:
    address: int
    predicate: str  # "@P0", or empty
    opcode: str  # with its modifiers: "LDS.U.128"
    operands: str

    @property
    def mnemonic(self) -> str:
        return self.opcode.partition(".")[0]


@dataclass(frozen=True)
class Resources:
    registers: int
    stack_bytes: int
    static_shared_bytes: int
    local_bytes: int


@dataclass(frozen=True)
class Kernel:
    name: str  # mangled
    architecture: str
    instructions: tuple[Instruction, ...]
    resources: Resources

    @property
    def spills(self) -> bool:
        """Whether any value lives in local memory instead of a register."""
        return any(each.mnemonic in ("LDL", "STL") for each in self.instructions)

    def loops(self) -> list[tuple[Instruction, ...]]:
        """The instructions that each backward branch repeats."""
        bodies = []
        for branch in self.instructions:
            target = _BRANCH_TARGET.search(branch.operands)
            if branch.mnemonic != "BRA" or not target:
                continue
            span = range(int(target[1], 16), branch.address)
            body = [each for each in self.instructions if each.address in span]
            # A branch from past the kernel's end only returns from out-of-line code.
            ends = any(each.mnemonic == "EXIT" and not each.predicate for each in body)
            if body and not ends:
                bodies.append((*body, branch))
        return bodies

    def hot_loop(self, mnemonic: str) -> tuple[Instruction, ...]:
        """The tightest loop with the most `mnemonic`s; empty if no loop has one."""

        def count(loop: tuple[Instruction, ...]) -> int:
            return sum(each.mnemonic == mnemonic for each in loop)

        candidates = [loop for loop in self.loops() if count(loop)]
        return max(candidates, key=lambda loop: (count(loop), -len(loop)), default=())


def disassemble(binary: Path, cuobjdump: Path) -> list[Kernel]:
    usage = {
        name: Resources(*map(int, numbers))
        for name, *numbers in _USAGE.findall(_dump(cuobjdump, "-res-usage", binary))
    }
    return [
        Kernel(name, architecture, _instructions(code), usage[name])
        for architecture, section in _titled(
            _SECTION, _dump(cuobjdump, "-sass", binary)
        )
        for name, code in _titled(_FUNCTION, section)
    ]


def _titled(title: re.Pattern[str], text: str) -> list[tuple[str, str]]:
    parts = title.split(text)
    return list(zip(parts[1::2], parts[2::2], strict=True))


def _instructions(code: str) -> tuple[Instruction, ...]:
    return tuple(
        Instruction(int(address, 16), predicate, opcode, operands.strip())
        for address, predicate, opcode, operands in _INSTRUCTION.findall(code)
    )


def _dump(cuobjdump: Path, flag: str, binary: Path) -> str:
    # cuobjdump runs nvdisasm from PATH, and CUDA 13's cannot read sm70.
    result = subprocess.run(
        [cuobjdump, flag, binary],
        capture_output=True,
        text=True,
        env={"PATH": str(cuobjdump.parent)},
        check=False,
    )
    if result.returncode:
        raise BuildError(f"cuobjdump cannot read {binary}: {result.stderr.strip()}")
    return result.stdout
