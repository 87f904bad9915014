"""`vllm tune`: starts the engine's workers with no KV cache, and has them search."""

import argparse

from tqdm import tqdm

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.longtail import kernels
from vllm.longtail.attention.selection import OUR_BACKENDS
from vllm.longtail.common import switches
from vllm.longtail.common.device import chip_kernel_family, wheel_kernel_families
from vllm.longtail.kernels.packing import FORMATS
from vllm.longtail.tuning import checking, full_search, startup
from vllm.longtail.tuning.check import attention_cases, catalogue
from vllm.longtail.tuning.full_search import Findings
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.executor import Executor


class NothingToTuneError(Exception):
    pass


def tune(args: argparse.Namespace) -> list[Findings]:
    is_host = current_platform.is_cpu()
    if not (is_host or chip_kernel_family() in wheel_kernel_families()):
        raise NothingToTuneError(
            "this wheel runs upstream's kernels alone, so there is nothing to choose"
        )
    arguments = EngineArgs.from_cli_args(args)
    # The search takes the place of the start's own timing, and needs the check.
    wanted = {"tune_kernels": False, "check_kernels": True}
    arguments.additional_config = switches.with_values(
        arguments.additional_config, wanted
    )
    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    return [_check_on_host(config)] if is_host else _search_on_cards(config)


def _search_on_cards(config: VllmConfig) -> list[Findings]:
    if startup.has_weights_on_host(config):
        raise NothingToTuneError(
            "weights that are offloaded would be timed at the speed of the bus. Leave "
            "out the flags that offload them"
        )
    if config.parallel_config.data_parallel_size > 1:
        raise NothingToTuneError(
            "it tunes one replica, whose timings serve all. Leave out "
            "--data-parallel-size"
        )
    executor = Executor.get_class(config)(config)
    try:
        return executor.collective_rpc(full_search.search)
    finally:
        executor.shutdown()


def _check_on_host(config: VllmConfig) -> Findings:
    flags, vision = config.kernel_config, config.model_config.multimodal_config
    backends = (
        config.attention_config.backend,
        vision and vision.mm_encoder_attn_backend,
    )
    attention = [each.name.lower() for each in backends if each in OUR_BACKENDS]
    named = [*attention, flags.linear_backend, flags.moe_backend]
    families = [name for name in named if name in kernels.FAMILIES]
    if not families:
        raise NothingToTuneError(
            "the cpu wheel runs our kernels only when a flag selects them. Pass "
            "--attention-backend VOLTA or GCN, or --linear-backend or --moe-backend "
            "volta or gcn"
        )
    for family in families:
        kernels.load(family)  # which refuses a second one
    wanted = list(attention_cases.kernels()) if attention else []
    for backend, for_experts in (
        (flags.linear_backend, False),
        (flags.moe_backend, True),
    ):
        if backend in families:
            wanted += catalogue.matmuls(FORMATS, for_experts)
    with tqdm(desc="Checking", total=len(wanted), unit="kernel") as progress:
        checks = checking.check_on_host(wanted, lambda _: progress.update())
    return Findings(rank=0, card=None, checks=checks)
