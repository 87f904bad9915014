"""A small model in which one token, and no other, overflows float16."""

from tests.support.models import save_tiny_qwen3

POISON = 7
HEALTHY = list(range(20, 60))
MESSAGE = "The model produced non-finite logits (NaN or infinity)."


def save_poisoned(folder, **changes):
    """Return it in fp32, where the token is harmless. It never picks that token."""
    model = save_tiny_qwen3(folder, tie_word_embeddings=False, **changes)
    embedding = model.model.embed_tokens.weight.data
    embedding[:, 0] = 0
    embedding[POISON, 0] = 1
    model.model.layers[0].input_layernorm.weight.data[0] = 60000
    model.lm_head.weight.data[POISON] = 0
    model.half().save_pretrained(folder)
    return model.float()


def greedy_tokens(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        inputs = model.lm_head.weight.new_tensor([tokens]).long()
        tokens.append(model(inputs).logits[0, -1].argmax().item())
    return tokens[len(prompt) :]
