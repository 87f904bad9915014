#!/bin/sh
# GitHub promises 14 GB of disk, and .venv and our cache take 10 before any GPU wheel.
# These are toolchains that its runners come with, and that we do not use.
set -eu
[ "${RUNNER_ENVIRONMENT:-}" = github-hosted ] || exit 0
sudo rm -rf /opt/ghc /opt/hostedtoolcache /usr/local/.ghcup /usr/local/lib/android \
  /usr/share/dotnet /usr/share/swift
df -h .
