"""The chat templates, from whichever file has them."""

from dataclasses import dataclass
from pathlib import PurePath

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from vllm.longtail.checkpoint.folder import (
    CONFIG,
    MODEL_CONFIG,
    PROCESSOR_CONFIG,
    TEMPLATE,
    TEMPLATE_JSON,
    Folder,
)
from vllm.longtail.checkpoint.report import Kind, quote, summarize
from vllm.longtail.checkpoint.text import DOWNLOAD_AGAIN


@dataclass(frozen=True)
class ChatTemplates:
    file: str
    by_name: dict[str, str]


def read_chat_templates(folder: Folder) -> ChatTemplates | None:
    """The first of: template files, the tokenizer's config, older places."""
    by_name = {}
    empty = empty_template_files(folder)
    for name in _template_files(folder):
        if name in empty:
            folder.report.repair(Kind.CHAT_TEMPLATE, name, "ignored it, as it is empty")
        else:
            key = "default" if name == TEMPLATE else PurePath(name).stem
            by_name[key] = folder.read_text(name)
    if "default" in by_name:
        return ChatTemplates(TEMPLATE, by_name)

    for name in (CONFIG, TEMPLATE_JSON, PROCESSOR_CONFIG, MODEL_CONFIG):
        read = folder.spare_table if name == PROCESSOR_CONFIG else folder.table
        if value := read(name).get("chat_template"):
            if (found := templates_by_name(value)) is None:
                raise folder.error(
                    name,
                    f"chat_template is {quote(value)}, which is neither a template "
                    "nor a table of named ones. Correct or remove it.",
                )
            if name != CONFIG:
                folder.report.repair(Kind.CHAT_TEMPLATE, name, "used its chat template")
            return ChatTemplates(name, found | by_name)
    return ChatTemplates(TEMPLATE, by_name) if by_name else None


def check_syntax(folder: Folder, templates: ChatTemplates) -> None:
    """Compile the templates. A model with a faulty one still serves completions."""
    for template in templates.by_name.values():
        try:
            render_jinja_template(conversations=[], chat_template=template)
        except (TemplateSyntaxError, RecursionError, SyntaxError) as error:
            if templates.file == TEMPLATE and "end of template" in str(error).lower():
                raise folder.error(
                    TEMPLATE, f"is cut short. {DOWNLOAD_AGAIN}"
                ) from None
            detail = f"chat needs --chat-template; this one has a {summarize(error)}"
            folder.report.warn(templates.file, detail)


def templates_by_name(value: object) -> dict[str, str] | None:
    match value:
        case str(template) | [str(template)]:
            return {"default": template}
        case {"name": str(name), "template": str(template)}:
            return {name: template}
        case dict(table) if all(isinstance(v, str) for v in table.values()):
            return dict(table)
        case list(entries) if all(isinstance(entry, dict) for entry in entries):
            return templates_by_name(
                {str(entry.get("name")): entry.get("template") for entry in entries}
            )
    return None


def empty_template_files(folder: Folder) -> list[str]:
    blank = b" \t\r\n\xef\xbb\xbf"
    return [n for n in _template_files(folder) if not folder.read_bytes(n).strip(blank)]


def _template_files(folder: Folder) -> list[str]:
    return ([TEMPLATE] if TEMPLATE in folder else []) + folder.named_templates()
