"""Prefill of gated-delta layers (Qwen3.5) on Volta."""
