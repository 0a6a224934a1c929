"""Validation of groups: tables that parse correctly, but would give wrong groups or masses."""

from contextlib import suppress

import numpy as np
import pandas as pd

from halo_rf.catalogs.tables.cells import describe_column, has_fractions
from halo_rf.catalogs.tables.groups import reduce_by_group
from halo_rf.catalogs.tables.ids import factorize_ids, match_ids, take_rows
from halo_rf.catalogs.tables.raw import RawTable
from halo_rf.catalogs.tables.settings import TableSettings, name_column
from halo_rf.errors import InputError, Setting
from halo_rf.types import Bools, Floats, Ints

_SAMPLE_SIZE = 20_000
_SAME_GALAXY_DEX = 0.006  # the error from rounding to two decimals
_MIN_REDSHIFT_GAP = 0.02  # exceeds the depth of any cluster
_MIN_GAP_TO_SPREAD = 10  # scatter does not leave a gap this many times the spread on either side


def validate_no_parent_pointers(
    members: RawTable,
    halo_rows: Ints,
    group_ids: pd.Series,
    log_mstar: Floats,
    settings: TableSettings,
) -> None:
    """Raise InputError if the group IDs are the galaxy IDs of centrals whose group is -1.

    Such a column points to parents. Read as groups, it would omit every central.
    """
    columns, null_ids = settings.columns, settings.ungrouped or ()
    ungrouped_rows = np.flatnonzero(halo_rows < 0)
    if columns.parent or columns.central_mass or "-1" in null_ids or not len(ungrouped_rows):
        return
    for sample in members.iter_columns(ungrouped_rows[:_SAMPLE_SIZE]):
        if has_fractions(sample) or sample.nunique() < 0.9 * len(sample):
            continue
        with suppress(InputError):  # the column cannot hold IDs
            candidate_ids = members.get_column(str(sample.name)).iloc[ungrouped_rows]
            if _are_central_ids(candidate_ids, halo_rows, group_ids, log_mstar):
                break
    else:
        return
    raise InputError(
        t"The group IDs in column {columns.group} of {members.label} are the {sample.name} of more "
        t"massive galaxies in no group, so they point to centrals, which would be omitted. Set "
        t"{name_column('parent', columns.group)} {name_column('galaxy', sample.name)}. If those "
        t"galaxies are really in no group, set {Setting('dataset.ungrouped', [-1, *null_ids])}."
    )


def _are_central_ids(
    ungrouped_ids: pd.Series, halo_rows: Ints, group_ids: pd.Series, log_mstar: Floats
) -> bool:
    """Return whether most groups have the ID of an ungrouped galaxy that exceeds their members."""
    codes, distinct_ids = factorize_ids(ungrouped_ids)
    matched_codes = match_ids(group_ids, distinct_ids)
    if np.mean(matched_codes >= 0) < 0.5:
        return False
    log_mstar_by_id = reduce_by_group(np.fmax, log_mstar[halo_rows < 0], codes, len(distinct_ids))
    max_log_mstar = reduce_by_group(np.fmax, log_mstar, halo_rows, len(group_ids))
    excess = take_rows(log_mstar_by_id, matched_codes) - max_log_mstar
    return bool(np.sum(excess > 0) > 2 * np.sum(excess < 0))


def validate_central_counts(
    central_halo_rows: Ints, group_ids: pd.Series, members: RawTable, settings: TableSettings
) -> None:
    """Raise InputError if a group occurs more than once in `central_halo_rows`."""
    counts = np.bincount(central_halo_rows[central_halo_rows >= 0])
    invalid_rows = np.flatnonzero(counts > 1)
    if not len(invalid_rows):
        return
    name = settings.columns.galaxy
    hint = t"Remove duplicate rows, or set {name_column('galaxy')} to unique galaxy IDs."
    if settings.columns.central:
        name = settings.columns.central
        hint = (
            t"If {settings.central_value} does not mark a central, set "
            t"{Setting('dataset.central_value')}. To rank by mass alone, set "
            t"{name_column('central', None)}."
        )
    raise InputError(
        t"Column {name} of {members.label} gives group {group_ids.iloc[invalid_rows[0]]} "
        t"{counts[invalid_rows[0]]} centrals; {len(invalid_rows)} of {len(group_ids)} groups have "
        t"more than one. {hint}"
    )


def validate_centrals_are_unlisted(
    column: pd.Series, central_log_mstar: Floats, log_mstar: Floats, halo_rows: Ints
) -> None:
    """Raise InputError if the members include the centrals that the hosts' `column` gives.

    `central_log_mstar` has one value per group, and `log_mstar` one per member.
    """
    differences = np.abs(log_mstar - take_rows(central_log_mstar, halo_rows))
    min_differences = reduce_by_group(np.fmin, differences, halo_rows, len(central_log_mstar))
    match_count = np.sum(min_differences < _SAME_GALAXY_DEX)
    compared_count = np.isfinite(min_differences).sum()
    if match_count > compared_count / 2:
        raise InputError(
            t"{describe_column(column)} equals a member's value in {match_count} of "
            t"{compared_count} groups, so the members file also lists the centrals, and they would "
            t"count twice. Instead of {name_column('central_mass')}, set {name_column('central')} "
            t"to a flag, or {name_column('central_id')} and {name_column('galaxy')} to IDs."
        )


def validate_group_redshifts(
    redshift: Floats, low: Floats, high: Floats, halo_rows: Ints, group_ids: pd.Series
) -> None:
    """Raise InputError if a group has two narrow redshift modes, as when two fields share an ID.

    `low` and `high` are each group's range. Photometric redshifts scatter widely, so the gap must
    also far exceed other groups' scatter.
    """
    group_count = len(group_ids)
    if not np.any(high - low > _MIN_REDSHIFT_GAP):
        return
    midpoints = take_rows((low + high) / 2, halo_rows)
    lower_rows = np.where(redshift <= midpoints, halo_rows, -1)
    upper_rows = np.where(redshift > midpoints, halo_rows, -1)
    gap_start = reduce_by_group(np.fmax, redshift, lower_rows, group_count)
    gap_end = reduce_by_group(np.fmin, redshift, upper_rows, group_count)
    lower_counts = np.bincount(lower_rows + 1, minlength=group_count + 1)[1:]
    upper_counts = np.bincount(upper_rows + 1, minlength=group_count + 1)[1:]
    spread = (gap_start - low) + np.nan_to_num(high - gap_end)
    median_spread = pd.Series(spread[lower_counts + upper_counts > 3]).median()
    scatter_limit = _MIN_GAP_TO_SPREAD * np.maximum(spread, 2 * median_spread)
    has_gap = gap_end - gap_start > np.maximum(_MIN_REDSHIFT_GAP, scatter_limit)
    is_split = has_gap & (lower_counts > 1) & (upper_counts > 1)
    if is_split.any():
        index = int(is_split.argmax())
        raise InputError(
            t"Group {group_ids.iloc[index]} has members at redshifts {gap_start[index]:g} and "
            t"{gap_end[index]:g}, and none between, so two fields appear to share its ID. Make the "
            t"IDs unique, or read one field at a time with a cut in {Setting('dataset.min')} or "
            t"{Setting('dataset.max')}."
        )


def validate_stellar_fractions(
    log_mstar: Floats, halo_rows: Ints, row_mask: Bools, log_mhalo: Floats
) -> None:
    """Raise InputError if most groups have a galaxy more massive than the halo: a wrong unit."""
    sample_rows = np.flatnonzero(row_mask & (halo_rows < _SAMPLE_SIZE))
    max_log_mstar = reduce_by_group(
        np.fmax, log_mstar[sample_rows], halo_rows[sample_rows], len(log_mhalo)
    )
    excess = max_log_mstar - log_mhalo
    if np.sum(excess >= 0) > np.isfinite(excess).sum() / 2:
        raise InputError(
            t"In most groups one galaxy's stellar mass is at least the halo mass. Check "
            t"{name_column('stellar_mass')} and {name_column('halo_mass')}, and their units in "
            t"{Setting('dataset.units.stellar_mass')} and {Setting('dataset.units.halo_mass')}."
        )
