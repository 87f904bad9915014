"""The local folder behind a model's name."""

from pathlib import Path

from huggingface_hub import auth_check, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError

from vllm import envs
from vllm.transformers_utils.repo_utils import get_non_weight_snapshot_path
from vllm.transformers_utils.utils import convert_model_repo_to_path

from .folder import CONFIG, MODEL_CONFIG, PIPELINE, Json
from .report import CheckpointError


def locate(model: str | Path, options: Json) -> Path | None:
    """Find or download the files, given the options of `from_pretrained`."""
    name = convert_model_repo_to_path(str(model))
    revision = options.get("revision")
    cache_dir = options.get("download_dir") or options.get("cache_dir")
    if not Path(name).exists():
        code_revision = options.get("code_revision") or revision
        if options.get("trust_remote_code") and code_revision != revision:
            return None  # No one folder has both the files and their code.
        if not options.get("local_files_only"):
            name = get_non_weight_snapshot_path(
                name, revision, cache_dir, options.get("token")
            )
    root = Path(name) if Path(name).exists() else _cached(name, revision, cache_dir)
    path = root and root / (options.get("subfolder") or "")
    return path if path and path.is_dir() else None


def require_folder(model: str, revision: str | None) -> Path:
    """As `locate`, for a name that a user typed."""
    path = Path(model)
    if model and path.is_dir():
        return path
    is_path = len(path.parts) > 2 or model.startswith((".", "/", "~"))
    if not model or is_path or path.exists():
        raise CheckpointError(path, "is not a folder.")
    from vllm.tokenizers.registry import resolve_tokenizer_args

    # This downloads from whichever hub the engine would use.
    _, name, _, _ = resolve_tokenizer_args(
        model, tokenizer_mode="hf", revision=revision
    )
    if found := locate(name, {"revision": revision, "local_files_only": True}):
        return found
    if _is_gated(model):
        raise CheckpointError(
            path,
            "is gated. Accept its terms on its page of the hub, and log in with "
            "`hf auth login` or set HF_TOKEN.",
        )
    raise CheckpointError(
        path,
        "is neither a folder nor a model that the hub gives out. For a private one, "
        "log in with `hf auth login`. Where huggingface.co is out of reach, set "
        "HF_ENDPOINT or VLLM_USE_MODELSCOPE.",
    )


def _is_gated(repository: str) -> bool:
    if envs.VLLM_USE_MODELSCOPE:
        return False
    try:
        auth_check(repository)
    except Exception as error:  # the other failures have one message
        return isinstance(error, GatedRepoError)
    return False


def _cached(name: str, revision: str | None, cache_dir: str | None) -> Path | None:
    """Offline, the cache may hold enough of a repository without all of it."""
    for file in (CONFIG, PIPELINE, MODEL_CONFIG):
        try:
            path = try_to_load_from_cache(name, file, cache_dir, revision)
        except ValueError:
            return None
        if isinstance(path, str):
            return Path(path).parent
    return None
