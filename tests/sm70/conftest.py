import subprocess
from itertools import chain

import pytest

from tools.base.checkout import Checkout
from tools.base.toolchain import cxx_compiler
from tools.extensions import exclusions
from tools.extensions.language import SM70
from tools.extensions.ops import read_ops
from tools.extensions.sources import extension_sources
from tools.sm70.toolkit import find_toolkit


@pytest.fixture(scope="session")
def toolkit():
    return find_toolkit()


@pytest.fixture(scope="session")
def upstream():
    return Checkout().staged


@pytest.fixture(scope="session")
def sm70_ops(upstream):
    extensions = extension_sources(upstream, exclusions.load(SM70).sources, SM70)
    return read_ops(upstream, chain(*extensions.values()), SM70)


@pytest.fixture(scope="session")
def build_library(tmp_path_factory):
    """Compile one .c or .cpp source into a shared library."""

    def build(filename, text, *flags, output="sample.so"):
        folder = tmp_path_factory.mktemp("library")
        source, library = folder / filename, folder / output
        source.write_text(text)
        compiler = {
            ".c": ["cc", "-fPIC"],
            ".cpp": [cxx_compiler(), "-fPIC", "-std=c++20"],
        }[source.suffix]
        subprocess.run(
            [*compiler, "-shared", source, "-o", library, *flags], check=True
        )
        return library

    return build
