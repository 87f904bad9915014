"""The tokenizer that a checkpoint's files define, whatever class loads them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
from tokenizers import Tokenizer

from vllm.longtail.checkpoint.folder import CONFIG, PIPELINE, Folder, Json
from vllm.longtail.checkpoint.report import is_library_failure, quote_some, summarize
from vllm.longtail.checkpoint.text import DOWNLOAD_AGAIN

from . import prompt_tokens
from .added_tokens import (
    AddedTokens,
    read_added_tokens,
    with_gaps_filled,
    with_special_tokens,
)
from .chat_template import ChatTemplates, check_syntax, read_chat_templates
from .classes import Classes, default_tokens, frames_prompts_itself, note_class_faults
from .prompt_tokens import PromptTokens
from .settings import read_settings
from .sources import read_source
from .sources.source import Source
from .special_tokens import (
    SpecialTokens,
    imply_roles,
    read_special_tokens,
    settle_roles,
)


@dataclass(frozen=True)
class Definition:
    folder: Folder
    settings: Json
    classes: Classes
    source: Source
    special: SpecialTokens
    added: AddedTokens
    # Every token whose id the files state.
    vocab: Mapping[str, int]
    # None where the files leave it to the class.
    prompt: PromptTokens | None
    templates: ChatTemplates | None
    # The checkpoint's or a plugin's own class does the tokenizing.
    by_own_code: bool

    @cached_property
    def pipeline(self) -> Json:
        """The complete tokenizer.json. Only for a source that has a pipeline."""
        assert self.source.pipeline
        base = self.added.base
        if len(base) <= max(base.values()):
            # `tokenizers` numbers added tokens by counting, which holes upset.
            base = self.vocab
        post_processor = self.source.post_processor
        if self.prompt not in (None, prompt_tokens.from_post_processor(post_processor)):
            assert self.prompt
            post_processor = prompt_tokens.as_post_processor(
                self.prompt, self.vocab, replacing=post_processor
            )
        added = [{"id": i, **token.as_json()} for i, token in self.added.by_id.items()]
        return self.source.pipeline(base) | {
            "added_tokens": added,
            "post_processor": post_processor,
            # Limits saved by a training run do not apply to prompts.
            "truncation": None,
            "padding": None,
        }

    @cached_property
    def backend(self) -> Tokenizer:
        try:
            backend = Tokenizer.from_buffer(msgspec.json.encode(self.pipeline))
        except BaseException as error:
            if not is_library_failure(error):
                raise
            cause = f"is not a usable tokenizer ({summarize(error)}). {DOWNLOAD_AGAIN}"
            raise self.folder.error(self.source.file, cause) from None
        backend.encode_special_tokens = bool(self.settings.get("split_special_tokens"))
        return backend


def define(folder: Folder, classes: Classes, *, by_own_code: bool) -> Definition:
    """Read the files, and raise CheckpointError where they are ambiguous."""
    settings = read_settings(folder)
    special = read_special_tokens(folder, settings)
    if by_own_code:
        source = Source(CONFIG, None)
    else:
        source = read_source(folder, settings, classes, special)
        note_class_faults(folder, classes, source.file, source.cls)
    added = read_added_tokens(folder, settings, source, special)
    vocab = {**added.base, **added.ids}

    settle_roles(special, folder, vocab, source.roles)
    usual = {r: text for r, text in default_tokens(source.cls).items() if text in vocab}
    marked = {token.content: i for i, token in added.by_id.items() if token.special}
    imply_roles(special, folder, usual | dict(source.roles), marked)
    added = with_gaps_filled(folder, with_special_tokens(added, special))
    if source.library:
        # These libraries never see an added token: it is cut out of the raw text.
        raw = {
            index: replace(token, flags={**token.flags, "normalized": False})
            for index, token in added.by_id.items()
        }
        added = replace(added, by_id=raw)
    vocab |= added.ids
    unnumbered = dict.fromkeys(t.content for t in special.all if t.content not in vocab)
    if source.vocab and unnumbered:
        detail = f"no file has an id for {quote_some(unnumbered)}; appended at the end"
        folder.report.warn(CONFIG, detail)
    if templates := read_chat_templates(folder):
        check_syntax(folder, templates)

    return Definition(
        folder=folder,
        settings=settings,
        classes=classes,
        source=source,
        special=special,
        added=added,
        vocab=vocab,
        prompt=_prompt_tokens(folder, settings, source, special, vocab),
        templates=templates,
        by_own_code=by_own_code,
    )


def _prompt_tokens(
    folder: Folder,
    settings: Json,
    source: Source,
    special: SpecialTokens,
    vocab: Mapping[str, int],
) -> PromptTokens | None:
    if not source.pipeline or frames_prompts_itself(source.cls):
        return None
    switches = dict(source.switches)
    for key in ("add_bos_token", "add_eos_token"):
        if settings.get(key) is not None:
            switches[key] = settings[key]
    try:
        stated = prompt_tokens.from_post_processor(source.post_processor)
        named = dict(prompt_tokens.named_ids(source.post_processor))
        stale = [
            text for text, index in named.items() if vocab.get(text, index) != index
        ]
        is_numbered = {*stated.before, *stated.after} <= set(vocab.values())
    except (AttributeError, KeyError, TypeError):
        cause = f"has a post_processor that cannot be read. {DOWNLOAD_AGAIN}"
        raise folder.error(PIPELINE, cause) from None
    prompt = prompt_tokens.apply_switches(
        stated, folder, switches, source.cls, special, vocab
    )
    kept = {*stated.before, *stated.after} & {*prompt.before, *prompt.after}
    if kept and (not is_numbered or any(named[text] in kept for text in stale)):
        raise folder.error(
            PIPELINE,
            f"its post_processor gives {quote_some(stale or named)} other ids than "
            "its vocabulary does. Keep the ids that the model was trained with.",
        )
    return prompt
