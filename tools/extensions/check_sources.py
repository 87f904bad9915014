"""Check that each upstream source and op is either built or excluded by name.

Nothing is compiled.
"""

import argparse
import fnmatch
from collections.abc import Iterator, Sequence, Set
from itertools import chain
from pathlib import Path

from tools.base.errors import BuildError
from tools.extensions import exclusions
from tools.extensions.exclusions import Exclusion, Exclusions, unlisted
from tools.extensions.language import LANGUAGES, Language
from tools.extensions.ops import read_ops
from tools.extensions.sources import all_sources, extension_sources


def check_sources(
    upstream_dir: Path, table: Exclusions, language: Language
) -> list[str]:
    """Return what is wrong with `table` as an account of `upstream_dir`."""
    extensions = extension_sources(upstream_dir, table.sources, language=language)
    built = set(chain(*extensions.values()))
    ops = read_ops(upstream_dir, built, language)
    refused = {op for refusal in table.refusals for op in refusal.ops}
    return [
        *_unaccounted("source", all_sources(upstream_dir) - built, table.sources),
        *_unaccounted("op", ops.declared - ops.implemented.keys(), table.ops),
        *(
            f"{op} is refused, but is not built"
            for op in sorted(refused - ops.implemented.keys())
        ),
    ]


def _unaccounted(
    kind: str, left_out: Set[str], rows: Sequence[Exclusion]
) -> Iterator[str]:
    for name in unlisted(sorted(left_out), rows):
        yield f"the {kind} {name} is neither built nor excluded"
    for pattern in chain(*(row.patterns for row in rows)):
        if not fnmatch.filter(left_out, pattern):
            yield f"the pattern {pattern} excludes no {kind}"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.extensions.check_sources", description=__doc__
    )
    parser.add_argument("language", choices=LANGUAGES)
    parser.add_argument("upstream_dir", type=Path, help="the staged tree")
    args = parser.parse_args()
    language = LANGUAGES[args.language]
    table = exclusions.load(language)
    if problems := check_sources(args.upstream_dir, table, language):
        raise BuildError(
            "\n  ".join([f"{language.table} does not match upstream:", *problems])
        )
    print(
        f"Every upstream source and op is built for {language.name}, or excluded "
        "with a reason."
    )


if __name__ == "__main__":
    main()
