"""What the loading guard adds to loading a model: `python -m benchmarks.loading_guard`.

It has a cost for each byte converted to fp16, and one for each tensor. A real model
shows the first, and a model with thousands of tiny experts the second.
"""

import gc
import os
import tempfile
import time
from pathlib import Path

import transformers
from safetensors import safe_open

from benchmarks.model_loading import loaded

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPEATS = 3
OFF = {"longtail": {"check_weights": False, "check_updates": False}}


def save_many_experts(folder: Path) -> int:
    config = transformers.AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=256,
        hidden_size=128,
        num_hidden_layers=4,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_experts=128,
        moe_intermediate_size=32,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.bfloat16().save_pretrained(folder)
    with safe_open(folder / "model.safetensors", "pt") as file:
        return len(file.keys())


def seconds(model: object, additional_config: object) -> float:
    gc.freeze()  # or the loader's own collections would outweigh the guard
    start = time.process_time()
    with loaded(model, additional_config=additional_config):
        return time.process_time() - start


def compare(label: str, model: object) -> None:
    runs = [(seconds(model, OFF), seconds(model, {})) for _ in range(REPEATS + 1)]
    off, on = map(min, zip(*runs[1:], strict=True))
    print(f"* {label}: {off:.2f} s without the guard, {on:.2f} s with it")


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    compare(REAL_MODEL, REAL_MODEL)
    with tempfile.TemporaryDirectory() as folder:
        compare(f"{save_many_experts(Path(folder))} tiny tensors", folder)


if __name__ == "__main__":
    main()
