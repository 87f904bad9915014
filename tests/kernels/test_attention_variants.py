"""Every attention variant that the library lists, on the batches that cover it."""

from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from tests.kernels.checks import assert_accurate, run_guarded
from tests.kernels.test_attention import HEAD_SIZES
from tests.kernels.test_on_executor import DECODE_KERNELS, KERNELS
from tests.support.parameters import tiered
from vllm.longtail import kernels
from vllm.longtail.kernels.testing.attention import Batch, Shape, covering_shapes

KINDS = list(product([False, True], repeat=2))  # (8-bit cache, adjusted scores)


def batches(head_size, float8, adjusted, device="cpu", multiprocessors=1):
    dtype = torch.float8_e4m3fn if float8 else torch.half
    for shape in covering_shapes(head_size, multiprocessors):
        yield Batch(replace(shape, cache_dtype=dtype, soft_cap=5.0 * adjusted), device)


def test_names_are_distinct_and_say_what_is_compiled(library):
    ops = torch.ops.longtail
    sizes = ops.attention_head_sizes()
    names = [
        name
        for size, kind in product(sizes, KINDS)
        for name in ops.attention_variants(size, *kind)
    ]
    assert len(set(names)) == len(names) >= len(sizes) * len(KINDS)
    assert set(sizes) <= set(HEAD_SIZES)
    assert ops.attention_variants(8, False, False) == ["head64_fp16"]
    assert ops.attention_variants(104, True, True) == ["head128_fp8_adjusted"]
    with pytest.raises(RuntimeError, match="multiple of 8 up to 512, not 520"):
        ops.attention_variants(520, False, False)


@pytest.mark.only_on("volta")
@pytest.mark.parametrize("size", [128, 256])
def test_the_overlapped_prefill_is_the_built_in_choice(library, size):
    names = torch.ops.longtail.attention_variants(size, False, False)
    assert names == [f"head{size}_fp16_overlapped", f"head{size}_fp16"]


@pytest.mark.parametrize("name", ["head128_fp16", "head64_fp8", "head64_fp16_adjusted"])
def test_a_variant_that_does_not_fit_is_an_error(device, name):
    batch = Batch(Shape(((3, 3),), head_size=64), device)
    output = batch.query.clone()
    message = f"variant must be one of head64_fp16 for these arguments, not {name}"
    with pytest.raises(RuntimeError, match=message):
        batch.attend(output, variant=name)
    with pytest.raises(RuntimeError, match=message):
        torch.ops.longtail.varlen_attention(
            *batch.unpaged_arguments(output), variant=name
        )


@pytest.mark.parametrize("kind", tiered(KINDS, KINDS[:1]))
@pytest.mark.parametrize("head_size", tiered(HEAD_SIZES, [128, 256]))
def test_each_variant_is_accurate(device, head_size, kind):
    for batch in batches(head_size, *kind, device):
        for name in torch.ops.longtail.attention_variants(head_size, *kind):
            output = run_guarded(batch, partial(batch.attend, variant=name))
            assert_accurate(batch, output)


@pytest.mark.no_card
@pytest.mark.parametrize("head_size", tiered(HEAD_SIZES, [64]))
def test_covering_shapes_reach_every_kernel(executor, head_size):
    launched = [*KERNELS, "prefill_plan_splits"]
    if (kernels.loaded_family(), head_size) == ("gcn", 256):
        launched.append("prefill_attention_few_rows")
    if (kernels.loaded_family(), head_size) == ("volta", 512):
        launched = [each for each in launched if each not in DECODE_KERNELS]
    for name in torch.ops.longtail.attention_variants(head_size, False, False):
        executor.reset(count_traffic=True)
        for batch in batches(head_size, False, False):
            batch.attend(batch.query.clone(), variant=name)
        for kernel in launched:
            assert executor.traffic(kernel).stored_bytes, kernel
            assert executor.last_variant(kernel) == name
