"""auto-round's own checkpoints, whose integers are packed as GPTQ's or AWQ's."""

import functools
import re
from typing import Any

from vllm.longtail.quant import formats
from vllm.longtail.quant.backends import refusal
from vllm.longtail.quant.configs.base import (
    OTHER,
    ExpertSchemes,
    Schemes,
    WeightOnlyConfig,
    group_size,
    schemes_by_projection,
)
from vllm.longtail.quant.configs.stored_matrices import ReadsHeaders
from vllm.longtail.quant.formats import Scheme
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.inc import INCConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

_GPTQ, _AWQ = "auto_round:auto_gptq", "auto_round:auto_awq"
_OF_A_PATTERN = re.compile(r"[*+?^$()\[\]{}|\\]")
_DEFAULTS = {"data_type": "int", "sym": True, "act_bits": 16}


class WeightOnlyAutoRoundConfig(WeightOnlyConfig, ReadsHeaders, INCConfig):
    stated: dict[str, Any]
    layout: formats.Format
    by_name: dict[str, dict[str, Any]]
    by_pattern: dict[str, dict[str, Any]]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "WeightOnlyAutoRoundConfig":
        layout, upstreams = _layout(config), {}
        if config.get("data_type", "int") == "int":
            # Upstream knows only these two of the writer's names for a packing.
            packing = _AWQ if layout is formats.AWQ else _GPTQ
            upstreams = {"packing_format": packing, "backend": "auto"}
        self = super().from_config(config | upstreams)
        self.stated, self.layout = _DEFAULTS | _without_nulls(config), layout
        entries = config.get("extra_config") or {}
        self.by_name = {name: _without_nulls(each) for name, each in entries.items()}
        self.by_pattern = {
            name: each
            for name, each in self.by_name.items()
            if _OF_A_PATTERN.search(name)
        }
        return self

    def beyond_upstream(self) -> str | None:
        is_int = self.stated["data_type"] == "int"
        is_own = is_int and self.layout is formats.GPTQ_V2
        return "in auto-round's own packing" if is_own else None

    def method_for_other(self, layer: Any, name: str) -> None:
        return None

    def linear_schemes(self, layer: Any, name: str) -> Schemes:
        if name in self.stored:
            return super().linear_schemes(layer, name)
        return self.schemes_by_part(layer, name)

    def expert_schemes(self, layer: RoutedExperts, name: str) -> ExpertSchemes:
        if self._own_fields(name).get("bits", 0) >= 16:
            return None
        return schemes_by_projection(
            layer, name, functools.partial(self.scheme_of, layer)
        )

    def scheme_of(self, layer: Any, name: str) -> Scheme | None:
        own = self._own_fields(name)
        fields = self.stated | own
        if fields["bits"] >= 16 or not self._is_covered(layer, name, own):
            return None
        widths = (4,) if self.layout is formats.AWQ else (4, 8)
        is_integer = fields["data_type"].startswith("int") and fields["bits"] in widths
        if not is_integer or fields["act_bits"] < 16:
            kind = ", ".join(
                f"{k} {fields[k]}" for k in ("data_type", "bits", "act_bits")
            )
            raise refusal(name, f"auto-round gives it {kind}. {OTHER}")
        # AWQ's layout always has its zero points.
        is_symmetric = fields["sym"] and self.layout is not formats.AWQ
        size = group_size(fields["group_size"])
        return Scheme(self.layout, fields["bits"], size, is_symmetric=is_symmetric)

    def _own_fields(self, name: str) -> dict[str, Any]:
        stored = self.stored_name(name)
        if stored in self.by_name:
            return self.by_name[stored]
        if renamed := (self.extra_config or {}).get(name):
            return _without_nulls(renamed)
        matches = (v for k, v in self.by_pattern.items() if re.search(k, stored))
        return next(matches, {})

    def _is_covered(self, layer: Any, name: str, own: dict[str, Any]) -> bool:
        if name in self.stored:
            return self.stored[name].is_quantized
        if "bits" in own:
            return True
        if blocks := self.block_name_to_quantize:
            return name.startswith(tuple(blocks))
        return not isinstance(layer, ParallelLMHead)


def _layout(config: dict[str, Any]) -> formats.Format:
    """Early releases named the packing in `backend`."""
    packing = config.get("packing_format") or config.get("backend") or "auto"
    if "awq" in packing:
        return formats.AWQ
    is_as_gptq = "gptq" in packing.replace("gptqmodel", "") or "round" not in packing
    return formats.GPTQ_V1 if is_as_gptq else formats.GPTQ_V2


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
