"""Refuse workers on several machines that would not add up to one model.

Each reads its own machine's disk, where the model's path may hold another training
run's weights. Their shapes fit, so nothing else would notice.
"""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm.longtail.common.switches import flag_to_turn_off, is_on
from vllm.version import __version__

_SAMPLES, _SAMPLE_BYTES = 64, 4096


@dataclass(frozen=True)
class Machine:
    address: str
    release: str
    # A digest of each weight file, by its path under the model's name.
    files: dict[str, str]


def check_machines(executor: Any) -> None:
    config = executor.vllm_config
    if config.parallel_config.use_ray and is_on(config, "check_weights"):
        require_alike(executor.collective_rpc(_describe))


def require_alike(machines: Sequence[Machine]) -> None:
    first = machines[0]
    way_out = f"To start all the same, pass {flag_to_turn_off('check_weights')}."
    holders: dict[str, Machine] = {}
    for machine in machines:
        if machine.release != first.release:
            raise ValueError(
                f"{first.address} has vLLM {first.release}, and {machine.address} has "
                f"{machine.release}. Install one wheel on every machine. {way_out}"
            )
        for file, digest in machine.files.items():
            holder = holders.setdefault(file, machine)
            if holder.files[file] != digest:
                raise ValueError(
                    f"{file} differs between {holder.address} and {machine.address}. "
                    f"Copy the model to every machine again. {way_out}"
                )


def sample(path: Path) -> str:
    """Of its size and of blocks spread over it, as reading it all takes minutes."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()


def _describe(worker: Any) -> Machine:
    import ray

    from vllm.longtail.checkpoint.adapter_folder import ADAPTER_FIELD, ADAPTER_FILES
    from vllm.longtail.checkpoint.selection import select
    from vllm.longtail.checkpoint.store import find_store

    model, load = worker.vllm_config.model_config, worker.vllm_config.load_config
    sources = [(model.model, model.revision)]
    if adapter := getattr(model.hf_config, ADAPTER_FIELD, None):
        sources.append(adapter)
    files = {}
    # The loader has reported what it could not read, so this is no place to fail.
    with suppress(Exception):
        for name, revision in sources:
            if (store := find_store(name, revision, load.download_dir)) is None:
                continue
            weights = select(store, load.load_format)
            for file in weights.files if weights else filter(store.has, ADAPTER_FILES):
                if path := store.local_path(file):
                    files[f"{name}/{file}"] = sample(path)
    return Machine(ray.util.get_node_ip_address(), __version__, files)
