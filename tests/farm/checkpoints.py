"""A small sound model, and twins of it that need repair."""

import shutil

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tests.checkpoint import exports
from tests.tokenizer.checkpoints import CONFIG, END, START, chat_model, damage, update


def save_healthy(folder, pipeline=None):
    chat_model(folder, pipeline)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=904,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=256,
        initializer_range=0.1,
        bos_token_id=START,
        eos_token_id=END,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def misread_twin(healthy, folder, **settings):
    """transformers loads this tokenizer without a word, and gives other ids."""
    shutil.copytree(healthy, folder)
    update(folder / CONFIG, tokenizer_class="GPT2Tokenizer", **settings)
    exports.rename("^", "_orig_mod.", folder)
    return folder


def unreadable_twin(healthy, folder):
    """transformers cannot load this tokenizer at all."""
    damage(shutil.copytree(healthy, folder))
    return folder
