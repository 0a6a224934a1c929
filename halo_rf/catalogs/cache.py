"""A disk cache of extracted boxes, so that a sweep reads every simulation once.

An entry is one `.npz` file with the columns and JSON metadata. The zip checksums detect corruption.
If the cache cannot be read or written, the box is rebuilt.
"""

import hashlib
import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from halo_rf.catalogs.catalog import Catalog, Cut, Origin, build_frame
from halo_rf.files import compute_code_digest, get_cache_directory, write_atomically

MAX_BYTES = 5 * 10**9
# An edit to any of these invalidates all entries.
_SOURCE_PATHS = ("catalogs/subfind", "catalogs/cache.py", "catalogs/catalog.py", "cosmology.py")


def load_or_build_box(key: object, build_box: Callable[[], Catalog]) -> Catalog:
    """Return the single-box Catalog that is cached under `key`, or call `build_box` and cache it.

    `key` is JSON data that determines the result. Of concurrent jobs with the same key, one builds
    the box and the others wait for it.
    """
    serialized_key = json.dumps([compute_code_digest(*_SOURCE_PATHS), key], sort_keys=True)
    digest = hashlib.sha256(serialized_key.encode()).hexdigest()
    path = get_cache_directory() / "boxes" / f"{digest[:32]}.npz"
    if box := _load_entry(path):
        return box
    with ExitStack() as stack:
        # The OS releases the lock if its process dies. Without a lock, jobs only repeat work.
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        if box := _load_entry(path):
            return box
        box = build_box()
        with suppress(OSError):
            _evict_entries(path)
            _save_entry(path, box)
        return box


def _save_entry(path: Path, box: Catalog) -> None:
    tables = {"galaxies": box.galaxies, "halos": box.halos}
    arrays = {
        f"{table}.{name}": frame[name].to_numpy()
        for table, frame in tables.items()
        for name in frame.columns
    }
    metadata = {
        "origin": box.origin.model_dump(),
        "cuts": [cut.model_dump() for cut in box.cuts],
        "size_kpc": box.extent.size_kpc,
        "hubble_kms_kpc": box.extent.hubble_kms_kpc,
        # The zip's central directory, which also lists the columns, has no checksum.
        "columns": {table: list(frame.columns) for table, frame in tables.items()},
    }
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, metadata=json.dumps(metadata), **arrays)


def _load_entry(path: Path) -> Catalog | None:
    """Return the box at `path`, or None if the file is absent or corrupt."""
    try:
        with ZipFile(path) as archive:
            metadata = json.loads(_read_array(archive, "metadata").item())
            galaxies, halos = (
                build_frame({name: _read_array(archive, f"{table}.{name}") for name in names})
                for table, names in metadata["columns"].items()
            )
        box = (galaxies, halos, metadata["size_kpc"], metadata["hubble_kms_kpc"])
        cuts = [Cut(**cut) for cut in metadata["cuts"]]
        return Catalog.from_boxes(Origin(**metadata["origin"]), [box], cuts)
    except Exception:  # corruption can raise almost any error of zipfile, NumPy or json
        return None


def _read_array(archive: ZipFile, name: str) -> NDArray[Any]:
    with archive.open(f"{name}.npy") as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        member.read()  # the checksum is verified at EOF, which a corrupt shape may not reach
    return array


def _evict_entries(new_path: Path) -> None:
    """Delete the temporary files of `new_path`, and the oldest entries beyond `MAX_BYTES`."""
    for temporary_path in new_path.parent.glob(f".partial-*-{new_path.name}"):  # of killed jobs
        temporary_path.unlink()
    stats = {path: path.stat() for path in new_path.parent.glob("*.npz")}
    total_bytes = 0
    for path in sorted(stats, key=lambda path: -stats[path].st_mtime):
        total_bytes += stats[path].st_size
        if total_bytes > MAX_BYTES:
            path.unlink()
