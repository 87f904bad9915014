"""The ids of added tokens, and their place in the embedding."""

from types import SimpleNamespace

import pytest
from tokenizers import AddedToken

from tests.tokenizer.checkpoints import (
    AUDIO,
    CONFIG,
    END,
    IMAGE,
    MODEL_CONFIG,
    PIPELINE,
    START,
    assert_chat_model,
    assert_refused,
    byte_pipeline,
    chat_model,
    edit,
    entry,
    load,
    sentencepiece_model,
    update,
    verdict,
    word_list_model,
    write,
)
from vllm.longtail.checkpoint.folder import Folder
from vllm.longtail.tokenizer.added_tokens import _Table
from vllm.longtail.tokenizer.tokens import Token


def renumber(folder, token, index, files=(PIPELINE, CONFIG)):
    if PIPELINE in files:
        with edit(folder / PIPELINE) as pipeline:
            next(t for t in pipeline["added_tokens"] if t["content"] == token)["id"] = (
                index
            )
    if CONFIG in files:
        with edit(folder / CONFIG) as config:
            table = config["added_tokens_decoder"]
            old = next(i for i, t in table.items() if t["content"] == token)
            table[str(index)] = table.pop(old)


@pytest.mark.parametrize("build", [chat_model, word_list_model])
@pytest.mark.parametrize("cls", ["PreTrainedTokenizerFast", "GPT2Tokenizer"])
def test_gap_keeps_the_ids(tmp_path, build, cls):
    build(tmp_path, tokenizer_class=cls)
    files = (PIPELINE, CONFIG) if build is chat_model else (CONFIG,)
    renumber(tmp_path, "<|image|>", 1000, files)
    tokenizer = load(tmp_path)
    assert tokenizer.encode("<|image|><|audio|>") == [1000, AUDIO]
    assert tokenizer.decode([1000]) == "<|image|>"
    assert tokenizer.decode([IMAGE, 950], skip_special_tokens=True) == ""
    assert len(tokenizer) == 1001


def test_gap_after_a_sentencepiece_model(tmp_path):
    sentencepiece_model(tmp_path)
    write(tmp_path / "added_tokens.json", {"<tool>": 820})
    assert load(tmp_path).encode("<tool>", add_special_tokens=False) == [820]


def test_hole_in_the_base_vocabulary(tmp_path):
    chat_model(tmp_path)
    with edit(tmp_path / PIPELINE) as pipeline:
        del pipeline["model"]["vocab"]["ÿ"]
    assert load(tmp_path).encode("<|start|><|audio|>") == [START, AUDIO]


def test_gap_too_wide_to_be_meant(tmp_path):
    chat_model(tmp_path)
    renumber(tmp_path, "<|image|>", 10**9)
    assert_refused(tmp_path, CONFIG, "the limit is")


def test_one_token_with_two_ids(tmp_path):
    chat_model(tmp_path)
    renumber(tmp_path, "<|audio|>", 1000, [CONFIG])
    assert_refused(tmp_path, CONFIG, f"1000, but {PIPELINE} gives it the id {AUDIO}")


def test_two_ids_in_the_older_file(tmp_path):
    chat_model(tmp_path)
    write(tmp_path / "added_tokens.json", {"<|audio|>": 1000})
    assert_refused(tmp_path, "added_tokens.json", "<|audio|>")


@pytest.mark.parametrize("index", [40, AUDIO])
def test_one_id_for_two_tokens(tmp_path, index):
    chat_model(tmp_path)
    with edit(tmp_path / CONFIG) as config:
        config["added_tokens_decoder"][str(index)] = entry("<|tool|>")
    assert_refused(tmp_path, CONFIG, "gives that id to")


@pytest.mark.parametrize("file", [CONFIG, PIPELINE])
def test_spare_token_renamed_in_one_file(tmp_path, file):
    spare, reference = byte_pipeline(), byte_pipeline()
    spare.add_special_tokens(["<|reserved_7|>"])
    reference.add_special_tokens(["<|tool|>"])
    chat_model(tmp_path, spare)
    text = (tmp_path / file).read_text(encoding="utf-8")
    (tmp_path / file).write_text(text.replace("reserved_7", "tool"), encoding="utf-8")
    assert_chat_model(load(tmp_path), reference)


def test_many_renames_copy_the_vocabulary_once(tmp_path):
    """A copy for each would make the check quadratic."""
    spare = {f"<unused{index}>": index for index in range(3)}
    source = SimpleNamespace(vocab=spare, pipeline={"model": {}}, file=PIPELINE)
    table, copies = _Table(Folder(tmp_path), source), []
    for index in range(3):
        table.add(Token(f"<sound{index}>", CONFIG, id=index))
        copies.append(table.base)
    assert copies[0] == {f"<sound{index}>": index for index in range(3)}
    assert copies[0] is copies[-1] is not spare


def test_token_that_only_the_older_file_has(tmp_path):
    reference = chat_model(tmp_path)
    write(tmp_path / "added_tokens.json", {"<tool>": AUDIO + 1, "<stale>": 32000})
    reference.add_tokens(["<tool>"])
    assert_chat_model(load(tmp_path), reference)


@pytest.mark.parametrize(
    "reshape",
    [
        lambda table: {index: token["content"] for index, token in table.items()},
        lambda table: {token["content"]: int(index) for index, token in table.items()},
        lambda table: [token | {"id": int(index)} for index, token in table.items()],
        lambda table: {i: {"content": token["content"]} for i, token in table.items()},
        lambda table: None,
    ],
)
def test_decoder_table_in_any_shape(tmp_path, reshape):
    reference = chat_model(tmp_path)
    with edit(tmp_path / CONFIG) as config:
        config["added_tokens_decoder"] = reshape(config["added_tokens_decoder"])
    assert_chat_model(load(tmp_path), reference)


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_flags_of_added_tokens_hold(tmp_path, model_type):
    reference = byte_pipeline()
    reference.add_tokens([AddedToken("<|end|>", rstrip=True, special=True)])
    chat_model(tmp_path, reference, model_type, tokenizer_class="Qwen2Tokenizer")
    with edit(tmp_path / CONFIG) as config:
        config["added_tokens_decoder"][str(END)]["rstrip"] = True
    assert_chat_model(load(tmp_path), reference)


def test_markers_past_the_embedding_only_warn(tmp_path):
    reference = chat_model(tmp_path)
    update(tmp_path / MODEL_CONFIG, vocab_size=IMAGE)
    assert_chat_model(load(tmp_path), reference)
    assert "'<|image|>', '<|audio|>'" in verdict(tmp_path).report.warnings[0]


@pytest.mark.parametrize(
    "config", [{"vocab_size": 800}, {"text_config": {"vocab_size": 800}}]
)
def test_words_past_the_embedding(tmp_path, config):
    chat_model(tmp_path)
    write(tmp_path / MODEL_CONFIG, {"model_type": "llava", **config})
    assert_refused(tmp_path, PIPELINE, "100 ordinary tokens")


def test_opening_token_past_the_embedding(tmp_path):
    chat_model(tmp_path, add_bos_token=True)
    update(tmp_path / MODEL_CONFIG, vocab_size=START)
    assert_refused(tmp_path, PIPELINE, "in every prompt")


def test_vocabulary_of_a_smaller_model(tmp_path):
    chat_model(tmp_path)
    update(tmp_path / MODEL_CONFIG, vocab_size=50257, eos_token_id=50256)
    assert_refused(tmp_path, PIPELINE, "another model's vocabulary")
