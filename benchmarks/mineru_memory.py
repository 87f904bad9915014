"""What MinerU's engine needs of the 6 GiB that MinerU gives it. A calculation.

The shapes are Qwen2-0.5B's and the Qwen2-VL tower's, which add up to the model's 1.2
billion weights. The tower's tensors are counted on the mocked V100, and scaled up.
"""

import weakref
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from tools.rehearsal import families, plan
from tools.rehearsal.mock.memory import tensors_in
from tools.rehearsal.mocked_machine import MockedMachine
from tools.rehearsal.v100 import v100

_BUDGET = 6 << 30
_TEXT = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}
_TOWER = {"depth": 32, "embed_dim": 1280, "num_heads": 16, "mlp_ratio": 4}
# The memory profile encodes one image or video of up to this many tokens.
_CONTEXT, _PATCHES_PER_TOKEN = 16384, 4
_REQUESTS = 256  # `vllm serve` allows so many, and MinerU's own engine half


class _PeakMemory(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        for tensor in tensors_in(result):
            self._sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


def _peak_of_tower(columns: int, model: Any) -> int:
    with _PeakMemory() as memory, torch.inference_mode():
        pixels = torch.zeros(4 * columns, 3 * 2 * 14 * 14, device="cuda").half()
        model.visual(pixels, [[1, 4, columns]])
    return memory.peak


def _tower_bytes_per_patch() -> float:
    """Runs on the mocked card."""
    from tools.rehearsal import engine

    family = families.QWEN2_VL
    tower = family.config["vision_config"] | _TOWER | {"depth": 2}
    family = replace(family, config={**family.config, "vision_config": tower})
    # A quick start, but with the unfused activations that the default start has.
    quick = {"skip_mm_profiling": True, "enforce_eager": True}
    unfused = {"compilation_config": {"custom_ops": ["none"]}}
    llm = engine.start(family, plan.SMALL | quick | unfused).llm
    small, large = (llm.apply_model(partial(_peak_of_tower, n))[0] for n in (4, 8))
    return (large - small) / 16


def needs() -> dict[str, float]:
    config = transformers.AutoConfig.for_model(
        "qwen2_vl",
        text_config=_TEXT,
        vision_config=_TOWER | {"hidden_size": _TEXT["hidden_size"]},
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    with MockedMachine(v100(foreign_packages_installed=False)) as machine:
        record = machine.run(_tower_bytes_per_patch, environment=plan.ONE_PROCESS)
    if record.problems:
        raise SystemExit("\n".join([record.log, *record.problems]))
    head_size = _TEXT["hidden_size"] // _TEXT["num_attention_heads"]
    kv_heads = _TEXT["num_hidden_layers"] * _TEXT["num_key_value_heads"]
    patches = _CONTEXT * _PATCHES_PER_TOKEN
    return {
        f"{model.num_parameters():,} weights in fp16": 2 * model.num_parameters(),
        f"the tower's peak, on {patches:,} patches": patches * record.result,
        "the tower's output": _CONTEXT * _TEXT["hidden_size"] * 2,
        f"penalty counts of {_REQUESTS} requests": _REQUESTS * _TEXT["vocab_size"] * 4,
        f"KV cache for {_CONTEXT:,} tokens": _CONTEXT * 2 * kv_heads * head_size * 2,
    }


def main() -> None:
    # The mocked machine imports the function by this name, and not from __main__.
    from benchmarks.mineru_memory import needs

    rows = needs()
    rows["left over"] = _BUDGET - sum(rows.values())
    for name, size in rows.items():
        print(f"{size / (1 << 30):5.2f} GiB  {name}")


if __name__ == "__main__":
    main()
