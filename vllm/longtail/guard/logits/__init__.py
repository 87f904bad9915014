"""The guard against non-finite logits."""
