import pytest

from tools.base.errors import BuildError
from tools.binaries.platform_tag import platform_tag
from tools.checks.sm70_wheel import check_linkage, check_tag

CALLER = "void provided(void); void caller(void) { provided(); }"


@pytest.fixture
def needing(build_library, tmp_path):
    """Build a library that needs `version` of a symbol from the library `soname`."""

    def build(soname, version="ANY", *flags):
        script = tmp_path / "versions"
        script.write_text(f"{version} {{ global: provided; }};")
        options = ("-nostdlib", f"-Wl,-soname={soname},--version-script={script}")
        provider = build_library("provider.c", "void provided(void) {}", *options)
        return build_library("caller.c", CALLER, "-nostdlib", provider, *flags)

    return build


@pytest.mark.parametrize(
    ("soname", "version", "tag"),
    [
        ("libc.so.6", "GLIBC_2.17", "manylinux_2_28_x86_64"),
        ("libc.so.6", "GLIBC_2.34", "manylinux_2_34_x86_64"),
        ("libstdc++.so.6", "GLIBCXX_3.4.30", "manylinux_2_35_x86_64"),
    ],
)
def test_the_tag_follows_the_symbol_versions(needing, soname, version, tag):
    libraries = [needing(soname, version), needing("libc.so.6", "GLIBC_2.2.5")]
    assert platform_tag(libraries) == tag
    assert (list(check_tag(tag, libraries)) == []) == ("2_28" in tag)
    problem = next(check_tag("manylinux_2_5_x86_64", libraries))
    assert f"its symbols make it {tag}" in problem


@pytest.mark.parametrize(
    ("soname", "version"),
    [
        ("libc.so.6", "GLIBC_2.29"),
        ("libc.so.6", "GLIBC_2.999"),
        ("libstdc++.so.6", "GLIBCXX_3.4.32"),
    ],
)
def test_symbols_newer_than_manylinux_2_28_fail(needing, soname, version):
    libraries = [needing(soname, version)]
    (problem,) = check_tag(platform_tag(libraries), libraries)
    assert "Unset CXX" in problem


def test_cuda_12_libraries_and_origin_pass(needing):
    library = needing(
        "libcudart.so.12", "ANY", "-Wl,-rpath,$ORIGIN:$ORIGIN/../torch/lib"
    )
    assert list(check_linkage(library)) == []


@pytest.mark.parametrize("soname", ["libcudart.so.13", "libboost_context.so.1.74.0"])
def test_other_libraries_fail(needing, soname):
    (problem,) = check_linkage(needing(soname))
    assert f"links {soname}" in problem


@pytest.mark.parametrize("tags", ["--enable-new-dtags", "--disable-new-dtags"])
def test_a_build_machines_search_path_fails(needing, tags):
    library = needing("libc.so.6", "ANY", f"-Wl,{tags},-rpath,$ORIGIN:/opt/cuda/lib")
    (problem,) = check_linkage(library)
    assert "searches '/opt/cuda/lib'" in problem


def test_torchs_unstable_abi_fails(build_library):
    standard = "#include <iostream>\nvoid caller() { std::cout << 1; }"
    assert list(check_linkage(build_library("standard.cpp", standard))) == []
    source = "namespace c10 { void warn(); } void caller() { c10::warn(); }"
    (problem,) = check_linkage(build_library("unstable.cpp", source))
    assert "not in torch's stable ABI" in problem


def test_a_file_that_is_no_library_is_named(tmp_path):
    (tmp_path / "text.so").write_text("not ELF")
    with pytest.raises(BuildError, match=r"text\.so is not a shared library"):
        platform_tag([tmp_path / "text.so"])
