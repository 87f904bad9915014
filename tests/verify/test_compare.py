"""From a transcript to a verdict, with transformers standing in for the engine."""

import json
import math
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.verify.recordings import judge
from tests.vision.checkpoints import save_qwen2_vl
from vllm.longtail.verify import prompts, run
from vllm.longtail.verify.logs import root_cause
from vllm.longtail.verify.reference import Reference
from vllm.longtail.verify.share import Share
from vllm.longtail.verify.transcript import Answer, Checkpoint, Encoded, Transcript
from vllm.longtail.verify.verdict import Stage, Status, exit_status

TEXT, CHAT, IMAGE = range(3)


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    folder = save_qwen2_vl(tmp_path_factory.mktemp("model"), max_pixels=112 * 112)
    checkpoint = Checkpoint(str(folder))
    reference = Reference(checkpoint)
    encode = reference.tokenizer.encode
    chat, image = prompts.chats()

    def answer(name, chat, prompt, rows):
        draft = Answer(name, chat, prompt, [0], [{}] * rows)
        best = reference.logprobs(draft).topk(5)
        pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        rows = [dict(zip(*pair, strict=True)) for pair in pairs]
        return replace(draft, generated=[int(best.indices[-1, 0])], rows=rows)

    answers = [
        answer("text", None, encode(prompts.PASSAGE)[:100], 100),
        answer("chat", chat, encode(reference.render(chat)), 1),
        answer("image", image, reference.inputs(image)["input_ids"][0].tolist(), 1),
    ]
    encodings = [Encoded("a b", encode("a b"), "a b")]
    return Transcript(checkpoint, "float16", encodings, answers, {})


def changed(transcript, index, **fields):
    answers = list(transcript.answers)
    answers[index] = replace(answers[index], **fields)
    return replace(transcript, answers=answers)


def shifted(transcript, index, by, positions=slice(None)):
    rows = list(transcript.answers[index].rows)
    rows[positions] = [{t: p - by for t, p in row.items()} for row in rows[positions]]
    return changed(transcript, index, rows=rows)


def test_agreement_passes_and_random_weights_get_a_note(healthy):
    verdict = judge(healthy)
    assert verdict.status == "pass"
    assert "better than chance" in verdict.notes[0]


@pytest.mark.parametrize(
    ("change", "named"),
    [({"ids": [1, 2]}, "from token 0"), ({"decoded": "ab"}, "from character 1")],
)
def test_the_tokenizer_is_blamed_before_what_follows_from_it(healthy, change, named):
    wrong = replace(
        changed(shifted(healthy, TEXT, 1), CHAT, prompt=[30]),
        encodings=[replace(healthy.encodings[0], **change)],
        overrides={Stage.TOKENIZER: ["--tokenizer"]},
    )
    verdict = judge(wrong)
    assert (verdict.status, verdict.stage) == ("mismatch", "tokenizer")
    assert named in verdict.reason and "--tokenizer" in verdict.reason


@pytest.mark.parametrize(
    ("index", "stage"), [(CHAT, "chat-template"), (IMAGE, "image-tokens")]
)
def test_a_prompt_that_lacks_its_last_token(healthy, index, stage):
    verdict = judge(changed(healthy, index, prompt=healthy.answers[index].prompt[:-1]))
    assert (verdict.status, verdict.stage) == ("mismatch", stage)
    assert "the engine has '' and the checkpoint ':'" in verdict.reason


@pytest.mark.parametrize(
    ("dtype", "by", "tolerance", "status"),
    [
        ("float16", 0.04, None, "pass"),
        ("float16", 0.06, None, "mismatch"),
        ("bfloat16", 0.06, None, "pass"),
        ("bfloat16", 0.5, None, "mismatch"),
        ("float16", 0.04, 0.01, "mismatch"),
    ],
)
def test_tolerances(healthy, dtype, by, tolerance, status):
    transcript = replace(shifted(healthy, CHAT, by), dtype=dtype)
    assert judge(transcript, tolerance).status == status


def test_a_long_healthy_prompt_hides_neither_its_answer_nor_one_bad_position(healthy):
    assert judge(shifted(healthy, TEXT, 0.1, slice(-1, None))).stage == "model"
    assert judge(shifted(healthy, TEXT, 3, slice(9, 10))).stage == "model"
    assert judge(shifted(healthy, TEXT, 1, slice(9, 10))).status == "pass"


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_numbers_never_pass(healthy, value):
    verdict = judge(shifted(healthy, TEXT, value, slice(3, 4)), tolerance=100)
    assert (verdict.stage, "not finite" in verdict.reason) == ("model", True)


def test_a_token_past_the_vocabulary_is_a_mismatch_in_valid_json(healthy):
    verdict = judge(changed(healthy, CHAT, generated=[9999], rows=[{9999: -1.0}]))
    assert verdict.status == "mismatch"
    assert '"mean": null' in json.dumps(verdict.as_json(), allow_nan=False)


def test_right_numbers_and_a_wrong_choice(healthy):
    *_, unlikely = healthy.answers[CHAT].rows[0]
    assert "greedy" in judge(changed(healthy, CHAT, generated=[unlikely])).reason


def test_rounding_that_the_reference_lacks_is_not_called_a_fault(healthy):
    rounding = replace(healthy, roundings=["the KV cache to fp8"])
    assert judge(rounding).status == "pass"
    assert judge(shifted(rounding, CHAT, 0.2)).status == "unverified"
    assert judge(shifted(rounding, CHAT, 0.2), tolerance=0.1).status == "mismatch"


def test_a_prompt_that_was_not_tried_rules_out_a_pass_but_not_a_mismatch(healthy):
    partial = replace(healthy, gaps=["the engine refused 'image'"])
    assert judge(partial).status == "unverified"
    assert judge(shifted(partial, CHAT, 1)).status == "mismatch"


def test_a_reference_that_cannot_allocate(healthy, monkeypatch):
    monkeypatch.setattr(Reference, "logprobs", lambda *_: torch.empty(2**60))
    verdict = judge(healthy)
    assert (verdict.status, "allocate" in verdict.reason) == ("unverified", True)


@pytest.mark.parametrize(
    ("side", "status"), [("_run_engine", "error"), ("run_reference", "unverified")]
)
def test_a_side_that_is_killed(healthy, monkeypatch, side, status):
    monkeypatch.setattr(run, "_run_engine", lambda *_: healthy)
    monkeypatch.setattr(run, side, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    [(_, verdict)] = run.verify(["model"], run.Options((), (), 120), [Share()])
    Path(verdict.log).unlink()
    assert (verdict.status, "out of memory" in verdict.reason) == (status, True)


def test_exit_statuses():
    assert exit_status({Status.PASS}) == 0
    assert exit_status({Status.PASS, Status.UNVERIFIED}) == exit_status(set()) == 3
    assert exit_status({Status.UNVERIFIED, Status.MISMATCH}) == 1
    assert exit_status({Status.PASS, Status.ERROR}) == 1


def test_the_cause_is_the_first_process_s_and_not_its_echo():
    def logged(process, *lines):
        return "".join(
            f"({process}) ERROR 01-01 00:00:00 [a.py:1] {t}\n" for t in lines
        )

    log = logged("Worker pid=2", "Traceback:", "ValueError: no [x] here.", "  Add it.")
    log += logged("EngineCore pid=1", "Traceback:", "Exception: a worker failed")
    echo = RuntimeError("see above")
    assert root_cause(echo, log) == "ValueError: no [x] here. Add it."
    assert root_cause(echo, "INFO fine") == "RuntimeError: see above"
