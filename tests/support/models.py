"""Small models with random weights."""

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

_TINY_QWEN3 = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
}


def save_tiny_qwen3(folder, **changes):
    """Save it in fp16, with no tokenizer, and return the same weights in fp32."""
    torch.manual_seed(0)
    config = Qwen3Config(**_TINY_QWEN3 | changes)
    model = AutoModelForCausalLM.from_config(config).half()
    model.save_pretrained(folder)
    return model.float().eval()
