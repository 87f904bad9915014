"""Verify and repair tokenizers as they load. See docs/tokenizers.md."""
