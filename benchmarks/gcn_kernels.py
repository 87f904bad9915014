"""Models our kernels from their gfx906 code and the 64-lane executor's counters."""

from collections.abc import Sequence
from dataclasses import replace

from benchmarks import gcn_model
from benchmarks.counted_kernels import (
    SECTOR_BYTES,
    CountedKernels,
    Estimate,
    attention_kernel,
)
from benchmarks.shapes import GROUP_SIZE, INT4, Format, Model
from tools.binaries.amdgcn import Kernel
from tools.kernels import build
from tools.kernels.executor import LaunchShape
from tools.kernels.gcn_check import DOT_PRODUCT, read_kernels
from vllm.longtail.kernels.testing.matmul import DenseProduct, ExpertProduct, Weights
from vllm.longtail.kernels.variants import matmul_variants

_COUNTED_COLUMNS = 32


class GcnKernels(CountedKernels):
    def __init__(self, code: Sequence[Kernel] | None = None) -> None:
        super().__init__("gcn")
        code = code or read_kernels(build.build_for_gcn())
        self._code = [kernel for kernel in code if kernel.architecture == "gfx906"]
        self._names = [kernel.name for kernel in self._code]

    def few_row_matmul(
        self, model: Model, format: Format, inner: int, tokens: int
    ) -> Estimate:
        """Counted on a narrow slice of the matrix: the whole has the same ratios."""
        experts = (model.experts,) if model.experts else ()
        shape = *experts, _COUNTED_COLUMNS, inner
        weights = Weights(format.quantization, shape, format.group_size)
        if experts:
            ids = weights.routes(tokens, model.top_k, model.experts)
            self._multiply(ExpertProduct(weights, ids))
            name, matrices = "expert_matmul", len(ids.unique())
        else:
            self._multiply(DenseProduct(weights, tokens))
            is_fp16 = weights.format == "fp16"
            name, matrices = "few_row_matmul" if is_fp16 else "weight_only_matmul", 1
        traffic, launch = self._executor.traffic(name), self._executor.last_shape(name)
        variant = matmul_variants(weights.format)[self._executor.last_variant(name)]
        kernel = self._code[self._matmul_variant(self._names, variant)]

        needed = matrices * _COUNTED_COLUMNS * inner * format.bytes_per_weight
        waves = traffic.busy_blocks * launch.threads // gcn_model.WAVE_SIZE
        iterations = waves * -(-inner // variant.inner)
        # A ragged last iteration may skip some of its dot products, but adds none.
        modelled = iterations * gcn_model.dot_products(kernel.hot_loop(DOT_PRODUCT))
        assert modelled / 2 < traffic.dot_instructions <= modelled, "another kernel ran"
        return replace(
            _estimate(kernel, launch, needed / iterations, traffic.bank_conflicts),
            read_ratio=traffic.loaded_sectors * SECTOR_BYTES / needed,
        )

    def many_row_matmul(self) -> Estimate:
        """One whole tile of the 4-bit variant for a full card."""
        variant = matmul_variants("int4")["int4_rows32"]
        kernel = self._code[self._matmul_variant(self._names, variant)]
        weights = Weights(INT4, (variant.columns, variant.inner), GROUP_SIZE)
        self._multiply(DenseProduct(weights, variant.rows), variant.name)
        flops = 2 * variant.rows * variant.columns * variant.inner
        return self._from_counts(kernel, "weight_only_matmul", flops)

    def _attention(self, name: str, work: float) -> Estimate:
        index = attention_kernel(self._names, name, self._executor.last_variant(name))
        return self._from_counts(self._code[index], name, work)

    def _from_counts(self, kernel: Kernel, name: str, work: float) -> Estimate:
        traffic, launch = self._executor.traffic(name), self._executor.last_shape(name)
        per_iteration = gcn_model.dot_products(kernel.hot_loop(DOT_PRODUCT))
        iterations = traffic.dot_instructions / per_iteration
        return _estimate(kernel, launch, work / iterations, traffic.bank_conflicts)


def _estimate(
    kernel: Kernel, launch: LaunchShape, work_per_iteration: float, bank_conflicts: int
) -> Estimate:
    loop, resources = kernel.hot_loop(DOT_PRODUCT), kernel.resources
    waves = gcn_model.resident_waves(
        resources.vgprs, launch.threads, launch.shared_bytes
    )
    bound = gcn_model.bound_loop(loop, waves)
    return Estimate(
        rate=bound.per_second(work_per_iteration),
        bound=bound,
        spills=bool(resources.scratch_bytes),
        bank_conflicts=bank_conflicts,
        warps=waves,
        prefetch_distance=gcn_model.prefetch_distance(loop),
    )
