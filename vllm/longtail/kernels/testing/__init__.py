"""Seeded inputs for our ops, and their results in plain PyTorch.

`vllm doctor`, the tests and the benchmarks all use these. They need only torch.
"""
