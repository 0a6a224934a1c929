"""Resolves a dataset's `path`, `root` and `snapshot` to the files of one catalogue."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from halo_rf.catalogs.subfind.datasets import SubfindDataset
from halo_rf.errors import InputError, Placeholder, Setting

_FILE_PATTERN = re.compile(
    r"(?P<stem>(?:fof_subhalo_tab_|groups_|groupcat-)(?P<snapshot>\d+))(?:\.(?P<chunk>\d+))?\.hdf5"
)
_DIRECTORY_PATTERN = re.compile(r"groups_(\d+)")

ROOT_SETTING = Setting("dataset.root", Placeholder("DIR"))


@dataclass(frozen=True)
class CatalogFiles:
    """The files of one snapshot."""

    paths: dict[int, Path]  # by chunk number; a single file is chunk 0
    snapshot: int | None

    @property
    def first_path(self) -> Path:
        """The file with the lowest chunk number."""
        return self.paths[min(self.paths)]

    @property
    def location(self) -> Path:
        """The directory of the chunks, or the single file."""
        return self.first_path.parent if len(self.paths) > 1 else self.first_path

    def compute_fingerprint(self) -> list[tuple[str, int, int, int]]:
        """Return every file's path, size, mtime and ctime. The ctime changes even under `cp -p`."""
        stats = ((str(path), path.stat()) for _, path in sorted(self.paths.items()))
        return [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]


def build_chunk_path(output_directory: Path, snapshot: int, chunk_number: int) -> Path:
    """Return the path of a chunk in TNG's layout, which illustris_python expects."""
    file_name = f"fof_subhalo_tab_{snapshot:03}.{chunk_number}.hdf5"
    return output_directory / f"groups_{snapshot:03}" / file_name


def resolve_box_path(dataset: SubfindDataset, box_name: str) -> Path:
    """Return the configured directory or file of the box `box_name`, which need not exist."""
    box, box_key = dataset.boxes[box_name], dataset.get_box_key(box_name)
    if box.path:
        return box.path / "output" if (box.path / "output").is_dir() else box.path
    if dataset.root and box.simulation:
        return dataset.root / box.simulation / "output"
    if not box.simulation:
        raise InputError(
            t"{box_name} requires a catalogue: set "
            t"{Setting(f'{box_key}.path', Placeholder('PATH'))}, where PATH is the file or its "
            t"directory."
        )
    raise InputError(
        t"{box_name} requires a catalogue: set {ROOT_SETTING}, where DIR contains "
        t"{box.simulation}/output, or set {Setting(f'{box_key}.path')} to that output directory. "
        t"The fetch command downloads it."
    )


def find_catalog(dataset: SubfindDataset, box_name: str) -> CatalogFiles:
    """Return a box's files, from its output directory, `groups_NNN` directory or any one file."""
    box, box_key = dataset.boxes[box_name], dataset.get_box_key(box_name)
    path = resolve_box_path(dataset, box_name).absolute()
    if not path.exists():
        if box.path:
            raise InputError(t"{path} does not exist. Check {Setting(f'{box_key}.path')}.")
        raise InputError(
            t"{path} does not exist. Check {Setting('dataset.root')}, or fetch it first."
        )
    if path.is_file():
        return _find_catalog_of_file(path, box.snapshot, box_key)
    return _find_catalog_in_directory(path, box.snapshot, box_key)


def is_output_directory(path: Path) -> bool:
    """Return whether `path` can be the parent of `groups_NNN` directories."""
    is_file = path.is_file() or path.suffix == ".hdf5"
    return not (is_file or _DIRECTORY_PATTERN.fullmatch(path.name))


def list_catalogs(directory: Path) -> list[CatalogFiles]:
    """Return the catalogues directly in `directory`, one per file-name stem."""
    catalogs: dict[tuple[str, int, bool], dict[int, Path]] = defaultdict(dict)
    for path in directory.iterdir():
        if match := _FILE_PATTERN.fullmatch(path.name):
            identifier = (match["stem"], int(match["snapshot"]), match["chunk"] is None)
            catalogs[identifier][int(match["chunk"] or 0)] = path
    return [CatalogFiles(paths, snapshot) for (_, snapshot, _), paths in sorted(catalogs.items())]


def _find_catalog_of_file(path: Path, snapshot: int | None, box_key: str) -> CatalogFiles:
    """Return all the chunks of the catalogue that contains `path`, or that file alone."""
    match = _FILE_PATTERN.fullmatch(path.name)
    if not match or match["chunk"] is None:
        return CatalogFiles({0: path}, None)
    files = next(files for files in list_catalogs(path.parent) if path in files.paths.values())
    if len(files.paths) > 1 and snapshot not in (None, files.snapshot):
        raise InputError(
            t"{path} belongs to snapshot {files.snapshot}, but "
            t"{Setting(f'{box_key}.snapshot', snapshot)}. "
            t"Set {Setting(f'{box_key}.snapshot', files.snapshot)}."
        )
    return files


def _find_catalog_in_directory(directory: Path, snapshot: int | None, box_key: str) -> CatalogFiles:
    """Return the only catalogue of `snapshot`, in `directory` or its `groups_NNN` subdirectory."""
    subdirectories = {
        int(match[1]): path
        for path in directory.iterdir()
        if (match := _DIRECTORY_PATTERN.fullmatch(path.name)) and path.is_dir()
    }
    catalogs = list_catalogs(directory)
    file_snapshots = {files.snapshot for files in catalogs if files.snapshot is not None}
    snapshots = sorted(file_snapshots.union(subdirectories))
    if snapshot is None and len(snapshots) == 1:
        snapshot = snapshots[0]
    if snapshots and snapshot not in snapshots:
        reason = "several snapshots" if snapshot is None else f"no snapshot {snapshot}"
        raise InputError(
            t"{directory} contains {reason}. Set {Setting(f'{box_key}.snapshot')} to one of: "
            t"{format_numbers(snapshots)}."
        )
    if snapshot in subdirectories:
        directory = subdirectories[snapshot]
        catalogs += list_catalogs(directory)
    catalogs = [files for files in catalogs if files.snapshot == snapshot]
    path_setting = Setting(f"{box_key}.path")
    if not catalogs:
        raise InputError(
            t"{directory} contains no Subfind catalogue, such as "
            t"groups_099/fof_subhalo_tab_099.0.hdf5 or groups_090.hdf5. Set {path_setting} to a "
            t"simulation's output directory or to the file, or resume an interrupted fetch."
        )
    if len(catalogs) > 1:
        file_names = ", ".join(files.first_path.name for files in catalogs)
        raise InputError(
            t"{directory} contains snapshot {snapshot} more than once: {file_names}. "
            t"Set {path_setting} to one of these files."
        )
    return catalogs[0]


def format_numbers(numbers: list[int]) -> str:
    """Return `numbers` separated by commas, with an ellipsis if there are more than ten."""
    items = numbers if len(numbers) <= 10 else [*numbers[:5], "...", *numbers[-3:]]
    return ", ".join(map(str, items))
