"""Models our kernels from their sm70 SASS and the host executor's counters."""

from dataclasses import replace

import torch

from benchmarks.counted_kernels import (
    SECTOR_BYTES,
    CountedKernels,
    Estimate,
    attention_kernel,
)
from benchmarks.gated_delta_ceilings import OurKernels
from benchmarks.sass_model import bound_loop, prefetch_distance, resident_warps
from benchmarks.shapes import AWQ, FEW_ROWS, GROUP_SIZE, Format, Model
from tools.binaries.sass import Kernel, disassemble
from tools.kernels import build
from tools.kernels.executor import LaunchShape, Traffic
from tools.sm70.toolkit import find_toolkit
from vllm.longtail.kernels.testing.matmul import DenseProduct, Weights
from vllm.longtail.kernels.variants import Variant, matmul_variants

_HMMA_STEPS_PER_MMA = 4
_WARP_SIZE = 32
_COUNTED_COLUMNS = 64


class VoltaKernels(CountedKernels):
    def __init__(self) -> None:
        super().__init__("volta")
        self._sass = disassemble(build.build_for_sm70(), find_toolkit().cuobjdump)
        self._names = [kernel.name for kernel in self._sass]
        self._counted: dict[tuple[Format, Variant, int, int], Traffic] = {}

    def gated_delta(self) -> OurKernels:
        return OurKernels(self._sass)

    def matmul(
        self, model: Model, columns: int, inner: int, rows: int, format: Format = AWQ
    ) -> Estimate:
        """`rows` counts those that meet one matrix."""
        variant, launch = self._launch_at_full_size(format, model, columns, inner, rows)
        kernel = self._sass[self._matmul_variant(self._names, variant)]
        blocks = -(-rows // variant.rows) * launch.grid[1]
        warps = blocks * launch.threads // _WARP_SIZE
        iterations = warps * -(-inner // variant.inner)
        if rows > max(FEW_ROWS):
            traffic = self._count(format, variant, variant.rows, GROUP_SIZE)
            flops = 2 * rows * columns * inner
            return _estimate(kernel, launch, flops / iterations, traffic.bank_conflicts)

        traffic = self._count(format, variant, rows, inner)
        work = columns * inner * format.bytes_per_weight / iterations
        read = traffic.loaded_sectors * SECTOR_BYTES
        return replace(
            _estimate(kernel, launch, work, traffic.bank_conflicts),
            read_ratio=read / (_COUNTED_COLUMNS * inner * format.bytes_per_weight),
        )

    def _count(
        self, format: Format, variant: Variant, rows: int, inner: int
    ) -> Traffic:
        """The traffic to a narrow slice of a matrix: the whole has the same ratios."""
        if (key := (format, variant, rows, inner)) not in self._counted:
            shape = _COUNTED_COLUMNS, inner
            weights = Weights(format.quantization, shape, format.group_size)
            self._multiply(DenseProduct(weights, rows), variant.name)
            self._counted[key] = self._executor.traffic("weight_only_matmul")
        return self._counted[key]

    def _attention(self, name: str, work: float) -> Estimate:
        index = attention_kernel(self._names, name, self._executor.last_variant(name))
        kernel, traffic = self._sass[index], self._executor.traffic(name)
        steps = sum(each.mnemonic == "HMMA" for each in kernel.hot_loop("HMMA"))
        iterations = traffic.mma_instructions * _HMMA_STEPS_PER_MMA / steps
        launch = self._executor.last_shape(name)
        return _estimate(kernel, launch, work / iterations, traffic.bank_conflicts)

    def _launch_at_full_size(
        self, format: Format, model: Model, columns: int, inner: int, rows: int
    ) -> tuple[Variant, LaunchShape]:
        """It is recorded and not run, so the tensors need no values."""
        experts = (model.experts,) if model.experts else ()
        panel = Weights(format.quantization, (32, inner), format.group_size)
        weight, scales = (
            each.new_empty(*experts, columns // 32, *each.shape[1:])
            for each in panel.tensors[:2]
        )
        op, routes, routing = "weight_only_matmul", rows, []
        if experts:
            # Few rows: that many tokens. Many: that many for every expert.
            if rows > max(FEW_ROWS):
                rows = rows * model.experts // model.top_k
            routing = [torch.empty(rows, model.top_k, dtype=torch.int32)]
            op, routes = "expert_matmul", rows * model.top_k
        x = torch.empty(rows, inner, dtype=torch.half)
        output = x.new_empty(routes, columns)
        weights = panel.format, weight, scales, None, panel.group_size
        with self._executor.recording():
            getattr(torch.ops.longtail, op)(output, x, *weights, *routing)
        variant = matmul_variants(panel.format)[self._executor.last_variant(op)]
        return variant, self._executor.last_shape(op)


def _estimate(
    kernel: Kernel, launch: LaunchShape, work_per_iteration: float, bank_conflicts: int
) -> Estimate:
    loop = kernel.hot_loop("HMMA")
    bound = bound_loop(loop)
    registers, warps = kernel.resources.registers, launch.threads // _WARP_SIZE
    return Estimate(
        rate=bound.per_second(work_per_iteration),
        bound=bound,
        spills=kernel.spills,
        bank_conflicts=bank_conflicts,
        warps=resident_warps(registers, warps, launch.shared_bytes),
        prefetch_distance=prefetch_distance(loop),
    )
