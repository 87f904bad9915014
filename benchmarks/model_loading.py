"""Load checkpoints with the engine's own loader, many to a process and no engine."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

SMALL: dict[str, Any] = {
    "dtype": "float16",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "distributed_executor_backend": "uni",
    "max_model_len": 16,
    "max_num_batched_tokens": 16,
    "max_num_seqs": 1,
    "kv_cache_memory_bytes": 32 << 20,
}


@functools.cache
def _join_group_of_one() -> None:
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel

    store = f"file://{tempfile.mkdtemp()}/store"
    with set_current_vllm_config(VllmConfig()):  # with no model, every group is made
        init_distributed_environment(1, 0, store, 0, "gloo")
        initialize_model_parallel()


@contextmanager
def loaded(
    folder: object,
    pretend: Callable[[Any], AbstractContextManager[Any]] | None = None,
    **arguments: Any,
) -> Iterator[tuple[torch.nn.Module, Any]]:
    """The model and its config. `pretend` is a context in which to load it."""
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model

    config = EngineArgs(str(folder), **SMALL | arguments).create_engine_config()
    _join_group_of_one()
    place = pretend(config) if pretend else nullcontext()
    with set_current_vllm_config(config), torch.no_grad(), place:
        yield get_model(vllm_config=config), config
