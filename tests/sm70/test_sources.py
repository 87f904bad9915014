import shutil
from dataclasses import replace

import pytest

from tools.base.errors import BuildError
from tools.extensions import exclusions
from tools.extensions.check_sources import check_sources
from tools.extensions.exclusions import Exclusion, Refusal
from tools.extensions.generate import refusal_rows
from tools.extensions.language import SM70
from tools.extensions.sources import extension_sources

TABLE = exclusions.load(SM70)


@pytest.fixture
def next_release(upstream, tmp_path):
    """A copy of upstream's build files, to change as a new release might."""
    for folder in ("csrc", "cmake"):
        shutil.copytree(upstream / folder, tmp_path / folder)
    shutil.copy(upstream / "CMakeLists.txt", tmp_path)
    return tmp_path


def insert_after(path, anchor, addition):
    text = path.read_text()
    assert anchor in text
    path.write_text(text.replace(anchor, anchor + addition, 1))


def test_every_upstream_source_and_op_is_built_or_excluded(upstream):
    assert check_sources(upstream, TABLE, SM70) == []


def test_the_ops_that_every_model_needs_are_built(sm70_ops):
    needed = {"_C::rms_norm", "_C::rotary_embedding", "_moe_C::topk_softmax"}
    assert needed <= sm70_ops.implemented.keys()
    assert "_C::marlin_gemm" in sm70_ops.signatures.keys() - sm70_ops.implemented.keys()


def test_a_new_portable_source_is_built(next_release):
    (next_release / "csrc/new.cu").touch()
    insert_after(next_release / "CMakeLists.txt", '"csrc/sampler.cu"', " csrc/new.cu")
    assert (
        "csrc/new.cu" in extension_sources(next_release, (), SM70)["_C_stable_libtorch"]
    )
    assert check_sources(next_release, TABLE, SM70) == []


def test_a_new_source_for_newer_cards_must_be_listed(next_release):
    (next_release / "csrc/new.cu").touch()
    marlin = '"csrc/quantization/marlin/marlin.cu"'
    insert_after(next_release / "CMakeLists.txt", marlin, " csrc/new.cu")
    assert check_sources(next_release, TABLE, SM70) == [
        "the source csrc/new.cu is neither built nor excluded"
    ]


def test_a_new_op_with_no_sm70_implementation_must_be_listed(next_release):
    insert_after(
        next_release / "csrc/torch_bindings.cpp",
        "STABLE_TORCH_LIBRARY_FRAGMENT(_C, ops) {",
        """
        // ops.def("in_a_comment() -> ()");
        ops.def("new_"  // wrapped
                "op(Tensor x) -> ()");
        #ifdef ENABLE_HOPPER
        ops.impl("new_op", TORCH_BOX(&new_op));
        #endif
        """,
    )
    assert check_sources(next_release, TABLE, SM70) == [
        "the op _C::new_op is neither built nor excluded"
    ]


def test_entries_that_match_nothing_are_reported(upstream):
    stale = replace(
        TABLE,
        sources=(*TABLE.sources, Exclusion(("csrc/gone.cu",), "gone")),
        ops=(*TABLE.ops, Exclusion(("_C::rms_norm",), "built after all")),
        refusals=(Refusal(("_C::gone",), False, (), "gone", "sm70"),),
    )
    assert check_sources(upstream, stale, SM70) == [
        "the pattern csrc/gone.cu excludes no source",
        "the pattern _C::rms_norm excludes no op",
        "_C::gone is refused, but is not built",
    ]


def test_the_build_stops_at_a_refusal_that_it_cannot_apply(sm70_ops):
    refusal = Refusal(("_C::marlin_gemm",), False, (), "not built", "sm70")
    with pytest.raises(BuildError, match="refuses _C::marlin_gemm"):
        refusal_rows([refusal], sm70_ops.implemented)


def test_upstream_cmake_that_cannot_be_followed_names_the_script(next_release):
    insert_after(next_release / "CMakeLists.txt", "\n", "some_new_command()\n")
    with pytest.raises(BuildError, match=r"(?s)some_new_command.*list_extensions"):
        extension_sources(next_release, (), SM70)
