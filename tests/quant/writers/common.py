"""What the scripts beside this share. They run in the writers' own environment:

    python -m tests.quant.writers.SCRIPT SOURCE FOLDER

Each case becomes FOLDER/CASE, as the writer saved it, and FOLDER/CASE.safetensors, with
the writer's own dequantized weights.
"""

import sys

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(source):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    return model, AutoTokenizer.from_pretrained(source)


def calibration():
    """Rows of tokens: enough to reach every expert."""
    return torch.randint(20, 250, (2, 256), generator=torch.Generator().manual_seed(0))


def main(write, cases):
    """`write(source, folder, case)` returns the weights, by their layers' names."""
    source, folder = sys.argv[1:]
    for name, case in cases.items():
        torch.manual_seed(0)
        weights = write(source, f"{folder}/{name}", case)
        tensors = {
            f"{layer}.weight": weight.detach().float().contiguous()
            for layer, weight in weights.items()
        }
        save_file(tensors, f"{folder}/{name}.safetensors")
