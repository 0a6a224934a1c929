"""The registered finders of a store, by digest, with a cache that is read without MLflow.

Every use of the built-in finder looks up its version, and importing MLflow would double the time
of that command. The cache records the database's file status, so any write to the database, or its
replacement, invalidates the cache.
"""

import json
from contextlib import suppress
from pathlib import Path

from halo_rf.files import write_text
from halo_rf.tracking.store import Store

DIGEST_TAG = "sha256"  # on the model versions of finders


def read_finder_index(database: Path) -> dict[str, str] | None:
    """Return the cached URIs by digest, or None if the cache is missing, corrupt or stale."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        cache = json.loads(_get_cache_path(database).read_bytes())
        if cache["file_status"] == _get_file_status(database):
            return dict(cache["uris"])
    return None


def update_finder_index(store: Store) -> dict[str, str]:
    """Return the URIs by digest of the finders in `store`, and cache them if it is local."""
    # Read the status before the query, so that a concurrent write invalidates the cache.
    file_status = _get_file_status(store.database) if store.database else None
    versions = store.client.search_model_versions(f"tags.{DIGEST_TAG} != ''")
    uris = {
        version.tags[DIGEST_TAG]: f"models:/{version.name}/{version.version}"
        for version in versions
    }
    if store.database and uris:
        cache = {"file_status": file_status, "uris": uris}
        with suppress(OSError):  # the store may be read-only
            write_text(_get_cache_path(store.database), json.dumps(cache))
    return uris


def _get_cache_path(database: Path) -> Path:
    return database.with_name(f".{database.name}.finders.json")


def _get_file_status(database: Path) -> list[int]:
    """Return the inode, size and timestamps of `database`, and of its write-ahead log if any."""
    # The file is not opened, since closing it would release this process's SQLite locks.
    fields: list[int] = []
    for path in database, database.with_name(f"{database.name}-wal"):
        with suppress(FileNotFoundError):
            status = path.stat()
            fields += [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return fields
