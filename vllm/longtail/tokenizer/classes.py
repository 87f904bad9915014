"""Which tokenizer class a checkpoint asks for, and whether it exists."""

import inspect
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.models.auto import tokenization_auto

from vllm.longtail.checkpoint.folder import CONFIG, MODEL_CONFIG, PIPELINE, Folder, Json
from vllm.longtail.checkpoint.report import Kind, quote

# The generic class, by the name that transformers 4 and 5 both know.
GENERIC = "PreTrainedTokenizerFast"

_GENERIC_NAMES = frozenset(
    {
        *("PreTrainedTokenizer", "PreTrainedTokenizerBase", "TokenizersBackend"),
        *("PythonBackend", "SentencePieceBackend", "MistralCommonBackend"),
    }
)

TokenizerClass = type[Any]


@dataclass(frozen=True)
class Classes:
    # The name in the files, and the file that has it.
    name: object
    file: str
    # The model-specific classes for that name and for the model's type.
    named: TokenizerClass | None
    usual: TokenizerClass | None
    # The name is not one of transformers' classes as it is written.
    unknown: bool
    # Where auto_map says that the checkpoint's own class is, and if it is there.
    code: str | None
    code_present: bool

    @property
    def candidates(self) -> list[TokenizerClass]:
        return [cls for cls in (self.named, self.usual) if cls]

    @property
    def intended(self) -> TokenizerClass | None:
        """The class whose conventions hold where the files are silent."""
        return self.named or (self.usual if self.unknown or not self.name else None)

    @property
    def registered_by_plugin(self) -> bool:
        return bool(
            self.named and not self.named.__module__.startswith("transformers.")
        )


def read_classes(folder: Folder) -> Classes:
    name, file = folder.table(CONFIG).get("tokenizer_class"), CONFIG
    model_config = folder.table(MODEL_CONFIG)
    if name is None:
        name, file = model_config.get("tokenizer_class"), MODEL_CONFIG
    exact = _find(name)
    usual = _find(usual_class_name(model_config))
    code = _code_reference(folder.table(CONFIG).get("auto_map"))
    return Classes(
        name=name,
        file=file,
        named=_specific(exact or _find(_respell(name))),
        usual=_specific(usual),
        unknown=name is not None and exact is None,
        code=code,
        # "owner/repo--module.Class" names code in another repository.
        code_present=bool(code) and ("--" in str(code) or _module_file(code) in folder),
    )


def usual_class_name(model_config: Json) -> str | None:
    return tokenization_auto.TOKENIZER_MAPPING_NAMES.get(
        str(model_config.get("model_type"))
    )


def note_class_faults(
    folder: Folder, classes: Classes, source_file: str, used: TokenizerClass | None
) -> None:
    if classes.code and not classes.code_present:
        missing = _module_file(classes.code)
        detail = (
            f"auto_map needs {quote(missing)}, which is absent, so used {source_file}"
        )
        folder.report.repair(Kind.CLASS, CONFIG, detail)
    elif classes.unknown and not classes.code:
        detail = f"no class is named {quote(classes.name)}, so used {source_file}"
        folder.report.repair(Kind.CLASS, classes.file, detail)
    elif classes.name and used is not classes.named and source_file != PIPELINE:
        detail = f"{quote(classes.name)} is not the class for {source_file}"
        folder.report.repair(Kind.CLASS, classes.file, detail)


def class_name(tokenizer: object) -> str:
    """The name of a loaded tokenizer's class, less that of vLLM's wrapper."""
    return type(tokenizer).__name__.removeprefix("Cached")


def family(cls: TokenizerClass | None) -> str:
    """'Llama' for LlamaTokenizer; empty for the generic class."""
    return cls.__name__.removesuffix("Fast").removesuffix("Tokenizer") if cls else ""


def frames_prompts_itself(cls: TokenizerClass | None) -> bool:
    """Whether the class picks the tokens round a prompt by language or task."""
    setters = ("set_prefix_tokens", "set_src_lang_special_tokens")
    return any(hasattr(cls, setter) for setter in setters)


def vocabulary_files(cls: TokenizerClass) -> set[str]:
    """The files that the class builds its vocabulary from, but tokenizer.json."""
    files = cls.vocab_files_names.items()
    skipped = ("tokenizer_file", "tokenizer_config_file", "normalizer_file")
    return {name for key, name in files if key not in skipped}


def default_tokens(cls: TokenizerClass | None) -> dict[str, str]:
    """The special tokens that the class assumes when the files name none."""
    parameters = inspect.signature(cls.__init__).parameters.values() if cls else ()
    return {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.name.endswith("_token") and isinstance(parameter.default, str)
    }


def _find(name: object) -> TokenizerClass | None:
    if not isinstance(name, str) or not name.isidentifier():
        return None
    if name.removesuffix("Fast") in _GENERIC_NAMES:
        return PreTrainedTokenizerBase
    try:
        cls = tokenization_auto.tokenizer_class_from_name(name)
    except (ImportError, RecursionError):
        return None
    is_tokenizer = isinstance(cls, type) and issubclass(cls, PreTrainedTokenizerBase)
    return cls if is_tokenizer else None


def _specific(cls: TokenizerClass | None) -> TokenizerClass | None:
    return None if cls is None or cls.__name__ in _GENERIC_NAMES else cls


def _respell(name: object) -> str | None:
    wanted = str(name).strip().lower().removesuffix("fast")
    known = tokenization_auto.TOKENIZER_MAPPING_NAMES.values()
    return next((k for k in known if k and k.lower() == wanted), None)


def _code_reference(auto_map: object) -> str | None:
    entry = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    # The entry is [slow, fast], and transformers prefers the fast one.
    options = reversed(entry) if isinstance(entry, list) else [entry]
    return next((o for o in options if isinstance(o, str) and o), None)


def _module_file(code: str | None) -> str:
    return f"{str(code).rpartition('.')[0]}.py"
