"""Hold the checkout's packages to the layers in .importlinter."""

import sys

from importlinter.cli import lint_imports

from tools.base.checkout import Checkout


def main() -> int:
    # An installed engine would shadow the checkout's vllm/, which has only our code.
    editable = str(Checkout().editable)
    sys.path[:] = [folder for folder in sys.path if folder != editable]
    return lint_imports(no_cache=True)


if __name__ == "__main__":
    sys.exit(main())
