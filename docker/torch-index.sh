#!/bin/sh
# torch-index.sh TARGET HARDWARE
# Prints, as a requirements file, the index that pip needs for TARGET's torch. Fails now,
# not after the compile, if there is none. HARDWARE is the folder of the table of hardware.
set -eu
index=$(python3 -c '
import runpy, sys
target = runpy.run_path(sys.argv[2] + "/table.py")["TARGETS"].get(sys.argv[1])
print(target and target.toolkit.torch_index or "")' "$1" "$2")
[ -n "$index" ] || exit 0

# PyTorch names each index for the build that it holds, such as cu126.
build=${index##*/}
has_torch() { python3 -m pip index versions torch "$@" | grep "+$build" >/dev/null; }

# Where the index is out of reach, pip would wait for it before each package.
! has_torch || exit 0
has_torch --extra-index-url "$index" || {
  echo "error: the $1 image needs torch's $build build, and $index is out of" \
    "reach. Name a mirror of it with --build-arg PIP_EXTRA_INDEX_URL=URL, or a" \
    "folder of its wheels with --build-context find-links=FOLDER." >&2
  exit 1
}
echo "--extra-index-url $index"
