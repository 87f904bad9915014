"""Small sound checkpoints for tests to damage, and ways to judge what loads.

The right ids always come from `tokenizers`, `sentencepiece` or `tiktoken`.
"""

import base64
import io
import json
import random
import shutil
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import sentencepiece
from huggingface_hub import snapshot_download
from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from vllm.longtail.checkpoint.report import CheckpointError
from vllm.longtail.tokenizer.check import check_model
from vllm.tokenizers import get_tokenizer

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CONFIG = "tokenizer_config.json"
PIPELINE = "tokenizer.json"
MODEL_CONFIG = "config.json"

TEXTS = (
    "Nothing here is one of the product's own probes, so it's a second opinion.",
    " indented once",
    "tabs\tand   runs of spaces  \n\n  17 items, 20480 bytes",
    "class Point:\n    def __init__(self):\n        self.x = 0\r\n",
    "Größe, été, e\u0301, ｆｕｌｌ, 東京タワー, 🚲",
    "MixedCase I'LL trail ",
)
# Non-ASCII, so that a wrong decoding shows.
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }} »\n{{ m.content }}<|end|>{% endfor %}"
)
CHAT = [{"role": "user", "content": "hi"}]
CHAT_PROMPT = "<|start|>user »\nhi<|end|>"
SPLIT_PATTERN = (
    r"(?i:'s|'t|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTE_VOCABULARY = 900
# The added tokens of `chat_model`, by id.
START, END, IMAGE, AUDIO = range(BYTE_VOCABULARY, BYTE_VOCABULARY + 4)


@cache
def corpus():
    lines = "\n".join(topics.values()).splitlines(keepends=True)[:4000]
    numbers = [f"{n} and  {n * 37}\n\n" for n in range(300)]
    return lines + numbers + ["Größe été 東京 naïve\n"] * 20


def random_texts(count):
    parts = [
        *" " * 8,
        "  ",
        "    ",
        "\n",
        "\t",
        "\r\n",
        "the",
        "ing",
        "class",
        "A",
        "'s",
    ]
    parts += ["0", "12", "2024", ".", "(", "==", "é", "東", "🙂", "_", "I", "object"]
    generator = random.Random(0)
    return ["".join(generator.choices(parts, k=12)) for _ in range(count)]


def write(path, value):
    path.write_text(json.dumps(value, ensure_ascii=False, indent=1), encoding="utf-8")


@contextmanager
def edit(path):
    value = json.loads(path.read_bytes())
    yield value
    write(path, value)


def update(path, *dropped, **values):
    with edit(path) as table:
        for key in dropped:
            del table[key]
        table.update(values)


def entry(content, **flags):
    plain = dict.fromkeys(("lstrip", "rstrip", "normalized", "single_word"), False)
    return {"content": content, **plain, "special": True, **flags}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@cache
def _byte_pipeline(pattern):
    tokenizer = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    tokenizer.pre_tokenizer = byte_level
    if pattern:
        split = pre_tokenizers.Split(Regex(pattern), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=BYTE_VOCABULARY,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus(), trainer)
    return tokenizer.to_str()


def byte_pipeline(pattern=SPLIT_PATTERN):
    """Byte-level BPE. With no pattern it splits as GPT-2 does."""
    tokenizer = Tokenizer.from_str(_byte_pipeline(pattern))
    tokenizer.add_special_tokens(["<|start|>", "<|end|>", "<|image|>", "<|audio|>"])
    return tokenizer


def framed(tokenizer, single):
    marks = [(t, tokenizer.token_to_id(t)) for t in single.split() if t != "$A"]
    tokenizer.post_processor = processors.TemplateProcessing(
        single, special_tokens=marks
    )
    return tokenizer


def chat_model(folder, pipeline=None, model_type="llama", **settings):
    """Write a chat model with the generic class, and return its reference."""
    pipeline = pipeline or byte_pipeline()
    folder.mkdir(parents=True, exist_ok=True)
    pipeline.save(str(folder / PIPELINE))
    added = pipeline.get_added_tokens_decoder()
    sound = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|start|>",
        "eos_token": "<|end|>",
        "added_tokens_decoder": {i: entry(t.content) for i, t in added.items()},
        "chat_template": TEMPLATE,
    }
    write(folder / CONFIG, sound | settings)
    ids = {"bos_token_id": START, "eos_token_id": END}
    write(folder / MODEL_CONFIG, {"model_type": model_type, "vocab_size": 1024, **ids})
    return pipeline


def damage(folder):
    """Several faults at once, none of which changes what the files define."""
    with edit(folder / CONFIG) as config:
        tokens = list(config["added_tokens_decoder"].values())[:2]
        config |= {"tokenizer_class": "FutureTokenizer", "extra_special_tokens": tokens}
        template = {"chat_template": config.pop("chat_template")}
    if not (folder / "chat_template.json").exists():
        write(folder / "chat_template.json", template)
    for name, encoding in (
        (CONFIG, "utf-8-sig"),
        (PIPELINE, "utf-16"),
        ("chat_template.json", "utf-16"),
    ):
        text = (folder / name).read_text(encoding="utf-8")
        (folder / name).write_text(text, encoding, newline="\r\n")


def damaged_model(folder):
    reference = chat_model(folder)
    damage(folder)
    return reference


def word_list_model(folder, pattern="", **settings):
    """As `chat_model`, but with vocab.json and merges.txt for tokenizer.json."""
    pipeline = chat_model(folder, byte_pipeline(pattern), **settings)
    (folder / PIPELINE).unlink()
    pipeline.model.save(str(folder))
    return pipeline


@cache
def ranks():
    printable = [b for b in range(256) if chr(b).isprintable() and b != 32]
    others = sorted(set(range(256)) - set(printable))
    byte_of = {chr(b): b for b in printable}
    byte_of |= {chr(256 + n): b for n, b in enumerate(others)}
    vocab = byte_pipeline().get_vocab(with_added_tokens=False)
    return {bytes(map(byte_of.get, token)): rank for token, rank in vocab.items()}


def rank_model(folder, name="tiktoken.model", **settings):
    chat_model(folder, tokenizer_class="TiktokenTokenizer", **settings)
    (folder / PIPELINE).unlink()
    ordered = sorted(ranks().items(), key=lambda item: item[1])
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ordered]
    (folder / name).write_bytes(b"".join(lines))


LLAMA_TRAINING = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
}


@cache
def _train_sentencepiece(options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()),
        model_writer=model,
        vocab_size=800,
        num_threads=1,
        minloglevel=2,
        **dict(options),
    )
    return model.getvalue()


def sentencepiece_model(folder, training=LLAMA_TRAINING, **settings):
    """Write a Llama-style model with only tokenizer.model; return its reference."""
    model = _train_sentencepiece(tuple(training.items()))
    (folder / "tokenizer.model").write_bytes(model)
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    write(folder / CONFIG, {"tokenizer_class": "LlamaTokenizer", **roles, **settings})
    ids = {"bos_token_id": 1, "eos_token_id": 2}
    write(folder / MODEL_CONFIG, {"model_type": "llama", "vocab_size": 832, **ids})
    return sentencepiece.SentencePieceProcessor(model_proto=model)


def bert_model(folder, **settings):
    pipeline = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    pipeline.normalizer = normalizers.BertNormalizer(lowercase=False)
    pipeline.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pipeline.decoder = decoders.WordPiece()
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pipeline.train_from_iterator(
        corpus()[:800],
        trainers.WordPieceTrainer(
            vocab_size=500, special_tokens=special, show_progress=False
        ),
    )
    framed(pipeline, "[CLS] $A [SEP]").save(str(folder / PIPELINE))
    pipeline.model.save(str(folder))
    write(folder / CONFIG, settings)
    write(folder / MODEL_CONFIG, {"model_type": "bert", "vocab_size": 512})
    return pipeline


def add_code(folder, statement):
    """Give the checkpoint a class of its own, whose module first runs `statement`."""
    (folder / "tokenization_house.py").write_text(
        f"{statement}\n"
        "from transformers import PreTrainedTokenizerFast\n"
        "class HouseTokenizer(PreTrainedTokenizerFast): pass\n"
    )
    auto_map = {"AutoTokenizer": [None, "tokenization_house.HouseTokenizer"]}
    update(folder / CONFIG, tokenizer_class="HouseTokenizer", auto_map=auto_map)


def published(name, folder, *, weights=False):
    """Fill `folder` with a published model's files, to be changed at will."""
    patterns = ["*.json", "*.txt", "*.model", *(["model.safetensors"] * weights)]
    snapshot = snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*")
    folder.mkdir(exist_ok=True)
    for file in Path(snapshot).iterdir():
        if file.suffix in (".json", ".txt", ".model"):
            shutil.copyfile(file, folder / file.name)
        elif weights and file.name == "model.safetensors":
            (folder / file.name).symlink_to(file.resolve())
    return folder


def load(folder, **options):
    """Load as the engine does, and check that the folder is left alone."""
    before = contents(folder)
    try:
        return get_tokenizer(str(folder), **options)
    finally:
        assert contents(folder) == before


def verdict(folder, trust_remote_code=False):
    return check_model(str(folder), trust_remote_code=trust_remote_code, revision=None)


def assert_same(tokenizer, reference, texts=TEXTS):
    """`tokenizer` gives the ids and text of a `tokenizers` pipeline."""
    added = [token.content for token in reference.get_added_tokens_decoder().values()]
    for text in (*texts, *(f"a{token}b {token} c" for token in added[-5:])):
        ids = reference.encode(text).ids
        assert tokenizer(text)["input_ids"] == ids, text
        for skip in (False, True):
            options = {"skip_special_tokens": skip}
            decoded = tokenizer.decode(
                ids, clean_up_tokenization_spaces=False, **options
            )
            assert decoded == reference.decode(ids, **options)
    assert reference.get_vocab().items() <= tokenizer.get_vocab().items()


def assert_chat_model(tokenizer, reference):
    assert_same(tokenizer, reference)
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (START, END)
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) == CHAT_PROMPT
    assert len(tokenizer) == reference.get_vocab_size()


def assert_refused(folder, file, cause, **options):
    with pytest.raises(CheckpointError) as refusal:
        load(folder, **options)
    assert str(refusal.value).startswith(f"{folder / file}: ")
    assert cause in str(refusal.value)
