"""Crowds of OpenAI clients, patient and not, for a server on this machine."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from urllib.request import ProxyHandler, build_opener

import openai
from prometheus_client.parser import text_string_to_metric_families

# Only a hang should reach this.
PATIENCE_SECONDS = 300


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    error: openai.APIError | None = None


def stream_all(
    url: str,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    *,
    once_all_began: Callable[[], object] | None = None,
    hang_up: bool = False,
) -> list[Answer]:
    """Stream a greedy answer to each prompt, all at once.

    When every stream has had a token, `once_all_began` runs, and with `hang_up` the
    clients then close their connections.
    """
    all_began = asyncio.Barrier(len(prompts))

    async def read(client: openai.AsyncOpenAI, model: str, index: int) -> Answer:
        answer, began = Answer(), False
        stream = await client.completions.create(
            model=model,
            prompt=list(prompts[index]),
            max_tokens=max_tokens,
            temperature=0,
            stream=True,
            extra_body={"ignore_eos": True, "return_token_ids": True},
        )
        try:
            async for chunk in stream:
                choice = chunk.choices[0]
                answer.tokens += choice.token_ids  # type: ignore[attr-defined]
                answer.finish_reason = choice.finish_reason
                if not began:
                    began = True
                    if await all_began.wait() == 0 and once_all_began:
                        once_all_began()
                    await all_began.wait()
                    if hang_up:
                        break
        except openai.APIError as error:
            answer.error = error
        await stream.close()
        return answer

    async def read_all() -> list[Answer]:
        async with (
            asyncio.timeout(PATIENCE_SECONDS),
            openai.AsyncOpenAI(
                base_url=f"{url}/v1",
                api_key="unused",
                max_retries=0,
                http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
            ) as client,
        ):
            model = (await client.models.list()).data[0].id
            readers = (read(client, model, index) for index in range(len(prompts)))
            return await asyncio.gather(*readers)

    return asyncio.run(read_all())


def metric(url: str, name: str) -> float:
    """The sum of one of the server's Prometheus metrics over its labels."""
    opener = build_opener(ProxyHandler({}))
    with opener.open(f"{url}/metrics", timeout=PATIENCE_SECONDS) as page:
        text = page.read().decode()
    values = [
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"vllm:{name}"
    ]
    if not values:
        raise LookupError(f"{url}/metrics has no vllm:{name}")
    return sum(values)


def wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {PATIENCE_SECONDS} s for {what}")
        time.sleep(0.2)


def wait_until_idle(url: str) -> None:
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    wait_until(
        lambda: not any(metric(url, name) for name in gauges),
        "the server to end its requests and free their KV cache",
    )
