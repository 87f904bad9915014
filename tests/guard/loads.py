"""Load checkpoints with the engine's own loader, many to a process and no engine."""

import functools
import gc
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from tests.support.servers import ENGINE_ENVIRONMENT

SMALL = {
    "dtype": "float16",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "distributed_executor_backend": "uni",
    "max_model_len": 16,
    "max_num_batched_tokens": 16,
    "max_num_seqs": 1,
    "kv_cache_memory_bytes": 32 << 20,
}


@contextmanager
def loading_process():
    """Gives `run(function, ...)`. An engine's config changes its whole process."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=prepare_process) as pool:
        yield lambda *call, **keywords: pool.submit(*call, **keywords).result()


def prepare_process():
    os.environ.update(ENGINE_ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    del os.environ["VLLM_CPU_KVCACHE_SPACE"]
    # Each of these would take seconds for every model.
    mock.patch.object(gc, "collect", lambda generation=2: 0).start()
    in_subprocess = "vllm.model_executor.models.registry._run_in_subprocess"
    mock.patch(in_subprocess, lambda call: call()).start()


@functools.cache
def _join_group_of_one():
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel

    store = f"file://{tempfile.mkdtemp()}/store"
    with set_current_vllm_config(VllmConfig()):  # with no model, every group is made
        init_distributed_environment(1, 0, store, 0, "gloo")
        initialize_model_parallel()


@contextmanager
def loaded(folder, pretend=None, **arguments):
    """The model and its config. `pretend` is a context in which to load it."""
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model

    config = EngineArgs(str(folder), **SMALL | arguments).create_engine_config()
    _join_group_of_one()
    place = pretend(config) if pretend else nullcontext()
    with set_current_vllm_config(config), torch.no_grad(), place:
        yield get_model(vllm_config=config), config


def refusal(folder, **arguments):
    """The guard's message, or None if the model loads."""
    from vllm.longtail.checkpoint.findings import WeightsError

    try:
        with loaded(folder, **arguments):
            return None
    except WeightsError as error:
        return str(error)


@contextmanager
def editing(folder):
    """The checkpoint's tensors, which are saved again at the end."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file(tensors, path, {"format": "pt"})
