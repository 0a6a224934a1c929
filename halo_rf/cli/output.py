"""The output directory, where halo-rf replaces only unmodified files that it wrote.

A job writes to a staging directory, and its files are moved to `out` if it succeeds. The manifest,
`.halo-rf/files.json`, stores the checksum and the provenance of each file.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from secrets import token_hex
from typing import Any, Self

from filelock import FileLock
from pydantic import ValidationError

from halo_rf.cli.help import COMMANDS
from halo_rf.config import Settings, UserPath
from halo_rf.errors import InputError
from halo_rf.files import validate_format, write_atomically, write_text

METADATA_DIRECTORY = ".halo-rf"
NEW_DIRECTORY_HINT = "Set out=DIR to a new directory"
_MANIFEST_FORMAT = 1
_SAMPLE_FILE = "sample.csv"
_SAMPLE_KEYS = ("selection", "features", "target", "seed")
# `rerun` is hashed as the data, and the other keys have no effect on a file's content.
_UNHASHED_KEYS = ("out", "tracking", "parallel", "trust", "rerun", "parts")
_SAMPLE_TOLERANCE = 1e-9  # relative and absolute: a feature can be a difference of close values


class Provenance(Settings):
    """The command that wrote a file, and hashes of parts of its config."""

    command: str
    data: str = ""
    sample: str = ""  # of `_SAMPLE_KEYS`; empty if the command writes no sample.csv
    settings: str = ""


class _ManifestEntry(Settings):
    source: Provenance
    sha256: str
    written_at: float


class _Manifest(Settings):
    format: int
    files: dict[str, _ManifestEntry]


class _OutputSetting(Settings):
    out: UserPath


type _Entries = dict[str, _ManifestEntry]


@dataclass
class OutputDirectory:
    """One job's transaction on the directory `path`. A `with` block commits it on success.

    File names are POSIX paths relative to `path`.
    """

    path: Path
    started_at: float
    provenance: Provenance
    input_paths: list[Path] = field(default_factory=list)
    is_incremental: bool = False  # earlier files of equal provenance are not removed
    token: str = field(default_factory=lambda: token_hex(4))

    @classmethod
    def from_config(cls, values: Mapping[str, Any], started_at: float) -> Self:
        """Return the transaction of a single job, whose resolved config is `values`."""
        settings = {key: value for key, value in values.items() if key not in _UNHASHED_KEYS}
        writes_sample = _SAMPLE_FILE in list_output_files(values)
        provenance = Provenance(
            command=values["command"],
            data=_hash_config(values.get("rerun") or values.get("dataset")),
            sample=_hash_config(list(map(values.get, _SAMPLE_KEYS))) if writes_sample else "",
            settings=_hash_config(settings),
        )
        path, input_paths = parse_directory(values["out"]), list(find_input_files(settings))
        return cls(path, started_at, provenance, input_paths, is_incremental="parts" in values)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self._commit_files()
        shutil.rmtree(self.staging_directory, ignore_errors=True)

    @property
    def staging_directory(self) -> Path:
        """The directory that the job writes to. The first write creates it."""
        return self.path / METADATA_DIRECTORY / f"partial-{self.token}"

    @property
    def _manifest_path(self) -> Path:
        return self.path / METADATA_DIRECTORY / "files.json"

    def validate_files(self, file_names: Collection[str]) -> None:
        """Raise InputError if committing `file_names` would fail. Call this before the job runs."""
        if file_names:
            self._find_superseded_files(self.read_manifest(), file_names, checksums={})

    def read_manifest(self) -> _Entries:
        """Return the manifest's entries for the files that still exist, by file name."""
        _validate_writable(self._manifest_path.parent)
        if not self._manifest_path.exists():
            return {}
        try:
            manifest = _Manifest.model_validate_json(self._manifest_path.read_bytes())
        except ValidationError:
            message = f"{self._manifest_path} is not a valid manifest. {NEW_DIRECTORY_HINT}."
            raise InputError(message) from None
        validate_format("output directory", manifest.format, _MANIFEST_FORMAT)
        return {
            name: entry
            for name, entry in manifest.files.items()
            if not (Path(name).is_absolute() or ".." in Path(name).parts)
            and os.path.lexists(self.path / name)
        }

    def _commit_files(self) -> None:
        """Move the staged files to `path`, and remove the earlier files that they supersede."""
        staged_paths = list_files(self.staging_directory)
        if not staged_paths:
            return
        checksums = {name: _hash_file(path) for name, path in staged_paths.items()}
        with FileLock(self.path / METADATA_DIRECTORY / "lock"):
            try:
                entries = self.read_manifest()
                superseded_files = self._find_superseded_files(entries, checksums, checksums)
            except InputError as error:  # the directory changed while the job ran
                fallback_path = self.staging_directory.rename(self.path / f"results-{self.token}")
                raise InputError(t"{error} This job's results are in {fallback_path}.") from None
            # In this order, the manifest stays valid if the process is killed at any point.
            for name in superseded_files:
                (self.path / name).unlink()
                del entries[name]
            for name, checksum in checksums.items():
                entries[name] = _ManifestEntry(
                    source=self.provenance, sha256=checksum, written_at=time.time()
                )
            manifest = _Manifest(format=_MANIFEST_FORMAT, files=entries)
            write_text(self._manifest_path, manifest.model_dump_json(indent=1))
            for name, staged_path in staged_paths.items():
                with write_atomically(self.path / name) as temporary_path:
                    shutil.move(staged_path, temporary_path)  # a symlink may cross file systems
            for name in superseded_files:
                with suppress(OSError):  # the directory is not empty
                    (self.path / name).parent.rmdir()

    def _find_superseded_files(
        self, entries: _Entries, new_files: Collection[str], checksums: Mapping[str, str]
    ) -> list[str]:
        """Return the files to remove before `new_files` are committed, or raise InputError.

        `checksums` are those of `new_files`, and empty before the job has run.
        """
        for directory in {(self.path / name).parent for name in new_files}:
            _validate_writable(directory)
        existing_files = [name for name in new_files if os.path.lexists(self.path / name)]
        self._reject_files(filter(self._is_input, existing_files), "this job reads as its input")
        self._reject_files(
            (name for name in existing_files if name not in entries),
            "the directory's manifest does not list (version 0.1 wrote none)",
        )
        is_extending = self.is_incremental and self._is_same_sample(entries, checksums)
        superseded_files = set(existing_files)
        for name, entry in entries.items():
            if self._is_input(name):
                continue
            if entry.source.command != self.provenance.command:
                self._validate_coexistence(name, entry.source, new_files)
            elif not (is_extending and entry.source == self.provenance):
                superseded_files.add(name)
        self._reject_files(
            (name for name in superseded_files if self._is_modified(name, entries)),
            "the user has modified",
        )
        self._reject_files(
            (
                name
                for name in superseded_files
                if entries[name].written_at > self.started_at
                and checksums.get(name) != entries[name].sha256
                and (checksums or name not in new_files)  # else the contents may yet be equal
            ),
            "another job wrote after this one started",
        )
        return sorted(superseded_files)

    def _validate_coexistence(
        self, name: str, provenance: Provenance, new_files: Collection[str]
    ) -> None:
        """Raise InputError if this job conflicts with the file `name` of another command."""
        sample_hashes = {provenance.sample, self.provenance.sample} - {""}
        # Most commands write sample.csv, so only the results derived from it can conflict.
        has_conflict = name != _SAMPLE_FILE and (name in new_files or len(sample_hashes) > 1)
        if has_conflict or provenance.data != self.provenance.data:
            raise InputError(
                f"{self.path} contains results of `{provenance.command}`, such as {name}. This "
                f"job's data or settings differ, and the two would be mixed. {NEW_DIRECTORY_HINT}."
            )

    def _is_same_sample(self, entries: _Entries, checksums: Mapping[str, str]) -> bool:
        """Return whether the staged and the existing sample.csv are equal up to rounding errors.

        Equal settings select other halos if a simulation's files were replaced. The checksums are
        insufficient, since the last bits of computed floats depend on the processor.
        """
        entry, checksum = entries.get(_SAMPLE_FILE), checksums.get(_SAMPLE_FILE)
        if not entry or entry.source != self.provenance or checksum in (None, entry.sha256):
            return True
        return not self._is_modified(_SAMPLE_FILE, entries) and _are_samples_close(
            self.path / _SAMPLE_FILE, self.staging_directory / _SAMPLE_FILE
        )

    def _is_input(self, name: str) -> bool:
        path = self.path / name
        return path.exists() and any(
            input_path.exists() and path.samefile(input_path) for input_path in self.input_paths
        )

    def _is_modified(self, name: str, entries: _Entries) -> bool:
        path = self.path / name
        return path.is_symlink() or not path.is_file() or _hash_file(path) != entries[name].sha256

    def _reject_files(self, file_names: Iterable[str], reason: str) -> None:
        """Raise InputError unless `file_names` is empty. `reason` follows the word "which"."""
        file_names = sorted(file_names)
        if not file_names:
            return
        description, pronoun = str(self.path / file_names[0]), "it"
        if len(file_names) > 1:
            examples = ", ".join(file_names[:5]) + (", ..." if len(file_names) > 5 else "")
            description, pronoun = f"{len(file_names)} files in {self.path} ({examples})", "them"
        raise InputError(
            f"This job would replace or remove {description}, which {reason}. "
            f"{NEW_DIRECTORY_HINT}, or move {pronoun}."
        )


def list_output_files(values: Mapping[str, Any]) -> set[str]:
    """Return the names of the files that a job with the config `values` may write."""
    parts = []
    if isinstance(values.get("parts"), list):  # the command reports any other type
        from halo_rf.paper.report import expand_parts

        parts = expand_parts(values["parts"])
    return {
        file_name.format(part=part, format=values.get("format"))
        for condition, patterns in COMMANDS[values["command"]].outputs.items()
        if condition in parts or _get_nested_value(values, condition)
        for pattern in patterns.split()
        for file_name in ([pattern] if "." in pattern else [f"{pattern}.pdf", f"{pattern}.png"])
        for part in parts or [""]
    }


def parse_directory(value: object) -> Path:
    """Return the value of the setting `out` as a path, with `~` expanded."""
    return _OutputSetting.parse({"out": value}).out


def list_files(directory: Path) -> dict[str, Path]:
    """Return the path of each file under `directory`, by its relative name."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path for path in paths}


def iterate_strings(values: Any) -> Iterator[str]:
    """Yield the string values in `values`, at any depth of mappings and lists."""
    if isinstance(values, str):
        yield values
    elif isinstance(values, Mapping | list):
        for value in values.values() if isinstance(values, Mapping) else values:
            yield from iterate_strings(value)


def find_input_files(values: Any) -> Iterator[Path]:
    """Yield the existing files whose paths are among the strings in `values`."""
    # Unlike pathlib, os.path accepts a string that is too long for a path, and an unknown ~user.
    paths = map(os.path.expanduser, iterate_strings(values))
    return map(Path, filter(os.path.isfile, paths))


def _get_nested_value(values: Any, dotted_key: str) -> Any:
    for key in dotted_key.split("."):
        values = values.get(key) if isinstance(values, Mapping) else None
    return values


def _hash_config(values: Any) -> str:
    """Return a hash of `values`, and of the size and modification time of the files they name."""
    stats = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, find_input_files(values))]
    text = json.dumps([values, sorted(stats)], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _are_samples_close(first_path: Path, second_path: Path) -> bool:
    import pandas as pd

    first_frame, second_frame = (
        pd.read_csv(path, dtype={"dataset": str, "halo_id": str})
        for path in (first_path, second_path)
    )
    try:
        pd.testing.assert_frame_equal(
            first_frame,
            second_frame,
            check_dtype=False,
            rtol=_SAMPLE_TOLERANCE,
            atol=_SAMPLE_TOLERANCE,
        )
    except AssertionError:
        return False
    return True


def _validate_writable(directory: Path) -> None:
    """Raise InputError unless `directory`, or its nearest existing ancestor, is writable."""
    path = next(filter(os.path.lexists, (directory, *directory.absolute().parents)))
    if not (path.is_dir() and os.access(path, os.W_OK)):
        raise InputError(f"{path} is not a writable directory. {NEW_DIRECTORY_HINT}.")
