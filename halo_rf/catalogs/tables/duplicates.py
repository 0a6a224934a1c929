"""Detection of rows that list the same galaxy or halo twice."""

import math
from contextlib import suppress

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from halo_rf.catalogs.tables.cells import has_fractions, parse_numbers
from halo_rf.catalogs.tables.ids import factorize_ids
from halo_rf.catalogs.tables.raw import RawTable, normalize_name
from halo_rf.catalogs.tables.settings import TableFile
from halo_rf.errors import InputError, Setting
from halo_rf.types import Bools, Floats, Ints

# A duplicated row has a new value in these columns.
_ROW_NUMBER_COLUMNS = ("", "index", "unnamed: 0", "recno", "row", "__index_level_0__")
_SAMPLE_ROW_COUNT = 20_000  # for estimating how often two galaxies have equal values
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D  # a large odd number
_GROUP, _VALUE = "\0group", "\0value"  # labels that cannot collide with a column's name


def find_duplicate_rows(
    table: RawTable,
    settings: TableFile,
    id_column: pd.Series | None,
    halo_rows: Ints,
    values: Floats,
) -> Bools:
    """Return a mask of the rows that duplicate an earlier one, or raise, as `repeats` specifies.

    Duplicates have equal `halo_rows` (-1 excludes a row), because some catalogues number each
    group's members from 1. Without `id_column`, they also have equal `values`, such as masses.
    """
    is_duplicate = np.zeros(len(halo_rows), dtype=bool)
    if settings.repeats == "keep":
        return is_duplicate
    if id_column is None:
        row_indices, name = _find_identical_rows(table, halo_rows, values)
    else:
        name, (codes, _) = str(id_column.name), factorize_ids(id_column)
        row_indices = _find_candidate_rows(halo_rows, codes, (halo_rows >= 0) & (codes >= 0))
        keys = pd.DataFrame({"group": halo_rows[row_indices], "id": codes[row_indices]})
        row_indices = row_indices[keys.duplicated()]
    if len(row_indices) and settings.repeats == "refuse":
        column = table.get_column(name, "dataset.columns.galaxy")
        examples = [f"{name} {column.iloc[i]} in data row {i + 1}" for i in row_indices[:3]]
        raise InputError(
            t"{table.label} lists some objects more than once, so they would count twice: "
            t"{len(row_indices):,} of its rows repeat an earlier one, such as "
            t"{', '.join(examples)}. Set {Setting('dataset.repeats', 'drop')} to keep the first of "
            t"each. If they are different objects, set {Setting('dataset.repeats', 'keep')}."
        )
    is_duplicate[row_indices] = True
    return is_duplicate


def _hash_pairs(keys: ArrayLike, values: ArrayLike) -> Ints:
    """Return one hash for each pair of 64-bit `keys` and `values`."""
    return np.asarray(keys).view(np.int64) * _HASH_MULTIPLIER + np.asarray(values).view(np.int64)


def _find_candidate_rows(halo_rows: Ints, values: Floats | Ints, row_mask: Bools) -> Ints:
    """Return the rows in `row_mask` that share a group and a value, plus any hash collisions.

    Sorting one array of hashes is several times faster than `DataFrame.duplicated` on every row.
    """
    hashes = _hash_pairs(values, halo_rows)
    sorted_hashes = np.sort(hashes[row_mask])
    repeated_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    return np.flatnonzero(row_mask & pd.Series(hashes, copy=False).isin(repeated_hashes).to_numpy())


def _find_identical_rows(table: RawTable, halo_rows: Ints, values: Floats) -> tuple[Ints, str]:
    """Return the rows that equal an earlier row in every column, unless rounding explains that.

    Also returns the name of the column that best distinguishes the galaxies.
    """

    def rank_rows(row_indices: Ints) -> pd.DataFrame:
        ranks = {
            column.name: _rank_cells(column)
            for column in table.iter_columns(row_indices)
            if normalize_name(str(column.name)) not in _ROW_NUMBER_COLUMNS
        }
        return pd.DataFrame(ranks | {_GROUP: halo_rows[row_indices], _VALUE: values[row_indices]})

    empty_indices = np.empty(0, np.int64)
    row_mask = (halo_rows >= 0) & np.isfinite(values)
    if not row_mask.any():
        return empty_indices, ""
    # A range of group indices selects whole groups, in any row order.
    max_halo_row = halo_rows[row_mask.argmax()] + _SAMPLE_ROW_COUNT // 4
    sample_indices = np.flatnonzero(row_mask & (halo_rows < max_halo_row))[:_SAMPLE_ROW_COUNT]
    sample = rank_rows(sample_indices)
    distinct_rows = sample.drop_duplicates().sort_values(_VALUE)
    match_probabilities = {
        str(column.name): _estimate_match_probability(distinct_rows, column)
        for column in table.iter_columns(sample_indices[:100])
        if column.name in distinct_rows
    }
    name = min(match_probabilities, key=match_probabilities.__getitem__, default="")
    match_probability = match_probabilities.get(name, 1)
    # A file concatenated with itself is detectable even if it has only rounded masses.
    duplicated_fraction = sample.duplicated(keep=False).groupby(sample[_GROUP]).all().mean()
    is_concatenated = duplicated_fraction > 0.9 and distinct_rows[_VALUE].nunique() > 2
    if not is_concatenated and (match_probability > 0.1 or len(distinct_rows) < 3):
        return empty_indices, name

    candidate_indices = _find_candidate_rows(halo_rows, values, row_mask)
    candidates = rank_rows(candidate_indices)
    if is_concatenated:  # a row that occurs four times in a doubled file is two galaxies
        identical_rows = candidates.groupby(list(candidates))[_GROUP]
        counts = identical_rows.transform("size")
        return candidate_indices[identical_rows.cumcount() >= counts / counts.mode()[0]], name
    duplicate_indices = candidate_indices[candidates.duplicated()]
    expected_count = match_probability * _count_equal_pairs(candidates[_GROUP], candidates[_VALUE])
    is_significant = len(duplicate_indices) > 10 * expected_count + 30 * expected_count**0.5
    return (duplicate_indices if is_significant else empty_indices), name


def _rank_cells(column: pd.Series) -> Ints:
    """Return the dense ranks of `column`. Text with decimal numbers is ranked by their value."""
    with suppress(InputError):  # a text column
        column = pd.Series(parse_numbers(column)) if has_fractions(column) else column
    return np.asarray(column.rank(method="dense", na_option="bottom"), np.int64)


def _estimate_match_probability(distinct_rows: pd.DataFrame, column: pd.Series) -> float:
    """Return the probability that two members of a group with equal masses agree in `column`.

    `distinct_rows` holds ranks, sorted by mass.
    """
    ranks, groups = distinct_rows[column.name], distinct_rows[_GROUP]
    member_pair_count = _count_equal_pairs(groups, groups)
    is_monotonic = ranks.is_monotonic_increasing or ranks.is_monotonic_decreasing
    # The mass itself, in any unit, adds no information. Unique IDs can also be in order of mass.
    if not member_pair_count or (is_monotonic and (has_fractions(column) or not ranks.is_unique)):
        return 1
    return max(
        _count_equal_pairs(ranks, ranks) / math.comb(len(ranks), 2),
        _count_equal_pairs(groups, ranks) / member_pair_count,
    )


def _count_equal_pairs(keys: pd.Series, values: pd.Series) -> float:
    """Return the number of pairs of rows that are equal in both `keys` and `values`."""
    counts = np.unique_counts(_hash_pairs(keys, values)).counts
    return float(np.sum(counts * (counts - 1)) / 2)
