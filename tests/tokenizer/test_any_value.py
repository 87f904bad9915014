"""Whatever stands in the JSON files, a tokenizer works or a file is named."""

import json
import random
import shutil

import pytest

from tests.tokenizer.checkpoints import (
    CONFIG,
    PIPELINE,
    TEXTS,
    bert_model,
    byte_pipeline,
    chat_model,
    framed,
    load,
    rank_model,
    sentencepiece_model,
    word_list_model,
)
from vllm.longtail.checkpoint.report import CheckpointError

VALUES = [None, True, False, 0, -1, 7, 2**70, 1.5, "", " ", "x", "\ud800", "<|end|>"]
VALUES += [[], [[]], ["x", "y"], [None], {}, {"x": "y"}, {"type": "x"}, {"content": 1}]
SETTINGS = [
    *("tokenizer_class", "auto_map", "added_tokens_decoder", "chat_template"),
    *("pad_token", "image_token", "extra_special_tokens", "add_bos_token"),
    *("add_prefix_space", "model_max_length", "model_input_names", "padding_side"),
    *("tokenizer_file", "vocab_file", "init_inputs", "pat_str", "vocab", "merges"),
]
BUILDS = [
    lambda folder: chat_model(folder, framed(byte_pipeline(), "<|start|> $A")),
    lambda folder: chat_model(folder, tokenizer_class="GPT2Tokenizer"),
    lambda folder: rank_model(folder, encoding_name="gpt2"),
    *(word_list_model, sentencepiece_model, bert_model),
]


def replace_one_value(table, generator):
    key = generator.choice(
        list(table) if isinstance(table, dict) else range(len(table))
    )
    if isinstance(table[key], dict | list) and table[key] and generator.random() < 0.7:
        replace_one_value(table[key], generator)
    else:
        table[key] = generator.choice(VALUES)


@pytest.mark.parametrize("seed", range(len(BUILDS)))
def test_loads_or_names_a_file(tmp_path, seed):
    generator = random.Random(seed)
    (sound := tmp_path / "sound").mkdir()
    BUILDS[seed](sound)
    files = [name for name in (CONFIG, PIPELINE) if (sound / name).exists()]
    outcomes = []
    for number in range(40):
        folder = shutil.copytree(sound, tmp_path / str(number))
        path = folder / generator.choice(files)
        table = json.loads(path.read_bytes())
        if not table or (path.name == CONFIG and generator.random() < 0.5):
            table[generator.choice(SETTINGS)] = generator.choice(VALUES)
        else:
            replace_one_value(table, generator)
        path.write_text(json.dumps(table))
        try:
            tokenizer = load(folder)
            for text in TEXTS:
                assert isinstance(tokenizer.decode(tokenizer(text)["input_ids"]), str)
        except CheckpointError as error:
            assert error.path.parent == folder
            outcomes.append("refused")
        else:
            outcomes.append("loaded")
    # Many of these changes are harmless or can be repaired, and some are neither.
    assert outcomes.count("loaded") >= 15
    assert "refused" in outcomes
