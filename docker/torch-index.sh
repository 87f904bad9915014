#!/bin/sh
# torch-index.sh TARGET
# Prints, as a requirements file, the index that pip needs for TARGET's torch. Fails now,
# not after the compile, if there is none.
set -eu
[ "$1" = sm70 ] || exit 0

index=https://download.pytorch.org/whl/cu126
has_torch() { python3 -m pip index versions torch "$@" | grep '+cu126' >/dev/null; }

# Where the index is out of reach, pip would wait for it before each package.
! has_torch || exit 0
has_torch --extra-index-url "$index" || {
  echo "error: the sm70 image needs torch's CUDA 12.6 build, and $index is out of" \
    "reach. Name a mirror of it with --build-arg PIP_EXTRA_INDEX_URL=ADDRESS, or a" \
    "folder of its wheels with --build-context find-links=FOLDER." >&2
  exit 1
}
echo "--extra-index-url $index"
