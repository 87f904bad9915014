"""The suite can fail: each of these planted bugs turns it red."""

import pytest

from tests.kernels.other_builds import QUICK_COMPILE, mutated_source, run_tests
from tests.support.parameters import tiered
from tools.kernels import build

pytestmark = [pytest.mark.own_build, pytest.mark.slow]

MUTATIONS = {
    "no barrier before a tile is stored": (
        "attention/prefill/kernel.h",
        "arch::block_barrier();  // the last tile has been read",
        "",
    ),
    "no barrier after a tile is stored": (
        "attention/prefill/kernel.h",
        "arch::block_barrier();  // this tile is ready",
        "",
    ),
    "prefill lanes swap values": (
        "attention/volta/prefill_warp.h",
        "column_half() ^ 1",
        "column_half()",
    ),
    "decode lanes swap dims": (
        "attention/volta/decode_warp.h",
        "read(8 * fragment + column, key_chunk(span))",
        "read(8 * fragment + column, key_chunk(span) ^ 1)",
    ),
    "no barrier before the overlapped prefill scores": (
        "attention/volta/overlapped_prefill.h",
        "arch::block_barrier();  // the keys are ready",
        "//",
    ),
    "no barrier before the overlapped prefill sums": (
        "attention/volta/overlapped_prefill.h",
        "arch::block_barrier();  // the weights and values are ready",
        "//",
    ),
    "values are not in the order of the weights": (
        "attention/volta/overlapped_prefill.h",
        "Tile::place_of(key)",
        "key",
    ),
    "a wide head's products overwrite keys that are in use": (
        "attention/volta/wide_warp.h",
        "if constexpr (Tile::kProductsReplaceKeys) arch::block_barrier();",
        "",
    ),
    "a wide head's products are summed before all are there": (
        "attention/volta/wide_warp.h",
        "arch::block_barrier();  // every warp's products are there",
        "",
    ),
    "prefill's splits overlap": (
        "attention/prefill/splits.h",
        "edge(split_ + 1)}",
        "edge(split_ + 1) + 1}",
    ),
    "sequences share their partial results": (
        "attention/prefill/plan.h",
        "SequenceSplits{candidates.tiles, share, first_slot}",
        "SequenceSplits{candidates.tiles, share, 0}",
    ),
    "the merge forgets to rescale": ("attention/merge.h", "item *= shrink;", ""),
    "no barrier after a matmul's inputs": (
        "quant/kernel.h",
        "arch::block_barrier();  // inputs are ready",
        "",
    ),
    "unused slots are read": (
        "attention/pages.h",
        "wanted_.contains(key + ahead) && ",
        "key + ahead < wanted_.end + 1 && ",
    ),
    **{
        f"gated delta does not wait until {what}": (
            f"gated_delta/{kernel}.h",
            f"arch::block_barrier();  // {what}",
            "//",
        )
        for kernel, what in (
            ("prepare", "the products are ready"),
            ("scan", "the residuals are ready"),
            ("scan", "the tile and the updates have been read"),
        )
    },
    "a chunk does not decay the state": (
        "gated_delta/state.h",
        "decay * sums_[fragment][element]",
        "(0 * decay + 1) * sums_[fragment][element]",
    ),
    "the triangular solve drops a term": (
        "gated_delta/prepare.h",
        "known > 0; --known",
        "known > 1; --known",
    ),
}
GCN_MUTATIONS = {
    "GCN lanes keep the wrong rows": (
        "attention/gcn/team.h",
        "slot ^ lane_ % rows",
        "(slot + lane_) % rows",
    ),
    "GCN lanes take the wrong rotary dims of a latent key": (
        "attention/gcn/latent_warp.h",
        "(&chunk) + lane_ % kWordsPerChunk",
        "(&chunk) + lane_ % 2",
    ),
}


@pytest.mark.parametrize(
    "mutation",
    tiered(MUTATIONS | GCN_MUTATIONS, ["no barrier after a matmul's inputs"]),
)
def test_planted_bug_is_caught(mutation):
    family = "gcn" if mutation in GCN_MUTATIONS else "volta"
    source = mutated_source("mutant", *(MUTATIONS | GCN_MUTATIONS)[mutation])
    library = build.build_for_host("mutant", source, [QUICK_COMPILE], family)
    selection = (
        "test_mixed_batch or test_matmul_thread_order or test_splits_of_two_long_turns"
        " or test_delta_thread_order or test_latent_sizes"
    )
    result = run_tests(library, "-k", selection, family=family)
    assert result.returncode == pytest.ExitCode.TESTS_FAILED, result.stdout
    assert "AssertionError: inaccurate" in result.stdout
