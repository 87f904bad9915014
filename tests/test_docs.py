"""The links, paths and commands in the docs lead somewhere."""

import re
import subprocess
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
OUR_FOLDERS = (
    *(".ci", ".github", "benchmarks", "cmake", "csrc", "docker", "docs", "patches"),
    *("requirements", "tests", "tools", "vllm/longtail"),
)
PATH = re.compile(rf"(?<![\w/.-])(?:{'|'.join(map(re.escape, OUR_FOLDERS))})/[^\s:]*")
# Placeholders and patterns, and a file that the user writes.
NOT_A_PATH = re.compile(r"[<*{]|/\.env$")


@cache
def tokens(page):
    blocks = MarkdownIt("gfm-like", {"linkify": False}).parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def anchors(page):
    """The headings' anchors, as GitHub makes them."""
    found = tokens(page)
    headings = [
        found[i + 1].content for i, t in enumerate(found) if t.type == "heading_open"
    ]
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


def links(page):
    urls = [t.attrs.get("href") or t.attrs.get("src") for t in tokens(page)]
    return [url for url in urls if url and not urlsplit(url).scheme]


def linked_file(page, link):
    path = urlsplit(link).path
    return (page.parent / path).resolve() if path else page


def broken_links(page):
    for link in links(page):
        file, anchor = linked_file(page, link), urlsplit(link).fragment
        if not file.exists() or (anchor and anchor not in anchors(file)):
            yield link


def missing_names(page):
    """The paths, modules and make targets that the page's code names in vain."""
    code = "\n".join(
        t.content for t in tokens(page) if t.type in ("code_inline", "fence")
    )
    for path in PATH.findall(code):
        if not NOT_A_PATH.search(path) and not (ROOT / path).exists():
            yield path
    for module in re.findall(r"-m ((?:tools|benchmarks|tests)(?:\.\w+)+)", code):
        path = ROOT / module.replace(".", "/")
        is_command = path.with_suffix(".py").exists() or (path / "__main__.py").exists()
        if not is_command and not module.endswith(".NAME"):
            yield module
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    for target in re.findall(r"(?m)^(?:\w+=\S+ )*make ([a-z][\w-]*)", code):
        if target not in targets:
            yield f"make {target}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page_names_only_what_exists(page):
    assert [*broken_links(page), *missing_names(page)] == []


def test_each_kind_of_stale_name_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `good` title\n\n"
        "[a](#a-good-title) [b](page.md#gone) ![c](gone.svg)\n"
        "`tools/patches.py` `tools/gone.py` `make dev` `make gone`\n\n"
        "```sh\npython -m tools.patches\npython -m tools.gone\n```\n"
    )
    assert list(broken_links(page)) == ["page.md#gone", "gone.svg"]
    assert list(missing_names(page)) == ["tools/gone.py", "tools.gone", "make gone"]


def test_readme_links_every_page():
    readme = ROOT / "README.md"
    linked = {linked_file(readme, link) for link in links(readme)}
    assert set(PAGES) - linked - {readme} == set()


def test_pages_that_the_code_names_exist():
    command = ["git", "grep", "-ohE", r"docs/[a-z0-9/-]+\.md", "--", ":!*.md"]
    named = subprocess.check_output(command, cwd=ROOT, text=True).split()
    assert {page for page in named if not (ROOT / page).exists()} == set()
