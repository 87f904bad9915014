"""The experts that a layer's tokens chose, sorted once for both of its products."""

from dataclasses import dataclass
from functools import cached_property

import torch


@dataclass(frozen=True)
class Routes:
    """`expert_ids` is [tokens, top k], of int32."""

    expert_ids: torch.Tensor
    experts: int

    @cached_property
    def sorted(self) -> torch.Tensor | None:
        """For `expert_matmul`. Sorted on first use, since a twin has no need of it."""
        if len(self.expert_ids) == 1:
            return None  # no expert has two routes
        ops = torch.ops.longtail
        size = ops.sorted_routes_size(self.expert_ids.numel(), self.experts)
        sorted_routes = self.expert_ids.new_empty(size)
        ops.sort_routes(sorted_routes, self.expert_ids, self.experts)
        return sorted_routes
