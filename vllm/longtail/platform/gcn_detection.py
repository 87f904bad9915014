"""Find the card of a HIP wheel, without starting HIP where that can be avoided."""

from functools import cache

import torch

from vllm.longtail.hardware.table import Chip


def sees_a_card(chip: Chip) -> bool:
    """False also beside a torch without HIP. The doctor explains both."""
    return bool(torch.version.hip) and (
        amdsmi_lists_only(chip) or torch.cuda.is_available()
    )


@cache
def amdsmi_lists_only(chip: Chip) -> bool:
    """Whether amdsmi can be believed. Upstream prefers it, since it does not start HIP
    and so leaves a process free to fork. But Hygon's images may lack it, some releases
    call gfx906 `gfx9006`, and upstream takes its first card to stand for all."""
    try:
        import amdsmi

        amdsmi.amdsmi_init()
        try:
            targets = {
                amdsmi.amdsmi_get_gpu_asic_info(handle)["target_graphics_version"]
                for handle in amdsmi.amdsmi_get_processor_handles()
            }
        finally:
            amdsmi.amdsmi_shut_down()
    except Exception:  # a mismatched library fails in any way
        return False
    return targets == {chip.name}
