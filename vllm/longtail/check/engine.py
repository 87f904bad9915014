"""The engine's start, as far as it goes with no card and no values."""

import argparse
import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from vllm.config import (
    CompilationMode,
    ModelConfig,
    VllmConfig,
    replace,
    set_current_vllm_config,
)
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.logger import configure_logging_if_needed
from vllm.longtail.checkpoint.headers import Header
from vllm.model_executor.model_loader.base_loader import load_accounted
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry, supports_lora
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.torch_utils import set_default_torch_dtype

from .failures import CannotTellError, judged
from .lone_rank import first_rank_of_stage
from .machine import Machine
from .shapes_only import shapes_only, stand_in
from .verdict import Cause


class Engine:
    """For one model, under the flags of `vllm serve`.

    Each step raises RefusedError where the engine would stop, or CannotTellError.
    """

    def __init__(self, args: argparse.Namespace, machine: Machine) -> None:
        self.args, self.machine = args, machine

    def for_model(self, model: str) -> "Engine":
        is_path = model and os.access(model, os.F_OK)
        return self.with_flags(model=str(Path(model).absolute()) if is_path else model)

    def with_flags(self, **flags: Any) -> "Engine":
        return Engine(argparse.Namespace(**vars(self.args) | flags), self.machine)

    def configure_logging(self) -> None:
        """Otherwise the first config would, and drop the handlers added before it."""
        arguments = self.with_flags(model=os.curdir)._engine_args()
        configure_logging_if_needed(arguments.create_logging_config())

    def model_config(self) -> ModelConfig:
        with self._step(Cause.FLAGS):
            model = self._engine_args().create_model_config()
            model.maybe_untie_word_embeddings()
        return model

    def config(self) -> VllmConfig:
        with self._step(Cause.FLAGS):
            config = self._engine_args().create_engine_config(
                UsageContext.OPENAI_API_SERVER
            )
            if self.machine.card:
                current_platform.check_if_supports_dtype(config.model_config.dtype)
        config.compilation_config.mode = CompilationMode.NONE
        return config

    @contextmanager
    def built(self, config: VllmConfig, stage: int) -> Iterator[torch.nn.Module]:
        """The first rank's part of a pipeline stage. A config serves for one build."""
        with (
            self._step(Cause.ARCHITECTURE),
            set_current_vllm_config(config),
            first_rank_of_stage(config.parallel_config, stage),
            set_default_torch_dtype(config.model_config.dtype),
        ):
            with shapes_only():
                model = initialize_model(config)
            if config.lora_config and not supports_lora(model):
                raise ValueError(f"{type(model).__name__} cannot take --enable-lora.")
            yield model

    def load(self, model: torch.nn.Module, config: VllmConfig, tensors: Header) -> None:
        """Within `built`. The guard judges it, and names are repaired."""
        if getattr(model, "allow_patterns_overrides", None) or getattr(
            model, "secondary_weights", None
        ):
            raise CannotTellError("the model names its own files")
        with self._step(Cause.TENSORS), shapes_only():
            loader = _HeaderLoader(config, tensors)
            try:
                load_accounted(loader, model, config, config.model_config)
            except RuntimeError as error:  # torch's, which names no tensor
                name = loader.last_name
                raise ValueError(
                    f"{name} {list(tensors[name].shape)} does not fit the model that "
                    f"config.json describes: {error}"
                ) from error

    def _engine_args(self) -> AsyncEngineArgs:
        # The engine writes to some of the values.
        return AsyncEngineArgs.from_cli_args(copy.deepcopy(self.args))

    @contextmanager
    def _step(self, cause: Cause) -> Iterator[None]:
        folder = Path(self.args.model)
        with (
            judged(cause, folder, may_lack_packages=self.machine.may_lack_packages),
            _inspecting_here(),
        ):
            yield


@contextmanager
def _inspecting_here() -> Iterator[None]:
    """Upstream's registry would start a Python for each architecture, on the real
    platform, and would only log why that failed."""
    failures: list[Exception] = []

    def inspect(registered: Any) -> Any:
        try:
            return registry._ModelInfo.from_model_cls(registered.load_model_cls())
        except Exception as error:
            failures.append(error)
            raise

    with mock.patch.object(registry._LazyRegisteredModel, "inspect_model_cls", inspect):
        try:
            yield
        except ValueError:
            if failures:
                raise failures[0] from None
            raise


class _HeaderLoader(DefaultModelLoader):
    def __init__(self, config: VllmConfig, tensors: Header) -> None:
        super().__init__(replace(config.load_config, device="meta"))
        self._tensors, self.last_name = tensors, next(iter(tensors))
        # The guard lets a bias go that is all zeros, as quantizers write them.
        self._bias = 0 if config.model_config.quantization else 1

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        for name, entry in self._tensors.items():
            self.last_name = name
            yield name, stand_in(entry, self._bias if name.endswith("bias") else 0)
