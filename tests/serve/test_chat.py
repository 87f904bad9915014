"""`make serve`, as a new user runs it, answers the openai client."""

from pathlib import Path

import psutil
import pytest

from tests.support.servers import SMALL_CHAT_MODEL, free_port, running

pytestmark = pytest.mark.engine

QUESTION = {
    "model": SMALL_CHAT_MODEL,
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "max_tokens": 12,
    "temperature": 0,
}


@pytest.fixture(scope="module")
def server():
    """Default settings: compiled, and in the checkpoint's own dtype."""
    port = free_port()
    root = Path(__file__).parents[2]
    command = ["make", "-C", root, "serve", f"PORT={port}"]
    # Without this, `make test ARGS=...` would hand pytest's arguments to the server.
    with running(command, port, env={"MAKEFLAGS": "", "ARGS": ""}) as started:
        yield started


def test_chat_is_answered(server):
    reply = server.client.chat.completions.create(**QUESTION)
    assert "Paris" in reply.choices[0].message.content


def test_stream_carries_the_answer_in_pieces(server):
    stream = server.client.chat.completions.create(**QUESTION, stream=True)
    chunks = [chunk.choices[0] for chunk in stream]
    pieces = [chunk.delta.content for chunk in chunks if chunk.delta.content]
    assert len(pieces) > 1
    assert "Paris" in "".join(pieces)
    assert chunks[-1].finish_reason in ("stop", "length")


def test_sampling_follows_its_seed(server):
    def sample(seed):
        settings = {"temperature": 1.5, "top_p": 0.95, "frequency_penalty": 0.5}
        reply = server.client.completions.create(
            model=server.model, prompt="Once", max_tokens=12, seed=seed, **settings
        )
        return reply.choices[0].text

    assert sample(1) == sample(1) != sample(2)


def test_structured_output_is_enforced(server):
    constraint = {"structured_outputs": {"choice": ["Lyon", "Nice"]}}
    reply = server.client.chat.completions.create(**QUESTION, extra_body=constraint)
    assert reply.choices[0].message.content in ("Lyon", "Nice")


def test_every_process_listens_on_loopback_only(server):
    addresses = {
        connection.laddr.ip
        for process in psutil.Process(server.pid).children(recursive=True)
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    }
    assert addresses == {"127.0.0.1"}
