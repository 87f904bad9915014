"""Every way to run a model reports an overflow, and only to the request that had it."""

import json
import math

import httpx
import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.guard.poisoned import POISON, greedy_tokens, save_poisoned
from tests.support.harness import vllm
from tests.support.servers import SMALL_CHAT_MODEL, WARM_FLAGS, serve

pytestmark = pytest.mark.engine

MESSAGE = "The model produced non-finite"
GOOD = "the cat sat"
SMALL = {"max_model_len": 256, "max_num_seqs": 4, "enforce_eager": True}
FLAGS = ["--max-model-len=256", "--max-num-seqs=4", "--served-model-name=m"]
FLAGS += ["--disable-log-stats"]


def chat(text):
    return [{"role": "user", "content": text}]


def completion(text):
    return {"prompt": text, "max_tokens": 2}


def chat_completion(text):
    return {"messages": chat(text), "max_tokens": 2}


def score(text):
    return {"text_1": GOOD, "text_2": text}


def rerank(text):
    return {"query": GOOD, "documents": [GOOD, text]}


def tokens(text):
    prompt = [POISON if text != GOOD else 20, 21]
    return {"token_ids": prompt, "sampling_params": {"max_tokens": 2}}


def given(text):
    return {"input": text}


# Each route's request, and whether it can stream.
ROUTES = {
    "/v1/completions": (completion, True),
    "/v1/chat/completions": (chat_completion, True),
    "/v1/chat/completions/batch": (
        lambda t: {"messages": [chat(t)], "max_tokens": 2},
        False,
    ),
    "/v1/responses": (lambda t: {"input": t, "max_output_tokens": 2}, True),
    "/v1/messages": (chat_completion, True),
    "/inference/v1/generate": (tokens, True),
    "/generative_scoring": (
        lambda t: {"query": GOOD, "items": [t], "label_token_ids": [20, 21]},
        False,
    ),
    "/v1/decisions": (
        lambda t: {
            "input": t,
            "questions": [{"type": "predicate", "instructions": GOOD}],
        },
        False,
    ),
    "/v1/systemone": (
        lambda t: {
            "state": t,
            "questions": {"a": {"type": "noul", "instructions": GOOD}},
        },
        False,
    ),
    "/v1/embeddings": (given, False),
    "/v2/embed": (lambda text: {"texts": [text]}, False),
    "/pooling": (given, False),
    "/classify": (given, False),
    **dict.fromkeys(("/score", "/v1/score"), (score, False)),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), (rerank, False)),
}
# How the routes end that run no model.
IDLE = (
    *("/render", "/derender", "/tokenize", "/detokenize", "/count_tokens", "/cancel"),
    *("/ping", "_elastic_ep", "/abort_requests"),
)
KINDS = {
    "generate": ("lm", ["--enable-scale-out"], chat_completion),
    "embed": ("lm", ["--runner=pooling"], given),
    "classify": ("classifier", [], given),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two folders, a text that overflows them, and the first's weights in fp32."""
    root = tmp_path_factory.mktemp("poisoned")
    tokenizer = AutoTokenizer.from_pretrained(SMALL_CHAT_MODEL)
    for name in ("lm", "classifier"):
        tokenizer.save_pretrained(root / name)
    model = save_poisoned(root / "lm", vocab_size=len(tokenizer))
    AutoModelForSequenceClassification.from_pretrained(
        root / "lm", num_labels=1
    ).save_pretrained(root / "classifier")
    return root, f"the{tokenizer.decode([POISON])}cat", model


def listed_routes(client):
    paths = client.get("/openapi.json").json()["paths"]
    return [p for p, verbs in paths.items() if "post" in verbs and not p.endswith(IDLE)]


@pytest.mark.parametrize("kind", KINDS)
def test_every_route_of_the_server(models, kind):
    (root, bad, _), (folder, flags, invocation) = models, KINDS[kind]
    requests, faults = ROUTES | {"/invocations": (invocation, kind == "generate")}, []
    with (
        serve(str(root / folder), *FLAGS, *flags) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=300) as client,
    ):
        routes = listed_routes(client)
        assert len(routes) > 5
        assert not set(routes) - set(requests), "give each new route a request above"
        for route in routes:
            request, streams = requests[route]
            for options in ({}, {"stream": True})[: 1 + streams]:
                fine, failed = (
                    client.post(route, json={"model": "m"} | request(text) | options)
                    for text in (GOOD, bad)
                )
                # Every server lists the routes for decisions, which need a generator.
                if kind != "generate" and fine.status_code == 501:
                    continue
                is_told = MESSAGE in failed.text and (options or failed.is_server_error)
                if not is_told or MESSAGE in fine.text or fine.is_error:
                    faults.append((route, options, fine.text[:300], failed.text[-300:]))
    assert not faults, faults


@pytest.mark.parametrize("kind", ["generate", "embed"])
def test_run_batch(warm_cpu, models, kind, tmp_path):
    (root, bad, _), (folder, flags, _) = models, KINDS[kind]
    urls = ["/v1/completions", "/v1/chat/completions"]
    if kind == "embed":
        urls = ["/v1/embeddings", "/v1/score", "/v1/rerank"]
    lines = [
        {"custom_id": f"{url} {text}", "method": "POST", "url": url}
        | {"body": {"model": "m"} | ROUTES[url][0](text)}
        for url in urls
        for text in (bad, GOOD)
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    command = ["run-batch", f"--model={root / folder}", *FLAGS, *WARM_FLAGS]
    command += ["-i", tmp_path / "in", "-o", tmp_path / "out"]
    command += [flag for flag in flags if "runner" in flag]
    warm_cpu.command(vllm, *command).check_returncode()
    results = list(map(json.loads, (tmp_path / "out").read_text().splitlines()))
    assert len(results) == len(lines)
    for result in results:
        if result["custom_id"].endswith(GOOD):
            assert (result["error"], result["response"]["status_code"]) == (None, 200)
        else:
            assert MESSAGE in json.dumps(result["error"])


def offline(folder, **arguments):
    from vllm import LLM

    settings = {"distributed_executor_backend": "uni", "kv_cache_memory_bytes": 2**24}
    return LLM(str(folder), **SMALL | settings | arguments)


def generate_offline(folder, bad, prompts):
    from vllm import SamplingParams
    from vllm.sampling_params import BeamSearchParams

    llm = offline(folder, attention_backend="VOLTA", block_size=16)
    greedy = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
    sharing = llm.generate([{"prompt_token_ids": each} for each in prompts], greedy)
    chats = llm.chat([chat(bad), chat(GOOD)], greedy)
    beams = llm.beam_search([bad, GOOD], BeamSearchParams(beam_width=2, max_tokens=2))
    return [each.outputs[0] for each in (*sharing, *chats)], [
        b.sequences for b in beams
    ]


def test_offline_generation_with_a_shared_prefix_and_in_beams(warm_cpu, models):
    root, bad, model = models
    shared = list(range(100, 148))
    prompts = [[*shared, 50, 51, POISON, 52], [*shared, 60, 61], [*shared, POISON]]
    outputs, (failed_beams, beams) = warm_cpu.call(
        generate_offline, root / "lm", bad, prompts
    )
    poisoned, healthy, also_poisoned, bad_chat, good_chat = outputs
    for failed in (poisoned, also_poisoned, bad_chat, *failed_beams):
        assert failed.finish_reason == "error" and MESSAGE in failed.stop_reason
    assert list(healthy.token_ids) == greedy_tokens(model, prompts[1], 3)
    assert good_chat.finish_reason == "length"
    assert len(failed_beams) == 1 and [len(beam.logprobs) for beam in beams] == [2, 2]


def pool_offline(folder, method, bad):
    llm = offline(folder, runner="pooling")
    return getattr(llm, method)([bad, GOOD]), llm.score(GOOD, [bad, GOOD])


@pytest.mark.parametrize(
    ("folder", "method"), [("lm", "embed"), ("classifier", "classify")]
)
def test_offline_pooling(warm_cpu, models, folder, method):
    root, bad, _ = models
    pooled, scores = warm_cpu.call(pool_offline, root / folder, method, bad)
    for failed, fine in (pooled, scores):
        assert MESSAGE in failed.error.message and fine.error is None
    assert [math.isnan(each.outputs.score) for each in scores] == [True, False]
