"""Adds the fields that a dataset lacks to the catalogue at its configured path.

The catalogue is one chunk in TNG's layout, so illustris_python opens it. A header attribute marks
it as written by fetch, and a catalogue without that attribute is never modified.
"""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from filelock import FileLock

from halo_rf.catalogs.catalog import RequiredData
from halo_rf.catalogs.download.client import Client, FetchSettings, open_client
from halo_rf.catalogs.download.snapshots import RemoteSnapshot, request_snapshot
from halo_rf.catalogs.download.staging import StagingArea, create_hdf5
from halo_rf.catalogs.subfind.chunks import concatenate_field, validate_chunks
from halo_rf.catalogs.subfind.datasets import SubfindDataset
from halo_rf.catalogs.subfind.fields import FLAG, get_hdf5_path, get_table, select_fields
from halo_rf.catalogs.subfind.header import GROUP, SUBHALO, open_hdf5, read_header
from halo_rf.catalogs.subfind.paths import (
    ROOT_SETTING,
    CatalogFiles,
    build_chunk_path,
    is_output_directory,
    list_catalogs,
    resolve_box_path,
)
from halo_rf.catalogs.subfind.simulations import find_public_run, validate_simulation_name
from halo_rf.errors import InputError, Setting
from halo_rf.files import validate_format
from halo_rf.types import Progress, ignore_progress

FORMAT = 1
# Header attributes, which are stored in users' files.
_FORMAT_ATTRIBUTE = "halo_rf_format"
_SIMULATION_ATTRIBUTE = "halo_rf_simulation"
_ABSENT_ATTRIBUTE = "halo_rf_absent_fields"  # those that the simulation lacks, space-separated


def fetch_catalog(
    dataset: SubfindDataset,
    requirements: RequiredData,
    settings: FetchSettings,
    api_key: str,
    progress: Progress = ignore_progress,
    notify: Callable[[str], None] = lambda message: None,
) -> list[Path]:
    """Download the missing fields of `dataset`, and return the output directory of every box.

    Before a fallback to the full chunks, `notify` receives a message with their size.
    """
    try:
        boxes = [_build_local_box(dataset, name, requirements) for name in dataset.boxes]
        if pending_boxes := [box for box in boxes if box.find_missing_fields()]:
            with open_client(settings, api_key, progress) as client:
                # Request all metadata first, so that invalid settings fail before any download.
                snapshots = [
                    request_snapshot(client, box.simulation, box.snapshot, box.config_key)
                    for box in pending_boxes
                ]
                for box, snapshot in zip(pending_boxes, snapshots, strict=True):
                    box.add_missing_fields(client, snapshot, notify)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error  # HDF5's text is very long
        raise InputError(
            t"The download cannot be stored: {reason}. Free disk space and fetch again to resume, "
            t"or set {Setting('dataset.root')} to a writable directory."
        ) from None
    return [box.output_directory for box in boxes]


@dataclass(frozen=True)
class LocalBox:
    """The local catalogue of one box, and the fields that it requires."""

    output_directory: Path
    simulation: str
    snapshot: int
    config_key: str  # for messages
    fields: tuple[str, ...]

    @property
    def path(self) -> Path:
        """The file that fetch writes."""
        return build_chunk_path(self.output_directory, self.snapshot, 0)

    def find_missing_fields(self) -> list[str]:
        """Return the fields to download. Raise InputError if the catalogue cannot be extended."""
        directories = filter(Path.is_dir, (self.output_directory, self.path.parent))
        catalogs = (files for directory in directories for files in list_catalogs(directory))
        files = next((files for files in catalogs if files.snapshot == self.snapshot), None)
        if files is None:
            return list(self.fields)
        try:
            return self._find_fields_missing_from(files)
        except InputError as error:
            raise InputError(
                t"{error} fetch does not modify the catalogue in {files.location}; to download a "
                t"new one, set {Setting('dataset.root')} to another directory."
            ) from None

    def add_missing_fields(
        self, client: Client, snapshot: RemoteSnapshot, notify: Callable[[str], None]
    ) -> None:
        """Download the missing fields of `snapshot`, and add them to the catalogue."""
        directory = self.path.parent
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / ".download.lock"):
            # The previous holder of the lock may have finished, or been killed during a write.
            for temporary_path in directory.rglob(".partial-*.hdf5"):
                temporary_path.unlink()
            if not (missing_fields := self.find_missing_fields()):
                return
            if self.path.exists():  # new fields must match the existing row counts
                snapshot = replace(snapshot, row_counts=read_header(self.path).row_counts)
            staging = StagingArea(client, snapshot, directory / ".download", notify)
            staging.directory.mkdir(exist_ok=True)
            staged_paths = staging.stage_fields(missing_fields)
            self._write_catalog(staging, staged_paths, set(missing_fields) - set(staged_paths))
            shutil.rmtree(staging.directory)

    def _write_catalog(
        self, staging: StagingArea, staged_paths: dict[str, list[Path]], absent_fields: set[str]
    ) -> None:
        """Atomically replace the catalogue by one that also has the fields of `staged_paths`."""
        source_paths = dict(staged_paths)
        if self.path.exists():
            with open_hdf5(self.path) as file:
                source_paths |= {field: [self.path] for field in (*file[GROUP], *file[SUBHALO])}
                absent_fields = absent_fields.union(file["Header"].attrs[_ABSENT_ATTRIBUTE].split())
        row_counts = dict(staging.snapshot.row_counts)
        with create_hdf5(self.path) as file:
            for field, paths in source_paths.items():
                array = concatenate_field(paths, field)
                expected = row_counts.setdefault(get_table(field), len(array))
                if not len(array) or len(array) != expected:
                    raise InputError(
                        f"The download of {self.simulation} has {len(array):,} rows of {field}, "
                        f"which is inconsistent with the API's count or with the other fields. "
                        f"Delete {staging.directory} and fetch again later."
                    )
                file[get_hdf5_path(field)] = array
            attributes = file.create_group("Header").attrs
            attributes.update(staging.snapshot.header, NumFiles=np.int32(1))
            for table, name in ((GROUP, "groups"), (SUBHALO, "subgroups")):
                row_count = np.int64(row_counts[table])
                attributes[f"N{name}_Total"] = attributes[f"N{name}_ThisFile"] = row_count
            attributes[_FORMAT_ATTRIBUTE] = FORMAT
            attributes[_SIMULATION_ATTRIBUTE] = self.simulation
            attributes[_ABSENT_ATTRIBUTE] = " ".join(sorted(absent_fields))

    def _find_fields_missing_from(self, files: CatalogFiles) -> list[str]:
        existing_fields = validate_chunks(files, self.fields).fields
        missing_fields = [field for field in self.fields if field not in existing_fields]
        with open_hdf5(files.first_path) as file:
            attributes = dict(file["Header"].attrs)
        if files.first_path != self.path or _FORMAT_ATTRIBUTE not in attributes:
            if required_fields := [field for field in missing_fields if field != FLAG]:
                raise InputError(
                    f"{files.first_path} has no {' or '.join(required_fields)}, and was not "
                    "written by fetch."
                )
            return []
        validate_format("catalogue", attributes[_FORMAT_ATTRIBUTE], FORMAT)
        if (simulation := attributes[_SIMULATION_ATTRIBUTE]) != self.simulation:
            raise InputError(f"{files.first_path} is from {simulation}, not {self.simulation}.")
        absent_fields = attributes[_ABSENT_ATTRIBUTE].split()
        return [field for field in missing_fields if field not in absent_fields]


def _build_local_box(
    dataset: SubfindDataset, box_name: str, requirements: RequiredData
) -> LocalBox:
    """Return the LocalBox at the path from which the box `box_name` is read."""
    box, box_key = dataset.boxes[box_name], dataset.get_box_key(box_name)
    if box.simulation is None or box.snapshot is None:
        raise InputError(
            t"fetch requires the simulation and snapshot in the TNG service, but {box_name} has "
            t"{Setting(f'{box_key}.simulation', box.simulation)} and "
            t"{Setting(f'{box_key}.snapshot', box.snapshot)}. Use {Setting('dataset', 'tng')}, "
            t"tng100, tng300, tng50 or illustris."
        )
    validate_simulation_name(box_name, box, box_key)
    if not (box.path or dataset.root):
        raise InputError(t"fetch requires a destination directory: set {ROOT_SETTING}.")
    output_directory = resolve_box_path(dataset, box_name)
    if not is_output_directory(output_directory):
        raise InputError(
            t"fetch writes an output directory, but {output_directory} is a file or a groups_NNN "
            t"directory. Set {ROOT_SETTING} instead of {Setting(f'{box_key}.path')}."
        )
    fields = select_fields(dataset, requirements, find_public_run(box.simulation)).download_fields
    return LocalBox(output_directory, box.simulation, box.snapshot, box_key, fields)
