"""Checkpoints from which an interrupted subset search resumes."""

import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from pickle import PicklingError
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np

from halo_rf.files import compute_code_digest, write_atomically
from halo_rf.types import Floats


@dataclass(frozen=True)
class CheckpointStore:
    """A directory with one file for each finished batch. `directory=None` disables checkpoints.

    A checkpoint that cannot be read or written is recomputed. A search therefore tolerates a full
    disk, and an identical search that finishes first and removes the directory.
    """

    directory: Path | None

    @classmethod
    def from_inputs(cls, parent_directory: Path | None, estimator: Any, inputs: object) -> Self:
        """Return the store that is keyed by `estimator`, `inputs` and the current source code."""
        import joblib
        import sklearn

        if parent_directory is None:
            return cls(None)
        components = [estimator, *estimator.get_params().values()]
        modules = [sys.modules.get(getattr(item, "__module__", "")) for item in components]
        paths = sorted({path for module in modules if (path := getattr(module, "__file__", None))})
        try:
            code = compute_code_digest("search"), [Path(path).read_bytes() for path in paths]
            key = joblib.hash((code, sklearn.__version__, estimator, inputs))
        except OSError, PicklingError:  # without a key, a later run could not find the store
            return cls(None)
        return cls(parent_directory / key)

    def load_array(self, name: str) -> Floats | None:
        """Return the array saved as `name`, or None if it is missing or corrupt."""
        if self.directory is not None:
            path = self.directory / f"{name}.npz"
            with suppress(OSError, EOFError, ValueError, BadZipFile), path.open("rb") as file:
                return np.asarray(np.load(file)["values"])
        return None

    def save_array(self, name: str, values: Floats) -> None:
        """Save `values` as `name`. The npz format has a checksum, which `load_array` relies on."""
        if self.directory is not None:
            path = self.directory / f"{name}.npz"
            with suppress(OSError), write_atomically(path) as temporary_path:
                np.savez(temporary_path, values=values)

    def remove_directory(self) -> None:
        """Delete all checkpoints."""
        if self.directory is not None:
            shutil.rmtree(self.directory, ignore_errors=True)
