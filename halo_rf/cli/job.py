"""One job: from the config that Hydra composed to the call of the command's `run`."""

import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from secrets import token_hex
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from halo_rf.cli.context import CommandResult, Context
from halo_rf.cli.diagnostics import USER_ERRORS, print_error
from halo_rf.cli.output import OutputDirectory, iterate_strings, list_output_files
from halo_rf.cli.overrides import decode_columns
from halo_rf.cli.progress import ProgressBars, ProgressLog


@dataclass(frozen=True)
class Invocation:
    """One call of `halo-rf`. A launcher may pickle it for another process or machine."""

    command: str
    id: str = field(default_factory=lambda: f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{token_hex(3)}")
    started_at: float = field(default_factory=time.time)
    working_directory: Path = field(default_factory=Path.cwd)

    def run_single_job(self, config: DictConfig) -> None:
        """Run the job of `config`, and print its result. Exits with status 1 on a user error."""
        try:
            values = self.resolve_config(config)
            with OutputDirectory.from_config(values, self.started_at) as output:
                output.validate_files(list_output_files(values))
                progress = ProgressBars() if sys.stderr.isatty() else ProgressLog()
                context = Context(output.staging_directory, progress, get_job_overrides())
                result = run_command(values, context)
            print(result.message)
        except USER_ERRORS as error:  # if raised, Hydra would print a second message
            print_error(error)
            sys.exit(1)

    def resolve_config(self, config: DictConfig) -> dict[str, Any]:
        """Return `config` as plain data, and make the user modules that it names importable."""
        values: dict[str, Any] = decode_columns(OmegaConf.to_container(config, resolve=True))
        extend_import_path(values, self.working_directory)
        return values


def run_command(values: dict[str, Any], context: Context) -> CommandResult:
    """Call `run` of the command `values["command"]`, within the limit `parallel.workers`."""
    import pyarrow

    from halo_rf.search.workers import Parallel
    from halo_rf.threads import limit_workers

    module = import_module(f"halo_rf.cli.commands.{values['command']}")
    pyarrow.set_cpu_count(Parallel.parse(values["parallel"], "parallel").thread_count)
    with limit_workers(values["parallel"]["workers"]):
        result: CommandResult = module.run(values, context)
    return result


def get_job_overrides() -> tuple[str, ...]:
    """Return the overrides of the running job, with column names decoded."""
    overrides = cast(list[str], OmegaConf.to_container(HydraConfig.get().overrides.task))
    return tuple(map(decode_columns, overrides))


def extend_import_path(values: dict[str, Any], directory: Path) -> None:
    """Append `directory` to `sys.path` if the config `values` names a module in it."""
    if str(directory) not in sys.path and any(
        PathFinder.find_spec(name, [str(directory)]) for name in _iterate_module_names(values)
    ):
        sys.path.append(str(directory))


def _iterate_module_names(values: dict[str, Any]) -> Iterator[str]:
    """Yield the top-level module of each `trust` entry, and of each dotted name but a file's."""
    trusted_names = set(iterate_strings(values.get("trust")))
    for text in iterate_strings(values):
        is_import_path = text in trusted_names or ("." in text and not os.path.lexists(text))
        if is_import_path and all(part.isidentifier() for part in text.split(".")):
            yield text.partition(".")[0]
