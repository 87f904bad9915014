"""What a checkpoint's files say, before the engine is asked."""

import argparse
import hashlib
from dataclasses import dataclass
from fnmatch import fnmatch

import msgspec

from vllm import envs
from vllm.longtail.checkpoint.adapter_folder import (
    adapter_header,
    base_of,
    merge_repair,
)
from vllm.longtail.checkpoint.configs import repair_configs
from vllm.longtail.checkpoint.folder import (
    CONFIG,
    GENERATION_CONFIG,
    MODEL_CONFIG,
    Folder,
)
from vllm.longtail.checkpoint.headers import Header
from vllm.longtail.checkpoint.heads import embedding_and_head
from vllm.longtail.checkpoint.locate import require_folder
from vllm.longtail.checkpoint.report import CheckpointError, Kind, Repair, quote_some
from vllm.longtail.checkpoint.store import Store, find_store
from vllm.longtail.checkpoint.weight_files import WeightFiles, examine

from .failures import RefusedError, judged
from .verdict import Cause, Findings, Refusal, Status

# Their loaders read a checkpoint as it was published.
_PLAIN_LOAD_FORMATS = (
    *("auto", "hf", "mistral", "pt", "safetensors", "fastsafetensors", "instanttensor"),
    "npcache",
)
# Fine-tunes of one model differ in these, and no layer reads them.
_IRRELEVANT = ("_name_or_path", "name_or_path", "transformers_version", "use_cache")


@dataclass(frozen=True)
class Checkpoint:
    store: Store  # for an adapter, that of its base
    folder: Folder  # with its configs repaired
    adapter: Store | None
    files: WeightFiles | None  # None if they are not for us to read

    @property
    def tensors(self) -> Header:
        return self.files.tensors if self.files else {}

    def digest(self) -> str:
        """Equal for two checkpoints from which the engine builds and loads alike."""
        parts: list[object] = [_settings(self.folder), _shapes(self.tensors)]
        if self.files:
            parts.append(self.files.selection.missing)
        if self.adapter:
            parts.append(_settings(Folder(self.adapter.path)))
            parts.append(_shapes(adapter_header(self.adapter)))
        return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _settings(folder: Folder) -> list[object]:
    parts: list[object] = []
    for name in sorted(folder.names - {CONFIG, GENERATION_CONFIG}):
        try:
            if fnmatch(name, "*config*.json") or name == "params.json":
                table = folder.table(name)
                parts += [name, [p for p in table.items() if p[0] not in _IRRELEVANT]]
            elif name.endswith(".py") or name == "modules.json":
                parts += [name, folder.read_bytes(name)]
        except CheckpointError as error:
            parts += [name, error.cause]
    return parts


def _shapes(tensors: Header) -> bytes:
    shapes = {name: (entry.dtype, entry.shape) for name, entry in tensors.items()}
    return hashlib.sha256(msgspec.json.encode(shapes)).digest()


def read_checkpoint(args: argparse.Namespace, findings: Findings) -> Checkpoint:
    """`args` are those of `vllm serve`."""
    if args.model.endswith(".gguf"):
        raise _gguf()
    store, adapter = _find(args.model, args.revision, args), None
    with judged(Cause.CONFIG, store.path):
        if base := base_of(store):
            store, adapter = _find(*base, args), store
    with judged(Cause.WEIGHT_FILES, store.path):
        files = _weight_files(store, args.load_format, findings)
        if adapter:
            adapter_header(adapter)
    checkpoint = Checkpoint(store, Folder(store.path), adapter, files)
    with judged(Cause.CONFIG, store.path):
        folder = checkpoint.folder
        if not (args.hf_config_path or {MODEL_CONFIG, "params.json"} & folder.names):
            raise folder.error(MODEL_CONFIG, "is missing. Copy it from the base model.")
        folder.table(MODEL_CONFIG)
        findings.repairs += repair_configs(folder, checkpoint.tensors)
    findings.repairs += files.repairs if files else []
    findings.repairs += [merge_repair(adapter.name)] if adapter else []
    return checkpoint


def _find(model: str, revision: str | None, args: argparse.Namespace) -> Store:
    with judged(Cause.PATH):
        path = require_folder(model, revision)
        store = find_store(model, revision, args.download_dir, args.ignore_patterns)
        store = store or Store(model, path)
        store.files  # noqa: B018 - a folder that cannot be listed is refused here
    return store


def _weight_files(
    store: Store, load_format: str, findings: Findings
) -> WeightFiles | None:
    if load_format not in _PLAIN_LOAD_FORMATS:
        if load_format != "dummy":
            findings.unchecked.append(f"the weights, under --load-format {load_format}")
        return None
    files = examine(store, load_format)
    if files is None and load_format in ("auto", "hf"):
        files = examine(store, "pt")  # upstream's last resort
    if files is None:
        if any(name.endswith(".gguf") for name in store.files):
            raise _gguf()
        if envs.VLLM_USE_MODELSCOPE and store.name != str(store.path):
            findings.unchecked.append("the weights, whose headers ModelScope withholds")
            return None
        reason = f"has no weight files that --load-format {load_format} reads"
        raise RefusedError(Refusal(Status.BROKEN, Cause.WEIGHT_FILES, reason))
    if not files.tensors:
        findings.unchecked.append("the tensors, as a pickle does not list them")
    if copies := files.unsettled_copies():
        findings.notes.append(
            f"{quote_some(copies)}: stored twice, and refused if the copies differ"
        )
    return files


def _gguf() -> RefusedError:
    reason = "its weights are in GGUF. Use a checkpoint in safetensors"
    return RefusedError(Refusal(Status.UNSUPPORTED, Cause.FORMAT, reason))


def judge_stored_head(checkpoint: Checkpoint, findings: Findings) -> None:
    """Under a tied config, only their values tell a trained head from a copy."""
    files, names = checkpoint.files, embedding_and_head(checkpoint.tensors)
    samples = [files.sample(name) for name in names if name] if files else []
    types = {checkpoint.tensors[name].dtype for name in names if name}
    if len(samples) < 2 or None in samples or len(types) > 1:
        findings.notes.append(
            f"{MODEL_CONFIG} ties the head, and one is stored. It is used if it "
            "differs from the embedding"
        )
    elif samples[0] != samples[1]:
        findings.repairs.append(UNTIED)


UNTIED = Repair(Kind.CONFIG, MODEL_CONFIG, "used the trained head, which it ties")
