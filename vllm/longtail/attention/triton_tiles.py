"""Tiles with which upstream's Triton attention fits our chips' shared memory.

Its own need more than a V100 has for latent attention, and all of the LDS or more at
heads of 512. These were chosen from the compiler's resource usage; they were not timed.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from vllm.longtail.common.device import current_chip
from vllm.triton_utils import HAS_TRITON, triton
from vllm.triton_utils.dispatcher import register_kernels
from vllm.utils.import_utils import resolve_obj_by_qualname

Launch = Mapping[str, Any]

_OPS = "vllm.v1.attention.ops"
_WIDEST_USUAL_HEAD = 256


@cache
def register_tiles() -> None:
    chip = current_chip()
    if not HAS_TRITON or chip is None:
        return
    is_volta = chip.kernel_family == "volta"
    # With no tensor cores both operands are in registers, so more warps share them.
    options = {"num_stages": 1} | ({"num_warps": 8} if is_volta else {})
    _register(
        "triton_unified_attention.kernel_unified_attention",
        options | ({} if chip.triton_uses_matrix_cores else {"TILE_SIZE": 16}),
        lambda launch: launch["HEAD_SIZE"] > _WIDEST_USUAL_HEAD,
    )
    if is_volta:
        _register(
            "triton_decode_attention._fwd_grouped_kernel_stage1",
            options | {"BLOCK_N": 16},
            lambda launch: launch["IS_MLA"],
        )


def _register(name: str, tile: Launch, applies: Callable[[Launch], bool]) -> None:
    class WithTile(triton.runtime.Heuristics):
        # Upstream takes only a callable for a Triton kernel, and warms up no other.
        def __call__(self, *args: object, **kwargs: object) -> object:
            return self.fn(*args, **kwargs)

    def choose(option: str, launch: Launch) -> object:
        return tile[option] if applies(launch) else launch.get(option)

    kernel = resolve_obj_by_qualname(path := f"{_OPS}.{name}")
    values = {option: partial(choose, option) for option in tile}
    register_kernels({path: WithTile(kernel, kernel.arg_names, values)})
