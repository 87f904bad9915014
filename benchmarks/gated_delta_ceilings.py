"""Modelled V100 ceilings of a gated-delta layer's prefill, ours and Triton's alike.

Each launch is charged the instructions of its busiest multiprocessor, so a card that
the recurrence cannot fill counts against the ceiling.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import shapes
from benchmarks.ceiling_rows import Minimums, Row
from benchmarks.counted_kernels import Estimate
from benchmarks.sass_model import (
    MULTIPROCESSORS,
    SUB_CORE_CYCLES_PER_SECOND,
    LoopBound,
    bound_loop,
    prefetch_distance,
    resident_warps,
)
from benchmarks.upstream_kernels import UpstreamEstimate
from tools.base.errors import BuildError
from tools.binaries.sass import Instruction, Kernel, disassemble
from tools.kernels.executor import Executor
from tools.rehearsal.mocked_machine import MockedMachine
from tools.sm70.toolkit import find_toolkit
from vllm.longtail.kernels.gated_delta import HEAD_SIZE, Shape, built_in
from vllm.longtail.kernels.testing.gated_delta import DeltaBatch, DeltaShape

CHUNK_TOKENS = 32
_TIMES_TRITON = 4
_SUB_CORES = 4
_CYCLES_PER_SECOND = SUB_CORE_CYCLES_PER_SECOND / (MULTIPROCESSORS * _SUB_CORES)
_WARP_SIZE = 32
# Idle multiprocessors are in the ceiling already.
_MINIMUMS = Minimums(warps=8, busy_blocks=0, prefetch_distance=0.4)


@dataclass(frozen=True)
class Launch:
    blocks: int
    warps: int  # in a block
    cycles_of_pipe: Counter[str]  # of one warp

    @property
    def bound(self) -> LoopBound:
        """Of the busiest multiprocessor, whose sub-cores have one shared memory."""
        warps = math.ceil(self.blocks / MULTIPROCESSORS) * self.warps
        turns = math.ceil(warps / _SUB_CORES)
        return LoopBound(
            {
                pipe: cycles * warps // _SUB_CORES
                if pipe == "shared"
                else cycles * turns
                for pipe, cycles in self.cycles_of_pipe.items()
            }
        )

    @property
    def seconds(self) -> float:
        return max(self.bound.cycles_of_pipe.values()) / _CYCLES_PER_SECOND


def _cycles(
    kernel: Kernel, loops: Sequence[Sequence[Instruction]], trips: int
) -> Counter[str]:
    """Every instruction once, and those of `loops` that many times."""
    cycles = Counter(bound_loop(kernel.instructions).cycles_of_pipe)
    for loop in loops:
        for pipe, each in bound_loop(loop).cycles_of_pipe.items():
            cycles[pipe] += (trips - 1) * each
    return cycles


class OurKernels:
    """Needs the host executor's library loaded, and the SASS of the sm70 one."""

    def __init__(self, sass: Sequence[Kernel]) -> None:
        self._sass, self._executor = sass, Executor()

    def launches(self, model: shapes.Hybrid, tokens: int) -> tuple[Launch, Launch]:
        """For one sequence. Warps that leave the first early are charged in full."""
        self._record(model)
        chunks = math.ceil(tokens / CHUNK_TOKENS)
        prepare, scan = (
            self._executor.last_shape(f"gated_delta_{name}")
            for name in ("prepare", "scan")
        )
        kernel = self._scan()
        return (
            Launch(
                chunks * math.prod(prepare.grid[1:]),
                prepare.threads // _WARP_SIZE,
                _cycles(self._kernel("gated_delta_prepare"), [], 1),
            ),
            Launch(
                math.prod(scan.grid),
                scan.threads // _WARP_SIZE,
                _cycles(kernel, [kernel.hot_loop("HMMA")], chunks),
            ),
        )

    def estimate(self, model: shapes.Hybrid, tokens: int) -> Estimate:
        prepare, scan = self.launches(model, tokens)
        kernel, variant = self._scan(), self._executor.last_variant("gated_delta_scan")
        shared_bytes = self._executor.last_shape("gated_delta_scan").shared_bytes
        return Estimate(
            rate=_flops(model, tokens) / (prepare.seconds + scan.seconds),
            bound=scan.bound,
            spills=kernel.spills or self._kernel("gated_delta_prepare").spills,
            bank_conflicts=self._count_conflicts(variant),
            warps=resident_warps(kernel.resources.registers, scan.warps, shared_bytes),
            prefetch_distance=prefetch_distance(kernel.hot_loop("HMMA")),
            busy_blocks=scan.blocks,
        )

    def _record(self, model: shapes.Hybrid) -> None:
        """The variant and the scan's grid do not depend on the count of tokens."""
        heads = model.delta_key_heads, model.delta_value_heads
        batch = DeltaBatch(DeltaShape((1,), *heads, has_initial_state=False))
        self._executor.reset()
        variant = built_in(Shape(*heads), 1, MULTIPROCESSORS)
        with self._executor.recording():
            batch.run(batch.new_result(), variant=variant)

    def _count_conflicts(self, variant: str) -> int:
        batch = DeltaBatch(DeltaShape((CHUNK_TOKENS,), value_heads=1))
        self._executor.reset(count_traffic=True)
        batch.run(batch.new_result(), variant=variant)
        conflicts = sum(
            self._executor.traffic(f"gated_delta_{name}").bank_conflicts
            for name in ("prepare", "scan")
        )
        self._executor.reset()
        return conflicts

    def _scan(self) -> Kernel:
        """That of the last launch."""
        values = self._executor.last_variant("gated_delta_scan").rpartition("values")[2]
        return self._kernel(f"gated_delta_scanINS1_6TraitsILi{values}E")

    def _kernel(self, name: str) -> Kernel:
        [kernel] = (each for each in self._sass if name in each.name)
        return kernel


def compile_triton() -> None:
    """On a mocked card, with the 27B's heads. Other counts change only strides."""
    from tools.rehearsal.mock import interpreter
    from vllm.longtail.gated_delta.twin import triton_prefill

    heads = shapes.QWEN_27B.delta_key_heads, shapes.QWEN_27B.delta_value_heads
    batch = DeltaBatch(DeltaShape((64,), *heads), "cuda")
    with interpreter.paused():
        triton_prefill(*batch.arguments)()


class TritonKernels:
    """Upstream's six kernels, with the tiles that we give them on Volta."""

    def __init__(self, v100: MockedMachine) -> None:
        record = v100.run(compile_triton)
        if record.error:
            raise BuildError(f"upstream's gated delta did not run:\n{record.error}")
        self._compiled = []
        for event in record.events["triton"]:
            stem = Path(event["folder"], event["name"])
            [kernel] = disassemble(stem.with_suffix(".cubin"), find_toolkit().cuobjdump)
            warps = json.loads(stem.with_suffix(".json").read_text())["num_warps"]
            self._compiled.append((kernel, warps, event["constants"]))

    def launches(self, model: shapes.Hybrid, tokens: int) -> Iterator[Launch]:
        for kernel, warps, constants in self._compiled:
            chunks = math.ceil(tokens / constants["BT"])
            key_tiles, value_tiles = (
                HEAD_SIZE // constants.get(tile, HEAD_SIZE) for tile in ("BK", "BV")
            )
            # Blocks for each head, and the trips of each loop. The solve's short loops
            # are charged once, in Triton's favour.
            blocks, trips = {
                "chunk_local_cumsum_scalar_kernel": (chunks, 1),
                "chunk_scaled_dot_kkt_fwd_kernel": (chunks, key_tiles),
                "merge_16x16_to_64x64_inverse_kernel": (chunks, 1),
                "recompute_w_u_fwd_kernel": (chunks, min(key_tiles, value_tiles)),
                "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": (value_tiles, chunks),
                "chunk_fwd_kernel_o": (chunks * value_tiles, key_tiles),
            }[kernel.name]
            cycles = _cycles(kernel, kernel.loops(), trips)
            yield Launch(blocks * model.delta_value_heads, warps, cycles)

    def estimate(self, model: shapes.Hybrid, tokens: int) -> UpstreamEstimate:
        launches = list(self.launches(model, tokens))
        return UpstreamEstimate(
            _flops(model, tokens) / sum(launch.seconds for launch in launches),
            max(launches, key=lambda launch: launch.seconds).bound.limiting_pipe,
            any(kernel.spills for kernel, *_ in self._compiled),
        )


def _flops(model: shapes.Hybrid, tokens: int) -> int:
    return DeltaShape((tokens,), value_heads=model.delta_value_heads).flops


def rows(ours: OurKernels, v100: MockedMachine) -> Iterator[Row]:
    triton = TritonKernels(v100)
    for model in shapes.RANKS:
        upstream = triton.estimate(model, shapes.AGENT_PREFILL_TOKENS)
        yield Row(
            "Gated-delta prefill",
            "gated delta",
            model.name,
            "TFLOP/s",
            math.ceil(_TIMES_TRITON * upstream.rate / 1e12),
            ours.estimate(model, shapes.AGENT_PREFILL_TOKENS),
            upstream,
            _MINIMUMS,
        )
