"""The maintainer's command for the patch series: `python -m tools.patches`."""

import argparse

from tools.base.checkout import Checkout
from tools.base.errors import BuildError
from tools.packaging.rebase_findings import RELEASE_CHECKS
from tools.upstream import history, series, stage
from tools.upstream.catalogue import PAGE, catalogue, is_current
from tools.upstream.rebase import rebase, try_rebase

FILE_BUDGET = 60
LINE_BUDGET = 600


def check(checkout: Checkout) -> str:
    """Return the series' footprint, or raise what is wrong with patches/.

    The staged tree's files are neither read nor changed.
    """
    folder = checkout.patches
    patches = series.read_series(folder)
    tree = stage.unpack(checkout)
    tip = history.commit_patches(tree, patches)
    problems = [
        f"patches/{name} is not in patches/series. List it or delete it."
        for name in series.unlisted_names(folder)
    ]
    if not is_current(checkout, patches):
        problems.append(
            f"{PAGE} is out of date. Run `python -m tools.patches apply`, then "
            "`python -m tools.patches export`, and commit the page with patches/."
        )
    for patch in history.read_patches(tree, tip):
        if patch.text != series.read_text(folder, patch.name):
            problems.append(
                f"patches/{patch.name} differs from its export. Run `python -m "
                "tools.patches apply`, then `python -m tools.patches export`."
            )
        for test in patch.test.replace(",", " ").split():
            if not (checkout.root / test.partition("::")[0]).exists():
                problems.append(
                    f"patches/{patch.name} names the test {test}, which does not "
                    "exist. Write it, or correct the Test field."
                )
    if problems:
        raise BuildError("\n".join(problems))
    lines = history.changed_lines(tree, tip)
    created = {file for patch in patches for file in patch.new_files}
    touched = lines.keys() - created
    return (
        f"Patches: {len(patches)}. "
        f"Upstream files touched: {len(touched)} (budget {FILE_BUDGET}). "
        f"Files created: {len(created)}. "
        f"Lines added or removed: {sum(lines.values())} (budget {LINE_BUDGET})."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.patches", description="See docs/dev/patches.md."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    apply = commands.add_parser("apply", help="stage upstream, one commit per patch")
    apply.add_argument(
        "--force", action="store_true", help="move unexported work to a branch"
    )
    commands.add_parser("export", help="write the staged tree's commits to patches/")
    commands.add_parser("check", help="verify patches/ and print its footprint")
    commands.add_parser("list", help="print the catalogue as a Markdown table")
    move = commands.add_parser("rebase", help="move to another upstream release")
    move.add_argument("version", help="the release, such as 0.36.0")
    move.add_argument("--dry-run", action="store_true", help="only print the report")
    arguments = parser.parse_args()

    checkout = Checkout()
    match arguments.command:
        case "apply":
            tree = stage.stage(checkout, force=arguments.force)
            unexported = stage.has_unexported_work(tree)
            print(f"{tree} is staged{', with unexported work' if unexported else ''}.")
        case "export":
            print(f"Patches exported: {len(stage.export(checkout))}.")
        case "check":
            print(check(checkout))
        case "list":
            print(catalogue(series.read_series(checkout.patches)))
        case "rebase":
            command = try_rebase if arguments.dry_run else rebase
            print(command(checkout, arguments.version, RELEASE_CHECKS))


if __name__ == "__main__":
    main()
