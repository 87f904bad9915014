"""The error bound that our kernels must meet, and a border round each output."""

from functools import partial

import torch

from vllm.longtail.kernels.testing.matmul import UNTOUCHED


def guarded(shape, device, write, fill=UNTOUCHED, dtype=torch.half):
    """Write into the middle of a larger tensor, whose border must stay intact."""
    *outer, width = shape
    size = (*(each + 2 for each in outer), width + 16)
    arena = torch.full(size, UNTOUCHED, dtype=dtype, device=device)
    output = arena[(slice(1, -1),) * len(outer)][..., 8:-8]
    write(output.fill_(fill))
    result = output.clone()
    output.fill_(UNTOUCHED)
    assert (arena == UNTOUCHED).all(), "the kernel wrote outside its output"
    return result


def assert_within_bound(output, reference, what):
    """The error is at most twice that of PyTorch in fp16 or bf16, both against fp32."""
    exact = reference(torch.float32)
    rounded = reference(
        torch.bfloat16 if output.dtype == torch.bfloat16 else torch.half
    )
    allowed = 2 * (rounded - exact).abs().max()
    error = (output - exact).abs().max()
    assert allowed.isfinite(), "the inputs overflow fp16 PyTorch"
    assert error <= allowed, f"inaccurate {what}: {error} > {allowed}"


def assert_accurate(batch, output):
    for index, span in enumerate(batch.token_spans):
        if span.start != span.stop:
            what = f"sequence {index} of {batch.shape}"
            assert_within_bound(output[span], partial(batch.reference, index), what)


def run_guarded(batch, attend=None):
    return guarded(batch.output_shape, batch.device, attend or batch.attend, torch.nan)


def check(batch):
    output = run_guarded(batch)
    assert_accurate(batch, output)
    return output


def check_product(product, **options):
    run = partial(product.run, **options)
    output = guarded(
        product.output_shape, product.weights.device, run, dtype=product.input.dtype
    )
    assert_within_bound(output, product.reference, f"{product.op} {options}")
    return output
