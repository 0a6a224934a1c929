"""Parsing a dataset's settings, and dispatching them to its reader or generator."""

from collections.abc import Mapping
from typing import Any

from halo_rf.catalogs.catalog import RADIUS, VELOCITY, Catalog, RequiredData
from halo_rf.catalogs.mock.generate import Mock, generate_mock
from halo_rf.catalogs.subfind.datasets import JoinedSubfind, Subfind
from halo_rf.catalogs.tables.settings import HaloTableSettings, TableSettings
from halo_rf.catalogs.universes import Universes, generate_universes
from halo_rf.config import parse_one_of
from halo_rf.targets import HALO_MASS
from halo_rf.types import Progress, ignore_progress

Dataset = Mock | Universes | Subfind | JoinedSubfind | TableSettings | HaloTableSettings
_DATASET_CLASSES: dict[str, type[Dataset]] = {
    "mock": Mock,
    "universes": Universes,
    "subfind": Subfind,
    "joined": JoinedSubfind,
    "table": TableSettings,
    "halos": HaloTableSettings,
}


def parse_dataset(values: Mapping[str, Any], key: str = "dataset") -> Dataset:
    """Return the Dataset for `values`, as in `conf/dataset/`. Errors name settings under `key`."""
    return parse_one_of(_DATASET_CLASSES, values, key, "kind")


def load_dataset(
    dataset: Dataset, required_data: RequiredData, progress: Progress = ignore_progress
) -> Catalog:
    """Return the Catalog of `dataset`. Only the reader that it uses is imported."""
    required_data = get_stored_requirements(dataset, required_data)
    if isinstance(dataset, TableSettings | HaloTableSettings):
        from halo_rf.catalogs.tables.read import read_table

        return read_table(dataset, required_data, progress)
    if isinstance(dataset, Mock):
        return generate_mock(dataset, required_data, progress)
    if isinstance(dataset, Universes):
        return generate_universes(dataset, required_data, progress)
    from halo_rf.catalogs.subfind.read import read_subfind

    return read_subfind(dataset, required_data, progress)


def get_stored_requirements(dataset: Dataset, required_data: RequiredData) -> RequiredData:
    """Return `required_data` without the columns that are derived, not stored, in `dataset`."""
    if isinstance(dataset, HaloTableSettings):
        return required_data
    # Every reader returns the halo mass. In a box, the selection measures radii and velocities.
    halo_columns = tuple(name for name in required_data.halo_columns if name != HALO_MASS.name)
    derived_columns = () if isinstance(dataset, TableSettings) else (RADIUS, VELOCITY)
    columns = tuple(name for name in required_data.columns if name not in derived_columns)
    return required_data.model_copy(update={"columns": columns, "halo_columns": halo_columns})
