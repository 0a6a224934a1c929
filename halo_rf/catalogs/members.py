"""The ranked members of many groups, with their columns, in flat arrays."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from halo_rf.catalogs.catalog import RADIUS, VELOCITY, Columns
from halo_rf.errors import InputError, Setting
from halo_rf.types import Bools, Floats, Ints

_MISSING_COLUMN_HINTS = {
    RADIUS: t"For a table, set {Setting('dataset.columns.ra')}, {Setting('dataset.columns.dec')} "
    t"and a redshift, or set {Setting('dataset.columns.radius')}.",
    VELOCITY: t"A box must have velocities. For a table, set {Setting('dataset.columns.redshift')} "
    t"to the galaxies' redshifts, or set {Setting('dataset.columns.velocity')}.",
}
_DEFAULT_HINT = (
    "Only requested columns are read: list it in the feature's `needs`, and in Python also in "
    "load_catalog's member_columns."
)


@dataclass(frozen=True)
class Members:
    """Group i has the rows `offsets[i]:offsets[i + 1]`: its central, then by descending mass.

    `members["sfr"]` is a column, with one value per galaxy. `rank`, `sum`, `mean`, `median` and
    `summary` reduce such values to one number per group.
    """

    offsets: Ints
    log_mstar: Floats
    columns: Columns = field(default_factory=dict)

    @classmethod
    def from_unsorted(
        cls,
        group_count: int,
        group: Ints,
        log_mstar: Floats,
        is_central: Bools | None = None,
        columns: Columns | None = None,
    ) -> Self:
        """Return the galaxies by `group` and rank. By default the most massive is the central."""
        counts = np.bincount(group, minlength=group_count)
        sort_key = -log_mstar if is_central is None else np.where(is_central, -np.inf, -log_mstar)
        group_order = _argsort_stable(group) if (group[1:] < group[:-1]).any() else slice(None)
        sort_key = sort_key[group_order]
        if columns:
            order = np.arange(len(sort_key))[group_order]
            for block in _iterate_equal_size_groups(counts):
                order[block] = order[block[:, :1] + np.argsort(sort_key[block], axis=1)]
            sorted_columns = {name: values[order] for name, values in columns.items()}
            return cls.from_counts(counts, log_mstar[order], sorted_columns)
        # With no column to permute, sorting the masses directly takes half the time of argsort.
        for block in _iterate_equal_size_groups(counts):
            sort_key[block] = np.sort(sort_key[block], axis=1)
        members = cls.from_counts(counts, np.negative(sort_key, out=sort_key))
        if is_central is not None:
            members.log_mstar[members.offsets[group[is_central]]] = log_mstar[is_central]
        return members

    @classmethod
    def from_counts(cls, counts: Ints, log_mstar: Floats, columns: Columns | None = None) -> Self:
        """Return galaxies that are already in rank order. `counts` has one value per group."""
        offsets = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
        return cls(offsets, log_mstar, columns or {})

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        """Return the groups of `parts`, with the columns that all of them have."""
        return cls.from_counts(
            np.concatenate([part.counts for part in parts]),
            np.concatenate([part.log_mstar for part in parts]),
            {
                name: np.concatenate([part.columns[name] for part in parts])
                for name in parts[0].columns
                if all(name in part.columns for part in parts)
            },
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __repr__(self) -> str:
        return f"<Members: {len(self.log_mstar):,} galaxies in {len(self):,} groups>"

    def __getitem__(self, name: str) -> Floats:
        if (values := find_column({**self.columns, "log_mstar": self.log_mstar}, name)) is None:
            column_names = ", ".join(["log_mstar", *self.columns])
            hint = _MISSING_COLUMN_HINTS.get(name, _DEFAULT_HINT)
            raise InputError(t"The members have no column {name}, only {column_names}. {hint}")
        return values

    @cached_property
    def counts(self) -> Ints:
        """The number of members of each group."""
        return np.diff(self.offsets)

    @cached_property
    def group(self) -> Ints:
        """The group index of each galaxy."""
        return np.repeat(np.arange(len(self)), self.counts)

    @property
    def is_central(self) -> Bools:
        """Whether each galaxy has rank 1."""
        central_mask = np.zeros(len(self.log_mstar), dtype=bool)
        central_mask[self.offsets[:-1][self.counts > 0]] = True
        return central_mask

    def rank(self, k: int, values: NDArray[Any] | None = None) -> Floats:
        """Return `values` (default: `log_mstar`) at rank `k` >= 1 of each group; NaN if absent."""
        result = np.full(len(self), np.nan)
        group_indices = np.flatnonzero(self.counts >= k)
        column = self.log_mstar if values is None else values
        result[group_indices] = column[self.offsets[group_indices] + k - 1]
        return result

    def sum(self, values: NDArray[Any]) -> Floats:
        """Return each group's sum of `values`, ignoring NaN. Booleans give a count."""
        weights = np.where(np.isnan(values), 0, values)
        return np.asarray(np.bincount(self.group, weights, len(self)), dtype=float)

    def mean(self, values: NDArray[Any]) -> Floats:
        """Return each group's mean of `values`, ignoring NaN. Booleans give a fraction."""
        return self.summary("mean", values)

    def median(self, values: NDArray[Any]) -> Floats:
        """Return each group's median of `values`, ignoring NaN."""
        return self.summary("median", values)

    def summary(self, statistic: str, values: NDArray[Any]) -> Floats:
        """Return each group's pandas `statistic` of `values`, such as "max", ignoring NaN."""
        aggregates = pd.Series(values, dtype=float).groupby(self.group).agg(statistic)
        return np.asarray(aggregates.reindex(range(len(self))), dtype=float)

    def take(self, selector: Bools | slice) -> Self:
        """Return the groups in a boolean mask, or in a slice with explicit bounds."""
        if isinstance(selector, slice):
            offsets = self.offsets[selector.start : selector.stop + 1]
            return self._take_galaxies(slice(offsets[0], offsets[-1]), np.diff(offsets))
        return self._take_galaxies(np.repeat(selector, self.counts), self.counts[selector])

    def drop_satellites_below(self, mass_limit: Floats) -> Self:
        """Return the members without satellites below their group's `mass_limit`, unless NaN."""
        galaxy_mask = ~(self.log_mstar < np.repeat(mass_limit, self.counts)) | self.is_central
        if galaxy_mask.all():
            return self
        cumulative_count = np.concatenate([[0], np.cumsum(galaxy_mask)])
        return self._take_galaxies(galaxy_mask, np.diff(cumulative_count[self.offsets]))

    def replace_columns(self, columns: Columns) -> Self:
        """Return a copy whose columns are replaced by `columns`, which are in rank order."""
        return replace(self, columns=columns)

    def _take_galaxies(self, selector: Bools | slice, counts: Ints) -> Self:
        columns = {name: values[selector] for name, values in self.columns.items()}
        return self.from_counts(counts, self.log_mstar[selector], columns)


def find_column(columns: Columns, name: str) -> Floats | None:
    """Return the column `name`, or its only case-insensitive match, or None."""
    matches = [candidate for candidate in columns if candidate.casefold() == name.casefold()]
    return columns.get(matches[0] if len(matches) == 1 else name)


def _iterate_equal_size_groups(counts: Ints) -> Iterator[Ints]:
    """Yield, for each group size above 1, a (groups, size) matrix of galaxy rows.

    Sorting the short rows of these matrices is faster than one lexicographic sort.
    """
    starts, size_order = np.cumsum(counts) - counts, _argsort_stable(counts)
    for group_indices in np.split(size_order, np.flatnonzero(np.diff(counts[size_order])) + 1):
        if len(group_indices) and (size := counts[group_indices[0]]) > 1:
            yield starts[group_indices, None] + np.arange(size)


def _argsort_stable(values: Ints) -> Ints:
    """Return the stable argsort of `values` below 2**31. Sorting packed (value, row) is faster."""
    return np.sort(values.astype(np.int64) << 32 | np.arange(len(values))) & 0xFFFFFFFF
