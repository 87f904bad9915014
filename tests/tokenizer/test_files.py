"""Files as editors and failed downloads leave them."""

import os

import pytest

from tests.tokenizer.checkpoints import (
    CONFIG,
    END,
    MODEL_CONFIG,
    PIPELINE,
    TEMPLATE,
    assert_chat_model,
    assert_refused,
    assert_same,
    bert_model,
    byte_pipeline,
    chat_model,
    load,
    sentencepiece_model,
    update,
    verdict,
    word_list_model,
    write,
)
from vllm.longtail.checkpoint.folder import MAX_FILE_BYTES

SAVINGS = {
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "two marks": lambda text: f"\ufeff{text}".encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
}
FAILED_DOWNLOADS = {
    "Git LFS pointer": lambda _: (
        b"version https://git-lfs.github.com/spec/v1\nsize 9\n"
    ),
    "web page": lambda _: b"<!DOCTYPE html>\n<html><body>Sign in</body></html>",
    "error message": lambda _: b"Entry not found",
    "server's error": lambda _: b'{"error":"Invalid credentials"}',
    "link that was copied as text": lambda _: b"../../blobs/0123abcd",
    "zero bytes": lambda data: bytes(len(data)),
    "empty": lambda _: b"",
    "cut short": lambda data: data[: len(data) // 2],
}


def resave(path, saving):
    path.write_bytes(SAVINGS[saving](path.read_text(encoding="utf-8")))


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("build", [chat_model, word_list_model])
def test_every_file_loads_however_it_was_saved(tmp_path, build, saving):
    reference = build(tmp_path)
    # The older layout, in which each of these files is needed.
    update(tmp_path / CONFIG, "added_tokens_decoder", "chat_template", "eos_token")
    added = {t.content: i for i, t in reference.get_added_tokens_decoder().items()}
    write(tmp_path / "added_tokens.json", added)
    special = {"eos_token": "<|end|>", "additional_special_tokens": list(added)}
    write(tmp_path / "special_tokens_map.json", special)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    for path in tmp_path.iterdir():
        if path.name != MODEL_CONFIG:
            resave(path, saving)
    assert_chat_model(load(tmp_path), reference)


@pytest.mark.parametrize("saving", SAVINGS)
def test_word_piece_list_loads_however_it_was_saved(tmp_path, saving):
    reference = bert_model(tmp_path, do_lower_case=False)
    (tmp_path / PIPELINE).unlink()
    resave(tmp_path / "vocab.txt", saving)
    assert_same(load(tmp_path), reference)


def test_model_config_with_a_mark_is_read(tmp_path):
    chat_model(tmp_path)
    resave(tmp_path / MODEL_CONFIG, "utf-16")
    result = verdict(tmp_path)
    assert result.status == "repaired"
    assert [repair.file for repair in result.report.repairs] == [MODEL_CONFIG]


def test_hand_edited_json(tmp_path):
    reference = chat_model(tmp_path, note="a // b, ] /* c */")
    text = (tmp_path / CONFIG).read_text(encoding="utf-8")
    edited = "// mine\n" + text.removesuffix("\n}") + ", /* more */\n}\n\x1a"
    (tmp_path / CONFIG).write_text(edited, encoding="utf-8")
    tokenizer = load(tmp_path)
    assert_chat_model(tokenizer, reference)
    assert tokenizer.init_kwargs["note"] == "a // b, ] /* c */"


@pytest.mark.parametrize(
    ("code_page", "token"),
    [("cp1252", "<é>"), ("gbk", "<｜终｜>"), ("cp932", "<終>"), ("cp1251", "<конец>")],
)
def test_code_page_that_the_vocabulary_confirms(tmp_path, code_page, token):
    reference = byte_pipeline()
    reference.add_special_tokens([token])
    path = "C:\\José".encode(code_page, "replace").decode(code_page)
    chat_model(tmp_path, reference, chat_template=token, name_or_path=path)
    text = (tmp_path / CONFIG).read_text(encoding="utf-8")
    (tmp_path / CONFIG).write_bytes(text.encode(code_page))
    tokenizer = load(tmp_path)
    assert_same(tokenizer, reference)
    assert tokenizer.chat_template == token


def test_code_page_is_not_guessed(tmp_path):
    chat_model(tmp_path)
    text = (tmp_path / CONFIG).read_text(encoding="utf-8")
    (tmp_path / CONFIG).write_bytes(text.encode("cp1252"))
    assert_refused(tmp_path, CONFIG, "Save it as UTF-8")


@pytest.mark.parametrize("cause", FAILED_DOWNLOADS)
@pytest.mark.parametrize(
    ("build", "file"),
    [
        (chat_model, CONFIG),
        (chat_model, PIPELINE),
        (word_list_model, "vocab.json"),
    ],
)
def test_failed_download_is_named(tmp_path, build, file, cause):
    build(tmp_path)
    (tmp_path / file).write_bytes(
        FAILED_DOWNLOADS[cause]((tmp_path / file).read_bytes())
    )
    assert_refused(tmp_path, file, cause)


@pytest.mark.parametrize("cause", FAILED_DOWNLOADS)
@pytest.mark.parametrize(
    ("build", "file"),
    [(word_list_model, "merges.txt"), (sentencepiece_model, "tokenizer.model")],
)
def test_failed_download_of_other_formats_is_named(tmp_path, build, file, cause):
    build(tmp_path)
    (tmp_path / file).write_bytes(
        FAILED_DOWNLOADS[cause]((tmp_path / file).read_bytes())
    )
    assert_refused(tmp_path, file, "")


@pytest.mark.parametrize("file", ["vocab.json", "tokenizer.model", "added_tokens.json"])
def test_damage_to_a_file_that_is_not_needed_does_no_harm(tmp_path, file):
    reference = chat_model(tmp_path)
    (tmp_path / file).write_bytes(FAILED_DOWNLOADS["Git LFS pointer"](b""))
    assert_chat_model(load(tmp_path), reference)


def test_no_vocabulary(tmp_path):
    chat_model(tmp_path, tokenizer_class="GPT2Tokenizer")
    (tmp_path / PIPELINE).unlink()
    assert_refused(tmp_path, PIPELINE, "is absent")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.symlink_to("gone"), "link to a missing file"),
        (lambda path: path.mkdir(), "not a regular file"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.write_text("[" * 100_000), "nested too deeply"),
        (lambda path: path.write_text("[]"), "not a JSON object"),
        (lambda path: path.write_text('{"model": {"vocab": 3}}'), "no vocabulary"),
        (lambda path: path.write_text('{"a": 1 "b": 2}'), "line 1, column 9"),
    ],
)
def test_pipeline_that_is_something_else(tmp_path, make, cause):
    chat_model(tmp_path)
    (tmp_path / PIPELINE).unlink()
    make(tmp_path / PIPELINE)
    assert_refused(tmp_path, PIPELINE, cause)


def test_huge_file_is_not_read(tmp_path):
    chat_model(tmp_path)
    os.truncate(tmp_path / PIPELINE, MAX_FILE_BYTES + 1)
    assert "the limit" in verdict(tmp_path).reason


@pytest.mark.parametrize(
    ("settings", "attribute", "value"),
    [
        ({"model_max_length": "2048"}, "model_max_length", 2048),
        ({"padding_side": "Left"}, "padding_side", "left"),
        ({"split_special_tokens": "false"}, "split_special_tokens", False),
        ({"add_special_tokens": True}, "eos_token_id", END),
    ],
)
def test_settings_of_the_wrong_type(tmp_path, settings, attribute, value):
    reference = chat_model(tmp_path, **settings)
    tokenizer = load(tmp_path)
    assert_chat_model(tokenizer, reference)
    assert getattr(tokenizer, attribute) == value


def test_setting_with_no_meaning(tmp_path):
    chat_model(tmp_path, add_bos_token="sometimes")
    assert_refused(tmp_path, CONFIG, "add_bos_token")
