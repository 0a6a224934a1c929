"""Writes the git commit into a build, so that the runs of an installed package can record it."""

import subprocess
from pathlib import Path
from shutil import which
from tempfile import TemporaryDirectory

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

COMMIT_FILE = "halo_rf/built_from.txt"
GIT_DESCRIBE = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]


class CommitHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        # An editable install queries git at run time, and an sdist already contains COMMIT_FILE.
        if version == "editable" or not (Path(self.root, ".git").exists() and which("git")):
            return
        process = subprocess.run(GIT_DESCRIBE, cwd=self.root, capture_output=True, check=False)
        if process.returncode == 0:
            self._temporary_directory = TemporaryDirectory()
            commit_path = Path(self._temporary_directory.name, "built_from.txt")
            commit_path.write_bytes(process.stdout)
            build_data["force_include"][str(commit_path)] = COMMIT_FILE
