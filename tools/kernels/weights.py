"""Seeded quantized weights for the matrix ops, beside their plain values."""

import torch

from vllm.longtail.kernels.packing import pack

# name: (bits, has zero points)
FORMATS = {
    "int4": (4, False),
    "int4 with zeros": (4, True),
    "int8": (8, False),
    "int8 with zeros": (8, True),
    "fp8": (8, False),
    "fp16": (16, False),
}


class Weights:
    """`shape` is (columns, inner), after the number of experts if there are any."""

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        group_size: int | None = None,
        device: str = "cpu",
        seed: int = 0,
    ) -> None:
        self._random = torch.Generator().manual_seed(seed)
        self._device = device
        bits, has_zeros = FORMATS[name]
        inner = shape[-1]
        self.group_size = group_size or inner
        if name == "fp16":
            self._codes, self._scales, self._zeros = self.normal(*shape), None, None
            self.arguments: tuple[object, ...] = ("fp16", self._codes, None, None, 0)
            return
        groups = (*shape[:-1], -(-inner // self.group_size))
        self._codes = self._integers(shape, bits)
        self._scales = self.normal(*groups) * 2.0 ** (1 - bits)
        self._zeros = self._integers(groups, bits) if has_zeros else None
        self._middle = 2 ** (bits - 1)
        if name == "fp8":
            self._codes[self._codes % 128 == 127] = 0  # NaN
            self._codes, self._middle = self._codes.view(torch.float8_e4m3fn), 0
        packed = pack(self._codes, self._scales, self._zeros, name.split()[0])
        self.arguments = (name.split()[0], packed.weight, packed.scales, packed.zeros, self.group_size)

    def dequantized(self) -> torch.Tensor:
        """In fp32, from the unpacked codes."""
        values = self._codes.float()
        if self._scales is None:
            return values
        group = torch.arange(values.shape[-1], device=values.device) // self.group_size
        zeros = self._middle if self._zeros is None else self._zeros[..., group]
        return (values - zeros) * self._scales[..., group]

    def normal(self, *size: int) -> torch.Tensor:
        return torch.randn(size, generator=self._random).to(self._device, torch.half)

    def _integers(self, size: tuple[int, ...], bits: int) -> torch.Tensor:
        codes = torch.randint(2**bits, size, generator=self._random, dtype=torch.uint8)
        return codes.to(self._device)
