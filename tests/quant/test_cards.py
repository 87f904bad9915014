"""A model in each format on each mocked card, with no flag to choose a kernel."""

import shutil
from dataclasses import astuple, replace
from functools import partial

import pytest

from tests.quant import sources
from tests.quant.checkpoints import (
    CheckpointPair,
    edit_config,
    write_gpt_oss,
    write_quantized,
)
from tests.quant.recipes import OrderedCompressed, SlimQuant, packed
from tests.quant.writers.checkpoints import family_of, written
from tests.support import harness
from tools.rehearsal import plan
from tools.rehearsal.checkpoints import write_checkpoint
from tools.rehearsal.machine import Cards

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.parametrize("card", ["v100", "mi50", "k100_ai"]),
]
SMALL = {
    "enforce_eager": True,
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 2,
    "num_gpu_blocks_override": 32,
}
COMPILED = {"enforce_eager": False}
# Inductor does not run on the second of the mocked cards.
IN_GRAPHS = COMPILED | plan.UNCOMPILED
TWO_CARDS = {"tensor_parallel_size": 2}
LORA = {"enable_lora": True, "max_lora_rank": 8}


def answer(family, pair, arguments, feature):
    from tests.quant import rehearsed
    from tools.rehearsal import features

    function = getattr(rehearsed, feature, None) or getattr(features, feature)
    return rehearsed.answer(family, pair, arguments, function)


def rehearse(card, family, pair, feature="text", **flags):
    if card == "k100_ai":  # which runs in bf16
        family = replace(family, tolerance=3 * family.tolerance)
    record = harness.mocked(card).run(
        partial(answer, family, pair, SMALL | flags, feature),
        cards=Cards(flags.get("tensor_parallel_size", 1)),
        environment=plan.ONE_PROCESS,
    )
    assert record.problems == []
    assert "longtail::expert_matmul" in record.names("op")
    return record


def with_every_expert_chosen(pair, folder):
    """GPTQ's rounding differs between machines, and can leave two experts so close that
    16 bits choose another than the reference does."""
    copies = [shutil.copytree(each, folder / each.name) for each in astuple(pair)]
    for copy in copies:
        edit_config(copy, num_experts_per_tok=sources.EXPERTS.config["num_experts"])
    return CheckpointPair(*copies)


@pytest.mark.parametrize(
    ("writer", "case", "feature", "flags"),
    [
        ("modelopt", "nvfp4", "text", COMPILED),
        ("modelopt", "nvfp4-and-fp8", "text_after_sleep", {"enable_sleep_mode": True}),
        ("llm_compressor", "nvfp4-and-fp8", "lora", LORA),
        ("llm_compressor", "mxfp4", "text", {}),
        ("llm_compressor", "w8a8-and-w4a8", "text_after_reload", {}),
        ("auto_round", "as-gptq", "text", COMPILED),
        ("auto_round", "as-awq", "text", {}),
        ("gptqmodel", "activation-order", "text", TWO_CARDS | IN_GRAPHS),
        ("gptqmodel", "dynamic", "text_after_reload", {}),
    ],
)
def test_what_the_writers_wrote(card, writer, case, feature, flags, tmp_path):
    pair = written(writer, case)
    if writer == "gptqmodel":
        pair = with_every_expert_chosen(pair, tmp_path)
    record = rehearse(card, family_of(writer), pair, feature, **flags)
    assert "longtail::weight_only_matmul" in record.names("op")


def test_modelopts_fp8_cache_takes_the_checkpoints_scales(card):
    # Three bits of mantissa in every key and value.
    family = replace(family_of("modelopt"), tolerance=0.3)
    pair = written("modelopt", "fp8-and-its-cache")
    rehearse(card, family, pair, "text_with_scaled_cache")


def test_gpt_oss_on_two_cards(card, tmp_path):
    write_checkpoint(sources.GPT_OSS, tmp_path / "source")
    pair = write_gpt_oss(tmp_path / "source", tmp_path)
    rehearse(card, sources.GPT_OSS, pair, **TWO_CARDS)


@pytest.mark.parametrize(
    ("recipe", "feature", "flags"),
    [
        (SlimQuant(), "text", {}),
        (OrderedCompressed(packed(4, 64)), "lora", LORA | TWO_CARDS),
    ],
    ids=["slimquant", "actorder-group"],
)
def test_formats_that_no_installable_writer_has(card, recipe, feature, flags, tmp_path):
    write_checkpoint(family := sources.DENSE_THEN_EXPERTS, tmp_path / "source")
    pair = write_quantized(tmp_path / "source", recipe, tmp_path)
    rehearse(card, family, pair, feature, **flags)
