"""Our kernel, called as upstream calls its Triton `chunk_gated_delta_rule`."""

import torch

from vllm.longtail.kernels import gated_delta
from vllm.utils.platform_utils import num_compute_units


def chunk_gated_delta_rule(
    *,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    chunk_indices: torch.Tensor | None = None,
    chunk_offsets: torch.Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    core_attn_out: torch.Tensor | None = None,
    checkpoint_state: torch.Tensor | None = None,
    checkpoint_offsets: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The kernel finds its own chunks, so the two tables of Triton's are not used."""
    if use_qk_l2norm_in_kernel:
        from vllm.third_party.flash_linear_attention.ops.l2norm import l2norm_fwd

        q, k = l2norm_fwd(q.contiguous()), l2norm_fwd(k.contiguous())
    batch, tokens, heads, head_size = v.shape
    if cu_seqlens is None:
        cu_seqlens = tokens * torch.arange(batch + 1, device=v.device)
    if core_attn_out is None:
        output = v.new_empty(v.shape)
    else:
        output = core_attn_out.view(-1)[: v.numel()].view(v.shape)
    shape, sequences = gated_delta.Shape(k.size(2), heads), len(cu_seqlens) - 1
    multiprocessors = num_compute_units(v.device.index)
    state_shape = (sequences, heads, head_size, head_size)
    final_state = v.new_empty(state_shape, dtype=torch.float32)
    # States have the cache's dtype. The rows of sequences with no checkpoint are kept.
    checkpoints = _in_float32(checkpoint_state)
    torch.ops.longtail.gated_delta_prefill(
        output.flatten(0, 1),
        final_state,
        *(each.flatten(0, 1) for each in (q, k, v)),
        *(_in_float32(each.flatten(0, 1)) for each in (g, beta)),
        cu_seqlens.int(),
        head_size**-0.5,
        _in_float32(initial_state),
        checkpoints,
        checkpoint_offsets,
        variant=gated_delta.choose(shape, tokens, sequences, multiprocessors),
    )
    if checkpoint_state is not None and checkpoints is not None:
        checkpoint_state.copy_(checkpoints)  # does nothing if they are one tensor
    return output, final_state if output_final_state else None


def _in_float32(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.float().contiguous()
