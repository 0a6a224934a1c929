"""Downloads fields into a staging directory: one request per field, or else from the full chunks.

Both routes write *staged files* with Subfind's dataset paths: all rows of one field, or one chunk's
rows of several. A field that the simulation lacks is staged as a null dataset (`h5py.Empty`).
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from halo_rf.catalogs.download.client import Client, RejectedRequestError, UnavailableError
from halo_rf.catalogs.download.snapshots import RemoteSnapshot, request_chunks
from halo_rf.catalogs.subfind.chunks import read_row_counts, read_row_shape
from halo_rf.catalogs.subfind.fields import FLAG, get_hdf5_path, get_table, validate_shape
from halo_rf.catalogs.subfind.header import GROUP, SUBHALO, open_hdf5, read_header
from halo_rf.errors import InputError
from halo_rf.files import write_atomically

_BYTES_PER_SUBHALO = 1000  # of a full catalogue, with its groups: TNG300's 14 million take 14 GB


@dataclass(frozen=True)
class StagingArea:
    """Downloads the fields of `snapshot` into `directory`, and reuses the files already there."""

    client: Client
    snapshot: RemoteSnapshot
    directory: Path
    notify: Callable[[str], None]  # receives the download size before any chunk is requested

    def stage_fields(self, fields: Sequence[str]) -> dict[str, list[Path]]:
        """Return the staged files of every field, in row order. Only SubhaloFlag may be absent."""
        # Always start with single fields, since the chunks are over ten times as large.
        failed_field = self._stage_single_fields(fields)
        pending_fields = self._find_pending_fields(fields)
        paths = self._stage_chunks(pending_fields, failed_field) if pending_fields else {}
        single_fields = set(fields) - set(self._find_pending_fields(fields))
        return {field: [self._get_field_path(field)] for field in sorted(single_fields)} | paths

    def _stage_file(
        self,
        url_path: str,
        target_path: Path,
        fields: Sequence[str],
        read_arrays: Callable[[Path], dict[str, Any]],
        **download_options: Any,
    ) -> None:
        """Write the arrays of `url_path` to `target_path`, unless that already has `fields`.

        `read_arrays` validates the download, and returns its arrays by field.
        """

        def store_file(download_path: Path) -> None:
            arrays = read_arrays(download_path)
            with create_hdf5(target_path) as file:
                for field, array in arrays.items():
                    file[get_hdf5_path(field)] = array

        if not _is_staged(target_path, fields):
            self.client.download_file(url_path, target_path, store_file, **download_options)

    def _stage_single_fields(
        self, fields: Sequence[str], retried_field: str | None = None
    ) -> str | None:
        """Request `fields` in turn until one fails. Return that field, if a retry may succeed.

        `retried_field` failed earlier, so its first timeout is final.
        """
        failed_field, field_retries = None, self.client.settings.field_retries
        for field in fields:
            try:
                self._stage_file(
                    f"{self.snapshot.url_path}?{get_table(field)}={field}",
                    self._get_field_path(field),
                    [field],
                    partial(self._read_single_field, field=field),
                    max_timeouts=1 if field == retried_field else field_retries + 1,
                    show_progress=True,
                )
            except UnavailableError as error:
                failed_field = None if isinstance(error, RejectedRequestError) else field
                break
        if GROUP not in self.snapshot.row_counts:
            self._discard_inconsistent_fields(
                [field for field in fields if get_table(field) == GROUP]
            )
        return failed_field

    def _stage_chunks(self, fields: list[str], failed_field: str | None) -> dict[str, list[Path]]:
        """Stage `fields` from every chunk. Return the files of the fields that use this route."""
        chunks = request_chunks(self.client, self.snapshot)
        paths = [self.directory / f"chunk-{number}.hdf5" for number in range(len(chunks))]
        pending_paths = {path for path in paths if not _is_staged(path, fields)}
        self._notify_download_size(fields, len(pending_paths))
        task = f"Downloading {self.snapshot.simulation} chunks"
        retried_fields: set[str] = set()
        for number, (url_path, sha256) in enumerate(chunks):
            path = paths[number]
            self.client.progress(task, number, len(chunks))
            read_arrays = partial(_read_chunk, fields=fields, sha256=sha256)
            self._stage_file(url_path, path, fields, read_arrays)
            fields = self._remove_absent_fields(fields, path)
            # A download has just succeeded, so an outage may be over: retry every field once.
            if failed_field and failed_field not in retried_fields and path in pending_paths:
                retried_fields.add(failed_field)
                failed_field = self._stage_single_fields(fields, retried_field=failed_field)
                fields = self._find_pending_fields(fields)
            if not fields:
                break
        self.client.progress(task, len(chunks), len(chunks))
        return dict.fromkeys(fields, paths)

    def _notify_download_size(self, fields: Sequence[str], chunk_count: int) -> None:
        snapshot = self.snapshot
        total_bytes = snapshot.row_counts[SUBHALO] * _BYTES_PER_SUBHALO
        size = total_bytes * chunk_count / snapshot.chunk_count
        size_text = f"{size / 1e9:.0f} GB" if size > 2e9 else f"{size / 1e6:.0f} MB"
        self.notify(
            f"A request for a single field of {snapshot.simulation} failed, so "
            f"{', '.join(fields)} will be extracted from its full catalogue: up to {chunk_count} "
            f"chunks, or about {size_text} to download. Only those fields are stored. If you "
            "interrupt it, the next fetch resumes, and requests single fields first."
        )

    def _read_single_field(self, path: Path, field: str) -> dict[str, Any]:
        """Return `field` from `path`. Raise InputError unless it is numeric and complete."""
        with open_hdf5(path) as file:
            array = file[get_hdf5_path(field)][()]
            row_count = self.snapshot.row_counts.get(get_table(field), len(array))
            validate_shape(str(path), field, array.shape, row_count)
            if not np.can_cast(array.dtype, float):
                raise InputError(f"{field} in {path} must be numeric, got dtype {array.dtype}.")
        return {field: array}

    def _discard_inconsistent_fields(self, fields: Sequence[str]) -> None:
        """Delete the staged `fields` unless all exist and have one length.

        This is the only check of their length if the API omits the number of groups.
        """
        paths = {field: self._get_field_path(field) for field in fields}
        shapes = [_read_staged_shapes(path, [field]).get(field) for field, path in paths.items()]
        if len({shape and shape[0] for shape in shapes}) > 1:
            for path in paths.values():
                path.unlink(missing_ok=True)

    def _remove_absent_fields(self, fields: Sequence[str], chunk_path: Path) -> list[str]:
        """Return the `fields` that the staged chunk has. Only SubhaloFlag may be absent."""
        shapes = _read_staged_shapes(chunk_path, fields)
        absent_fields = [field for field, shape in shapes.items() if shape is None]
        if required_fields := [field for field in absent_fields if field != FLAG]:
            raise InputError(
                f"{self.snapshot.simulation} has no {' or '.join(required_fields)} at snapshot "
                f"{self.snapshot.number}. Choose another simulation, or settings that do not "
                "require the missing fields."
            )
        return [field for field in fields if field not in absent_fields]

    def _find_pending_fields(self, fields: Sequence[str]) -> list[str]:
        """Return the `fields` that are not staged as single fields."""
        return [field for field in fields if not _is_staged(self._get_field_path(field), [field])]

    def _get_field_path(self, field: str) -> Path:
        return self.directory / f"{field}.hdf5"


def _read_chunk(path: Path, fields: Sequence[str], sha256: str) -> dict[str, Any]:
    """Return the arrays of `fields` from the chunk at `path`, whose checksum must be `sha256`."""
    with path.open("rb") as stream:
        if hashlib.file_digest(stream, "sha256").hexdigest() != sha256:
            raise InputError(f"{path} does not have the SHA-256 {sha256}.")
    header, arrays = read_header(path), {}
    with open_hdf5(path) as file:
        row_counts = read_row_counts(file, header, path)
        for field in fields:
            if not (row_count := row_counts[get_table(field)]):
                arrays[field] = np.empty(0)
            elif read_row_shape(file, field, row_count) is None:
                arrays[field] = h5py.Empty(float)
            else:
                arrays[field] = file[get_hdf5_path(field)][()]
    return arrays


def _read_staged_shapes(path: Path, fields: Sequence[str]) -> dict[str, tuple[int, ...] | None]:
    """Return the shapes of `fields`; nothing if `path` is missing, is corrupt or lacks a field."""
    with suppress(InputError), open_hdf5(path) as file:
        return {field: file[get_hdf5_path(field)].shape for field in fields}
    return {}


def _is_staged(path: Path, fields: Sequence[str]) -> bool:
    return bool(_read_staged_shapes(path, fields))


@contextmanager
def create_hdf5(path: Path) -> Iterator[h5py.File]:
    """Yield a new HDF5 file, which replaces `path` only if the block and every write succeed."""
    # No sieve buffer: HDF5 would defer small writes, whose failure h5py then cannot report.
    access_properties = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access_properties.set_sieve_buf_size(0)
    access_properties.set_file_locking(False, True)
    access_properties.set_fclose_degree(h5py.h5f.CLOSE_STRONG)
    with write_atomically(path) as temporary_path:
        try:
            with h5py.File(h5py.h5f.create(bytes(temporary_path), fapl=access_properties)) as file:
                yield file
        except RuntimeError as error:  # h5py's error for a failed close
            raise OSError("a write failed") from error
