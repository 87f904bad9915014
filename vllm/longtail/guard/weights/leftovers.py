"""Tell a checkpoint tensor that was dropped from one that is rightly left over.

A whole part that the model does not run is left over: a draft head, another stage's
layer, another rank's expert, a tower that is off. A tensor is dropped if it comes from
a module or a numbered block that the model does run.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch

from vllm.longtail.checkpoint.findings import Finding
from vllm.longtail.checkpoint.heads import ROUNDING
from vllm.longtail.guard.weights.watcher import Source, Sources

# Within a running block, these change no answer.
_NEEDLESS = re.compile(
    "|".join(
        [
            r"inv_freq|\.(cos|sin)_cached$|\.masked_bias$",  # computed afresh
            # For a quantized cache or quantized activations, which are optional.
            r"[._](k|v|q|kv|prob|input|output)_(global_)?(scale(_2)?|zero_point)$",
            # Upstream's loaders skip these by hand in the layers that do not use them.
            r"\.indexer\.|\.expert_bias$|\.lerope\.|\.hashstats_|\.lora_[AB]\.",
        ]
    )
)
_HEAD = re.compile(
    r"((?:\w+\.)*)(?:lm_head|output|output_layer|proj_out|embed_out|head)\.weight"
)
_INNERMOST_BLOCK = re.compile(r"(.*\.)?\d+\.")
# Every row is compared, since fine-tuning may have changed only a few tokens.
_COLUMNS_COMPARED = 4

_DROPPED = Finding(
    "Checkpoint tensors that nothing consumed",
    "config.json describes another model than these weights. Look at its "
    "architectures, its bias settings (attention_bias, mlp_bias) and its "
    "quantization_config. If it is right, vLLM's code for this model is at fault.",
)
_CUT = Finding(
    "Checkpoint matrices of which only a part was loaded",
    "They are larger than config.json says. Look at its sizes, such as "
    "intermediate_size, head_dim and the numbers of heads.",
)
_REORDERED = Finding(
    "Activation orders that nothing consumed",
    "The checkpoint was quantized in activation order. If config.json does not say so, "
    'set "desc_act": true there. Otherwise use a checkpoint without it.',
)
_DROPPED_HEAD = Finding(
    "An output head that differs from the embedding was dropped as tied",
    'The config wrongly ties the two. Set "tie_word_embeddings": false in config.json, '
    "and in its llm_config or text_config if it has one.",
)


@dataclass(frozen=True)
class SharedHead:
    """A model whose embedding may be its output head as well."""

    shapes: frozenset[tuple[int, int]] = frozenset()
    is_tied: bool = False  # if not, a head that is read has a layer of its own


@dataclass
class Leftovers:
    """Lasts across calls, since a trainer may send a module's tensors one by one."""

    head: SharedHead = field(default_factory=SharedHead)
    # The model's own list of checkpoint tensors to ignore, as patterns.
    ignored: Iterable[str] = ()
    reports_findings: bool = True
    # Upstream's loaders take a rank's part of these without a look at the rest.
    matrices: frozenset[str] = frozenset()
    ranks: int = 1  # the most that may share one
    sources: Sources = field(default_factory=Sources)
    _running: set[str] = field(default_factory=set)  # modules, as name prefixes
    _unread: set[str] = field(default_factory=set)
    _cut: set[str] = field(default_factory=set)
    _harmless: set[str] = field(default_factory=set)
    _reordering: set[str] = field(default_factory=set)
    _samples: dict[str, torch.Tensor] = field(default_factory=dict)

    def inspect(self, name: str, tensor: torch.Tensor) -> None:
        """Keep what `findings` needs of the tensor's values, which may be freed."""
        if name.endswith("g_idx"):
            if (tensor.diff() < 0).any():
                self._reordering.add(name)
        elif not tensor.is_floating_point():  # masks, counters, symmetric zero points
            self._harmless.add(name)
        elif name.endswith("bias") and tensor.itemsize > 1:
            # GPTQ writes zeros for layers with no bias. GPT-2's "bias" is its mask.
            is_harmless = tensor.dim() == 4 or not tensor.any()
            (self._harmless.add if is_harmless else self._harmless.discard)(name)
        elif tensor.shape in self.head.shapes:
            sample = tensor.detach()[:, :_COLUMNS_COMPARED].float().cpu().clone()
            if not sample.isnan().any():  # a sparse update's mark for "unchanged"
                self._samples[name] = sample

    def findings(self) -> list[Finding]:
        self._close_sources()
        if not self.reports_findings:
            return []
        running = [name for name in self._unread if self._is_in_running_part(name)]
        found = {
            _DROPPED_HEAD: list(self._dropped_heads()),
            _DROPPED: [name for name in running if not self._is_needless(name)],
            _CUT: self._cut,
            _REORDERED: self._reordering.intersection(running),
        }
        return [finding.about(names) for finding, names in found.items() if names]

    def _close_sources(self) -> None:
        for source in self.sources:
            for name in source.names:
                if source.copied_to:
                    self._running.update(_prefixes(name))
                if source.set_aside:
                    self._harmless.add(name)
                (self._unread.discard if source.is_consumed else self._unread.add)(name)
            last = source.names[-1]
            (self._cut.add if self._is_cut(source) else self._cut.discard)(last)
        self.sources = Sources()

    def _is_cut(self, source: Source) -> bool:
        """Only for the first rank, whose part is the largest if the parts differ."""
        return (
            source.copied_to in self.matrices
            and source.handed_over() is None
            and 0 < source.bytes_read * self.ranks < source.size
        )

    def _is_in_running_part(self, name: str) -> bool:
        module = name[: name.rfind(".") + 1]
        if block := _INNERMOST_BLOCK.match(name):
            return block[0] in self._running
        # Elsewhere only a layer's own tensors count: its parent holds unrelated parts.
        is_of_layer = re.search(r"\.(bias|g_idx|weight_\w+)$", name)
        is_head = _HEAD.fullmatch(f"{module}weight") and self.head.is_tied
        return bool(is_of_layer) and (
            module in self._running or (bool(is_head) and self._is_ours(module))
        )

    def _is_ours(self, head: str) -> bool:
        """Whether a head is the running model's, and not that of a draft or talker."""
        parent = head[: head.rfind(".", 0, -1) + 1]
        return not parent or parent in self._running

    def _is_needless(self, name: str) -> bool:
        return bool(
            name in self._harmless
            or name.endswith("g_idx")
            or _NEEDLESS.search(name)
            or any(re.search(pattern, name) for pattern in self.ignored)
        )

    def _dropped_heads(self) -> Iterator[str]:
        heads = [name for name in self._samples if _HEAD.fullmatch(name)]
        embeddings = [
            sample
            for name, sample in self._samples.items()
            if name not in heads and name not in self._unread
        ]
        for name in heads:
            head = self._samples[name]
            if not (alike := [e for e in embeddings if e.shape == head.shape]):
                continue
            if any(torch.allclose(head, other, **ROUNDING) for other in alike):
                del self._samples[name]  # the next update may send the embedding alone
            elif self._is_ours(name.removesuffix("weight")) and (
                self.head.is_tied or name in self._unread
            ):
                yield name


def _prefixes(name: str) -> Iterator[str]:
    return (name[: dot.end()] for dot in re.finditer(r"\.", name))
