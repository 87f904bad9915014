"""Every matrix product of ours goes through here, to the variant chosen for the card.

A format's variants are the library's tilings and two twins: FORMAT_torch, and for
quantized dense layers FORMAT_dequantize. Those for bf16 activations end in _bf16.
"""

from functools import cache
from typing import NamedTuple

import torch

from vllm.longtail.hardware.table import CHIPS
from vllm.longtail.kernels import choices, twins
from vllm.longtail.kernels.routes import Routes
from vllm.longtail.kernels.variants import matmul_variants, uses_matrix_cores

Tensor = torch.Tensor
# The format, weight, scales, zeros and group size.
Arguments = tuple[str, Tensor, Tensor | None, Tensor | None, int]

MOST_FEW_ROWS = 16
_FEW_ROWS = "fp16_few_rows"
# The built-in rule, for shapes that were not timed. Past this many rows, upstream too
# leaves fp16 weights to the library of a chip with matrix cores.
_MOST_FEW_ROWS_BESIDE_MATRIX_CORES = 5
# From these, writing a matrix out costs less than the library is reported to gain:
# where only the library reaches the matrix cores, and where our kernel does too.
_ROWS_FOR_MATRIX_CORES, _ROWS_FOR_LONG_PROMPTS = 256, 1024

_tilings = cache(matmul_variants)


class Shape(NamedTuple):
    """All that a choice depends on, but for the number of tokens."""

    format: str
    columns: int
    inner: int
    group_size: int = 0
    has_zeros: bool = False
    experts: int = 0  # none in a dense layer
    top_k: int = 0
    dtype: torch.dtype = torch.half  # of the activations

    def __str__(self) -> str:
        text = f"{self.format} {self.columns} x {self.inner}"
        if self.format != "fp16":
            text += f", group {self.group_size}" + ", zeros" * self.has_zeros
        text += ", bf16" * (self.dtype == torch.bfloat16)
        return text + f", {self.top_k} of {self.experts} experts" * bool(self.experts)


class Matrix(NamedTuple):
    """A layer's weights, or those of its experts."""

    columns: int
    inner: int
    format: str
    weight: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    group_size: int
    top_k: int = 0  # none in a dense layer
    has_input_per_route: bool = False
    dtype: torch.dtype = torch.half  # of the activations that reach the kernels

    @property
    def arguments(self) -> Arguments:
        """As the ops take them."""
        return self.format, self.weight, self.scales, self.zeros, self.group_size

    @property
    def shape(self) -> Shape:
        groups = self.group_size, self.zeros is not None
        routing = (len(self.weight), self.top_k) if self.top_k else (0, 0)
        sizes = self.columns, self.inner
        return Shape(self.format, *sizes, *groups, *routing, self.dtype)


def torch_twin(format: str, dtype: torch.dtype = torch.half) -> str:
    return f"{format}_torch" + "_bf16" * (dtype == torch.bfloat16)


def dequantizing_twin(format: str, dtype: torch.dtype = torch.half) -> str:
    return f"{format}_dequantize" + "_bf16" * (dtype == torch.bfloat16)


def is_few_row(variant: str) -> bool:
    return variant.startswith(_FEW_ROWS)


def twin_names(
    format: str, for_experts: bool, dtype: torch.dtype = torch.half
) -> list[str]:
    """The faster first."""
    has_both = format != "fp16" and not for_experts
    return [dequantizing_twin(format, dtype)] * has_both + [torch_twin(format, dtype)]


def checked_name(variant: str, for_experts: bool) -> str:
    """A variant is checked once in a dense layer, and once with routes."""
    return f"experts_{variant}" if for_experts else variant


def has_passed(variant: str, for_experts: bool) -> bool:
    # Experts run the same machine code as dense layers do.
    names = variant, checked_name(variant, for_experts)
    return not any(map(choices.has_failed, names))


def takes(dtype: torch.dtype, format: str, for_experts: bool) -> bool:
    """Whether activations go to the kernels as they are. Others must be made fp16."""
    return dtype == torch.half or any(
        has_passed(variant, for_experts) for variant in _tilings(format, dtype)
    )


def failure(format: str, for_experts: bool, twins_may_serve: bool) -> str | None:
    """What went wrong, if every variant that may serve has failed its check."""
    variants = [*_tilings(format), *twin_names(format, for_experts) * twins_may_serve]
    if any(has_passed(variant, for_experts) for variant in variants):
        return None
    return choices.failure(variants[0], checked_name(variants[0], for_experts))


def candidates(shape: Shape) -> list[str]:
    """The variants that take this shape, and have not failed."""
    for_experts = bool(shape.experts)
    tilings = list(_tilings(shape.format, shape.dtype))
    if shape.format == "fp16" and not for_experts:
        # Only these take any number of columns.
        tilings = list(filter(is_few_row, tilings))
    variants = [*tilings, *twin_names(shape.format, for_experts, shape.dtype)]
    return [variant for variant in variants if has_passed(variant, for_experts)]


def built_in(shape: Shape, tokens: int, peer: Tensor) -> str:
    """The choice without timings, on `peer`'s device."""
    for_experts = bool(shape.experts)
    sizes = shape.columns, shape.inner, shape.experts, shape.top_k
    default = torch.ops.longtail.default_matmul_variant(
        peer, shape.format, tokens, *sizes, shape.dtype == torch.bfloat16
    )
    if not has_passed(default, for_experts):
        default = _nearest(shape, default)
    enough = _rows_for_library(shape.format, peer.device, uses_matrix_cores(default))
    if not for_experts and tokens >= enough:
        twin = twin_names(shape.format, for_experts, shape.dtype)[0]
        if has_passed(twin, for_experts):
            return twin
    return default


def choose(shape: Shape, tokens: int, peer: Tensor) -> str:
    timed = choices.timed(shape, tokens)
    if timed and has_passed(timed, bool(shape.experts)):
        return timed
    return built_in(shape, tokens, peer)


@cache
def _rows_for_library(
    format: str, device: torch.device, is_on_matrix_cores: bool
) -> float:
    chip = None
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        name = card.gcnArchName if torch.version.hip else f"sm{card.major}{card.minor}"
        chip = CHIPS.get(name.partition(":")[0])
    if not (chip and chip.has_matrix_cores):
        return MOST_FEW_ROWS + 1 if format == "fp16" else torch.inf
    if format == "fp16":
        return _MOST_FEW_ROWS_BESIDE_MATRIX_CORES + 1
    has_dot_products = torch.version.hip and not is_on_matrix_cores
    return _ROWS_FOR_MATRIX_CORES if has_dot_products else _ROWS_FOR_LONG_PROMPTS


def _nearest(shape: Shape, failed: str) -> str:
    """The tiling that is most like one that failed, or else a twin."""
    tilings, left = _tilings(shape.format, shape.dtype), candidates(shape)
    if not left:
        reason = choices.failure(failed, checked_name(failed, bool(shape.experts)))
        raise RuntimeError(f"No kernel is left for {shape}: {reason}.")

    def distance(variant: str) -> float:
        if variant not in tilings:
            return torch.inf
        ratio = tilings[variant].rows / tilings[failed].rows
        widths = tilings[variant].columns, tilings[failed].columns
        # A smaller tile reads the weights again, and a larger one only idles.
        return (ratio if ratio >= 1 else 1 / ratio**2) * max(widths) / min(widths)

    return min(left, key=distance)


def linear(
    output: Tensor,
    input: Tensor,
    format: str,
    weight: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    group_size: int,
    bias: Tensor | None = None,
    variant: str | None = None,
) -> None:
    """As `weight_only_matmul`, with the twins among its variants."""
    if variant is None:
        sizes = output.size(1), input.size(1)
        shape = Shape(format, *sizes, group_size, zeros is not None, dtype=input.dtype)
        variant = choose(shape, len(input), input)
    arguments = output, input, format, weight, scales, zeros, group_size, bias
    if variant not in _tilings(format, input.dtype):
        with_our_kernel = variant == dequantizing_twin(format, input.dtype)
        twins.linear(*arguments, with_our_kernel=with_our_kernel)
    elif is_few_row(variant) and len(input) <= MOST_FEW_ROWS:
        torch.ops.longtail.few_row_matmul(output, input, weight, bias, variant=variant)
    else:
        torch.ops.longtail.weight_only_matmul(*arguments, variant=variant)


def experts(
    output: Tensor,
    input: Tensor,
    format: str,
    weight: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    group_size: int,
    routes: Routes | Tensor,
    route_weights: Tensor | None = None,
    bias: Tensor | None = None,
    variant: str | None = None,
) -> None:
    """As `expert_matmul`, with the twin among its variants.

    Products that are given one `Routes` share its sort. Plain ids are sorted here.
    """
    if isinstance(routes, Tensor):
        routes = Routes(routes, len(weight))
    if variant is None:
        tokens, top_k = routes.expert_ids.shape
        sizes = output.size(1), input.size(1), group_size
        shape = Shape(
            format, *sizes, zeros is not None, len(weight), top_k, input.dtype
        )
        variant = choose(shape, tokens, input)
    arguments = output, input, format, weight, scales, zeros, group_size
    routing = routes.expert_ids, route_weights, bias
    if variant in _tilings(format, input.dtype):
        torch.ops.longtail.expert_matmul(
            *arguments, *routing, routes.sorted, variant=variant
        )
    else:
        twins.experts(*arguments, *routing)
