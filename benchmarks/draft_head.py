"""How often a draft from the 4-bit head is the one that the fp16 head would give.

python -m benchmarks.draft_head [--model MODEL]

It uses the model's own hidden states on prose and code. The 4-bit product is taken in
plain torch, from the codes that the engine would pack.
"""

import argparse

import torch
import transformers
from tabulate import tabulate

from tools.base.checkout import Checkout
from vllm.longtail.quant import draft_head

_TEXTS = ("LICENSE", "docker/protect.py", "docs/dev/patches.md")
_TOKENS_OF_EACH = 512


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.draft_head")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    texts = [(Checkout().root / path).read_text() for path in _TEXTS]
    tokens = tokenizer(
        texts, truncation=True, max_length=_TOKENS_OF_EACH, return_tensors="pt"
    )
    hidden = model.base_model(**tokens).last_hidden_state.flatten(0, 1)
    weight = model.get_output_embeddings().weight.half()

    codes, scales, zeros = draft_head.quantize(weight)
    groups = codes.unflatten(1, (scales.size(1), -1)).half()
    rounded = ((groups - zeros[..., None]) * scales[..., None]).flatten(1)
    exact, plain = (hidden @ each.float().T for each in (weight, rounded))
    corrected = plain.clone()
    draft_head.correct_best(corrected, hidden, weight.float(), None)
    rows = [
        {
            "head": label,
            "same argmax": f"{logits.argmax(1).eq(exact.argmax(1)).float().mean():.1%}",
            "overlap of the distributions": f"{_overlap(logits, exact):.1%}",
        }
        for label, logits in (("4 bits", plain), ("best corrected", corrected))
    ]
    print(f"{name}, {len(hidden):,} positions\n\n{tabulate(rows, 'keys', 'github')}")


def _overlap(drafted: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """The chance that rejection sampling accepts a draft, at temperature 1."""
    return torch.minimum(drafted.softmax(1), exact.softmax(1)).sum(1).mean()


if __name__ == "__main__":
    main()
