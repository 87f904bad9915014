"""A V100 with the sm70 wheel."""

from tools.extensions.language import SM70
from tools.rehearsal.machine import Card, Machine, Wheel
from tools.rehearsal.wheels import CUDA_13_PACKAGES, read_wheel

V100 = Card(
    name="Tesla V100-SXM2-32GB",
    chip="sm70",
    capability=(7, 0),
    memory_bytes=32 << 30,
    multiprocessors=80,
    shared_memory_bytes=96 << 10,
    warp_size=32,
    triton_target=("cuda", 70),
    missing_float8_types=("f8E4M3FN",),
)


def v100(foreign_packages_installed: bool = True) -> Machine:
    return Machine(V100, sm70_wheel(), foreign_packages_installed)


def sm70_wheel() -> Wheel:
    return read_wheel(
        SM70,
        V100.row.target,
        cuda_version="12.6",
        foreign_packages=("flashinfer", "flashinfer_cubin", "flash_attn"),
        dropped_packages=CUDA_13_PACKAGES,
    )
