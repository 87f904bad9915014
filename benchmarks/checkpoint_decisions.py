"""What deciding on a checkpoint adds to a start, for a mixture of 30,000 tensors."""

import json
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import Qwen3MoeConfig

from vllm.config import LoadConfig
from vllm.longtail.checkpoint import config_hooks, loader_hooks

LAYERS, EXPERTS = 50, 200
BUDGET_SECONDS = 0.3
ROUNDS = 5


def write_checkpoint(folder: Path) -> Qwen3MoeConfig:
    """A shard for each layer. Only the headers have a real model's size."""
    index: dict[str, str] = {}
    for layer in range(LAYERS):
        names = [
            f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight"
            for expert in range(EXPERTS)
            for part in ("gate", "up", "down")
        ]
        if layer == 0:
            names += ["model.embed_tokens.weight", "lm_head.weight"]
        file = f"model-{layer + 1:05}-of-{LAYERS:05}.safetensors"
        save_file({name: torch.zeros(2, 2) for name in names}, folder / file)
        index |= dict.fromkeys(names, file)
    text = json.dumps({"weight_map": index}, indent=2)
    (folder / "model.safetensors.index.json").write_text(text)
    config = Qwen3MoeConfig(vocab_size=2, tie_word_embeddings=True)
    config.save_pretrained(folder)
    return config


def seconds_to_decide(folder: Path, config: Qwen3MoeConfig) -> float:
    """Every hook of one start, in one process and with nothing cached."""
    name, load, module = str(folder), LoadConfig(), torch.nn.Module()
    model: Any = SimpleNamespace(
        model=name,
        revision=None,
        model_weights="",
        load_format="auto",
        hf_config=config,
    )
    start = time.process_time()
    config_hooks.check_local_files(model)
    config_hooks.use_base_of_adapter(model)
    config_hooks.read_model_config(
        lambda *args, **options: config, model, name, False, None, hf_overrides_fn=None
    )
    is_untied = config_hooks.has_untied_head(model, lambda *args, **options: None)
    loader_hooks.chosen_files(name, None, load)
    list(loader_hooks.repaired_weights([], module, model, load))
    files = loader_hooks.weight_files(module, model, load)
    if not (is_untied and files) or loader_hooks.weight_repairs(files, module, model):
        sys.exit("error: the checkpoint was misjudged")
    return time.process_time() - start


def main() -> int:
    times = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as name:
            times.append(seconds_to_decide(Path(name), write_checkpoint(Path(name))))
    median = sorted(times)[ROUNDS // 2]
    print(f"{3 * LAYERS * EXPERTS} tensors in {LAYERS} shards: {median:.2f} s")
    return int(median > BUDGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
