"""The docs' list of patches, generated from their headers."""

from collections.abc import Sequence

from tools.base.checkout import Checkout
from tools.base.markdown import text_table
from tools.upstream.series import Patch

PAGE = "docs/dev/patch-catalogue.md"


def catalogue(patches: Sequence[Patch]) -> str:
    """The patches' headers as a Markdown table."""
    rows = [(p.name, p.subject, p.remove_when, p.test) for p in patches]
    return text_table(("patch", "subject", "remove when", "test"), rows)


def write(checkout: Checkout, patches: Sequence[Patch]) -> None:
    path = checkout.root / PAGE
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_page(patches))


def is_current(checkout: Checkout, patches: Sequence[Patch]) -> bool:
    path = checkout.root / PAGE
    return path.is_file() and path.read_bytes() == _page(patches)


def _page(patches: Sequence[Patch]) -> bytes:
    files = sorted({file for patch in patches for file in patch.files})
    by_file = [
        (file, ", ".join(patch.name for patch in patches if file in patch.files))
        for file in files
    ]
    return (
        "# Patch catalogue\n\n"
        "`python -m tools.patches export` writes this page from the headers of "
        "[the patches](patches.md).\nEach file under `patches/` also says why it "
        "exists.\n\n"
        f"## In the order applied\n\n{catalogue(patches)}\n\n"
        f"## By upstream file\n\n{text_table(('file', 'patches'), by_file)}\n"
    ).encode(errors="surrogateescape")
