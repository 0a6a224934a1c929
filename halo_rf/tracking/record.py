"""The record that makes a run reproducible: its config, samples and code version."""

import json
import platform
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from halo_rf.errors import InputError, Setting
from halo_rf.extensions import validate_function_names
from halo_rf.files import PACKAGE_DIRECTORY, compute_code_digest, validate_format
from halo_rf.migrations.records import migrate_run_config
from halo_rf.models.trust import validate_stored_config
from halo_rf.samples.sample import Sample, compute_sample_hash, load_sample, save_sample
from halo_rf.tracking.runs import PARENT_TAG, BackgroundRun, Run
from halo_rf.tracking.store import FORMAT, FORMAT_TAG, Store

NOT_REPEATABLE = {"repeatable": "false"}  # the tag of a finder's run, or of one from Python
_PACKAGES = ("halo-rf", "numpy", "scipy", "pandas", "scikit-learn", "numba", "optuna", "mlflow")
_CONFIG_FILE, _SAMPLES_DIRECTORY = "config.yaml", "samples"


@dataclass(frozen=True)
class Record:
    """The resolved config of a run, and its samples by name."""

    config: dict[str, Any]
    samples: dict[str, Sample]


def log_record(run: BackgroundRun, record: Record) -> None:
    """Store `record` in `run`, with the versions of the code and its libraries."""
    directory = run.temporary_directory / "record"
    directory.mkdir()
    (directory / _CONFIG_FILE).write_text(yaml.safe_dump(record.config, sort_keys=False), "utf-8")
    for name, sample in record.samples.items():
        save_sample(sample, directory / _SAMPLES_DIRECTORY / f"{name}.npz")
        if name != "sample":  # sample_hash is already logged, for the halos that were fitted
            run.log({f"{name}_hash": compute_sample_hash(sample)}, {})
    run.submit(_log_with_versions, directory)


def _log_with_versions(run: Run, directory: Path) -> None:
    versions = {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}}
    run.log({"version": versions}, {})
    (directory / "versions.json").write_text(json.dumps(versions, indent=1), "utf-8")
    tags = {FORMAT_TAG: str(FORMAT), "code_sha256": compute_code_digest(".")}
    commit, diff = read_source_state(PACKAGE_DIRECTORY)
    if commit:
        tags["mlflow.source.git.commit"] = commit.removesuffix("-dirty")
        tags["mlflow.source.git.dirty"] = str(bool(diff) or commit.endswith("-dirty")).lower()
    if diff:
        (directory / "code.diff").write_bytes(diff)
    for key, value in tags.items():
        run.store.client.set_tag(run.id, key, value)
    run.store.client.log_artifacts(run.id, str(directory))


def read_source_state(package_directory: Path) -> tuple[str, bytes]:
    """Return the package's git commit, empty if unknown, and a checkout's uncommitted diff."""
    if (build_stamp := package_directory / "built_from.txt").is_file():
        return build_stamp.read_text("utf-8").strip(), b""

    def run_git(*arguments: str) -> bytes:
        command = ["git", "--no-optional-locks", "-C", str(package_directory.parent), *arguments]
        return subprocess.run(command, capture_output=True).stdout

    package = package_directory.name
    try:
        # An installed package may be inside another project's checkout.
        if not run_git("ls-files", f"{package}/__init__.py"):
            return "", b""
    except FileNotFoundError:
        return "", b""
    diff_command = ("diff", "--no-ext-diff", "--no-color", "--binary")
    listing = run_git("ls-files", "-z", "-o", "--exclude-standard", "--", package, "conf/*.yaml")
    untracked_diffs = [
        run_git(*diff_command, "--no-index", "/dev/null", path)
        for path in listing.decode().split("\0")[:-1]
    ]
    commit = run_git("rev-parse", "HEAD").decode().strip()
    return commit, b"".join([run_git(*diff_command, "HEAD"), *untracked_diffs])


def read_record(store: Store, run_id: str, trust: Sequence[str]) -> Record:
    """Return a run's record in the current format, rejecting any code outside `trust`."""
    tags = store.client.get_run(run_id).data.tags
    if parent_id := tags.get(PARENT_TAG):
        raise InputError(
            t"Run {run_id} is a child run. Repeat its parent: {Setting('rerun', parent_id)}."
        )
    if not tags.get(FORMAT_TAG, "").isdigit() or NOT_REPEATABLE.items() <= tags.items():
        raise InputError(f"Run {run_id} holds no command's config and sample to repeat.")
    validate_format("run", stored_format := int(tags[FORMAT_TAG]), FORMAT)
    with TemporaryDirectory() as directory:
        config_path, samples_directory = (
            Path(store.client.download_artifacts(run_id, name, directory))
            for name in (_CONFIG_FILE, _SAMPLES_DIRECTORY)
        )
        try:
            # The round trip through JSON admits only strings, numbers, lists and mappings.
            config = json.loads(json.dumps(yaml.safe_load(config_path.read_bytes())))
            config, provenance_changes = migrate_run_config(config, stored_format)
            samples = {
                path.stem: load_sample(path).with_provenance(**provenance_changes)
                for path in sorted(samples_directory.glob("*.npz"))
            }
            _validate_code(record := Record(config, samples), trust)
        except InputError:
            raise
        except yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError:
            raise InputError(f"The config or the sample of run {run_id} is damaged.") from None
    return record


def _validate_code(record: Record, trust: Sequence[str]) -> None:
    """Reject estimators and features outside `trust`. A rerun does not call the target's code."""
    validate_stored_config([record.config.get(key) for key in ("model", "tune", "tuning")], trust)
    features = record.config["features"]
    validate_function_names(features["extra"], trust)
    for sample in record.samples.values():
        function_names = [name for name in features["columns"] if not sample.is_column(name)]
        validate_function_names(function_names, trust)
