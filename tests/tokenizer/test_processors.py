"""Multimodal processors, which read the tokenizer files themselves."""

import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.tokenizer.checkpoints import (
    MODEL_CONFIG,
    PIPELINE,
    TEXTS,
    VISION_MODEL,
    assert_same,
    contents,
    damage,
    load,
    published,
    write,
)
from vllm.longtail.checkpoint.report import CheckpointError
from vllm.transformers_utils.processor import (
    cached_get_processor_without_dynamic_kwargs,
    get_processor,
)


@pytest.fixture
def folder(tmp_path):
    return published(VISION_MODEL, tmp_path / "model")


@pytest.mark.parametrize("damaged", [False, True])
def test_processor_gets_the_ids_of_the_files(folder, damaged):
    reference = Tokenizer.from_file(str(folder / PIPELINE))
    template = json.loads((folder / "chat_template.json").read_bytes())["chat_template"]
    if damaged:
        damage(folder)
    before = contents(folder)
    processor = get_processor(str(folder))
    assert_same(processor.tokenizer, reference)
    assert processor.chat_template == template
    assert processor.tokenizer.name_or_path == str(folder)
    assert contents(folder) == before


def test_processor_by_hub_name(folder):
    reference = Tokenizer.from_file(str(folder / PIPELINE))
    assert_same(get_processor(VISION_MODEL).tokenizer, reference)


def test_processor_names_a_broken_file(folder):
    (folder / PIPELINE).write_text("Entry not found")
    with pytest.raises(CheckpointError, match=PIPELINE):
        get_processor(str(folder))


def test_separate_tokenizer_stands_in_for_broken_files(folder, tmp_path):
    tokenizer = load(published(VISION_MODEL, tmp_path / "tokenizer"))
    damage(folder)
    (folder / PIPELINE).write_text("Entry not found")
    processor = cached_get_processor_without_dynamic_kwargs(
        str(folder), tokenizer=tokenizer
    )
    assert processor.tokenizer.encode(TEXTS[2]) == tokenizer.encode(TEXTS[2])
    assert Path(tokenizer.name_or_path).is_dir()


def test_processor_with_no_tokenizer(folder):
    for path in folder.iterdir():
        path.unlink()
    write(folder / MODEL_CONFIG, {"model_type": "vit"})
    write(
        folder / "preprocessor_config.json",
        {"image_processor_type": "ViTImageProcessor"},
    )
    processor = get_processor(str(folder), processor_cls=(object,))
    assert type(processor).__name__.startswith("ViTImageProcessor")
