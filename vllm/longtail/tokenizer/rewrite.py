"""A definition as files, in the form that transformers 4 and 5 both read."""

import json

import msgspec
from transformers.models.auto import tokenization_auto

from vllm.longtail.checkpoint.folder import (
    ADDED_TOKENS,
    CONFIG,
    MODEL_CONFIG,
    PIPELINE,
    SPECIAL_TOKENS,
    TEMPLATE,
    Json,
)
from vllm.longtail.checkpoint.view import Changes

from .chat_template import empty_template_files
from .classes import GENERIC, TokenizerClass
from .definition import Definition
from .special_tokens import ROLES, is_token_key
from .tokens import Token

# Settings that describe the machine or the release that saved the files.
_STALE_SETTINGS = (
    *("backend", "is_local", "local_files_only", "name_or_path", "_name_or_path"),
    *("fast_tokenizer_files", "from_slow", "trust_remote_code", "tokenizer_object"),
)
# Settings that a complete tokenizer.json takes the place of.
_PIPELINE_SETTINGS = (
    *("add_prefix_space", "add_bos_token", "add_eos_token"),
    *("vocab", "merges", "post_processor", "init_inputs"),
)


def rewritten_files(definition: Definition, cls: TokenizerClass | None) -> Changes:
    """The files that make `cls`, or else the generic class, load the definition."""
    files: dict[str, bytes | None] = dict(definition.folder.resaved)
    # What these held is now in the config.
    files |= dict.fromkeys((SPECIAL_TOKENS, ADDED_TOKENS))
    files |= dict.fromkeys(empty_template_files(definition.folder))
    if definition.source.pipeline:
        files[PIPELINE] = msgspec.json.encode(definition.pipeline)
    files[CONFIG] = as_json(_config(definition, cls))
    templates = definition.templates
    if (
        templates
        and "default" in templates.by_name
        and definition.folder.named_templates()
    ):
        # Template files replace the config's templates, all of them.
        files[TEMPLATE] = templates.by_name["default"].encode()
    return files


def _config(definition: Definition, cls: TokenizerClass | None) -> Json:
    config = {
        key: value
        for key, value in definition.settings.items()
        if not is_token_key(key, value)
        and key not in (*_STALE_SETTINGS, "chat_template", "added_tokens_decoder")
        and not key.endswith("_file")
    }
    if not definition.by_own_code:
        config |= _class_settings(definition, cls)
        auto_map = config.pop("auto_map", None)
        if isinstance(auto_map, dict) and auto_map.keys() - {"AutoTokenizer"}:
            config["auto_map"] = {
                key: code for key, code in auto_map.items() if key != "AutoTokenizer"
            }
    if definition.source.pipeline:
        config = {k: v for k, v in config.items() if k not in _PIPELINE_SETTINGS}
        # Null stops a class from making up a token for the role.
        config |= dict.fromkeys(ROLES) | _pipeline_settings(definition)
    config |= _token_settings(definition)
    if templates := definition.templates:
        named = [{"name": n, "template": t} for n, t in templates.by_name.items()]
        is_single = templates.by_name.keys() == {"default"}
        config["chat_template"] = templates.by_name["default"] if is_single else named
    return config


def as_json(value: object) -> bytes:
    # ASCII, which no editor or locale can misread.
    return (json.dumps(value, indent=2) + "\n").encode()


def _class_settings(definition: Definition, cls: TokenizerClass | None) -> Json:
    settings: Json = {"tokenizer_class": cls.__name__ if cls else GENERIC}
    model_type = str(definition.folder.table(MODEL_CONFIG).get("model_type"))
    overruled = tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
    if not cls and definition.classes.usual and model_type in overruled:
        # transformers 5 ignores tokenizer_class for these model types. In this
        # file the key allows no code: it makes their class take tokenizer.json whole.
        settings["trust_remote_code"] = True
    return settings


def _pipeline_settings(definition: Definition) -> Json:
    """Settings that stop transformers 4 from changing tokenizer.json's steps."""
    settings: Json = {}
    match definition.pipeline.get("pre_tokenizer"):
        case {"type": "ByteLevel", "add_prefix_space": value}:
            settings["add_prefix_space"] = value
    match definition.pipeline.get("normalizer"):
        case {"type": "BertNormalizer", "lowercase": value}:
            settings["do_lower_case"] = value
    if prompt := definition.prompt:
        for role, ids in (("bos_token", prompt.before), ("eos_token", prompt.after)):
            index = definition.vocab.get(definition.special.text_of(role) or "")
            settings[f"add_{role}"] = ids == (index,)
    return settings


def _token_settings(definition: Definition) -> Json:
    special, numbered = definition.special, definition.added.ids

    def entry(token: Token) -> str | Json:
        # A numbered token has its flags in added_tokens_decoder.
        if token.content in numbered or not token.flags:
            return token.content
        return {"__type": "AddedToken", **token.as_json(), "special": True}

    named = {name: token and entry(token) for name, token in special.named.items()}
    settings: Json = {name: value for name, value in named.items() if name in ROLES}
    if own := {n: v for n, v in named.items() if v and n not in ROLES}:
        settings["extra_special_tokens"] = own
    if unnamed := {token.content: entry(token) for token in special.unnamed}:
        settings["additional_special_tokens"] = list(unnamed.values())
    settings["added_tokens_decoder"] = {
        str(index): token.as_json() for index, token in definition.added.by_id.items()
    }
    return settings
