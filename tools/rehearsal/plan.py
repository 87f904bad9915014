"""Which features are rehearsed together, and what it takes to pass."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tools.rehearsal.families import Family
from tools.rehearsal.machine import Cards
from tools.rehearsal.mocked_machine import MockedMachine, Record

# Limits of size only. None of them chooses a backend or a kernel.
LIMITS = {"max_model_len": 1024, "max_num_batched_tokens": 64, "max_num_seqs": 4}
# By default the KV cache grows into all free memory but 1 GiB, and here that is the
# host's memory. So the card is nearly full, or the cache is given a fixed size.
NEARLY_FULL = Cards(free_bytes=(1024 + 96) << 20)
SMALL = LIMITS | {"num_gpu_blocks_override": 300}
# torch.compile takes most of a rehearsal's time, so one for each family has it.
UNCOMPILED = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
# The engine's core then runs in the caller. Workers on several cards still fork.
ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
LORA = {"enable_lora": True, "max_lora_rank": 8}
_DRAFTS = {"num_speculative_tokens": 2}
_NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2}
# What a kernel or torch function that computes attention has in its name.
_ATTENTION = ("attention", "attn", "reshape_and_cache")
# For the language model, for an encoder, and their helpers.
_OUR_ATTENTION = ("longtail::paged_attention", "longtail::varlen_attention")
_TRITON_ATTENTION = (
    "kernel_unified_attention",
    "_fwd_kernel",
    "reshape_and_cache_kernel_flash",
)


@dataclass(frozen=True)
class Scenario:
    name: str
    arguments: Mapping[str, Any]
    # By column of the table: the function in features.py that tries it.
    features: Mapping[str, str]
    on_triton_attention: bool = False  # as on a chip with matrix cores

    @property
    def cards(self) -> Cards:
        tensor, pipeline = (
            self.arguments.get(f"{kind}_parallel_size", 1)
            for kind in ("tensor", "pipeline")
        )
        return Cards(tensor * pipeline)


def scenarios(family: Family) -> Iterator[Scenario]:
    yield Scenario(
        "defaults",
        {},
        {
            "Compile and graphs": "text",
            **({"Images": "image"} if family.image_marker else {}),
            "Sampling": "sampling",
            "Structured output": "structured_output",
            "Prefix caching": "prefix_caching",
            "Chunked prefill": "chunked_prefill",
        },
    )
    yield Scenario(
        "adapters",
        UNCOMPILED | LORA | {"speculative_config": _DRAFTS | _NGRAM},
        {"LoRA": "lora", "N-gram": "speculation"},
    )
    if family.has_mtp:
        mtp = {"speculative_config": _DRAFTS | {"method": "mtp"}}
        yield Scenario("mtp", UNCOMPILED | mtp, {"MTP": "speculation"})
    yield Scenario(
        "cards",
        UNCOMPILED | {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
        {"TP 2 × PP 2": "image" if family.image_marker else "text"},
    )


def _try_features(*arguments: Any) -> dict[str, str]:
    # Only the mocked machine may import the engine.
    from tools.rehearsal.engine import try_features

    return try_features(*arguments)


def rehearse(machine: MockedMachine, family: Family, scenario: Scenario) -> Record:
    arguments = LIMITS | dict(scenario.arguments)
    call = _try_features, family, arguments, list(scenario.features.values())
    cards = replace(NEARLY_FULL, count=scenario.cards.count)
    return machine.run(*call, cards=cards, environment=ONE_PROCESS)


def attention_kernels(record: Record) -> set[str]:
    return {
        name
        for name in record.names("launch") | record.names("op")
        # Inductor names a kernel after the ops that surround it, too.
        if not name.startswith("triton_") and any(part in name for part in _ATTENTION)
    }


def problems(record: Record, scenario: Scenario) -> list[str]:
    """What counts against every feature of the scenario."""
    if record.problems:
        return record.problems
    launched, ops = record.names("launch"), record.names("op")
    paged, encoder, *others = (
        _TRITON_ATTENTION if scenario.on_triton_attention else _OUR_ATTENTION
    )
    found = [
        f"attention went to {name}"
        for name in sorted(attention_kernels(record) - {paged, encoder, *others})
    ]
    features, arguments = scenario.features.values(), scenario.arguments
    has_graphs = not arguments.get("enforce_eager")
    expected = {
        paged: paged in launched | ops,
        encoder: encoder in launched | ops or "image" not in features,
        "a CUDA graph": "replayed" in record.names("graph") or not has_graphs,
        "a kernel of inductor's": any(name.startswith("triton_") for name in launched)
        or "VLLM_COMPILE" not in record.names("compilation"),
        "NCCL's all-reduce": "all_reduce" in record.names("collective")
        or "tensor_parallel_size" not in arguments,
    }
    return found + [f"{what} never ran" for what, met in expected.items() if not met]


def failures(record: Record, scenario: Scenario) -> list[str]:
    return [*problems(record, scenario), *(record.result or {}).values()]
