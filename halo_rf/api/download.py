"""The workflow of `halo-rf fetch`: downloading a simulation's required fields."""

import os
from collections.abc import Callable
from pathlib import Path

from halo_rf.catalogs.download.client import FetchSettings
from halo_rf.catalogs.download.fetch import fetch_catalog
from halo_rf.catalogs.load import Dataset, get_stored_requirements
from halo_rf.catalogs.subfind.datasets import JoinedSubfind, Subfind
from halo_rf.errors import InputError, Setting
from halo_rf.samples.features import FeatureSettings
from halo_rf.samples.select import compute_requirements
from halo_rf.samples.selections import Selection
from halo_rf.types import Progress


def download_dataset(
    dataset: Dataset,
    *,
    selection: Selection,
    features: FeatureSettings,
    target: str | None,
    settings: FetchSettings,
    progress: Progress,
    notify: Callable[[str], None],
) -> list[Path]:
    """Download the fields of `dataset` that `selection`, `features` and `target` require.

    Return the output directory of every box. The API key is read from `TNG_API_KEY`. Before a
    fallback to the full chunks, `notify` receives a message with their size.
    """
    if not isinstance(dataset, Subfind | JoinedSubfind):
        raise InputError(
            t"Only simulations can be fetched, got {Setting('dataset.kind', dataset.kind)}. Set "
            t"{Setting('dataset', 'tng')}, or one of its boxes."
        )
    requirements = compute_requirements(
        selection.required_data, features.names, features.columns, target
    )
    requirements = get_stored_requirements(dataset, requirements)
    api_key = os.environ.get("TNG_API_KEY", "")
    return fetch_catalog(dataset, requirements, settings, api_key, progress, notify)
