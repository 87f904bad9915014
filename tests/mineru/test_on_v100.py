"""MinerU's own code on the mocked V100."""

import sys

from tests.mineru import models
from tools.rehearsal import events, plan


def compare_bans(site_packages):
    sys.path.append(str(site_packages))
    from mineru_vl_utils import MinerULogitsProcessor

    from tests.mineru import schedules

    return schedules.compare_bans(MinerULogitsProcessor, steps=80)


def test_gpu_sampler_bans_what_the_processor_would_alone(v100, mineru):
    record = v100.run(compare_bans, mineru.site_packages)
    assert record.problems == []
    seen = record.result
    print(seen)
    kinds = ("finished", "preempted", "reordered", "sat out", "chunk")
    assert min(seen[kind] for kind in (*kinds, "chunk of a resumed")) >= 3
    assert seen["bans"] >= 100


def note_late_copies():
    """One that starts in the sampler would wait for the forward pass."""
    from tools.rehearsal.mock.runtime import replace
    from vllm.longtail.logits_processors.token_feed import TokenFeed

    deliver = TokenFeed.deliver

    def watched(feed):
        early = len(feed._copies)
        feed.start_copy()
        if any(request.params.extra_args for request in feed.requests.values()):
            events.note("copy", "late" if len(feed._copies) > early else "early")
        deliver(feed)

    replace(TokenFeed, deliver=watched)


def complete_the_mock():
    import torch
    from torch._inductor import config

    from tools.rehearsal.mock.runtime import nothing, replace

    # MinerU starts the engine in a thread, and inductor's settings are per thread.
    for name in ("use_static_cuda_launcher", "compile_threads"):
        config._config[name].default = getattr(config, name)
    # Reached only where the engine sizes the KV cache itself.
    replace(torch.cuda, set_per_process_memory_fraction=nothing)


def read_page(site_packages):
    sys.path.append(str(site_packages))
    from mineru.model.vlm.runtime import ModelSingleton
    from mineru_vl_utils.mineru_client import DEFAULT_SAMPLING_PARAMS

    from tools.rehearsal.mock import interpreter

    complete_the_mock()
    note_late_copies()
    # Only sizes differ from MinerU's, since the interpreter is slow.
    DEFAULT_SAMPLING_PARAMS["[default]"].no_repeat_ngram_size = 5
    sizes = plan.SMALL | {"num_gpu_blocks_override": None}
    with interpreter.starting_up():
        model = ModelSingleton().get_model("vllm-async-engine", None, None, **sizes)
    (blocks,) = model.batch_two_step_extract([models.page()])
    return [(block.type, block.content) for block in blocks]


def test_engine_starts_with_minerus_arguments_and_reads(v100, mineru, tmp_path):
    home = models.write_home(tmp_path)
    record = v100.run(read_page, mineru.site_packages, environment=home)
    assert plan.problems(record, plan.Scenario("MinerU", {}, {"": "image"})) == []
    assert record.result == [("text", 5 * models.WORD)]
    assert "fit within the requested 6.08 GiB" in record.log
    assert record.names("copy") == {"early"}
