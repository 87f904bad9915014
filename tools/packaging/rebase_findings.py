"""What a new upstream release asks of the fork outside patches/. Nothing is built."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.utils import canonicalize_name

from tools.base.checkout import Checkout
from tools.base.errors import BuildError
from tools.base.requirement_files import read_requirements
from tools.extensions import exclusions
from tools.extensions.check_sources import check_sources
from tools.extensions.language import LANGUAGES, Language
from tools.packaging.libtorch import DEFAULT_VERSION
from tools.packaging.recipes import RECIPES
from tools.sm70.requirements import require_torch_for_volta
from tools.upstream.rebase import ReleaseChecks

_PLATFORM_FILES = ("cpu.txt", "cuda.txt", "rocm.txt")
_OUR_CODE = ("vllm/longtail", "tools", "benchmarks", "tests")


def findings(checkout: Checkout, tree: Path) -> dict[str, list[str]]:
    """By heading, how the patched release in `tree` differs from what we expect."""
    return {
        **{
            f"Kernels and ops to classify for {name}": _unclassified(language, tree)
            for name, language in LANGUAGES.items()
        },
        "Requirements to settle": list(_requirements(checkout.staged, tree)),
        "Packages that we import and the release no longer requires": sorted(
            _lost_packages(checkout, tree)
        ),
        "Imports of ours that the release lacks": sorted(
            set(_broken_imports(checkout, tree))
            # Generated modules and compiled extensions are in no sdist.
            - set(_broken_imports(checkout, checkout.staged))
        ),
    }


RELEASE_CHECKS = ReleaseChecks(findings, require_usable=require_torch_for_volta)


def _unclassified(language: Language, tree: Path) -> list[str]:
    try:
        problems = check_sources(tree, exclusions.load(language), language)
    except (BuildError, OSError, ValueError) as error:
        return str(error).removeprefix("error: ").splitlines()
    heading = f"{language.table} does not match upstream:"
    return [heading, *(f"  {problem}" for problem in problems)] if problems else []


def _requirements(pinned: Path, tree: Path) -> Iterator[str]:
    refusals = []
    for recipe in RECIPES.values():
        try:
            recipe.requirements(tree, DEFAULT_VERSION)
        except (BuildError, OSError, ValueError) as error:
            refusals += str(error).removeprefix("error: ").splitlines()
    yield from dict.fromkeys(refusals)
    before, after = _torch_requirement(pinned), _torch_requirement(tree)
    if before != after:
        yield (
            f"{before} became {after}. Move the torch releases in recipes.py, hip.py "
            "and libtorch.py of tools/packaging with it."
        )


def _torch_requirement(tree: Path) -> str:
    try:
        required = read_requirements(tree / "requirements" / "cuda.txt")
        return next(str(each) for each in required if each.name == "torch")
    except (OSError, ValueError, StopIteration):
        return "no torch in requirements/cuda.txt"


def _lost_packages(checkout: Checkout, tree: Path) -> set[str]:
    lost = {
        name
        for file in _PLATFORM_FILES
        for name in _required(checkout.staged, file) - _required(tree, file)
    }
    if not lost:
        return set()
    # `import yaml` is pyyaml's. A package that is not installed goes by its own name.
    providers = packages_distributions()
    found = set()
    for folder in _OUR_CODE:
        for path in (checkout.root / folder).rglob("*.py"):
            for top in {module.partition(".")[0] for module, _ in _imports(path)}:
                names = set(map(canonicalize_name, providers.get(top, [top])))
                where = path.relative_to(checkout.root)
                found |= {f"{name}, in {where}" for name in names & lost}
    return found


def _required(tree: Path, platform_file: str) -> set[str]:
    names: set[str] = set()
    for file in ("common.txt", platform_file):
        with suppress(OSError, ValueError):  # listed among the requirements to settle
            names |= {
                canonicalize_name(each.name)
                for each in read_requirements(tree / "requirements" / file)
                if not each.marker or each.marker.evaluate()
            }
    return names


def _broken_imports(checkout: Checkout, tree: Path) -> Iterator[str]:
    @cache
    def names(module: str) -> set[str] | None:
        base = tree / module.replace(".", "/")
        for path in (base / "__init__.py", base.with_suffix(".py")):
            if path.is_file():
                return _bound_names(path)
        return set() if base.is_dir() else None

    for path in checkout.overlay.rglob("*.py"):
        for module, name in _upstream_imports(path):
            known = names(module)
            if known is None or (
                name
                and known.isdisjoint((name, "*"))
                and names(f"{module}.{name}") is None
            ):
                missing = module if known is None else f"{module}.{name}"
                yield f"{missing}, in {path.relative_to(checkout.root)}"


def _upstream_imports(path: Path) -> Iterator[tuple[str, str | None]]:
    for module, name in _imports(path):
        parts = [*module.split("."), name]
        if parts[0] == "vllm" and parts[1] != "longtail":
            yield module, name


def _imports(path: Path) -> Iterator[tuple[str, str | None]]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)


def _bound_names(path: Path) -> set[str]:
    """Every name that the module binds, in any scope. `*` stands for any name."""
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except SyntaxError:  # written for a newer Python
        return {"*"}
    names = set()
    for node in nodes:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names.add(node.name)
            case ast.Name(ctx=ast.Store()):
                names.add(node.id)
            case ast.alias():
                names.add(node.asname or node.name)
    return names
