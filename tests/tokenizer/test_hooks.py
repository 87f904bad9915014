"""The places where the engine loads a tokenizer."""

import copy
import itertools
import logging
import multiprocessing
import os
import pickle
import re
import subprocess
import sys
import tempfile
import types
from concurrent.futures import ProcessPoolExecutor
from importlib.resources import files
from pathlib import Path

import huggingface_hub
import pytest
from transformers import AutoTokenizer, BertConfig

import vllm
from tests.tokenizer.checkpoints import (
    CONFIG,
    LLAMA_TRAINING,
    MODEL_CONFIG,
    START,
    TEXTS,
    assert_chat_model,
    assert_refused,
    assert_same,
    byte_pipeline,
    chat_model,
    contents,
    damaged_model,
    load,
    sentencepiece_model,
    update,
    verdict,
)
from tests.tools.mirror import serve_mirror
from vllm.config import ModelConfig
from vllm.longtail.checkpoint.report import CheckpointError
from vllm.longtail.tokenizer.hooks import repairing
from vllm.tokenizers import (
    cached_tokenizer_from_config,
    get_tokenizer,
    maybe_make_thread_pool,
)
from vllm.tokenizers.ergo import CONTROL_PIECES
from vllm.transformers_utils.processor import (
    get_processor,
    get_processor_cls_name_from_config,
)


@pytest.fixture
def log():
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("vllm.longtail.tokenizer")
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)


def test_one_line_says_what_was_repaired(tmp_path, log):
    damaged_model(tmp_path)
    load(tmp_path)
    load(tmp_path)
    # As the renderer does, in search of a chat template.
    get_processor(str(tmp_path), processor_cls=(object,))
    (line,) = log
    assert line.startswith(f"Repaired the tokenizer of {tmp_path}: ")
    for part in ("byte order mark", "extra_special_tokens", "FutureTokenizer"):
        assert part in line


def test_nothing_is_logged_for_a_sound_tokenizer(tmp_path, log):
    chat_model(tmp_path)
    load(tmp_path)
    assert log == []


@pytest.mark.parametrize("mode", ["hf", "deepseek_v32", "deepseek_v4", "cohere"])
def test_modes(tmp_path, mode):
    reference = damaged_model(tmp_path)
    assert_same(load(tmp_path, tokenizer_mode=mode), reference)


def test_mistral_mode_keeps_its_own_library(tmp_path):
    tekken = (files("mistral_common") / "data" / "tekken_240911.json").read_bytes()
    (tmp_path / "tekken.json").write_bytes(b"\xef\xbb\xbf" + tekken)
    tokenizer = load(tmp_path, tokenizer_mode="mistral")
    assert type(tokenizer).__name__ == "MistralTokenizer"
    assert tokenizer.decode(tokenizer.encode("a b", add_special_tokens=False)) == "a b"
    (tmp_path / "tekken.json").write_bytes(tekken[:1000])
    assert_refused(tmp_path, "tekken.json", "cut short", tokenizer_mode="mistral")


def test_ergo_mode_keeps_its_own_library(tmp_path):
    training = LLAMA_TRAINING | {"control_symbols": ",".join(CONTROL_PIECES)}
    reference = sentencepiece_model(tmp_path, training)
    update(tmp_path / MODEL_CONFIG, architectures=["ErgoForCausalLM"])
    mode = "ergo"
    tokenizer = load(tmp_path, tokenizer_mode=mode)
    assert tokenizer.encode(TEXTS[2]) == reference.encode(TEXTS[2])
    assert verdict(tmp_path).tokenizer_class == type(tokenizer).__name__

    file = tmp_path / "tokenizer.model"
    file.write_bytes(file.read_bytes()[:1000])
    assert_refused(tmp_path, file.name, "cut short", tokenizer_mode=mode)


def test_options_of_the_caller_hold(tmp_path):
    chat_model(tmp_path, byte_pipeline(""), "gpt2", tokenizer_class="GPT2Tokenizer")
    assert load(tmp_path, add_prefix_space=True).tokenize("the") == ["Ġthe"]


@pytest.mark.parametrize("wanted", [True, False])
def test_a_caller_that_chooses_bos_still_gets_the_repairs(tmp_path, wanted):
    """As lm-eval does. This class would split the text in its own way."""
    settings = {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": not wanted}
    reference = chat_model(tmp_path, **settings)
    tokenizer = load(tmp_path, add_bos_token=wanted)
    for each in (tokenizer, pickle.loads(pickle.dumps(tokenizer))):
        for text in TEXTS:
            assert each.encode(text) == [START] * wanted + reference.encode(text).ids


def test_repair_survives_pickling_and_leaves_nothing(tmp_path, monkeypatch):
    folder, scratch = tmp_path / "model", tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    reference = damaged_model(folder)
    update(folder / MODEL_CONFIG, model_type="gpt2")
    tokenizer = maybe_make_thread_pool(load(folder))
    assert list(scratch.iterdir()) == []
    for duplicate in (pickle.loads(pickle.dumps(tokenizer)), copy.deepcopy(tokenizer)):
        assert_chat_model(duplicate, reference)
        assert duplicate.name_or_path == str(folder)


def encode_in(folder):
    return get_tokenizer(str(folder)).encode(TEXTS[2])


def test_many_processes_load_a_read_only_folder(tmp_path):
    reference = damaged_model(tmp_path)
    for path in (*tmp_path.iterdir(), tmp_path):
        path.chmod(0o555)
    before = contents(tmp_path), tmp_path.stat().st_mtime_ns
    with ProcessPoolExecutor(6, multiprocessing.get_context("fork")) as pool:
        results = list(pool.map(encode_in, [tmp_path] * 12))
    assert results == [reference.encode(TEXTS[2]).ids] * 12
    assert (contents(tmp_path), tmp_path.stat().st_mtime_ns) == before


def test_hub_name_offline_at_a_revision(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    (repository / "refs/tuned").write_text("b" * 40)
    chat_model(repository / "snapshots" / ("a" * 40), byte_pipeline(""))
    reference = damaged_model(repository / "snapshots" / ("b" * 40))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    for mode in ("hf", "deepseek_v32"):
        tokenizer = get_tokenizer(
            "someone/model", revision="tuned", tokenizer_mode=mode
        )
        assert_same(tokenizer, reference)
        assert tokenizer.name_or_path == "someone/model"


def test_modelscope_name(tmp_path, monkeypatch):
    """With a stand-in for the ModelScope client, whose download is a local folder."""
    reference = damaged_model(tmp_path / "someone/model")
    client = types.SimpleNamespace(
        snapshot_download=lambda model_id, **_: str(tmp_path / model_id),
        get_model_cache_root=lambda: str(tmp_path),
    )
    for module in ("hub.snapshot_download", "utils.file_utils"):
        monkeypatch.setitem(sys.modules, f"modelscope.{module}", client)
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "true")
    assert_chat_model(get_tokenizer("someone/model"), reference)
    assert_chat_model(
        repairing(AutoTokenizer.from_pretrained)("someone/model"), reference
    )
    assert verdict("someone/model").status == "repaired"


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("GatedRepo", "is gated"),
        pytest.param("RepoNotFound", "neither a folder", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.slow
def test_a_gated_repository_is_not_taken_for_a_typo(tmp_path, code, words):
    with serve_mirror() as hub:
        hub.faults, hub.headers = {"": itertools.repeat(401)}, {"X-Error-Code": code}
        result = subprocess.run(
            [
                Path(sys.executable).with_name("vllm"),
                "tokenizer",
                "check",
                "someone/model",
            ],
            env=os.environ
            | {
                "HF_ENDPOINT": hub.url(),
                "HF_HOME": str(tmp_path),
                "HF_HUB_OFFLINE": "0",
                "no_proxy": "127.0.0.1",
            },
            capture_output=True,
            text=True,
        )
    assert result.returncode == 1
    assert words in result.stdout and "hf auth login" in result.stdout


def test_separate_tokenizer_is_held_against_the_served_model(tmp_path):
    chat_model(tmp_path)
    config = types.SimpleNamespace(
        model="someone/model",
        tokenizer=str(tmp_path),
        skip_tokenizer_init=False,
        runner_type="generate",
        tokenizer_mode="auto",
        tokenizer_revision=None,
        trust_remote_code=False,
        get_vocab_size=lambda: 600,
    )
    with pytest.raises(CheckpointError, match="embedding of 600 rows"):
        cached_tokenizer_from_config(config)


def test_subfolder(tmp_path):
    chat_model(tmp_path, byte_pipeline(""))
    reference = damaged_model(tmp_path / "speech")
    load_repaired = repairing(AutoTokenizer.from_pretrained)
    assert_chat_model(load_repaired(tmp_path, subfolder="speech"), reference)


@pytest.mark.slow
def test_other_readers_of_the_config(tmp_path):
    chat_model(tmp_path, model_max_length=77, processor_class="HouseProcessor")
    (tmp_path / CONFIG).write_text((tmp_path / CONFIG).read_text("utf-8"), "utf-16")
    config = BertConfig(architectures=["BertModel"], position_embedding_type="absolute")
    config.save_pretrained(tmp_path)
    assert ModelConfig(str(tmp_path), runner="pooling").max_model_len == 77
    assert get_processor_cls_name_from_config(str(tmp_path)) == "HouseProcessor"


def test_no_model_loads_a_tokenizer_past_the_hook():
    """Fails when a new upstream release adds a direct load."""
    root = Path(vllm.__file__).resolve().parent
    call = re.compile(
        r"\b(AutoTokenizer|TokenizersBackend|\w+TokenizerFast)\.from_pretrained\("
    )
    callers = {
        str(path.relative_to(root).parent)
        for path in root.rglob("*.py")
        if call.search(path.read_text(encoding="utf-8"))
    }
    # The first two run inside the hooks; the last is a script that makes a data set.
    assert callers == {
        "tokenizers",
        "transformers_utils/processors",
        "benchmarks/datasets",
    }
