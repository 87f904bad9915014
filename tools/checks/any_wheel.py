"""What every target's wheel must get right, checked where it was built."""

import os
import re
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from email.parser import HeaderParser
from importlib.metadata import Distribution
from pathlib import Path

from installer.records import parse_record_file
from installer.sources import WheelFile
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from tools.base.cache import cache_dir
from tools.base.checkout import Checkout
from tools.base.commands import run
from tools.base.errors import BuildError
from tools.binaries.elf import is_elf, read_linkage
from tools.binaries.platform_tag import platform_tag
from tools.packaging.libtorch import choose_torch
from tools.packaging.metadata import COMPILE_CHECK, Metadata, read_metadata
from tools.packaging.recipes import RECIPES, Recipe
from tools.packaging.setuptools_glue import PYTHON_ABI
from tools.upstream.stage import stage

_LICENCES = ("LICENSE", "NOTICE")
# Upstream's own files may hold any path, ours by coincidence.
_OUR_TEXT = re.compile(r"vllm-[^/]*/.*|vllm/(longtail/.*|_[^/]*\.py)")
_REMEDY = "Build one with `make wheel`."


def check_wheel(wheel: Path, checkout: Checkout) -> list[str]:
    """Return everything that is wrong with `wheel`."""
    recipe = _recipe_of(wheel)
    stage(checkout)
    torch = replace(
        choose_torch(recipe.torch), for_compile_check=COMPILE_CHECK in wheel.name
    )
    expected = read_metadata(checkout, recipe, torch)
    try:
        with zipfile.ZipFile(wheel) as archive:
            problems = [*check_record(archive), *check_names(archive.namelist())]
    except (OSError, zipfile.BadZipFile) as error:
        raise BuildError(f"cannot read {wheel}: {error}. {_REMEDY}") from error
    with tempfile.TemporaryDirectory() as folder:
        site = Path(folder)
        _install(wheel, site)
        [info] = site.glob("*.dist-info")
        files = sorted(path for path in site.rglob("*") if path.is_file())
        libraries = [path for path in files if is_elf(path)]
        # pip records where it took the wheel from.
        ours = [
            path
            for path in files
            if _OUR_TEXT.fullmatch(str(path.relative_to(site)))
            and path.name != "direct_url.json"
        ]
        built = libraries if recipe.target.toolkit.is_compiled else []
        places = [checkout.root, cache_dir(), *_environment_folder()]
        return [
            *problems,
            *check_tags(wheel.name, info, libraries),
            *check_licences(info, checkout.root),
            *check_metadata(Distribution.at(info), expected),
            *check_search_paths(built),
            *check_paths(sorted({*ours, *built}), places),
        ]


def check_record(archive: zipfile.ZipFile) -> Iterator[str]:
    wheel = WheelFile(archive)
    try:
        wheel.validate_record()
    except WheelFile.validation_error as error:
        for issue in error.issues:
            yield issue.removeprefix(f"In {archive.filename}, ")
    else:
        # installer does not look for files that RECORD alone has.
        rows = parse_record_file(wheel.read_dist_info("RECORD").splitlines())
        for name in sorted({row[0] for row in rows} - set(archive.namelist())):
            yield f"RECORD lists {name}, which is missing"


def check_names(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        if not re.match(r"vllm(-[^/]*\.dist-info)?/", name):
            yield f"{name} is outside the vllm package"
        if name.endswith(".pyc"):
            yield f"{name} is bytecode"


def check_tags(filename: str, info: Path, libraries: Sequence[Path]) -> Iterator[str]:
    earned = f"{PYTHON_ABI}-abi3-{platform_tag(libraries)}"
    fields = HeaderParser().parsestr((info / "WHEEL").read_text())
    claims = {
        "the file's name": sorted(map(str, parse_wheel_filename(filename)[3])),
        "WHEEL": fields.get_all("Tag", []),
    }
    for where, tags in claims.items():
        if tags != [earned]:
            yield f"{where} has the tag {', '.join(tags)}, but it should be {earned}"
    for library in libraries:
        if ".cpython-" in library.name:
            yield f"{library.name} loads in one Python release only"


def check_licences(info: Path, root: Path) -> Iterator[str]:
    fields = Distribution.at(info).metadata
    if fields.get_all("License-Expression") != ["Apache-2.0"]:
        yield "the licence is not declared as Apache-2.0"
    for name in _LICENCES:
        copy = info / "licenses" / name
        if not copy.exists() or copy.read_bytes() != (root / name).read_bytes():
            yield f"the checkout's {name} is not among the licences"


def check_metadata(found: Distribution, expected: Metadata) -> Iterator[str]:
    if found.version != expected.version:
        yield f"the version is {found.version}, not {expected.version}"
    declared = {Requirement(line) for line in found.requires or ()}
    required = {r for r in declared if "extra ==" not in str(r.marker)}
    wanted = {Requirement(line) for line in expected.install_requires}
    for requirement in sorted(map(str, wanted - required)):
        yield f"{requirement} is not required"
    for requirement in sorted(map(str, required - wanted)):
        yield f"{requirement} is required, but not by this target"
    for requirement in sorted(str(r) for r in declared if r.url):
        yield f"{requirement} does not come from a package index"
    if not found.entry_points.select(group="console_scripts", name="vllm"):
        yield "there is no vllm command"


def check_search_paths(libraries: Iterable[Path]) -> Iterator[str]:
    for library in libraries:
        for folder in read_linkage(library).search_paths:
            if folder.partition("/")[0] not in ("$ORIGIN", "${ORIGIN}"):
                yield f"{library.name} searches {folder!r}, which is not under $ORIGIN"


def check_paths(files: Iterable[Path], places: Iterable[Path]) -> Iterator[str]:
    # A checkout in /src is not named by csrc/src/a.h.
    patterns = [
        re.compile(rb"%b(?<![\w.]%b)[\w./-]*" % (prefix, prefix))
        for prefix in (re.escape(os.fsencode(f"{place}/")) for place in places)
    ]
    for file in files:
        data = file.read_bytes()
        if match := next(filter(None, (p.search(data) for p in patterns)), None):
            yield f"{file.name} names {os.fsdecode(match[0])}, on the build machine"


def _environment_folder() -> list[Path]:
    return [Path(sys.prefix)] if sys.prefix != sys.base_prefix else []


def _recipe_of(wheel: Path) -> Recipe:
    pattern = rf"vllm-[^-]+\+longtail\d+\.(\w+)(\.{COMPILE_CHECK})?(-[^-]+){{3}}\.whl"
    name = re.fullmatch(pattern, wheel.name)
    if not name or name[1] not in RECIPES:
        raise BuildError(f"{wheel} is not named as a wheel of ours is. {_REMEDY}")
    return RECIPES[name[1]]


def _install(wheel: Path, site: Path) -> None:
    options = ["--no-deps", "--no-index", "--no-compile", f"--target={site}"]
    run(
        [sys.executable, "-m", "pip", "install", *options, wheel.absolute()],
        failure=f"pip cannot install {wheel}. Its message is above.",
        quiet=True,
    )
