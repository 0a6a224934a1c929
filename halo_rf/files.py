"""Stored files: atomic writes, the cache directory, cache keys and format versions."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from uuid import uuid4

from platformdirs import user_cache_path

from halo_rf.errors import InputError

PACKAGE_DIRECTORY = Path(__file__).resolve().parent


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and rename it to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # ENOSPC has no filename
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def get_cache_directory() -> Path:
    """Return `HALO_RF_CACHE`, or by default the platform's cache directory for halo_rf."""
    return Path(os.environ.get("HALO_RF_CACHE") or user_cache_path("halo_rf")).expanduser()


@cache
def compute_code_digest(*relative_paths: str) -> str:
    """Return the SHA-256 of the Python source at `relative_paths`, inside the package.

    A path is a file or a directory. A cache whose key includes
    `compute_code_digest("catalogs/subfind")` is invalidated by any edit of that code.
    """
    digest = hashlib.sha256()
    for path in sorted(PACKAGE_DIRECTORY / relative_path for relative_path in relative_paths):
        for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
            digest.update(file.relative_to(PACKAGE_DIRECTORY).as_posix().encode() + b"\0")
            digest.update(file.read_text(encoding="utf-8").encode() + b"\0")
    return digest.hexdigest()


def validate_format(description: str, stored_format: int, max_format: int) -> None:
    """Raise InputError if `stored_format` exceeds `max_format`, as after a later release."""
    if stored_format > max_format:
        raise InputError(
            f"This {description} has format {stored_format}, and this halo-rf reads up to "
            f"{max_format}. Upgrade it."
        )
