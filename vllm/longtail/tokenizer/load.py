"""Load one folder's tokenizer, as its files define it."""

from vllm.longtail.checkpoint.folder import Folder
from vllm.longtail.checkpoint.model_config import embedding_rows

from .classes import read_classes
from .definition import define
from .embedding import check_embedding
from .own_code import load_by_own_code, load_without_code
from .repair import Load, Repaired, load_as_defined
from .verify import reference_name


def load_repaired(
    folder: Folder, load: Load, *, trust_remote_code: bool, rows: int | None = None
) -> Repaired:
    """Load, verify and if need be repair; `folder.report` then says how.

    `rows` is the size of the embedding, if the model is not the folder's own.
    """
    classes = read_classes(folder)
    runs_code = trust_remote_code and classes.code_present
    if runs_code or classes.registered_by_plugin:
        repaired = load_by_own_code(folder, classes, load)
    elif classes.code_present:
        repaired = load_without_code(folder, classes, load)
    else:
        repaired = load_as_defined(define(folder, classes, by_own_code=False), load)
    _check_embedding(repaired, rows or embedding_rows(folder))
    folder.report.reference = reference_name(repaired.definition)
    return repaired


def _check_embedding(repaired: Repaired, rows: int | None) -> None:
    if not rows:
        return
    definition = repaired.definition
    prompt = definition.prompt
    check_embedding(
        definition.folder,
        definition.source.file,
        repaired.tokenizer.get_vocab(),
        rows,
        special={t.content for t in definition.added.by_id.values() if t.special}
        | set(repaired.tokenizer.all_special_tokens),
        in_every_prompt=(*prompt.before, *prompt.after) if prompt else (),
    )
