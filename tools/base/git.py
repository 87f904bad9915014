"""Run git so that nothing about the user or the machine changes the result."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tools.base.commands import require
from tools.base.errors import BuildError

_FIXED_ENVIRONMENT = {
    "GIT_ATTR_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    # Before 2.32, git finds the user's settings through these alone.
    "HOME": os.devnull,
    "XDG_CONFIG_HOME": os.devnull,
    "LC_ALL": "C",
    **{
        f"GIT_{role}_{key}": value
        for role in ("AUTHOR", "COMMITTER")
        for key, value in (
            ("NAME", "vLLM Longtail build"),
            ("EMAIL", ""),
            ("DATE", "2000-01-01T00:00:00Z"),
        )
    },
}
# These outrank whatever a maintainer sets in the staged repository itself.
_FIXED_SETTINGS = (
    "apply.ignoreWhitespace=no",
    f"core.attributesFile={os.devnull}",
    f"core.excludesFile={os.devnull}",
    f"core.hooksPath={os.devnull}",
    "core.looseCompression=0",
    "core.quotePath=true",
    "diff.suppressBlankEmpty=false",
    "gc.auto=0",
)


class GitError(BuildError):
    def __init__(self, repository: Path, command: str, output: str) -> None:
        super().__init__(f"`git {command}` failed in {repository}:\n{output}")
        self.output = output


@dataclass(frozen=True)
class Git:
    work_tree: Path
    environment: Mapping[str, str] = field(default_factory=dict)

    def raw(self, *arguments: str, stdin: str = "") -> str:
        """Return the command's output exactly, line endings included."""
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")}
        settings = [word for setting in _FIXED_SETTINGS for word in ("-c", setting)]
        result = subprocess.run(
            [require("git", "git"), *settings, *arguments],
            cwd=self.work_tree,
            env={
                **inherited,
                **_FIXED_ENVIRONMENT,
                # Named outright, so that git never falls back on the checkout's.
                "GIT_DIR": str(self.work_tree / ".git"),
                "GIT_WORK_TREE": str(self.work_tree),
                **self.environment,
            },
            input=stdin.encode(errors="surrogateescape"),
            capture_output=True,
        )
        if result.returncode:
            output = result.stderr.decode(errors="replace").strip()
            raise GitError(self.work_tree, arguments[0], output)
        return result.stdout.decode(errors="surrogateescape")

    def __call__(self, *arguments: str, stdin: str = "") -> str:
        return self.raw(*arguments, stdin=stdin).strip()
