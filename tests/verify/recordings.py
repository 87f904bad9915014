"""Record an engine's answers as `vllm verify` does, and compare them."""

import asyncio
from dataclasses import dataclass

from tests.support import harness
from vllm.longtail.verify import prompts
from vllm.longtail.verify.run import Options, run_reference
from vllm.longtail.verify.transcript import Transcript

SMALL = (
    *("--enforce-eager", "--distributed-executor-backend=uni", "--max-num-seqs=4"),
    *("--max-model-len=1024", "--kv-cache-memory-bytes=200M"),
    *("--mm-processor-cache-gb=0", '--limit-mm-per-prompt={"image": 1, "video": 0}'),
    "--kernel-config.enable_jit_warmup=false",
)


@dataclass(frozen=True)
class Recording:
    transcript: Transcript
    launches: dict
    planted: dict  # a transcript for each fault


def record(model, *flags, faults=(), chats=None):
    """Question one engine: as it is, and then with each fault in turn."""
    return harness.cpu().call(_record, model, flags, faults, chats)


def _record(model, flags, faults, chats):
    from vllm.longtail.verify import engine

    chats = chats or prompts.chats()
    extension = "--worker-extension-cls=tests.verify.probe.Probe"

    async def ask():
        args = engine.parse_flags(str(model), [*SMALL, extension, *flags])
        async with engine.started(args) as server:
            call = server.engine_client.collective_rpc
            await call("start_counting")
            healthy = await engine.question(server, chats)
            (launches,) = await call("take_launch_counts")
            planted = {}
            for fault in faults:
                await call("plant", args=(fault,))
                await server.engine_client.reset_prefix_cache()
                await server.engine_client.reset_encoder_cache()
                planted[fault] = await engine.question(server, chats)
            return Recording(healthy, launches, planted)

    return asyncio.run(ask())


def judge(transcript, tolerance=None, reference=None):
    return run_reference(transcript, Options((), (), 0, tolerance, reference))
