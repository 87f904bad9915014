"""One server under load until its engine is killed, then a second on its port.

Starts are dear, so the tests share the two servers and run in this order.
"""

import json
import os
import random
import subprocess
import sys
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

import openai
import psutil
import pytest

from benchmarks.clients import (
    PATIENCE_SECONDS,
    metric,
    stream_all,
    wait_until,
    wait_until_idle,
)
from tests.support.models import save_tiny_qwen3
from tests.support.servers import ENGINE_ENVIRONMENT, free_port, running
from tools.rehearsal.tokenizer import VOCABULARY_SIZE, make_tokenizer

pytestmark = pytest.mark.engine

VLLM = Path(sys.executable).with_name("vllm")
CONTEXT = 4096
# Far more than is generated before a test acts on the stream.
ENDLESS = CONTEXT - 100
_random = random.Random(0)
PROMPTS = [_random.choices(range(20, 256), k=length) for length in range(4, 68)]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("model"), free_port()
    save_tiny_qwen3(folder, vocab_size=VOCABULARY_SIZE, max_position_embeddings=CONTEXT)
    make_tokenizer().save_pretrained(folder)
    # In fp32, no order of summing changes which token wins.
    command = [VLLM, "serve", folder, "--enforce-eager", "--dtype", "float32"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    return lambda *flags: running([*command, *flags], port, ENGINE_ENVIRONMENT)


@pytest.fixture(scope="module")
def server(start):
    with start() as started:
        yield started


@pytest.fixture(scope="module")
def answers(server):
    return stream_all(server.url, PROMPTS, 24)


def family(server):
    parent = psutil.Process(server.pid)
    return [parent, *parent.children(recursive=True)]


def named(processes, title):
    return next(each for each in processes if title in " ".join(each.cmdline()))


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def wait_until_gone(processes):
    wait_until(lambda: all(map(is_gone, processes)), "the server's processes to end")


def test_64_streams_each_get_their_own_answer(server, answers):
    assert [(len(a.tokens), a.finish_reason) for a in answers] == [(24, "length")] * 64
    assert len({tuple(answer.tokens) for answer in answers}) > 32
    for index in range(0, 64, 9):
        assert stream_all(server.url, [PROMPTS[index]], 24) == [answers[index]]


def test_streams_that_hang_up_are_aborted_and_their_cache_freed(server):
    def all_are_running():
        wait_until(lambda: metric(server.url, "num_requests_running") == 64, "a batch")
        assert metric(server.url, "kv_cache_usage_perc") > 0

    before = metric(server.url, "generation_tokens_total")
    stream_all(
        server.url, PROMPTS, ENDLESS, once_all_began=all_are_running, hang_up=True
    )
    wait_until_idle(server.url)
    assert metric(server.url, "generation_tokens_total") - before < 64 * ENDLESS / 2


def test_unstreamed_request_is_aborted_when_its_client_leaves(server):
    request = {"prompt": PROMPTS[0], "max_tokens": ENDLESS, "ignore_eos": True}
    before = metric(server.url, "generation_tokens_total")
    client = HTTPConnection(server.url.removeprefix("http://"))
    headers = {"Content-Type": "application/json"}
    client.request("POST", "/v1/completions", json.dumps(request), headers)
    wait_until(lambda: metric(server.url, "num_requests_running") == 1, "the request")
    client.close()
    wait_until_idle(server.url)
    assert metric(server.url, "generation_tokens_total") - before < ENDLESS


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "prompt", [[30] * (CONTEXT + 1), "word " * 2_000_000], ids=["by a token", "10 MB"]
)
def test_overlong_prompt_is_refused_with_the_limit(server, prompt, stream):
    with pytest.raises(openai.BadRequestError, match=str(CONTEXT)) as refusal:
        server.client.completions.create(
            model=server.model, prompt=prompt, max_tokens=1, stream=stream
        )
    assert len(str(refusal.value)) < 1000


def test_answer_is_cut_off_where_the_context_ends(server):
    [answer] = stream_all(server.url, [[30] * (CONTEXT - 4)], 100)
    assert (len(answer.tokens), answer.finish_reason) == (4, "length")


def test_bench_serve_completes_every_request(server, tmp_path):
    flags = f"""--base-url {server.url} --dataset-name random --random-input-len 32
        --random-output-len 8 --ignore-eos --num-prompts 128 --max-concurrency 64
        --save-result --result-filename result.json"""
    subprocess.run(
        [VLLM, "bench", "serve", "--model", server.model, *flags.split()],
        cwd=tmp_path,
        env={**os.environ, "no_proxy": "127.0.0.1"},
        check=True,
        timeout=PATIENCE_SECONDS,
    )
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (128, 128 * 8)


def test_answers_are_the_same_after_all_that(server, answers):
    assert stream_all(server.url, PROMPTS, 24) == answers


def test_killed_engine_fails_its_clients_and_ends_the_server(server):
    processes = family(server)
    engine = named(processes, "EngineCore")
    cut_off = stream_all(server.url, PROMPTS, ENDLESS, once_all_began=engine.kill)
    assert all(answer.error and not answer.finish_reason for answer in cut_off)
    # A supervisor restarts on failure, and must be able to tell.
    assert processes[0].wait(PATIENCE_SECONDS) == 1
    wait_until_gone(processes)


@pytest.fixture(scope="module")
def two_way_server(server, answers, start):
    with suppress(psutil.NoSuchProcess):  # unless the test above was left out
        psutil.Process(server.pid).terminate()
        psutil.Process(server.pid).wait(PATIENCE_SECONDS)
    with start("--tensor-parallel-size", "2") as started:
        yield started


def test_restart_two_way_on_the_same_port_gives_the_same_tokens(
    two_way_server, answers
):
    assert named(family(two_way_server), "Worker_TP1")
    assert stream_all(two_way_server.url, PROMPTS, 24) == answers


def test_killed_api_server_leaves_no_engine_behind(two_way_server):
    processes = family(two_way_server)
    processes[0].kill()
    wait_until_gone(processes)
