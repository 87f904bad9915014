"""Seeded calls of the matrix ops, and their results by dequantizing first."""

from dataclasses import dataclass
from typing import Any

import torch

from vllm.longtail.kernels.packing import pack
from vllm.longtail.kernels.routes import Routes
from vllm.longtail.kernels.testing.seeded import Seeded

Tensor = torch.Tensor

# What an output holds before a call.
UNTOUCHED = 7.0
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


@dataclass(frozen=True, kw_only=True)
class Quantization:
    format: str  # as the ops name it
    bits: int
    has_zeros: bool = False
    group_size: int | None = None  # if it allows no other


QUANTIZATIONS = {
    "int4": Quantization(format="int4", bits=4),
    "int4 with zeros": Quantization(format="int4", bits=4, has_zeros=True),
    "int8": Quantization(format="int8", bits=8),
    "int8 with zeros": Quantization(format="int8", bits=8, has_zeros=True),
    "mxfp4": Quantization(format="fp4", bits=4, group_size=32),
    "nvfp4": Quantization(format="fp4", bits=4, group_size=16),
    "fp8": Quantization(format="fp8", bits=8),
    "fp16": Quantization(format="fp16", bits=16),
}


class Weights(Seeded):
    """`shape` is (columns, inner), after the number of experts if there are any.

    The largest weights are a few times `magnitude`.
    """

    def __init__(
        self,
        quantization: str,
        shape: tuple[int, ...],
        group_size: int | None = None,
        device: str = "cpu",
        seed: int = 0,
        magnitude: float = 1,
    ) -> None:
        super().__init__(device, seed)
        kind = QUANTIZATIONS[quantization]
        self.format, self.shape = kind.format, shape
        self.group_size = kind.group_size or group_size or shape[-1]
        # The weight, scales and zeros, as the ops take them.
        self.tensors: tuple[Any, Any, Any]
        self._scales = self._zeros = self._global_scales = None
        if kind.format == "fp16":
            self._codes = self.normal(*shape) * magnitude
            self.tensors = self._codes, None, None
            return
        groups = (*shape[:-1], -(-shape[-1] // self.group_size))
        self._codes = self.codes(kind.bits, *shape)
        scales = self.normal(*groups)
        if quantization == "nvfp4":
            # Writers bring the largest scale to E4M3's. Fused parts differ in the rest.
            scales = (scales.float().abs() * 100).clamp(max=448)
            self._scales = scales.to(torch.float8_e4m3fn).float()
            spread = 1 + self.normal(*shape[:-1]).float().abs()
            self._global_scales = spread * (magnitude / 1000)
        elif quantization == "mxfp4":
            self._scales = (scales.float().abs() * magnitude / 6).log2().round().exp2()
        else:
            self._scales = (scales * 2.0 ** (1 - kind.bits)).float() * magnitude
        if kind.has_zeros:
            self._zeros = self.codes(kind.bits, *groups)
        self._middle = 2 ** (kind.bits - 1) if kind.format.startswith("int") else 0
        if kind.format == "fp8":
            self._codes[self._codes % 128 == 127] = 0  # NaN
            self._codes = self._codes.view(torch.float8_e4m3fn)
        packed = pack(
            self._codes, self._scales, self._zeros, kind.format, self._global_scales
        )
        self.tensors = packed.weight, packed.scales, packed.zeros

    @property
    def arguments(self) -> tuple[str, Any, Any, Any, int]:
        return self.format, *self.tensors, self.group_size

    def dequantized(self) -> Tensor:
        """In fp32, from the unpacked codes."""
        values = self._codes.float()
        if self._scales is None:
            return values
        if self.format == "fp4":
            values = values.new_tensor(_E2M1)[self._codes.long()]
        group = torch.arange(values.shape[-1], device=values.device) // self.group_size
        zeros = self._middle if self._zeros is None else self._zeros[..., group]
        values = (values - zeros) * self._scales[..., group]
        if self._global_scales is not None:
            values *= self._global_scales[..., None]
        return values


class DenseProduct:
    """One call of `weight_only_matmul`."""

    op = "weight_only_matmul"

    def __init__(
        self,
        weights: Weights,
        rows: int,
        with_bias: bool = False,
        dtype: torch.dtype = torch.half,
    ) -> None:
        *experts, columns, inner = weights.shape
        self.weights = weights
        # NaN lies just past each row, where a ragged last step must not look.
        wide = weights.normal(rows, inner + 8).to(dtype)
        wide[:, inner:] = torch.nan
        self.input = wide[:, :inner]
        self.bias = weights.normal(*experts, columns).to(dtype) if with_bias else None
        self.output_shape = rows, columns

    def arguments(self, output: Tensor) -> tuple[Any, ...]:
        return output, self.input, *self.weights.arguments, self.bias

    def new_output(self) -> Tensor:
        return self.input.new_full(self.output_shape, UNTOUCHED)

    def run(self, output: Tensor, **options: str | None) -> Tensor:
        getattr(torch.ops.longtail, self.op)(*self.arguments(output), **options)
        return output

    def reference(self, dtype: torch.dtype) -> Tensor:
        """With the weights and the result in `dtype`, and sums in at least fp32."""
        sums = torch.promote_types(dtype, torch.float32)
        values = self.weights.dequantized().to(dtype).to(sums)
        return self._multiply(self.input.to(sums), values).to(dtype)

    def _multiply(self, rows: Tensor, values: Tensor) -> Tensor:
        return rows @ values.T + (0 if self.bias is None else self.bias)


class FewRowProduct(DenseProduct):
    """One call of `few_row_matmul`, which takes fp16 weights."""

    op = "few_row_matmul"

    def arguments(self, output: Tensor) -> tuple[Any, ...]:
        return output, self.input, self.weights.tensors[0], self.bias


class ExpertProduct(DenseProduct):
    """One call of `expert_matmul`. `expert_ids` is [tokens, top k]."""

    op = "expert_matmul"

    def __init__(
        self,
        weights: Weights,
        expert_ids: Tensor,
        input_per_route: bool = False,
        with_bias: bool = False,
        with_route_weights: bool = False,
        dtype: torch.dtype = torch.half,
    ) -> None:
        routes = expert_ids.numel()
        rows = routes if input_per_route else len(expert_ids)
        super().__init__(weights, rows, with_bias, dtype)
        self.expert_ids = expert_ids.to(weights.device, torch.int32)
        self.route_weights = None
        if with_route_weights:
            self.route_weights = weights.normal(*expert_ids.shape).float()
        self.output_shape = routes, weights.shape[1]

    def arguments(self, output: Tensor) -> tuple[Any, ...]:
        routing = self.expert_ids, self.route_weights
        return output, self.input, *self.weights.arguments, *routing, self.bias

    def run(self, output: Tensor, **options: str | None) -> Tensor:
        routes = Routes(self.expert_ids, self.weights.shape[0])
        torch.ops.longtail.expert_matmul(
            *self.arguments(output), routes.sorted, **options
        )
        return output

    def _multiply(self, rows: Tensor, values: Tensor) -> Tensor:
        rows = rows.repeat_interleave(self.expert_ids.numel() // len(rows), dim=0)
        result = rows.new_zeros(self.output_shape)
        for expert, matrix in enumerate(values):
            routes = self.expert_ids.flatten() == expert
            result[routes] = rows[routes] @ matrix.T
            if self.bias is not None:
                result[routes] += self.bias[expert]
            if self.route_weights is not None:
                result[routes] *= self.route_weights.view(-1, 1)[routes]
        return result
