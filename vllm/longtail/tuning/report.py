"""What `vllm tune` found, as text and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import geometric_mean
from typing import Any

from vllm.longtail.common.printable import printable
from vllm.longtail.kernels import choices
from vllm.longtail.tuning import checking
from vllm.longtail.tuning.full_search import Case, Findings
from vllm.longtail.tuning.timing.search import disagreements

FORMAT_VERSION = 1
# The other attention backend is recommended if it takes less than this share.
_TO_RECOMMEND = 0.9
_COLUMNS = "{:>6} {:>10} {:>10} {:>10}  {}"


def is_ok(ranks: Sequence[Findings]) -> bool:
    return not any(
        _failures(rank) or any(case.failure for case in rank.cases) for rank in ranks
    )


def as_json(model: str, ranks: Sequence[Findings]) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "ok": is_ok(ranks),
        "model": model,
        "ranks": list(map(_rank_fields, ranks)),
    }


def as_text(ranks: Sequence[Findings]) -> str:
    sections = ("\n".join(map(printable, _rank_lines(rank))) for rank in ranks)
    return "\n\n".join(sections)


def _rank_fields(rank: Findings) -> dict[str, Any]:
    return {
        "rank": rank.rank,
        "card": rank.card and asdict(rank.card),
        "cache": rank.cache,
        "checks": list(map(asdict, rank.checks)),
        "limits": rank.limits and asdict(rank.limits),
        "cases": [
            asdict(case.timing)
            | {
                "twin": case.twin,
                "limit_seconds": case.limit_seconds,
                "failure": case.failure,
            }
            for case in rank.cases
        ],
        "recommended_flag": _recommended_flag(rank),
    }


def _failures(rank: Findings) -> dict[str, str]:
    wrong = disagreements(case.timing for case in rank.cases)
    return checking.failures_of(rank.checks) | wrong


def _rank_lines(rank: Findings) -> Iterator[str]:
    if card := rank.card:
        yield f"Rank {rank.rank}: {card.name}, driver {card.driver}, torch {card.torch}"
    else:
        yield "Host executor: the kernels' source on the CPU. No card ran, so no times."
    passed = sum(not result.failure for result in rank.checks)
    yield f"{passed} of {len(rank.checks)} kernels passed their check."
    yield from (f"FAILED: {name} {what}" for name, what in _failures(rank).items())
    if not rank.cases:
        return
    if limits := rank.limits:
        yield (
            f"The limit is what this card reaches in a copy "
            f"({limits.bytes_per_second / 1e9:.0f} GB/s) and in a large fp16 product "
            f"({limits.flops_per_second / 1e12:.1f} TFLOP/s)."
        )
    yield "Times are in microseconds. A star marks a choice that beat the built-in one."
    for shape in dict.fromkeys(case.timing.shape for case in rank.cases):
        yield from (
            "",
            shape,
            _COLUMNS.format("rows", "ours", "twin", "limit", "chosen"),
        )
        yield from (_row(case) for case in rank.cases if case.timing.shape == shape)
    yield ""
    if flag := _recommended_flag(rank):
        yield f"Attention would be faster on the whole with {flag}."
    yield f"Later starts read {rank.cache}." if rank.cache else "Nothing was stored."


def _row(case: Case) -> str:
    timing = case.timing
    seconds = _ours(case), timing.seconds.get(case.twin or ""), case.limit_seconds
    cells = ("-" if each is None else f"{each * 1e6:.1f}" for each in seconds)
    chosen = f"{timing.chosen} *" if timing.chosen else timing.built_in
    remark = f"not timed: it {case.failure}" if case.failure else chosen
    return _COLUMNS.format(timing.rows, *cells, remark)


def _ours(case: Case) -> float | None:
    """The time of the variant of ours that serves, or else of the fastest."""
    timing = case.timing
    ours = {name: each for name, each in timing.seconds.items() if name != case.twin}
    fastest = min(ours.values(), default=None)
    return ours.get(timing.chosen or timing.built_in or "", fastest)


def _recommended_flag(rank: Findings) -> str | None:
    """A backend serves every batch, so all its cases count alike."""
    ratios = [
        ours / case.timing.seconds[choices.TRITON_ATTENTION]
        for case in rank.cases
        if choices.TRITON_ATTENTION in case.timing.seconds and (ours := _ours(case))
    ]
    if not (ratios and rank.card):
        return None
    ratio, uses_triton = (
        geometric_mean(ratios),
        "TRITON_ATTN" in rank.attention_backends,
    )
    if uses_triton and ratio < _TO_RECOMMEND:
        return f"--attention-backend {rank.card.kernel_family.upper()}"
    if not uses_triton and 1 / ratio < _TO_RECOMMEND:
        return "--attention-backend TRITON_ATTN"
    return None
