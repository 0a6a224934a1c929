"""Sweeps: validation before the first job, a record of each job, and the final table."""

import json
import math
import os
import shutil
import sys
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from traceback import format_exc
from typing import Any, cast

import pandas as pd
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from joblib import cpu_count, effective_n_jobs
from omegaconf import DictConfig, OmegaConf

from halo_rf.cli import diagnostics
from halo_rf.cli.context import CommandResult, Context
from halo_rf.cli.job import Invocation, get_job_overrides, run_command
from halo_rf.cli.output import (
    METADATA_DIRECTORY,
    NEW_DIRECTORY_HINT,
    OutputDirectory,
    Provenance,
    find_input_files,
    list_output_files,
    parse_directory,
)
from halo_rf.cli.overrides import (
    decode_columns,
    escape_interpolation,
    quote_string,
    unquote_override,
)
from halo_rf.cli.progress import ProgressBars, ProgressLog
from halo_rf.cli.signals import exit_with_parent, install_sigterm_handler
from halo_rf.cli.text import format_table
from halo_rf.errors import InputError
from halo_rf.files import write_text
from halo_rf.results import write_figures, write_tables
from halo_rf.tracking.store import Tracking

_DEPTH_COLUMNS = ["depth", "guess", "rival", "lead_r2", "lead_err"]


@dataclass
class _JobRecord:
    """The state of a job. It is stored in a file, so that it persists if any job crashes."""

    index: int
    subdirectory: str
    overrides: dict[str, str]
    tracking: dict[str, Any]
    error: str | None = "The job did not finish."
    traceback: str = ""
    warnings: list[str] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    run_id: str | None = None

    @property
    def status(self) -> str:
        return "failed" if self.error else "finished"


class Sweep:
    """One sweep. The constructor validates `config`, and the launcher pickles it for each job.

    `hydra_overrides` must be passed to Hydra with the user's overrides.
    """

    def __init__(self, invocation: Invocation, config: DictConfig, loader: ConfigLoader):
        HydraConfig.instance().set_config(config)  # `out` may interpolate ${hydra:...}
        self._invocation, self._parent_pid = invocation, os.getpid()
        self._launcher = config.hydra.launcher._target_.lower()
        self._directory = parse_directory(config.hydra.sweep.dir)
        self._state_directory = self._directory.absolute() / METADATA_DIRECTORY / invocation.id
        raw_config = cast(dict[str, Any], OmegaConf.to_container(config))  # not interpolated
        choices = _parse_choices(raw_config["hydra"], loader)
        self._input_paths = list(find_input_files(choices))
        self._swept_keys = {key for key, values in choices.items() if len(values) > 1}

        for key in self._swept_keys & {"command", "out"}:
            raise InputError(f"{key} cannot be swept. Set one value; job N writes to out/N.")
        if "slurm" in self._launcher:
            _validate_slurm_store(raw_config, config.hydra.launcher)
        self._validate_directory(raw_config, job_count=math.prod(map(len, choices.values())))
        self.hydra_overrides = self._build_hydra_overrides(raw_config["hydra"])

    def run_job(self, config: DictConfig) -> None:
        """Run the job of `config`. An exception is recorded, so that the other jobs continue."""
        values = self._invocation.resolve_config(config)
        hydra_config = HydraConfig.get()
        directory = self._invocation.working_directory / self._directory  # for hydra.job.chdir
        subdirectory = Path(hydra_config.sweep.subdir).relative_to(directory)
        overrides = dict(map(unquote_override, get_job_overrides()))
        record = _JobRecord(hydra_config.job.num, str(subdirectory), overrides, values["tracking"])
        self._write_record(record)
        install_sigterm_handler()
        is_worker = "joblib" in self._launcher and os.getpid() != self._parent_pid
        try:
            with (
                exit_with_parent(self._parent_pid) if is_worker else nullcontext(),
                diagnostics.capture_warnings(record.warnings.append),
                self._open_output(directory) as output,
            ):
                result = self._run_command(values, record, output)
            record.error, record.summary, record.run_id = None, result.summary, result.run_id
        except Exception as error:
            record.error = diagnostics.format_error(error)
            record.traceback = "" if isinstance(error, diagnostics.USER_ERRORS) else format_exc()
        self._write_record(record)
        print(f"Job {record.index} {record.status}.", file=sys.stderr, flush=True)

    def finalize_jobs(self, launcher_error: BaseException | None) -> None:
        """Print and write the table, and raise InputError if a job failed.

        `launcher_error` is the exception that Hydra raised, if any.
        """
        record_paths = list(self._state_directory.glob("job-*.json"))
        records = [_JobRecord(**json.loads(path.read_bytes())) for path in record_paths]
        records.sort(key=lambda record: record.index)
        try:
            if launcher_error and "slurm" not in self._launcher:  # SLURM's jobs continue
                self._kill_jobs(records)
            if launcher_error and (isinstance(launcher_error, KeyboardInterrupt) or not records):
                raise launcher_error
            self._report_results(records)
            _raise_job_errors(records, launcher_error)
        finally:
            for path in [*record_paths, self._state_directory / "multirun.yaml"]:
                path.unlink(missing_ok=True)
            with suppress(OSError):  # submitit's logs remain there
                self._state_directory.rmdir()

    def _validate_directory(self, raw_config: dict[str, Any], job_count: int) -> None:
        """Validate the files that the sweep may write. Each job repeats this with its config."""
        file_names = ["sweep.csv", "multirun.yaml"]
        if self._invocation.command == "efs":
            file_names += ["depth.pdf", "depth.png"]
        if raw_config["hydra"]["sweep"]["subdir"] == "${hydra.job.num}":
            job_files = ["result.txt", "error.txt", *list_output_files(raw_config)]
            file_names += [f"{index}/{name}" for index in range(job_count) for name in job_files]
        self._open_output(self._directory).validate_files(file_names)
        for path in self._directory.glob(f"[0-9]*/{METADATA_DIRECTORY}"):
            if path.parent.name.isdigit():
                raise InputError(
                    f"{path.parent} contains other results, which would be mistaken for a job of "
                    f"this sweep. {NEW_DIRECTORY_HINT}."
                )

    def _build_hydra_overrides(self, hydra_config: dict[str, Any]) -> list[str]:
        # Hydra overwrites multirun.yaml in `sweep.dir` without a check, so that is the state
        # directory. An absolute `sweep.subdir` keeps each job's directory under `out`.
        state_directory = escape_interpolation(str(self._state_directory))
        directory = escape_interpolation(str(self._directory.absolute()))
        subdirectory = hydra_config["sweep"]["subdir"]
        overrides = [
            f"hydra.sweep.dir={quote_string(state_directory)}",
            f"hydra.sweep.subdir={quote_string(f'{directory}/{subdirectory}')}",
        ]
        is_unbatched = hydra_config["sweeper"].get("max_batch_size", 1) is None
        if self._launcher.endswith(".locallauncher") and is_unbatched:
            # submitit_local starts all the jobs of a batch at once.
            overrides.append(f"hydra.sweeper.max_batch_size={cpu_count()}")
        return overrides

    def _run_command(
        self, values: dict[str, Any], record: _JobRecord, output: OutputDirectory
    ) -> CommandResult:
        """Run the command, and stage its files and result.txt in `record.subdirectory`."""
        subdirectory = Path(record.subdirectory)
        output.input_paths += find_input_files(values)
        output.validate_files([str(subdirectory / name) for name in list_output_files(values)])
        core_count = compute_cores_per_job(HydraConfig.get().launcher)
        values["out"] = str(output.path / subdirectory)
        values["parallel"]["workers"] = values["parallel"]["workers"] or core_count
        context = Context(
            output.staging_directory / subdirectory,
            ProgressBars() if sys.stderr.isatty() and core_count is None else ProgressLog(),
            get_job_overrides(),
            sweep_id=self._invocation.id,
            swept_overrides=tuple(
                f"{key}={value}"
                for key, value in record.overrides.items()
                if key in self._swept_keys
            ),
        )
        result = run_command(values, context)
        lines = [result.message, *(f"Warning: {text}" for text in record.warnings)]
        write_text(context.directory / "result.txt", "\n".join(lines) + "\n")
        return result

    def _open_output(self, directory: Path) -> OutputDirectory:
        """Return a transaction. The sweep's first commit removes an earlier sweep's results."""
        invocation = self._invocation
        name = f"{invocation.command} -m"
        provenance = Provenance(command=name, data=name, settings=invocation.id)
        input_paths = list(self._input_paths)
        return OutputDirectory(
            directory, invocation.started_at, provenance, input_paths, is_incremental=True
        )

    def _write_record(self, record: _JobRecord) -> None:
        write_text(self._state_directory / f"job-{record.index}.json", json.dumps(asdict(record)))

    def _kill_jobs(self, records: list[_JobRecord]) -> None:
        """Kill submitit's processes, and mark the sweep's open runs as KILLED."""
        import psutil

        from halo_rf.tracking.runs import mark_runs_killed

        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if any(argument.startswith("submitit.") for argument in child.cmdline()):
                    child.kill()  # joblib terminates its workers itself
        for tracking in {Tracking.parse(record.tracking, "tracking") for record in records}:
            mark_runs_killed(tracking, self._invocation.id)

    def _report_results(self, records: list[_JobRecord]) -> None:
        table, output = _build_table(records), self._open_output(self._directory)
        is_depth_sweep = "depth" in table and table["depth"].nunique() == table["depth"].count() > 1
        # If every job failed, an earlier sweep's results are preserved.
        should_write = not all(record.error for record in records) or not output.read_manifest()
        if should_write:
            with output:
                directory = output.staging_directory
                write_tables({"sweep": table}, directory)
                shutil.copy(self._state_directory / "multirun.yaml", directory)
                for record in records:
                    if record.error:
                        error_text = record.traceback or f"{record.error}\n"
                        write_text(directory / record.subdirectory / "error.txt", error_text)
                if is_depth_sweep:
                    _write_depth_figure(table.dropna(subset="depth"), directory)
        hidden_columns = ["run_id", "error", *(() if is_depth_sweep else _DEPTH_COLUMNS)]
        text = format_table(table.drop(columns=hidden_columns, errors="ignore"))
        if any(record.run_id for record in records):
            text += (
                f"\n\nTo find its runs, search the UI for:\ntags.sweep = '{self._invocation.id}'"
            )
        print(CommandResult(text, out=self._directory if should_write else None).message)
        warnings = [warning for record in records for warning in record.warnings]
        for warning in {diagnostics.compute_warning_key(text): text for text in warnings}.values():
            diagnostics.print_warning(warning)


def compute_cores_per_job(launcher: DictConfig) -> int | None:
    """Return each job's share of the cores under `launcher`; None if jobs run sequentially."""
    if "n_jobs" in launcher:
        return max(1, int(cpu_count() // effective_n_jobs(launcher.n_jobs)))
    return int(launcher.cpus_per_task or 1) if "cpus_per_task" in launcher else None


def _parse_choices(hydra_config: dict[str, Any], loader: ConfigLoader) -> dict[str, list[Any]]:
    """Return the values of each overridden key, whose Cartesian product is the sweep's jobs."""
    if not hydra_config["sweeper"]["_target_"].endswith("BasicSweeper"):
        return {}
    recipe_values = hydra_config["sweeper"]["params"] or {}
    overrides = [f"{key}={value}" for key, value in recipe_values.items()]
    overrides += hydra_config["overrides"]["task"]
    return {  # a later override of a key replaces an earlier one
        decode_columns(override.get_key_element().lstrip("+")): (
            list(override.sweep_iterator()) if override.is_sweep_override() else [override.value()]
        )
        for override in OverridesParser.create(loader).parse_overrides(overrides)
    }


def _validate_slurm_store(raw_config: dict[str, Any], launcher: DictConfig) -> None:
    """Reject a shared SQLite store, since SQLite's locks fail across the nodes of a cluster."""
    tracking = raw_config["tracking"]
    logs_runs = "rerun" in raw_config and raw_config["command"] != "sample"
    has_store_per_job = "${hydra:job." in str(tracking["dir"])
    is_sequential = launcher.array_parallelism == 1
    if logs_runs and not (has_store_per_job or is_sequential or Tracking.parse(tracking).server):
        raise InputError(
            f"Jobs on several nodes can corrupt the SQLite store in tracking.dir={tracking['dir']}."
            " Set MLFLOW_TRACKING_URI to a tracking server, use one store per job with "
            "'tracking.dir=mlruns-${hydra:job.num}', or run sequentially with "
            "hydra.launcher.array_parallelism=1."
        )


def _raise_job_errors(records: list[_JobRecord], launcher_error: BaseException | None) -> None:
    """Print each distinct traceback, and raise one InputError that lists the failed jobs."""
    failed_records = [record for record in records if record.error]
    for traceback in dict.fromkeys(record.traceback for record in failed_records):
        print(traceback, end="", file=sys.stderr)
    lines = [f"{len(failed_records)} of {len(records)} jobs failed."]
    for record in failed_records:
        overrides = " ".join(f"{key}={value}" for key, value in record.overrides.items())
        lines.append(f"Job {record.index} ({overrides}): {record.error}")
    if launcher_error:
        first_line = diagnostics.format_error(launcher_error).splitlines()[0]
        lines.append(f"The launcher stopped: {first_line}")
    if failed_records or launcher_error:
        raise InputError("\n".join(lines))


def _build_table(records: list[_JobRecord]) -> pd.DataFrame:
    """Return one row per job, with the overrides that differ between jobs, and the summary."""
    summaries = pd.DataFrame([record.summary for record in records]).convert_dtypes()
    mixed_columns = summaries.columns[summaries.dtypes == "object"]
    summaries = summaries.astype(dict.fromkeys(mixed_columns, "string"))
    overrides = pd.DataFrame([record.overrides for record in records])
    overrides = overrides.loc[:, overrides.nunique(dropna=False) > 1]
    record_table = pd.DataFrame(records).assign(status=[record.status for record in records])
    columns = [
        record_table["index"].to_frame("job"),
        overrides.drop(columns=summaries.columns, errors="ignore"),
        record_table[["status"]],
        summaries,
        record_table[["run_id", "error"]],
    ]
    return pd.concat(columns, axis=1)


def _write_depth_figure(table: pd.DataFrame, directory: Path) -> None:
    from halo_rf.figures.subsets import plot_triple_test_by_depth

    table = table.astype({"depth": int, "lead_r2": float, "lead_err": float})
    label = ", ".join(table["dataset"].unique())
    write_figures({"depth": lambda: plot_triple_test_by_depth(table, label)}, directory)
