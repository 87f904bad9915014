"""Random tensors that are the same on every device."""

import torch


class Seeded:
    """Draws on the CPU from a generator of its own, which leaves torch's alone."""

    def __init__(self, device: str = "cpu", seed: int = 0) -> None:
        self.device = device
        self._generator = torch.Generator().manual_seed(seed)

    def normal(self, *size: int) -> torch.Tensor:
        values = torch.randn(size, generator=self._generator)
        return values.to(self.device, torch.half)

    def codes(self, bits: int, *size: int) -> torch.Tensor:
        codes = torch.randint(
            2**bits, size, generator=self._generator, dtype=torch.uint8
        )
        return codes.to(self.device)

    def routes(self, tokens: int, top_k: int, experts: int) -> torch.Tensor:
        """Each token's chosen experts, all different."""
        scores = torch.rand(tokens, experts, generator=self._generator)
        return scores.topk(top_k).indices.to(self.device, torch.int32)

    def permutation(self, count: int) -> list[int]:
        return torch.randperm(count, generator=self._generator).tolist()
