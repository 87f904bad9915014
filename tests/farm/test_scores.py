"""With the real lm-eval, a repaired model gets the scores of its healthy twin."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.farm.checkpoints import misread_twin, save_healthy, unreadable_twin
from tests.support import environments, harness
from tests.support.servers import ENGINE_ENVIRONMENT, serve
from tests.tokenizer.checkpoints import TEXTS, byte_pipeline, framed
from tools.rehearsal.warm_process import import_all

pytestmark = pytest.mark.exhaustive

# Neither the hub nor the download counter of `datasets` is asked.
OFFLINE = {"HF_DATASETS_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
OFFLINE |= {"no_proxy": "127.0.0.1"}
ENGINE = "enforce_eager=True,kv_cache_memory_bytes=200000000,dtype=float32"
# One task for each kind of request that lm-eval makes.
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": ["2024 items", "none of them"],
        "doc_to_target": 0,
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
    },
    "answer": {
        "output_type": "generate_until",
        "doc_to_target": "text",
        "generation_kwargs": {
            "max_gen_toks": 6,
            "until": ["zzz"],
            "do_sample": False,
        },
    },
}


def write_tasks(folder):
    folder.mkdir()
    data = folder / "texts.jsonl"
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(data)}}
    for name, task in TASKS.items():
        common = {"task": name, "test_split": "train", "doc_to_text": "text"}
        # JSON is YAML.
        (folder / f"{name}.yaml").write_text(json.dumps(source | common | task))
    return folder


def lm_eval(*arguments):
    from lm_eval.__main__ import cli_evaluate

    sys.argv = ["lm_eval", *map(str, arguments)]
    cli_evaluate()


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("local") / "tasks")


@pytest.fixture(scope="module")
def warm(tasks):
    """Has imported the engine and lm-eval."""
    tools = environments.with_packages("lm-eval", "lm-eval[api]==0.4.13")
    prepare = partial(_prepare, tools.site_packages)
    cache = {"HF_DATASETS_CACHE": str(tasks.parent / "cache")}
    variables = harness.CPU_VARIABLES | ENGINE_ENVIRONMENT | OFFLINE | cache
    with harness.WarmProcess("cpu", prepare, variables) as process:
        yield process


@pytest.fixture(scope="module")
def evaluate(warm, tasks, tmp_path_factory):
    """Gives each task's responses, and the scores that lm-eval makes of them."""

    def run(route, settings):
        output = tmp_path_factory.mktemp("scores")
        done = warm.command(
            lm_eval,
            *("--model", route, "--model_args", settings, "--log_samples"),
            *("--tasks", ",".join(str(tasks / f"{name}.yaml") for name in TASKS)),
            *("--output_path", output),
        )
        assert done.returncode == 0, done.stderr
        return _read_scores(output)

    return run


def _prepare(packages):
    sys.path.insert(0, str(packages))
    harness.prepare_cpu()
    import_all(["lm_eval.evaluator", "lm_eval.tasks", "datasets"])


def _read_scores(output):
    def responses(task):
        (file,) = output.rglob(f"samples_{task}_*.jsonl")
        lines = file.read_bytes().splitlines()
        return [each for line in lines for each in json.loads(line)["filtered_resps"]]

    (report,) = output.rglob("results_*.json")
    scores = json.loads(report.read_bytes())["results"]
    numbers = [float(logprob) for logprob, _ in responses("choice")]
    numbers += map(float, responses("perplexity"))
    numbers += [
        scores["choice"]["acc,none"],
        scores["perplexity"]["bits_per_byte,none"],
    ]
    assert len(numbers) == 3 * len(TEXTS) + 2
    return numbers, responses("answer")


def same_as(scores):
    numbers, answers = scores
    assert any(answers)
    return pytest.approx(numbers, abs=2e-3), answers


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return save_healthy(tmp_path_factory.mktemp("healthy"))


@pytest.fixture(scope="module")
def expected(evaluate, healthy):
    return same_as(evaluate("vllm", f"pretrained={healthy},{ENGINE}"))


def served(model):
    return serve(str(model), "--enforce-eager", "--dtype=float32")


def address(server):
    return f"model={server.model},base_url={server.url}/v1/completions"


def test_the_two_routes_agree_on_the_healthy_model(evaluate, healthy, expected):
    with served(healthy) as server:
        assert evaluate("local-completions", address(server)) == expected


@pytest.mark.parametrize("twin", [misread_twin, unreadable_twin])
def test_a_repaired_twin_has_its_scores_on_both_routes(
    evaluate, healthy, expected, tmp_path, twin
):
    model = twin(healthy, tmp_path / "model")
    assert evaluate("vllm", f"pretrained={model},{ENGINE}") == expected
    with served(model) as server:
        assert evaluate("local-completions", address(server)) == expected
        if twin is misread_twin:
            unrepaired = f"{address(server)},tokenizer_backend=huggingface"
            assert evaluate("local-completions", unrepaired) != expected


def test_prompts_that_open_with_bos(evaluate, healthy, expected, tmp_path):
    """lm-eval leaves BOS out on the way to a server, unless it has the tokenizer."""
    with_bos = save_healthy(tmp_path / "bos", framed(byte_pipeline(), "<|start|> $A"))
    scores = evaluate("vllm", f"pretrained={with_bos},{ENGINE}")
    assert scores != expected
    model = misread_twin(healthy, tmp_path / "model", add_bos_token=True)
    for asked in ("", ",add_bos_token=True"):
        found = evaluate("vllm", f"pretrained={model},{ENGINE}{asked}")
        assert found == same_as(scores)

    fixed = tmp_path / "fixed"
    fix = ("tokenizer", "fix", model, "--output", fixed)
    assert harness.cpu().command(harness.vllm, *fix).returncode == 0
    own = f"tokenizer_backend=huggingface,tokenizer={fixed},add_bos_token=True"
    with served(model) as server:
        found = evaluate("local-completions", f"{address(server)},{own}")
        assert found == same_as(scores)
        assert evaluate("local-completions", address(server)) == expected
        assert "leaves out the special tokens" in server.log


# The page's commands, passed to the test so that it can run them in the warm process.
RELAY = """
relay() { jq -cn '$ARGS.positional' --args -- "$@"; read -r _ <&3; }
vllm() { relay vllm "$@"; }
lm_eval() { relay lm_eval "$@"; }
exec 3<&0
"""


def _run_in(folder, program, *arguments):
    os.chdir(folder)
    {"vllm": harness.vllm, "lm_eval": lm_eval}[program](*arguments)


@pytest.mark.skipif(not shutil.which("jq"), reason="the page needs jq")
def test_the_page_leads_from_a_folder_to_a_table(warm, tasks, healthy, tmp_path):
    models = tmp_path / "models"
    shutil.copytree(healthy, models / "base")
    misread_twin(healthy, models / "tuned model")
    os.truncate(shutil.copytree(healthy, models / "cut") / "model.safetensors", 999)
    page = (Path(__file__).parents[2] / "docs/farm.md").read_text()
    (script,) = re.findall("(?s)```bash(.*?)```", page)
    changes = {"/models": models, "4096": 128, "--jobs 4": ""}
    for old, new in (changes | {"hellaswag": tasks / "perplexity.yaml"}).items():
        script = script.replace(old, str(new))

    def follow_the_page():
        programs, pipes = [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = ["bash", "-c", RELAY + script]
        with subprocess.Popen(command, cwd=tmp_path, bufsize=0, **pipes) as shell:
            for words in map(json.loads, shell.stdout):
                print(warm.command(_run_in, tmp_path, *words).stdout)
                programs.append(words[0])
                shell.stdin.write(b"done\n")
        rows = csv.reader((tmp_path / "scores.csv").read_text().splitlines())
        table = {Path(m).name: float(v) for m, _, key, v in rows if "bits" in key}
        return table, programs.count("lm_eval")

    table, scored = follow_the_page()
    assert (table.keys(), scored) == ({"base", "tuned model"}, 2)
    assert table["tuned model"] == pytest.approx(table["base"])
    os.truncate(models / "base/model.safetensors", 999)
    assert follow_the_page() == ({"tuned model": table["tuned model"]}, 0)
