"""A file reads the same however it was saved, or its fault is named."""

import json

import pytest

from vllm.longtail.checkpoint.folder import MODEL_CONFIG, PIPELINE, read_json
from vllm.longtail.checkpoint.report import CheckpointError
from vllm.longtail.checkpoint.text import UnreadableError, decode, parse_json

# Statistics would take each of these for another encoding, or for no text at all.
TEXTS = [
    "Ã© Ã¤\nâĢ Ļ\nðŁ ĺ\n" * 50,
    "!\n\"\n#\n$\n%\n&\n'\n(\n\x01\n\x02\n",
    '{# coding: cp1251 #}<meta charset="gbk">é',
    "~{<:Ky2;S{#,~} +AGE- x",
    "{}",
]


@pytest.mark.parametrize("text", [*TEXTS, "你好", "é"])
def test_utf8_is_never_taken_for_something_else(text):
    assert decode(text.encode()) == (text, None)


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_decides(text, encoding):
    read, change = decode(text.encode(encoding))
    assert read == text
    assert change


@pytest.mark.parametrize("padding", ["", " "])
@pytest.mark.parametrize("encoding", ["gbk", "big5", "cp932"])
def test_a_code_page_is_not_taken_for_utf16(encoding, padding):
    with pytest.raises(UnreadableError, match="not Unicode text at line 2"):
        decode(f"[PAD]\n中文\n{padding}".encode(encoding))


def test_a_download_that_ends_within_a_character():
    with pytest.raises(UnreadableError, match="cut short"):
        decode('{"a": "终'.encode()[:-1])


def test_edited_json_keeps_every_value():
    values = [10**30, 1e-05, 0.1, 1.0, float("inf"), "é\\ // ,]", None]
    edited = f"// mine\n{json.dumps(values)[:-1]}, /* more */ ]"
    value, change = parse_json(edited)
    assert repr(value) == repr(values)
    assert change


def test_a_fault_is_placed_past_the_comments():
    with pytest.raises(UnreadableError, match="line 3, column 8"):
        parse_json('// é\n{\n"é": 1 "b": 2}')


def test_labels_in_a_code_page_are_not_guessed(tmp_path):
    (tmp_path / PIPELINE).write_text("{}")
    path = tmp_path / MODEL_CONFIG
    path.write_bytes('{"vocab_size": 7} // 词表'.encode("gbk"))
    assert read_json(path) == {"vocab_size": 7}
    path.write_bytes('{"id2label": {"0": "正面"}}'.encode("gbk"))
    with pytest.raises(CheckpointError, match="Save it as UTF-8"):
        read_json(path)
