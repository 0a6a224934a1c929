"""`halo-rf groups`: groups and halo masses for a galaxy survey."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from halo_rf.api.prediction import find_groups
from halo_rf.cli.commands.common import CommonConfig
from halo_rf.cli.context import CommandResult, Context
from halo_rf.config import Settings
from halo_rf.errors import InputError
from halo_rf.files import write_atomically
from halo_rf.results import Tables, write_figures, write_tables
from halo_rf.threads import limit_workers
from halo_rf.tracking.registry import load_model_from_uri
from halo_rf.tracking.results import register_builtin_model
from halo_rf.types import HaloMass

_FORMATTED_TABLES = ("galaxy_masses", "group_masses")  # `format` applies to these


class _MassDefinition(Settings):
    """The only key of `selection` that applies to a survey."""

    halo_mass: HaloMass


class Config(CommonConfig):
    """`conf/groups.yaml`. `find_groups` validates `dataset`, `reference` and `survey`."""

    dataset: dict[str, Any]
    reference: dict[str, Any]
    survey: dict[str, Any]
    selection: _MassDefinition
    model_uri: str | None
    allow_mock: bool
    calibrate: bool
    format: Literal["csv", "parquet", "fits", "ecsv", "vot", "hdf5"]
    figures: bool


def run(values: dict[str, Any], context: Context) -> CommandResult:
    """Write the tables, the figures and `summary.txt`."""
    config = Config.parse(values)
    dataset_settings = dict(config.dataset)
    if (kind := dataset_settings.get("kind")) != "table":
        raise InputError(
            f"dataset must be a table of positions, redshifts and stellar masses, got one of kind "
            f"{kind}. Set dataset=table dataset.path=FILE."
        )
    model = load_model_from_uri(config.model_uri, config.tracking) if config.model_uri else None
    with limit_workers(config.parallel.workers):
        result = find_groups(
            dataset_settings.pop("path", None),
            model,
            halo_mass=config.selection.halo_mass,
            survey=config.survey,
            reference=config.reference,
            calibrate=config.calibrate,
            allow_mock=config.allow_mock,
            progress=context.progress,
            **dataset_settings,
        )
    # The built-in model is registered only now, so that invalid input does not create a store.
    model_uri = (model or register_builtin_model(config.tracking)).uri
    with ThreadPoolExecutor(1) as pool:  # Arrow releases the GIL, so it writes during the drawing
        future = pool.submit(_write_tables, result.get_tables(), config.format, context.directory)
        if config.figures:
            write_figures(result.get_figures(), context.directory)
        future.result()
    text = f"model_uri={model_uri}\n{result.describe()}"
    with write_atomically(context.directory / "summary.txt") as temporary_path:
        temporary_path.write_bytes(f"{text}\n".encode(errors="backslashreplace"))
    row_counts = {"galaxies": len(result.galaxies), "groups": len(result.groups)}
    return CommandResult(text, {"dataset": result.label, **row_counts}, config.out)


def _write_tables(tables: Tables, file_format: str, directory: Path) -> None:
    """Write the tables of masses in `file_format`, and any other table as CSV."""
    for name, table in tables.items():
        if file_format == "csv" or name not in _FORMATTED_TABLES:
            write_tables({name: table}, directory)
            continue
        with write_atomically(directory / f"{name}.{file_format}") as temporary_path:
            if file_format == "parquet":
                table.astype({"status": str}).to_parquet(temporary_path, index=False)
            else:
                _write_with_astropy(
                    table.astype({"status": str}), name, temporary_path, file_format
                )


def _write_with_astropy(table: pd.DataFrame, table_name: str, path: Path, file_format: str) -> None:
    """Write `table` to `path`. In an HDF5 file, `table_name` names the dataset."""
    from astropy.table import Table

    # Table.from_pandas would mask each NaN, which adds mask columns to an HDF5 file.
    columns = {
        name: np.asarray(column if is_numeric_dtype(column) else list(column.fillna("")))
        for name, column in table.items()
    }
    options = {"vot": {"format": "votable"}, "hdf5": {"path": table_name}}.get(file_format, {})
    try:
        Table(columns).write(path, **options)
    except UnicodeEncodeError:
        raise InputError(
            f"The galaxy IDs contain non-ASCII characters, which a {file_format} file cannot "
            "store. Set format=ecsv."
        ) from None
