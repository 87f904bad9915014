"""Repaired copies, loaded by transformers 4 and 5 with no help from us."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from tokenizers import pre_tokenizers
from transformers import AutoProcessor, AutoTokenizer

from tests.tokenizer import stock_probe
from tests.tokenizer.checkpoints import (
    CHAT,
    CONFIG,
    IMAGE,
    MODEL_CONFIG,
    PIPELINE,
    TEXTS,
    VISION_MODEL,
    add_code,
    assert_chat_model,
    bert_model,
    byte_pipeline,
    chat_model,
    contents,
    damage,
    damaged_model,
    edit,
    entry,
    load,
    published,
    rank_model,
    sentencepiece_model,
    verdict,
    word_list_model,
)
from tools.base.cache import cache_dir, create_once
from vllm.longtail.checkpoint.report import CheckpointError
from vllm.longtail.tokenizer import copying
from vllm.longtail.tokenizer.fix import write_fixed_copy

# The last release of transformers 4, and one from before its newer file formats.
OLD_RELEASES = ("4.57.6", pytest.param("4.40.2", marks=pytest.mark.exhaustive))
PROBED = [*TEXTS, "a<|image|> b<|end|>c </s> d [SEP]"]


def with_gap(folder):
    word_list_model(folder, tokenizer_class="Future")
    with edit(folder / CONFIG) as config:
        table = config["added_tokens_decoder"]
        table["1000"] = table.pop(str(IMAGE))


def without_pipeline(name):
    return lambda folder: (published(name, folder) / PIPELINE).unlink()


def bare_pipeline_step(folder):
    pipeline = byte_pipeline("")
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    chat_model(folder, pipeline)


BUILDS = {
    "damaged": damaged_model,
    "token list": lambda f: chat_model(
        f, tokenizer_class="TokenizersBackend", extra_special_tokens=["<|image|>"]
    ),
    "named tokens": lambda f: chat_model(
        f, extra_special_tokens={"image_token": entry("<|image|>")}
    ),
    "opening token": lambda f: chat_model(
        f, tokenizer_class="LlamaTokenizerFast", add_bos_token=True
    ),
    "class forced by the model type": lambda f: chat_model(f, model_type="qwen2"),
    "space clean-up": lambda f: chat_model(f, clean_up_tokenization_spaces=True),
    "prefix space": bare_pipeline_step,
    "gap": with_gap,
    "ranks": lambda f: rank_model(f, encoding_name="cl100k_base"),
    "sentencepiece": lambda f: sentencepiece_model(f, eos_token=""),
    "sentencepiece, not legacy": lambda f: sentencepiece_model(f, legacy=False),
    "bert": bert_model,
    "t5": without_pipeline("google-t5/t5-small"),
    "whisper": lambda f: published("openai/whisper-tiny", f),
    "vision": lambda f: damage(published(VISION_MODEL, f)),
}


def fix(model, output, trust_remote_code=False):
    before = contents(model)
    try:
        write_fixed_copy(model, output, trust_remote_code=trust_remote_code)
    finally:
        assert contents(model) == before
    return output


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """For each build, its fixed copy and what our own loader makes of the original."""
    copies = {}
    for name, build in BUILDS.items():
        model = tmp_path_factory.mktemp("model")
        build(model)
        output = fix(model, tmp_path_factory.mktemp("fixed"))
        copies[name] = str(output), stock_probe.observe(load(model), PROBED, CHAT)
    return copies


@pytest.mark.parametrize("name", BUILDS)
def test_transformers_5_loads_the_copy(copies, name):
    folder, expected = copies[name]
    stock = AutoTokenizer.from_pretrained(folder)
    assert stock_probe.observe(stock, PROBED, CHAT) == expected
    assert verdict(folder).status == "ok"


@pytest.mark.parametrize("release", OLD_RELEASES)
@pytest.mark.slow
def test_transformers_4_loads_the_copies(copies, release):
    def install(target):
        packages = [f"transformers=={release}", "jinja2", "--target", target]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-compile", *packages],
            check=True,
        )

    tag = f"transformers-{release}-{sys.implementation.cache_tag}"
    job = {"folders": [f for f, _ in copies.values()], "texts": PROBED, "chat": CHAT}
    output = subprocess.check_output(
        # With -S it sees none of this environment's packages.
        [sys.executable, "-S", stock_probe.__file__],
        input=json.dumps(job).encode(),
        env=os.environ | {"PYTHONPATH": str(create_once(cache_dir() / tag, install))},
    )
    result = json.loads(output)
    assert result["version"] == release
    for name, (folder, expected) in copies.items():
        if release == "4.40.2":  # Named tokens came later.
            expected = expected | {"image": None}
        assert result["seen"][folder] == expected, name


def test_stock_processor_loads_the_copy(copies):
    folder, expected = copies["vision"]
    processor = AutoProcessor.from_pretrained(folder)
    assert processor.tokenizer.encode(PROBED[2]) == expected["ids"][2]


def test_copy_is_a_whole_model_that_can_be_saved_over(tmp_path):
    model = tmp_path / "model"
    damaged_model(model)
    (model / "model.safetensors").write_bytes(b"weights")
    for name in ("1_Pooling", ".git", "checkpoint-5"):
        (model / name).mkdir()
        (model / name / "config.json").write_text("{}")
    copy = fix(model, tmp_path / "new/copy")
    assert (copy / "model.safetensors").read_bytes() == b"weights"
    (copy / "model.safetensors").write_bytes(b"trained further")
    assert (model / "model.safetensors").read_bytes() == b"weights"
    assert not (copy / MODEL_CONFIG).samefile(model / MODEL_CONFIG)
    assert [path.name for path in copy.iterdir() if path.is_dir()] == ["1_Pooling"]
    assert list(copy.parent.iterdir()) == [copy]


@pytest.fixture
def with_weights(tmp_path):
    chat_model(tmp_path / "model")
    (tmp_path / "model/model.safetensors").write_bytes(bytes(10**6))
    return tmp_path / "model"


@pytest.mark.parametrize("same_file_system", [True, False])
def test_weights_are_linked_on_request(with_weights, monkeypatch, same_file_system):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    if not same_file_system:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    copy = with_weights.with_name("copy")
    write_fixed_copy(with_weights, copy, trust_remote_code=False, link=True)
    assert (copy / "model.safetensors").samefile(with_weights / "model.safetensors")
    assert (copy / "model.safetensors").is_symlink() != same_file_system


@pytest.mark.parametrize("can_clone", [True, False])
def test_only_a_clone_needs_no_space(with_weights, monkeypatch, can_clone):
    def clone(target, request, source):
        if not can_clone:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        target.write(os.pread(source, 10**7, 0))

    monkeypatch.setattr(copying.fcntl, "ioctl", clone)
    monkeypatch.setattr(copying.shutil, "disk_usage", lambda _: mock.Mock(free=500_000))
    copy = with_weights.with_name("copy")
    if can_clone:
        assert (fix(with_weights, copy) / "model.safetensors").stat().st_size == 10**6
    else:
        with pytest.raises(CheckpointError, match=r"has 500kB free.*--link"):
            fix(with_weights, copy)
        assert list(copy.parent.iterdir()) == [with_weights]


def test_trusted_code_is_kept(tmp_path):
    reference = damaged_model(tmp_path / "house")
    (tmp_path / "house" / CONFIG).write_text(
        (tmp_path / "house" / CONFIG).read_text("utf-8-sig"), "utf-8"
    )
    add_code(tmp_path / "house", "")
    copy = fix(tmp_path / "house", tmp_path / "house_copy", trust_remote_code=True)
    stock = AutoTokenizer.from_pretrained(copy, trust_remote_code=True)
    assert type(stock).__name__ == "HouseTokenizer"
    assert_chat_model(stock, reference)


@pytest.mark.parametrize(
    "output", ["model", "model/copy", "link/copy", "full", "full/file"]
)
def test_output_that_would_overwrite_something(tmp_path, output):
    chat_model(tmp_path / "model")
    (tmp_path / "link").symlink_to("model")
    (tmp_path / "full").mkdir()
    (tmp_path / "full/file").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="another --output"):
        fix(tmp_path / "model", tmp_path / output)
    assert contents(tmp_path) == before


def test_broken_model_leaves_no_output(tmp_path):
    rank_model(tmp_path / "model")
    with pytest.raises(CheckpointError, match="split pattern"):
        fix(tmp_path / "model", tmp_path / "copy")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
