"""Validates the chunks of a catalogue in one pass, and loads them with illustris_python.

Validation comes first because illustris_python pads an incomplete catalogue with zeros. It visits
every field of every chunk, so it uses h5py's low-level API, which is up to twice as fast.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from halo_rf.catalogs.subfind.fields import get_hdf5_path, get_table, validate_shape
from halo_rf.catalogs.subfind.header import HDF5_ERRORS, Header, open_hdf5, read_header
from halo_rf.catalogs.subfind.paths import CatalogFiles, build_chunk_path, format_numbers
from halo_rf.errors import InputError
from halo_rf.types import Progress, ignore_progress

type FieldArrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Chunks:
    """A complete and consistent set of chunks, as returned by `validate_chunks`."""

    location: Path  # see CatalogFiles
    header: Header
    row_counts: dict[Path, dict[str, int]]  # by chunk, in order, and then by table
    fields: tuple[str, ...]  # the requested fields that exist

    def load_table(self, table: str) -> FieldArrays:
        """Return the `fields` of `table` as stored. There must be at least two."""
        from illustris_python import groupcat  # not imported when a box is cached

        fields = [field for field in self.fields if get_table(field) == table]
        paths = [path for path, counts in self.row_counts.items() if counts[table]]
        empty_paths = [path for path, counts in self.row_counts.items() if not counts[table]]
        try:
            # illustris_python requires TNG's file names, and the table in the first chunk.
            with TemporaryDirectory() as directory:
                _link_chunks(paths + empty_paths, Path(directory))
                # Without nThreads=1 it parses OMP_NUM_THREADS and starts a process pool.
                arrays = groupcat.loadObjects(
                    directory, 0, table, self.header.count_names[table], fields, nThreads=1
                )
        except HDF5_ERRORS:
            # illustris_python fails where it cannot lock a file, and its errors omit the path.
            return {field: concatenate_field(paths, field) for field in fields}
        return {field: arrays[field] for field in fields}


def _link_chunks(paths: Sequence[Path], output_directory: Path) -> None:
    """Link `paths`, which share a directory, as the chunks of snapshot 0 in TNG's layout."""
    # Short relative targets fit in the inode. Long ones can take milliseconds to delete.
    (output_directory / "source").symlink_to(paths[0].parent.absolute())
    build_chunk_path(output_directory, 0, 0).parent.mkdir()
    for chunk_number, path in enumerate(paths):
        build_chunk_path(output_directory, 0, chunk_number).symlink_to(f"../source/{path.name}")


def concatenate_field(paths: Iterable[Path], field: str) -> NDArray[Any]:
    """Return the rows of `field` from all `paths`, in order, without locking the files."""
    arrays = []
    for path in paths:
        with open_hdf5(path) as file:
            arrays.append(file[get_hdf5_path(field)][()])
    # An empty array may have another width and dtype.
    return np.concatenate([array for array in arrays if len(array)] or arrays)


def validate_chunks(
    files: CatalogFiles,
    fields: Sequence[str] = (),
    task: str = "",
    progress: Progress = ignore_progress,
) -> Chunks:
    """Return the chunks of `files`. Raise InputError if one is missing, corrupt or inconsistent.

    `fields` may include fields that the catalogue lacks. `task` is the label for `progress`.
    """
    header = read_header(files.first_path)
    _validate_chunk_numbers(files, header.chunk_count)
    row_counts = {}
    # By field: the first chunk with every distinct row shape. None means that the field is absent.
    row_shapes: dict[str, dict[tuple[int, ...] | None, Path]] = {field: {} for field in fields}
    for chunk_number, path in sorted(files.paths.items()):
        progress(task, chunk_number, header.chunk_count)
        with open_hdf5(path) as file:
            row_counts[path] = read_row_counts(file, header, files.first_path)
            for field in fields:
                if row_count := row_counts[path][get_table(field)]:
                    row_shapes[field].setdefault(read_row_shape(file, field, row_count), path)
    progress(task, header.chunk_count, header.chunk_count)
    _validate_total_rows(files, header, list(row_counts.values()))
    for field, paths in row_shapes.items():
        if len(paths) > 1:
            path = paths.get(None) or list(paths.values())[-1]
            raise InputError(
                f"{path} has {'no' if None in paths else 'another width of'} {field}, unlike "
                "other chunks. Download or copy it again."
            )
    existing_fields = tuple(field for field in fields if None not in row_shapes[field])
    return Chunks(files.location, header, row_counts, existing_fields)


def read_row_counts(file: h5py.File, header: Header, header_path: Path) -> dict[str, int]:
    """Return a chunk's row count by table. It must match `header`, read from `header_path`."""
    group = h5py.h5g.open(file.id, b"Header")

    def read_attribute(name: str) -> float:
        value = np.empty(())
        h5py.h5a.open(group, name.encode()).read(value)
        return float(value)

    shared_attributes = {"Redshift": header.redshift, "BoxSize": header.box_size}
    for table, name in header.count_names.items():
        shared_attributes[f"N{name}_Total"] = header.row_counts[table]
    for name, expected in shared_attributes.items():
        if (actual := read_attribute(name)) != expected:
            raise InputError(
                f"{file.filename} has {name}={actual:.10g}, but {header_path.name} has "
                f"{expected:.10g}: they are from different snapshots or simulations. "
                "Download or copy the incorrect file again."
            )
    return {
        table: int(read_attribute(f"N{name}_ThisFile"))
        for table, name in header.count_names.items()
    }


def read_row_shape(file: h5py.File, field: str, row_count: int) -> tuple[int, ...] | None:
    """Return the shape of one row of `field`, or None if absent. It must have `row_count` rows."""
    try:
        shape: tuple[int, ...] = h5py.h5d.open(file.id, get_hdf5_path(field).encode()).shape
    except KeyError:
        return None
    validate_shape(file.filename, field, shape, row_count)
    return shape[1:]


def _validate_chunk_numbers(files: CatalogFiles, chunk_count: int) -> None:
    directory, file_count = files.first_path.parent, len(files.paths)
    if extra_numbers := sorted(number for number in files.paths if number >= chunk_count):
        raise InputError(
            f"{files.first_path} has NumFiles={chunk_count}, and chunks are numbered from 0, but "
            f"{directory} also contains chunk {format_numbers(extra_numbers)}. Two catalogues are "
            "mixed; remove one."
        )
    if file_count < chunk_count:
        expected_numbers = range(min(chunk_count, file_count + 10_000))  # NumFiles may be corrupt
        missing_numbers = [number for number in expected_numbers if number not in files.paths]
        raise InputError(
            f"{directory} contains {file_count} of the catalogue's {chunk_count} chunks: chunk "
            f"{format_numbers(missing_numbers)} is missing. Halos refer to subhalos in other "
            "chunks, so download or copy all of them, with their original names."
        )


def _validate_total_rows(
    files: CatalogFiles, header: Header, row_counts: Sequence[dict[str, int]]
) -> None:
    for table, expected in header.row_counts.items():
        if (actual := sum(counts[table] for counts in row_counts)) != expected:
            raise InputError(
                f"The chunks in {files.first_path.parent} contain {actual:,} {table} rows, but "
                f"their header declares {expected:,}. A chunk is truncated or duplicated. "
                "Download or copy the catalogue again."
            )
        if not expected:
            raise InputError(
                f"{files.first_path} has no {table} rows at z = {header.redshift:.3g}, so there "
                "are no galaxies in halos. Use a later snapshot."
            )
