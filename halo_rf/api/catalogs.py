"""Loading a catalogue, and selecting a sample from it."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from halo_rf.api.interface import (
    format_errors_as_keywords,
    is_table,
    require_instance,
    validate_seed,
    wrap_in_sequence,
)
from halo_rf.catalogs.catalog import Catalog, RequiredData
from halo_rf.catalogs.load import Dataset, load_dataset, parse_dataset
from halo_rf.config import load_preset
from halo_rf.errors import InputError
from halo_rf.extensions import UserFunction
from halo_rf.samples.features import FeatureSettings, get_max_rank
from halo_rf.samples.sample import Sample
from halo_rf.samples.select import (
    apply_cuts,
    build_sample,
    compute_requirements,
    validate_sample_size,
)
from halo_rf.samples.selections import Selection, parse_selection
from halo_rf.types import Progress, ignore_progress

type FeatureChoice = str | Sequence[int | str | UserFunction]
"""A name from `conf/features/`, such as "top7", or ranks and names: `[1, 2, 7, "richness"]`."""


@format_errors_as_keywords
def load_catalog(
    dataset: Any = "mock",
    *,
    halo_mass: str = "200m",
    member_columns: Sequence[str] = (),
    halo_columns: Sequence[str] = (),
    fof_hosts: bool = True,
    requirements: RequiredData | None = None,
    progress: Progress = ignore_progress,
    **settings: Any,
) -> Catalog:
    """Read the dataset that `conf/dataset/<dataset>.yaml` describes, with `settings` overridden.

    A DataFrame or an astropy Table, as `dataset`, `path` or `hosts`, is read like a table's file.
    A table keeps all its numeric columns. For a simulation, list those that features and targets
    need in `member_columns` and `halo_columns`; `halo_mass` is its mass definition. Commands pass
    parsed settings as `dataset`, and `requirements` in place of those four keywords.
    """
    if is_table(dataset):
        dataset, settings["path"] = "table", dataset
    if isinstance(dataset, str) and "." not in dataset:
        dataset = parse_dataset(load_preset("dataset", dataset, **settings))
    if not isinstance(dataset, Dataset):
        raise InputError(
            f"dataset must be a dataset's name, a DataFrame or an astropy Table, got "
            f"{dataset!r:.80}. Read a file with load_catalog('table', path=FILE)."
        )
    requirements = requirements or RequiredData.parse(
        {
            "halo_mass": halo_mass,
            "velocities": True,
            "fof_hosts": fof_hosts,
            "columns": wrap_in_sequence(member_columns),
            "halo_columns": wrap_in_sequence(halo_columns),
            "all_columns": True,
        }
    )
    return load_dataset(dataset, requirements, progress)


@format_errors_as_keywords
def select_sample(
    catalog: Catalog,
    selection: str | Selection = "paper",
    *,
    seed: int = 0,
    features: FeatureSettings | None = None,
    target: str | None = None,
    **settings: Any,
) -> Sample:
    """Select halos as in `conf/selection/<selection>.yaml`, with `settings` overridden.

    For ranks above 7, increase `min_members`. Commands pass their `features` and `target`,
    which set the default `min_members` and skip the member geometry that no feature reads.
    """
    validate_seed(seed)
    selection = resolve_selection(catalog, selection, settings)
    max_rank, needs_geometry = 1, True
    if features:
        max_rank = get_max_rank(features.names)
        requirements = compute_requirements(RequiredData(), features.names, features.columns)
        needs_geometry = requirements.geometry
    candidates = build_sample(catalog, selection, seed, target=target, geometry=needs_geometry)
    sample = apply_cuts(candidates, selection.get_min_members(max_rank))
    validate_sample_size(sample, min_count=1)
    return sample


def resolve_selection(
    catalog: Catalog, selection: str | Selection, settings: dict[str, Any]
) -> Selection:
    """Return the preset `selection`. Its `halo_mass` defaults to that of a box `catalog`."""
    require_instance(catalog, Catalog, "load_catalog")
    if isinstance(selection, Selection):
        return selection
    if catalog.kind == "boxes":
        settings = {"halo_mass": catalog.origin.definitions.halo_mass, **settings}
    return parse_selection(load_preset("selection", selection, **settings))


def resolve_feature_names(features: FeatureChoice) -> tuple[str, ...]:
    """Return the name of each feature: the ranks in ascending order, and then the others."""
    if isinstance(features, str):
        return FeatureSettings.parse(load_preset("features", features), "features").names
    for feature in features:
        if not isinstance(feature, Integral | str | UserFunction):
            raise InputError(
                "A feature must be a rank, a name, or a function under @halo_rf.feature(), got a "
                f"{type(feature).__name__}."
            )
    ranks = sorted(int(feature) for feature in features if isinstance(feature, Integral))
    extra_features = [feature for feature in features if not isinstance(feature, Integral)]
    extra_names = (str(getattr(feature, "name", feature)) for feature in extra_features)
    return (*(f"sm{rank}" for rank in ranks), *extra_names)
