#!/bin/sh
# build-wheel.sh TARGET
# Builds the wheel into dist/ and checks it. The build's tools go into the environment
# of python3, since a HIP wheel is compiled against the torch that is there.
set -eu
cd "$(dirname "$0")/.."
export LONGTAIL_TARGET="${1:?name a target: --build-arg TARGET=...}"

python3 -c '
import subprocess, sys, tomllib
with open("pyproject.toml", "rb") as file:
    tools = tomllib.load(file)["build-system"]["requires"]
sys.exit(subprocess.call([sys.executable, "-m", "pip", "install", "--quiet", *tools]))'

wheel=$(python3 -m tools.wheel)
python3 -m tools.wheel_check "$wheel"

case $LONGTAIL_TARGET in gfx*)
  held_back=$(python3 -m tools.hip.requirements)
  echo "$held_back" | tr ' ' '\n' >build/held-back.txt
esac
