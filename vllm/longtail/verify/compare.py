"""Hold a transcript to the reference, stage by stage, up to the first mismatch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from statistics import fmean
from typing import TYPE_CHECKING, Any

from vllm.longtail.checkpoint.report import quote

from .transcript import Answer, Encoded, Row, Transcript
from .verdict import Difference, Stage, Status, Verdict

if TYPE_CHECKING:
    import torch

    from .reference import Reference

# On a prompt's mean difference, in nats. See docs/dev/measurements.md. A model in fp32
# gets fp16's, since our kernels and KV cache are fp16 even then.
TOLERANCE, BFLOAT16_TOLERANCE = 0.05, 0.3
# One position may be this many times further off, as when a router's near tie tips.
OUTLIER_FACTOR = 40


def compare(
    transcript: Transcript, reference: "Reference", tolerance: float | None = None
) -> Verdict:
    """Raises CannotCompare, or whatever transformers does, for want of a reference."""
    stages = {
        Stage.TOKENIZER: _tokenizer_faults(transcript.encodings, reference.tokenizer),
        Stage.CHAT_TEMPLATE: _template_faults(transcript.answers, reference),
        Stage.IMAGE_TOKENS: _image_faults(transcript.answers, reference),
        Stage.MODEL: _answer_faults(transcript.answers),
    }
    for stage, faults in stages.items():
        if fault := next(faults, None):
            return _mismatch(transcript, stage, fault)
    differences = []
    for answer in transcript.answers:
        expected = reference.logprobs(answer)
        differences += measure(answer, expected)
        if len(answer.rows) > len(answer.generated) and _is_guessing(answer, expected):
            reference.notes.append(
                "in transformers too, it predicts English little better than chance: "
                "the checkpoint itself may be damaged"
            )
    return judge(transcript, differences, tolerance)


def measure(answer: Answer, expected: "torch.Tensor") -> list[Difference]:
    """A prompt and its answer take different kernels, so each has its own figure."""
    errors = [
        _error(row, wanted) for row, wanted in zip(answer.rows, expected, strict=False)
    ]
    start = len(answer.rows) - len(answer.generated)
    parts = {f"{answer.name}, prompt": errors[:start], answer.name: errors[start:]}
    return [
        Difference(name, len(part), fmean(part), max(part))
        for name, part in parts.items()
        if part
    ]


def judge(
    transcript: Transcript, differences: Sequence[Difference], tolerance: float | None
) -> Verdict:
    is_bfloat16 = transcript.dtype == "bfloat16"
    limit = tolerance or (BFLOAT16_TOLERANCE if is_bfloat16 else TOLERANCE)
    worst = max(differences, key=lambda d: max(d.mean, d.largest / OUTLIER_FACTOR))
    beyond = [d for d in differences if max(d.mean, d.largest / OUTLIER_FACTOR) > limit]
    figures = (
        f"log-probabilities for '{worst.prompt}' are off by {worst.mean:.2g} on "
        f"average and {worst.largest:.2g} at most (tolerance {limit:g})"
    )
    if beyond and transcript.roundings and not tolerance:
        verdict = Verdict(
            Status.UNVERIFIED,
            f"{figures}, but the engine rounds {' and '.join(transcript.roundings)}, "
            "and the reference does not. Verify without that, or set --tolerance",
        )
    elif beyond:
        if [d.prompt for d in beyond] == ["image"]:
            figures += (
                "; text agrees, so it starts in the image's processing or encoder"
            )
        verdict = _mismatch(transcript, Stage.MODEL, figures)
    elif transcript.gaps:
        verdict = Verdict(Status.UNVERIFIED, "; ".join(transcript.gaps))
    else:
        positions, mean = sum(d.positions for d in differences), worst.mean
        reason = (
            f"{positions} positions agree with transformers in {transcript.dtype}; the "
            f"worst prompt is off by {mean:.2g} (tolerance {limit:g})"
        )
        verdict = Verdict(Status.PASS, reason)
    return replace(verdict, tolerance=limit, differences=tuple(differences))


def _mismatch(transcript: Transcript, stage: Stage, reason: str) -> Verdict:
    if flags := transcript.overrides.get(stage):
        reason += f". The reference does not follow {' or '.join(flags)}"
    return Verdict(Status.MISMATCH, reason, stage)


def _error(row: Row, expected: "torch.Tensor") -> float:
    """The mean over the engine's likeliest tokens."""
    if max(row) >= len(expected):
        return math.inf
    wanted = expected[list(row)].tolist()
    pairs = zip(row.values(), wanted, strict=True)
    return fmean(0 if found == right else abs(found - right) for found, right in pairs)


def _is_guessing(answer: Answer, expected: "torch.Tensor") -> bool:
    surprise = -fmean(float(expected[i, t]) for i, t in enumerate(answer.prompt[1:]))
    return surprise > 0.75 * math.log(expected.size(1))


def _tokenizer_faults(encodings: Sequence[Encoded], tokenizer: Any) -> Iterator[str]:
    for found in encodings:
        if (ids := tokenizer.encode(found.text)) != found.ids:
            yield f"for {quote(found.text, 30)}, {_parting(found.ids, ids)}"
        elif (text := tokenizer.decode(ids, skip_special_tokens=True)) != found.decoded:
            yield f"in decoding, {_parting(found.decoded, text)}"


def _template_faults(
    answers: Sequence[Answer], reference: "Reference"
) -> Iterator[str]:
    tokenizer = reference.tokenizer
    for answer in answers:
        if answer.chat is None or answer.chat.image:
            continue
        if (text := reference.render(answer.chat)) is None:
            reference.notes.append("it has no chat template to judge the engine's by")
            return
        if (ids := tokenizer.encode(text, add_special_tokens=False)) != answer.prompt:
            yield _prompt_parting(answer, ids, tokenizer)


def _image_faults(answers: Sequence[Answer], reference: "Reference") -> Iterator[str]:
    for answer in answers:
        if answer.chat and answer.chat.image:
            ids = reference.inputs(answer.chat)["input_ids"][0].tolist()
            if ids != answer.prompt:
                parting = _prompt_parting(answer, ids, reference.tokenizer)
                yield f"{parting} ({len(answer.prompt)} tokens against {len(ids)})"


def _answer_faults(answers: Sequence[Answer]) -> Iterator[str]:
    """What is wrong whatever the reference would say."""
    for answer in answers:
        if answer.failure or not answer.generated:
            yield f"'{answer.name}' failed: {answer.failure or 'it got no token'}"
        for row in answer.rows:
            if any(map(math.isnan, row.values())) or math.isinf(max(row.values())):
                yield f"log-probabilities for '{answer.name}' are not finite"
        last_rows = answer.rows[-len(answer.generated) :]
        for token, row in zip(answer.generated, last_rows, strict=True):
            if row[token] < max(row.values()):
                yield f"for '{answer.name}', greedy sampling missed the likeliest token"


def _prompt_parting(answer: Answer, ids: list[int], tokenizer: Any) -> str:
    found, wanted = tokenizer.decode(answer.prompt), tokenizer.decode(ids)
    parting = (
        _parting(found, wanted) if found != wanted else _parting(answer.prompt, ids)
    )
    return f"in '{answer.name}', {parting}"


def _parting(found: Sequence[Any], wanted: Sequence[Any]) -> str:
    pairs = enumerate(zip_longest(found, wanted))
    start = next(index for index, (one, other) in pairs if one != other)
    unit, shown = ("character", 40) if isinstance(found, str) else ("token", 4)
    ours, theirs = (each[start : start + shown] for each in (found, wanted))
    return f"from {unit} {start} the engine has {ours!r} and the checkpoint {theirs!r}"
