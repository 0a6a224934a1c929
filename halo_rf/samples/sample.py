"""The Sample, which contains selected halos with all their members, and its file format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import Field

from halo_rf.catalogs.catalog import Columns, Cut, CutFlow, Origin
from halo_rf.catalogs.members import Members, find_column
from halo_rf.config import Settings
from halo_rf.errors import InputError, Setting
from halo_rf.files import validate_format, write_atomically
from halo_rf.identity import hash_arrays
from halo_rf.migrations.records import migrate_provenance
from halo_rf.samples.features import (
    MASS_LIMIT,
    Feature,
    FeatureInput,
    find_builtin_feature,
    find_feature,
    get_max_rank,
    validate_feature_names,
)
from halo_rf.targets import HALO_MASS, Target
from halo_rf.types import Bools, Floats, Ints

FORMAT = 3
PAPER_MIN_MEMBERS = 7
_HALO_FIELDS = ("dataset", "halo_id", "log_mhalo", "mass_limit", "redshift")


class Provenance(Settings):
    """The source, selection and cuts of a sample."""

    origin: Origin
    selection: str  # its name, for display. Code branches on the fields below instead
    selection_settings: dict[str, Any] = Field(default_factory=dict)
    # Selected on observables only: no halo was cut by its true mass, and a missing rank lies below
    # its group's mass limit.
    observed: bool = False
    ranks_by_mass: bool = False  # rank 1 is the most massive member, even if it is not the central
    has_members: bool = True  # false for a table with one row per halo
    min_members: int = 1
    complete_above: float | None = None  # the completeness limit in log halo mass
    max_fit_halos: int | None = None  # a fit subsamples the most common halos to about this count
    cuts: tuple[Cut, ...] = ()
    target: Target = HALO_MASS
    holdout_seed: int | None = None  # if set, the holdout is random instead of chosen by halo ID

    @property
    def datasets(self) -> tuple[str, ...]:
        """The names of the boxes, or of the table."""
        return tuple(box.name for box in self.origin.boxes) or (self.origin.name,)

    @property
    def label(self) -> str:
        """The dataset's name for titles, which always marks a mock or an excerpt as such."""
        origin = self.origin
        if origin.is_mock:
            return f"{origin.name} (not real data)"
        name = f"{origin.name} in {origin.ranking_quantity}" if origin.magnitudes else origin.name
        return f"{name} (partial)" if any(box.partial for box in origin.boxes) else name


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One row per halo. The paper's selection sorts them by box, then by halo ID."""

    about: Provenance
    dataset: Ints  # index into `about.datasets`
    halo_id: NDArray[Any]
    log_mhalo: Floats  # NaN if unknown
    mass_limit: Floats  # the members' completeness limit in `log_mstar`; NaN if unknown
    redshift: Floats  # NaN if unknown
    members: Members
    columns: Columns = field(default_factory=dict)  # one value per halo

    def __len__(self) -> int:
        return len(self.halo_id)

    def __repr__(self) -> str:
        return f"<Sample of {len(self):,} halos of {self.about.label}>"

    @property
    def y(self) -> Floats:
        """The target value of each halo."""
        target = self.about.target
        return self.log_mhalo if target.is_halo_mass else self.columns[target.name]

    def take(self, selector: Bools | slice) -> Self:
        """Return the halos in a boolean mask, or in a slice with explicit bounds."""
        if not isinstance(selector, slice) and selector.all():
            return self
        return replace(
            self,
            members=self.members.take(selector),
            columns={name: values[selector] for name, values in self.columns.items()},
            **{name: getattr(self, name)[selector] for name in _HALO_FIELDS},
        )

    def with_provenance(self, **changes: Any) -> Self:
        """Return a copy with `changes` applied to the fields of `about`."""
        return replace(self, about=self.about.model_copy(update=changes))

    def with_cuts(self, cuts: Sequence[Cut]) -> Self:
        """Return a copy with `cuts` appended to `about.cuts`."""
        return self.with_provenance(cuts=(*self.about.cuts, *cuts))

    def filter_halos(self, pass_masks: Mapping[str, Bools]) -> Self:
        """Return the halos that are in all `pass_masks`. Each key is recorded as a cut's reason."""
        cuts: list[Cut] = []
        for index, name in enumerate(self.about.datasets):
            in_dataset = self.dataset == index
            cut_flow = CutFlow(name, "halos", int(in_dataset.sum()), cuts)
            for reason, pass_mask in pass_masks.items():
                cut_flow.apply_cut(pass_mask[in_dataset], reason)
        return self.take(np.logical_and.reduce(list(pass_masks.values()))).with_cuts(cuts)

    def get_column(self, name: str) -> Floats | None:
        """Return the halo column `name`, or None if there is none."""
        return find_column({HALO_MASS.name: self.log_mhalo, **self.columns}, name)

    def require_column(self, name: str) -> Floats:
        """Return the halo column `name`, or raise InputError."""
        if (values := self.get_column(name)) is None:
            raise InputError(
                f"The halos have no column {name}, only {', '.join(['log_mhalo', *self.columns])}. "
                "Only requested columns are read from a simulation: list it in the target's "
                "`needs`, and in Python also in load_catalog's halo_columns."
            )
        return values

    def is_column(self, name: str) -> bool:
        """Return whether the feature `name` is a halo column, and not computed from members."""
        has_column = self.get_column(name) is not None
        return not self.about.has_members or (has_column and not find_builtin_feature(name))

    def get_member_features(self, feature_names: Sequence[str]) -> dict[str, Feature]:
        """Return those of `feature_names` that are computed from the members."""
        return {name: find_feature(name) for name in feature_names if not self.is_column(name)}

    def counts_members(self, feature_names: Sequence[str]) -> bool:
        """Return whether any of `feature_names` depends on the mass limit and the aperture."""
        features = self.get_member_features(feature_names).values()
        return any(not feature.ranks for feature in features)

    def get_context_names(self, feature_names: Sequence[str]) -> tuple[str, ...]:
        """Return a model's additional inputs: the mass limit, if it varies and affects features."""
        uses_limit = self.about.observed or self.counts_members(feature_names)
        limit_varies = len(self) > 0 and np.ptp(self.mass_limit) > 0
        is_required = uses_limit and limit_varies and MASS_LIMIT not in feature_names
        return (MASS_LIMIT,) if is_required else ()

    def validate_features(self, feature_names: Sequence[str]) -> None:
        """Raise InputError for a feature that is undefined, unavailable, or equal to the target."""
        validate_feature_names(feature_names)
        provenance = self.about
        max_rank = get_max_rank(list(self.get_member_features(feature_names)))
        for name in filter(self.is_column, feature_names):
            if np.array_equal(self.require_column(name), self.y):
                raise InputError(f"{name} is the target, so it cannot also be a feature.")
        if provenance.has_members and not provenance.observed and max_rank > provenance.min_members:
            raise InputError(
                t"The features use rank {max_rank}, but halos with only {provenance.min_members} "
                t"members are selected. Set {Setting('selection.min_members', max_rank)}."
            )

    def features(self, names: Sequence[int | str]) -> pd.DataFrame:
        """Return a column for each rank or feature in `names`, such as `[1, "gap1_2"]`."""
        feature_names = [name if isinstance(name, str) else f"sm{name}" for name in names]
        self.validate_features(feature_names)
        return self.compute_features(feature_names)

    def compute_features(self, feature_names: Sequence[str]) -> pd.DataFrame:
        """Return the features in the catalogue's input units, without `validate_features`."""
        member_features = self.get_member_features(feature_names)
        groups = FeatureInput(self.members, self.mass_limit, self.about.origin)
        with np.errstate(divide="ignore"):  # an empty group gives log(0)
            columns = {name: feature.compute(groups) for name, feature in member_features.items()}
        return pd.DataFrame(
            {
                name: columns[name] if name in columns else self.require_column(name)
                for name in feature_names
            }
        )

    def compute_inputs(self, feature_names: Sequence[str]) -> pd.DataFrame:
        """Return an estimator's inputs: `feature_names`, then their `get_context_names`."""
        return self.features([*feature_names, *self.get_context_names(feature_names)])

    def to_frame(self, names: Sequence[str] = ()) -> pd.DataFrame:
        """Return the table of `sample.csv`.

        It has seven or more ranks, with NaN for a missing one, followed by the features `names` or,
        by default, all halo columns.
        """
        provenance, origin = self.about, self.about.origin
        columns: dict[str, Any] = {
            "dataset": pd.Categorical.from_codes(self.dataset, pd.Index(provenance.datasets)),
            "halo_id": self.halo_id,
            provenance.target.name: self.y,
        }
        if provenance.has_members:
            columns |= {"log_mhalo": self.log_mhalo, "n_members": self.members.counts}
            for rank in range(1, max(PAPER_MIN_MEMBERS, get_max_rank(names)) + 1):
                columns[f"sm{rank}"] = origin.to_user_units(self.members.rank(rank))
        if provenance.observed:
            columns[MASS_LIMIT] = origin.to_user_units(self.mass_limit)
        if missing_names := [name for name in names if name not in columns]:
            columns |= {str(name): x for name, x in self.features(missing_names).items()}
        elif not names:
            columns |= {name: x for name, x in self.columns.items() if name not in columns}
        # Copying each column is faster than pandas' consolidation of them into one block.
        return pd.DataFrame({name: x.copy() for name, x in columns.items()}, copy=False)


def save_sample(sample: Sample, path: Path) -> None:
    """Write `sample` to the `.npz` file `path`, to reproduce a run without its catalogue."""
    arrays: dict[str, Any] = _get_core_arrays(sample)
    for kind, columns in {"halo": sample.columns, "member": sample.members.columns}.items():
        # A column name can be any text, so it cannot be an array's key.
        arrays[f"{kind}_column_names"] = np.array(list(columns), dtype=str)
        arrays[f"{kind}_columns"] = np.array(list(columns.values()), dtype=float)
    provenance_json = sample.about.model_dump_json()
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, format=FORMAT, about=provenance_json, **arrays)


def load_sample(path: Path) -> Sample:
    """Read the file that `save_sample` wrote to `path`."""
    with np.load(path, allow_pickle=False) as archive:
        validate_format("sample", int(archive["format"]), FORMAT)

        def read_columns(kind: str) -> Columns:
            column_names = map(str, archive.get(f"{kind}_column_names", ()))
            return dict(zip(column_names, archive.get(f"{kind}_columns", ()), strict=True))

        halo_arrays = {name: archive[name] for name in _HALO_FIELDS}
        if halo_arrays["halo_id"].dtype.kind == "U":
            halo_arrays["halo_id"] = halo_arrays["halo_id"].astype(object)
        return Sample(
            about=Provenance.model_validate(migrate_provenance(json.loads(str(archive["about"])))),
            members=Members(archive["offsets"], archive["log_mstar"], read_columns("member")),
            columns=read_columns("halo"),
            **halo_arrays,
        )


def compute_sample_hash(sample: Sample) -> str:
    """Return the SHA-256 of the halos, their target and their members' masses.

    Extra columns affect it only if `sample` has no members.
    """
    arrays = list(_get_core_arrays(sample).values())
    if not sample.about.has_members:
        arrays += [sample.columns[name] for name in sorted(sample.columns)]
    elif not sample.about.target.is_halo_mass:
        arrays.append(sample.y)
    return hash_arrays(arrays)


def _get_core_arrays(sample: Sample) -> dict[str, NDArray[Any]]:
    arrays = {name: getattr(sample, name) for name in _HALO_FIELDS}
    if sample.halo_id.dtype == object:
        arrays["halo_id"] = sample.halo_id.astype(str)
    return {**arrays, "offsets": sample.members.offsets, "log_mstar": sample.members.log_mstar}
