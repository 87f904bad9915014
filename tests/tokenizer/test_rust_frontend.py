"""Upstream's real Rust front end serves no tokenizer that we repair or refuse."""

import os
import subprocess
import sys
import zipfile

import pytest
from transformers import LlamaConfig

from tests.support.servers import ENGINE_ENVIRONMENT, free_port
from tests.tokenizer.checkpoints import (
    CONFIG,
    MODEL_CONFIG,
    PIPELINE,
    byte_pipeline,
    chat_model,
    damaged_model,
    edit,
    entry,
    update,
    verdict,
)
from tools.base.checkout import Checkout
from tools.upstream.fetch import fetch_wheel
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.longtail.checkpoint.report import CheckpointError
from vllm.longtail.tokenizer.fix import write_fixed_copy
from vllm.utils.argparse_utils import FlexibleArgumentParser

SWITCH = "VLLM_USE_RUST_FRONTEND"
# Each way to ask for Rust that leaves no other choice.
DEMANDS = [("1",), ("auto", "--grpc-port=50051")]


@pytest.fixture(scope="module")
def vllm_rs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rust")
    with zipfile.ZipFile(fetch_wheel(Checkout().pin)) as wheel:
        program = wheel.extract("vllm/vllm-rs", folder)
    (folder / "vllm/vllm-rs").chmod(0o755)
    return program


@pytest.fixture(scope="module")
def parser():
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser


@pytest.fixture
def chosen(vllm_rs, parser, monkeypatch):
    """The front end that `vllm serve` settles on, before it starts anything."""

    def choose(folder, switch, *flags):
        monkeypatch.setenv(SWITCH, switch)
        monkeypatch.setenv("VLLM_RUST_FRONTEND_PATH", vllm_rs)
        ServeSubcommand().validate(parser.parse_args(["serve", str(folder), *flags]))
        return {"0": "python", "1": "rust"}[os.environ[SWITCH]]

    return choose


def sound(folder):
    chat_model(folder)


def without_decoder(folder):
    chat_model(folder)
    update(folder / PIPELINE, decoder=None)


def with_bos_in_the_settings_alone(folder):
    chat_model(folder, add_bos_token=True)


def with_a_prefix_space_in_the_settings_alone(folder):
    chat_model(
        folder,
        byte_pipeline(""),
        "gpt2",
        tokenizer_class="GPT2Tokenizer",
        unk_token="<|end|>",
        add_prefix_space=True,
    )


def with_a_token_in_the_settings_alone(folder):
    pipeline = chat_model(folder)
    with edit(folder / CONFIG) as config:
        config["added_tokens_decoder"][pipeline.get_vocab_size()] = entry("<|tool|>")


def model(folder, write_tokenizer):
    write_tokenizer(folder)
    llama = LlamaConfig(architectures=["LlamaForCausalLM"]).to_diff_dict()
    with edit(folder / MODEL_CONFIG) as config:
        config |= llama | config
    return folder


@pytest.mark.parametrize("write", [sound, with_a_token_in_the_settings_alone])
@pytest.mark.parametrize("request_", [("auto",), *DEMANDS], ids=" ".join)
def test_rust_serves_what_it_reads_correctly(tmp_path, chosen, write, request_):
    assert chosen(model(tmp_path, write), *request_) == "rust"


@pytest.mark.parametrize(
    ("write", "status"),
    [
        (damaged_model, "repaired"),
        (without_decoder, "repaired"),
        (with_bos_in_the_settings_alone, "repaired"),
        # transformers needs no help with this one, but Rust would miss the setting.
        (with_a_prefix_space_in_the_settings_alone, "ok"),
    ],
)
def test_rust_serves_only_a_fixed_copy(tmp_path, chosen, write, status):
    folder, fixed = model(tmp_path / "model", write), tmp_path / "fixed"
    assert verdict(folder).status == status
    assert chosen(folder, "auto") == "python"
    for demand in DEMANDS:
        with pytest.raises(ValueError, match=f"`vllm tokenizer fix {folder} "):
            chosen(folder, *demand)

    write_fixed_copy(folder, fixed, trust_remote_code=False)
    assert chosen(folder, "auto", f"--tokenizer={fixed}") == "rust"
    assert chosen(fixed, "auto", f"--tokenizer={folder}") == "python"


@pytest.mark.parametrize("request_", [("auto",), *DEMANDS], ids=" ".join)
def test_a_refusal_stands(tmp_path, chosen, request_):
    update(model(tmp_path, sound) / MODEL_CONFIG, vocab_size=600)
    with pytest.raises(CheckpointError, match="embedding of 600 rows"):
        chosen(tmp_path, *request_)


@pytest.mark.parametrize("flag", ["--skip-tokenizer-init", "--tokens-only"])
def test_a_tokenizer_that_is_not_read_is_not_judged(tmp_path, chosen, flag):
    assert chosen(model(tmp_path, damaged_model), "1", flag) == "rust"


def configure_headless(folder):
    from vllm.engine.arg_utils import EngineArgs

    EngineArgs(str(folder)).create_engine_config(headless=True)


def test_a_headless_engine_for_rust(tmp_path, warm_cpu):
    def start(folder, switch):
        warm_cpu.call(configure_headless, folder, environment={SWITCH: switch})

    start(model(tmp_path / "sound", sound), "1")
    start(damaged := model(tmp_path / "damaged", damaged_model), "0")
    with pytest.raises(ValueError, match=f"`vllm tokenizer fix {damaged} "):
        start(damaged, "1")
    update(tmp_path / "sound" / MODEL_CONFIG, vocab_size=600)
    with pytest.raises(CheckpointError, match="embedding of 600 rows"):
        start(tmp_path / "sound", "1")


@pytest.mark.exhaustive
def test_the_rust_program_gets_no_engine(tmp_path, vllm_rs):
    folder = model(tmp_path / "model", sound)
    tokenizer = model(tmp_path / "tokenizer", with_bos_in_the_settings_alone)
    command = [vllm_rs, "serve", folder, "--tokenizer", tokenizer]
    command += ["--python", sys.executable, "--host", "127.0.0.1"]
    result = subprocess.run(
        [*command, "--port", str(free_port())],
        env=os.environ | ENGINE_ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert result.returncode
    assert f"`vllm tokenizer fix {tokenizer} " in result.stdout
