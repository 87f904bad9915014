"""Adapters that PEFT writes: all of one is applied, or it is refused."""

import itertools
from contextlib import contextmanager
from functools import partial

import peft
import pytest
import torch

from tests.checkpoint import exports
from tests.checkpoint.engines import (
    expected_logprobs,
    logprobs,
    model_config,
    on_engine,
    start,
)
from tests.guard.loads import refusal
from vllm.longtail.verify.reference import Reference
from vllm.longtail.verify.transcript import Checkpoint

FILE = "adapter_model.safetensors"
TEXT_LAYERS = r".*(?<!visual)\.layers\.\d\.(self_attn\.[qv]_proj|mlp\.down_proj)"


@pytest.fixture(scope="module")
def engine_for(warm_cpu):
    @contextmanager
    def started(folder, **arguments):
        with warm_cpu.fork() as fork:
            fork.call(start, folder, **arguments)
            yield partial(fork.call, on_engine, logprobs)

    return started


@pytest.fixture(scope="module")
def text(engine_for, sound):
    with engine_for(
        sound(), enable_lora=True, enable_lora_embedding_modules=True
    ) as ask:
        yield ask


@pytest.fixture(scope="module")
def vision(engine_for, sound):
    small = {"max_num_batched_tokens": 512, "skip_mm_profiling": True}
    arguments = {"enable_lora": True, "skip_tokenizer_init": False, **small}
    with engine_for(sound("qwen2_vl"), **arguments) as ask:
        yield ask


@pytest.fixture
def train(sound, tmp_path):
    """Returns the adapter's folder, and the model that PEFT makes of it."""
    numbers = itertools.count()

    def save(kind="qwen3", targets=TEXT_LAYERS, untrained="$^", **settings):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            r=4, target_modules=targets, init_lora_weights=False, **settings
        )
        model = peft.get_peft_model(exports.in_transformers(sound(kind)), config)
        for name, weight in model.named_parameters():
            if "lora_B" in name and untrained in name:
                weight.data.zero_()
        model.save_pretrained(folder := tmp_path / f"adapter{next(numbers)}")
        return folder, model

    return save


def assert_applied(found, model):
    assert (found - expected_logprobs(model)).abs().max() < 0.05
    with model.disable_adapter():
        assert (found - expected_logprobs(model)).abs().max() > 0.3


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("^", ""),
        (r"^base_model\.model\.", "base_model.model._orig_mod."),
        ("^", "module."),
        (r"\.layers\.", ".language_model.layers."),
        (r"(layers\.\d\.)", r"\1_checkpoint_wrapped_module."),
    ],
)
def test_under_a_wrappers_names(text, train, old, new):
    folder, model = train(use_rslora=True, rank_pattern={"q_proj": 8})
    exports.rename(old, new, folder, FILE)
    assert_applied(text(folder), model)


def test_with_a_config_from_notepad(text, train):
    folder, model = train()
    exports.saved_as("utf-8-sig", folder)
    assert_applied(text(folder), model)


def test_on_the_embedding(text, train):
    folder, model = train(targets=["embed_tokens"])
    assert_applied(text(folder), model)


def trained_embedding(tensors):
    (name,) = (name for name in tensors if "base_layer" in name)
    tensors[name][7] += 1


def of_a_deeper_model(tensors):
    tensors |= {k.replace(".1.", ".9."): v for k, v in tensors.items()}


def of_a_narrower_model(tensors):
    tensors |= {k: v[:, :64] for k, v in tensors.items() if "lora_A" in k}


def with_one_factor(tensors):
    del tensors[f"base_model.model.{exports.DOWN}.lora_B.weight"]


def of_another_family(tensors):
    for name in list(tensors):
        tensors[name.replace(".model.layers.", ".transformer.h.")] = tensors.pop(name)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (trained_embedding, "embed_tokens.base_layer.weight.*trained or resized"),
        (of_a_deeper_model, r"layers\.9.*for another model"),
        (of_a_narrower_model, "another size"),
        (with_one_factor, "lack a factor"),
        (of_another_family, "for another model"),
    ],
)
def test_refused_and_the_engine_carries_on(text, train, change, said):
    folder, _ = train(targets=["embed_tokens", "down_proj"])
    change(tensors := exports.take(folder, FILE))
    exports.put(folder, tensors, FILE)
    with pytest.raises(Exception, match=f"(?s){said}"):
        text(folder)
    assert text().isfinite().all()


@pytest.mark.parametrize(
    ("targets", "flag"),
    [
        (["down_proj", "fc2"], "--enable-tower-connector-lora"),
        (["down_proj", "embed_tokens"], "--enable-lora-embedding-modules"),
    ],
)
def test_a_part_that_needs_a_flag_names_it(vision, train, targets, flag):
    with pytest.raises(Exception, match=flag):
        vision(train("qwen2_vl", targets)[0])


def test_a_tower_that_training_never_reached_does_no_harm(vision, train):
    folder, model = train("qwen2_vl", ["down_proj", "fc2"], untrained="visual")
    assert_applied(vision(folder), model)


def test_left_unmerged_in_the_weights_it_is_named(loader, train, copy_of):
    exports.put(folder := copy_of(), train()[1].state_dict())
    assert "merge_and_unload" in loader(refusal, folder)


def test_its_folder_is_served_as_a_model(engine_for, train):
    folder, model = train(
        targets=["embed_tokens", "q_proj", "down_proj"], lora_alpha=16
    )
    with engine_for(folder, skip_tokenizer_init=False) as ask:
        assert_applied(ask(), model)
    assert_applied(expected_logprobs(Reference(Checkpoint(str(folder)))._model), model)


def test_as_a_model_it_is_merged_whole_or_not_at_all(loader, train):
    folder, _ = train("tied", ["embed_tokens", "down_proj"])
    assert "lora_embedding_A" in loader(refusal, folder)


def test_as_a_model_it_names_a_base_that_is_gone(loader, train):
    folder, _ = train()
    exports.edit(folder, "adapter_config.json", base_model_name_or_path="/no/such/base")
    with pytest.raises(ValueError, match=r"/no/such/base.*--lora-modules"):
        loader(model_config, folder)
