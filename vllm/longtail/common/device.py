"""Which row of the hardware table this process runs on."""

from vllm.longtail.hardware.table import CHIPS, Chip, installed_target


def current_chip() -> Chip | None:
    """None on the CPU, and on a card that has no row."""
    from vllm.platforms import current_platform

    if current_platform.is_cuda():
        capability = current_platform.get_device_capability()
        return CHIPS.get(f"sm{capability.to_int()}") if capability else None
    return hip_wheel_chip()


def hip_wheel_chip() -> Chip | None:
    """A HIP wheel is for one chip, and its platform refuses a card with another."""
    target = installed_target()
    return target.chips[0] if target and target.toolkit.is_hip else None


def chip_kernel_family() -> str | None:
    """Which of our kernels run on this card, if any."""
    chip = current_chip()
    return chip.kernel_family if chip else None


def wheel_kernel_families() -> tuple[str, ...]:
    """Which of our kernels the wheel holds. The cpu wheel has all."""
    target = installed_target()
    return target.toolkit.kernel_families if target else ()
