"""Triton's products on Volta live in registers, so a tile must not spill much."""

from pathlib import Path

import pytest

from benchmarks import gated_delta_ceilings
from tools.binaries.sass import disassemble
from tools.sm70.toolkit import find_toolkit

# Upstream's own tiles start at 3,000.
MOST_SPILLED_BYTES = 256


def zeros(*shape, dtype="half"):
    import torch

    return torch.zeros(shape, dtype=getattr(torch, dtype), device="cuda")


def compile_experts():
    from tools.rehearsal.mock import interpreter
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    for tokens in (16, 64, 256, 1024):
        with interpreter.paused():
            fused_experts(
                zeros(tokens, 2048),
                zeros(4, 2 * 768, 2048),
                zeros(4, 2048, 768),
                zeros(tokens, 2, dtype="float"),
                zeros(tokens, 2, dtype="int32"),
            )


def compile_lora():
    from tools.rehearsal.mock import interpreter
    from vllm.lora.ops.triton_ops import LoRAKernelMeta, lora_expand, lora_shrink

    for tokens, rank in ((16, 16), (512, 64)):
        adapters = LoRAKernelMeta.make(1, tokens, "cuda")
        adapters.prepare_tensors(zeros(tokens, dtype="int32"))
        mapping = adapters.meta_args(tokens, False)
        x, narrow = zeros(tokens, 4096), zeros(1, tokens, rank, dtype="float")
        with interpreter.paused():
            lora_shrink(x, [zeros(1, rank, 4096)], narrow, *mapping, 1.0)
            lora_expand(narrow, [zeros(1, 4096, rank)], x, *mapping)


def compile_expert_lora():
    import torch

    from tools.rehearsal.mock import interpreter
    from vllm.lora.layers.utils import try_get_optimal_moe_lora_config
    from vllm.lora.ops.triton_ops import fused_moe_lora

    names = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M")
    names += ("num_warps", "num_stages", "SPLIT_K")
    shapes = (8, 2 * 768, 2048), (8, 2048, 768)
    for tokens, rank in ((16, 16), (128, 64), (512, 16), (512, 64)):
        shrink, expand = (
            try_get_optimal_moe_lora_config(
                f"fused_moe_lora_w13_{op}", *shapes, rank, 2, None, tokens, 2
            )
            for op in ("shrink", "expand")
        )
        with interpreter.paused():
            fused_moe_lora(
                *(zeros(tokens, 2, 2 * 768), zeros(tokens, 2048)),
                *([zeros(1, 8, rank, 2048)] * 2, [zeros(1, 8, 768, rank)] * 2),
                zeros(tokens, 2, dtype="float"),
                *(
                    zeros(*s, dtype="int32")
                    for s in ((1, 2048), (1, 128), [1], [tokens])
                ),
                *(rank, 2, zeros(2, dtype="int32"), torch.ones(1, dtype=torch.int32)),
                zeros(2, dtype="int32"),
                *(tile[name] for tile in (shrink, expand) for name in names),
            )


@pytest.mark.parametrize(
    ("compile_kernels", "count"),
    [
        (compile_experts, 8),
        (gated_delta_ceilings.compile_triton, 6),
        (compile_lora, 3),
        (compile_expert_lora, 5),
    ],
)
def test_tiles_spill_little(v100, compile_kernels, count):
    record = v100.run(compile_kernels)
    assert record.problems == []
    assert len(record.events["triton"]) == count
    for kernel in record.events["triton"]:
        (cubin,) = Path(kernel["folder"]).glob("*.cubin")
        (compiled,) = disassemble(cubin, find_toolkit().cuobjdump)
        assert compiled.architecture == "sm_70"
        assert compiled.resources.stack_bytes <= MOST_SPILLED_BYTES, kernel
