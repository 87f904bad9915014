"""Write the source lists and the refusals that cmake/extensions.cmake reads."""

import argparse
import json
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path

from tools.base.errors import BuildError
from tools.extensions import exclusions
from tools.extensions.exclusions import Refusal
from tools.extensions.language import LANGUAGES
from tools.extensions.ops import Implementation, read_ops
from tools.extensions.sources import extension_sources


def refusal_rows(
    refusals: Iterable[Refusal], implemented: Mapping[str, Implementation]
) -> str:
    """Return the rows of the table in refuse_ops.h."""
    rows = []
    for refusal in refusals:
        for op in refusal.ops:
            if op not in implemented or not implemented[op].function:
                raise BuildError(
                    f"exclusions.toml refuses {op}, but no source that is built "
                    "registers it with TORCH_BOX. Update or remove the entry."
                )
            scope = "kBFloat16" if refusal.only_bfloat16 else "kAlways"
            message = json.dumps(refusal.message(op))
            rows.append(f'{{"{implemented[op].function}", {scope}, {message}}},\n')
    return "".join(rows)


def write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream_dir", type=Path)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("cmake")
    parser.add_argument("--language", choices=LANGUAGES, required=True)
    args = parser.parse_args()

    language = LANGUAGES[args.language]
    table = exclusions.load(language)
    extensions = extension_sources(
        args.upstream_dir, table.sources, language, args.cmake
    )
    built = chain(*extensions.values())
    implemented = read_ops(args.upstream_dir, built, language).implemented
    rows = refusal_rows(table.refusals, implemented)
    refusing = {implemented[op].source for row in table.refusals for op in row.ops}
    lists = {
        "upstream_extensions": list(extensions),
        "sources_with_refusals": sorted(refusing),
        **{f"{name}_sources": sources for name, sources in extensions.items()},
    }
    write_if_changed(args.output_dir / "refusals.inc", rows)
    write_if_changed(
        args.output_dir / "sources.cmake",
        "".join(f'set({name} "{";".join(items)}")\n' for name, items in lists.items()),
    )


if __name__ == "__main__":
    main()
