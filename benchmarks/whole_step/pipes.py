"""What the hot loop of each of our kernels costs, from its sm70 SASS."""

from benchmarks.counted_kernels import CountedKernels, attention_kernel
from benchmarks.sass_model import bound_loop
from benchmarks.whole_step.bounds import CyclesPerMma
from benchmarks.whole_step.launches import Launch, Part, Source
from tools.binaries.sass import Kernel, disassemble
from tools.kernels import build
from tools.sm70.toolkit import find_toolkit
from vllm.longtail import kernels
from vllm.longtail.kernels.variants import matmul_variants

_HMMA_STEPS_PER_MMA = 4


class Pipes:
    def __init__(self) -> None:
        kernels.load("volta")
        self._sass = disassemble(build.build_for_sm70(), find_toolkit().cuobjdump)
        self._known: dict[str, CyclesPerMma] = {}

    def of(self, launch: Launch) -> CyclesPerMma:
        """Empty for a kernel that is not ours, or has no products."""
        if launch.source is not Source.OURS or not launch.flops:
            return {}
        if launch.name not in self._known:
            kernel = self._kernel(launch)
            loop = kernel.hot_loop("HMMA") or kernel.instructions
            mmas = sum(each.mnemonic == "HMMA" for each in loop) / _HMMA_STEPS_PER_MMA
            pipes = bound_loop(loop).cycles_of_pipe.items()
            self._known[launch.name] = {pipe: cycles / mmas for pipe, cycles in pipes}
        return self._known[launch.name]

    def _kernel(self, launch: Launch) -> Kernel:
        names = [kernel.name for kernel in self._sass]
        name, _, variant = launch.name.partition(":")
        if launch.part is Part.ATTENTION:
            return self._sass[attention_kernel(names, name, variant)]
        if launch.part is not Part.GATED_DELTA:
            tiling = matmul_variants(variant.partition("_")[0])[variant]
            return self._sass[CountedKernels._matmul_variant(names, tiling)]
        traits = f"Li{variant.rpartition('values')[2]}E" if variant else ""
        [kernel] = (k for k in self._sass if name in k.name and traits in k.name)
        return kernel
