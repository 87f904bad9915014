"""Whether a running server's memory stays level under load.

Usage: python -m benchmarks.serving_memory [--port 8000] [--rounds 12]

Each round has 64 streams that are read to their end, 64 that hang up, and 8 prompts
that are too long. All prompts are new, so the prefix cache turns over. Host memory is
counted, not a card's.
"""

import argparse
import random
import statistics
import sys

import openai
import psutil
from tabulate import tabulate

from benchmarks.clients import stream_all, wait_until_idle

STREAMS = 64
OVERLONG_PROMPTS = 8
PROMPT_TOKENS = 48
ANSWER_TOKENS = 16


def server_processes(port: int) -> list[psutil.Process]:
    """The process that listens on `port`, then its engine and workers."""
    for connection in psutil.net_connections("tcp"):
        listens = connection.status == psutil.CONN_LISTEN and connection.pid
        if listens and connection.laddr.port == port:
            server = psutil.Process(connection.pid)
            children = server.children(recursive=True)
            return [server, *(c for c in children if c.name().startswith("VLLM::"))]
    sys.exit(f"No process of yours listens on port {port}. Start `vllm serve` first.")


def run_round(url: str, seeded: random.Random) -> None:
    def prompts() -> list[list[int]]:
        return [seeded.choices(range(20, 256), k=PROMPT_TOKENS) for _ in range(STREAMS)]

    with openai.OpenAI(
        base_url=f"{url}/v1",
        api_key="unused",
        http_client=openai.DefaultHttpxClient(trust_env=False),
    ) as client:
        model = client.models.list().data[0]
        context = model.max_model_len  # type: ignore[attr-defined]
        for _ in range(OVERLONG_PROMPTS):
            try:
                client.completions.create(model=model.id, prompt=[20] * (context + 1))
            except openai.BadRequestError:
                continue
            sys.exit("A prompt longer than the context was accepted.")
    answers = stream_all(url, prompts(), ANSWER_TOKENS)
    if any(len(answer.tokens) != ANSWER_TOKENS for answer in answers):
        sys.exit("A stream ended early. See the server's log.")
    stream_all(url, prompts(), context - PROMPT_TOKENS, hang_up=True)
    wait_until_idle(url)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving_memory")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=12, help="4 or more")
    arguments = parser.parse_args()
    if arguments.rounds < 4:
        parser.error("a trend needs --rounds 4 or more")

    processes, seeded = server_processes(arguments.port), random.Random(0)
    per_round = 2 * STREAMS + OVERLONG_PROMPTS
    requests, samples = [], []
    for done in range(1, arguments.rounds + 1):
        run_round(f"http://127.0.0.1:{arguments.port}", seeded)
        requests.append(done * per_round)
        # Not RSS: the kernel drops and reloads pages of libraries as it pleases.
        memory = [process.memory_info() for process in processes]
        samples.append([(each.rss - each.shared) / 2**20 for each in memory])
        print(f"round {done} of {arguments.rounds}", file=sys.stderr)

    half = arguments.rounds // 2
    slopes = [
        statistics.linear_regression(requests[half:], column[half:]).slope * 1000
        for column in zip(*samples, strict=True)
    ]
    rows = [
        [str(count), *(f"{mebibytes:.1f}" for mebibytes in sample)]
        for count, sample in zip(requests, samples, strict=True)
    ]
    rows.append(["per 1,000, second half", *(f"{slope:+.1f}" for slope in slopes)])
    names = [process.name().removeprefix("VLLM::") for process in processes[1:]]
    print("Anonymous resident memory, in MiB\n")
    header = ["requests", "API server", *names]
    print(tabulate(rows, header, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
