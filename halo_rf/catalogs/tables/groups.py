"""Group membership, the join to the hosts file, centrals, and aggregation over members.

`halo_rows` holds each galaxy's row in the table of groups, or -1 if the galaxy is in no group or
is to be ignored.
"""

import re
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa

from halo_rf.catalogs.tables.cells import (
    cast_cells,
    describe_column,
    is_text,
    normalize_numeric_text,
)
from halo_rf.catalogs.tables.ids import factorize_ids, match_ids, take_rows, unify_id_types
from halo_rf.catalogs.tables.raw import RawTable
from halo_rf.catalogs.tables.settings import TableSettings, name_column
from halo_rf.errors import InputError, Setting
from halo_rf.types import Bools, Floats, Ints

_POINTER_JUMP_COUNT = 4  # resolves chains of up to 16 parents
_SENTINEL_ID = re.compile(r"0|-[\d.]+|9{2,}|\D+")
_SAMPLE_ROW_COUNT = 10_000


def assign_groups(
    members: RawTable, settings: TableSettings
) -> tuple[Ints, pd.Series, Bools | None]:
    """Return `halo_rows`, the group IDs and, if parents are given, a mask of the centrals."""
    columns = settings.columns
    key = "parent" if columns.parent else "group"
    column = members.get_column(getattr(columns, key) or "group", f"dataset.columns.{key}")
    codes, ids = factorize_ids(column, settings.ungrouped or ())
    if settings.ungrouped is None and len(ids):
        _validate_largest_group(codes, ids, column)
    if columns.parent:
        galaxy_column = members.get_column(str(columns.galaxy), "dataset.columns.galaxy")
        return _resolve_parents(codes, ids, galaxy_column)
    if not len(ids):
        raise InputError(
            t"{describe_column(column)} assigns no galaxy to a group: every ID is blank or means "
            t"no group. Set {name_column('group')} to the column of group IDs."
        )
    return codes, ids, None


def _resolve_parents(
    parent_codes: Ints, parent_ids: pd.Series, galaxy_column: pd.Series
) -> tuple[Ints, pd.Series, Bools]:
    """Return `assign_groups` by root ancestor. A galaxy with no parent is a central."""
    galaxy_nodes, galaxy_ids = factorize_ids(galaxy_column)
    has_id = galaxy_nodes >= 0
    # The nodes are the galaxies, followed by the parents that are not in the file.
    nodes, node_ids = pd.concat(unify_id_types(galaxy_ids, parent_ids)).factorize()
    parent_nodes = take_rows(nodes[len(galaxy_ids) :], parent_codes, -1)
    parent_nodes = np.where(parent_codes < 0, galaxy_nodes, parent_nodes)
    roots = np.append(np.arange(len(node_ids)), -1)
    roots[galaxy_nodes[has_id]] = parent_nodes[has_id]
    for _ in range(_POINTER_JUMP_COUNT):  # a satellite's parent may also be a satellite
        roots = roots[roots]
    root_nodes = pd.Series(roots[parent_nodes], dtype="Int64")
    halo_rows, group_nodes = root_nodes.replace(-1, pd.NA).factorize()
    is_central = has_id & (parent_nodes == galaxy_nodes) & (roots[parent_nodes] == galaxy_nodes)
    return halo_rows, pd.Series(node_ids[np.asarray(group_nodes, np.int64)]), is_central


def _validate_largest_group(codes: Ints, ids: pd.Series, column: pd.Series) -> None:
    """Reject a dominant ID such as 0, which some catalogues give to all their field galaxies."""
    subsample = codes[:: 1 + len(codes) // _SAMPLE_ROW_COUNT]
    if np.unique_counts(subsample).counts.max() < len(subsample) / 20:
        return
    sizes = np.bincount(codes + 1)[1:]
    largest_index = int(sizes.argmax())
    largest_id, largest_size = ids.iloc[largest_index], sizes[largest_index]
    second_size = np.delete(sizes, largest_index).max(initial=0)
    is_outlier = second_size and largest_size > max(5 * second_size, len(codes) / 10, 20)
    if is_outlier and _SENTINEL_ID.fullmatch(str(largest_id)):
        raise InputError(
            t"{describe_column(column)} gives the ID {largest_id} to {largest_size} galaxies, and "
            t"the next largest group has {second_size}. If it marks galaxies in no group, set "
            t"{Setting('dataset.ungrouped', [largest_id])}. If it is a real group, set "
            t"{Setting('dataset.ungrouped', [])}."
        )


def join_hosts(
    group_ids: pd.Series, hosts: RawTable, passes_cuts: Bools, settings: TableSettings
) -> tuple[pd.Series, Ints, int]:
    """Return the groups' IDs, their rows in `hosts` (-1 if absent), and the omitted host count.

    A host with no members is omitted, unless the hosts file has the centrals: then it is appended.
    `passes_cuts` masks the rows of `hosts`.
    """
    columns = settings.columns
    name = columns.host or (columns.galaxy if columns.parent else columns.group)
    column = hosts.get_column(str(name), "dataset.columns.host")
    codes, host_ids = factorize_ids(column, settings.ungrouped or ())
    # A host may have several rows only if the cuts leave one, as when they select a snapshot.
    host_rows = pd.DataFrame({"code": codes, "passes": passes_cuts})[codes >= 0]
    duplicates = host_rows["code"][host_rows["passes"] & host_rows.duplicated()]
    if len(duplicates):
        raise InputError(
            t"{describe_column(column)} lists host {host_ids.iloc[duplicates.min()]} more than "
            t"once. A hosts file has one row per group: remove the duplicates, cut them with "
            t"{Setting('dataset.min')} or {Setting('dataset.max')}, or set {name_column('host')} "
            t"to the column of group IDs."
        )
    host_rows = host_rows.sort_values(["code", "passes"]).drop_duplicates("code", keep="last")

    row_by_code, host_codes = host_rows.index.to_numpy(), match_ids(group_ids, host_ids)
    is_unmatched = host_codes < 0
    is_memberless = np.bincount(host_codes + 1, minlength=len(host_ids) + 1)[1:] == 0
    if is_unmatched.any() and (is_text(group_ids) or is_text(host_ids)):
        _validate_id_formats(group_ids[is_unmatched], host_ids[is_memberless], column)
    if is_unmatched.all():
        raise InputError(
            t"{describe_column(column)} (IDs such as {_list_examples(host_ids)}) matches none of "
            t"the members' groups (such as {_list_examples(group_ids)}). Set "
            t"{name_column('group')} and {name_column('host')} to columns with the same IDs."
        )
    group_host_rows = take_rows(row_by_code, host_codes, -1)
    if not columns.central_mass:
        return group_ids, group_host_rows, int(is_memberless.sum())
    all_ids = pd.concat(unify_id_types(group_ids, host_ids[is_memberless]), ignore_index=True)
    return all_ids, np.append(group_host_rows, row_by_code[is_memberless]), 0


def _list_examples(ids: pd.Series) -> str:
    return ", ".join(map(str, ids.head(3)))


def _validate_id_formats(group_ids: pd.Series, host_ids: pd.Series, column: pd.Series) -> None:
    """Reject unmatched IDs that differ only in case, leading zeros, spaces or separators."""

    def build_keys(ids: pd.Series) -> pd.DataFrame:
        text = cast_cells(ids, pa.string())
        keys = text.str.lower().str.replace(r"^0+| |[.,](\d{3})", r"\1", regex=True)
        return pd.DataFrame({"id": text, "key": keys})

    near_matches = build_keys(group_ids).merge(build_keys(host_ids), on="key")
    if len(near_matches):
        group_id, host_id = near_matches[["id_x", "id_y"]].iloc[0]
        raise InputError(
            f"{describe_column(column)} has the ID {host_id} where the members have {group_id}. "
            "IDs must match exactly, including letter case, spaces and leading zeros: write them "
            "identically in both files."
        )


def find_flagged_centrals(members: RawTable, settings: TableSettings) -> Bools:
    """Return a mask of the `members` whose flag equals `settings.central_value`."""
    column = members.get_column(str(settings.columns.central), "dataset.columns.central")
    codes, flags = column.factorize()
    (expected,) = _normalize_flags(pd.Series([str(settings.central_value)]))
    is_match = np.array([flag == expected for flag in _normalize_flags(pd.Series(flags))], bool)
    if not is_match.any():
        raise InputError(
            t"{describe_column(column)} marks no galaxy as a central with "
            t"{settings.central_value}; it has values such as "
            t"{', '.join(map(str, flags[:8])) or 'blanks'}. Set "
            t"{Setting('dataset.central_value')} to the value that marks a central."
        )
    return take_rows(is_match, codes, False)


def _normalize_flags(flags: pd.Series) -> list[float | str]:
    """Return `flags` in a form in which 1, 1.0, True and yes are equal, as are BCG and bcg."""
    normalized_flags: list[float | str] = []
    for text in normalize_numeric_text(flags).fillna("").tolist():
        normalized_flags.append(text)
        with suppress(ValueError):
            normalized_flags[-1] = float(text.replace(",", "."))
    return normalized_flags


def find_centrals_by_id(
    members: RawTable, hosts: RawTable, host_rows: Ints, settings: TableSettings
) -> Bools:
    """Return a mask of the `members` whose ID is the `central_id` of their own host.

    `host_rows` holds each member's row in `hosts`, or -1.
    """
    columns = settings.columns
    galaxy_column = members.get_column(str(columns.galaxy), "dataset.columns.galaxy")
    central_column = hosts.get_column(str(columns.central_id), "dataset.columns.central_id")
    galaxy_codes, galaxy_ids = factorize_ids(galaxy_column)
    central_codes, central_ids = factorize_ids(central_column)
    code_by_host = take_rows(match_ids(central_ids, galaxy_ids), central_codes, -1)
    host_central_codes = take_rows(code_by_host, host_rows, -1)
    is_central: Bools = (galaxy_codes >= 0) & (galaxy_codes == host_central_codes)
    if not is_central.any():
        raise InputError(
            t"{describe_column(central_column)} names no member of its own group in the members' "
            t"column {galaxy_column.name}. Set {name_column('central_id')} and "
            t"{name_column('galaxy')} to columns with the same IDs."
        )
    return is_central


def reduce_by_group(ufunc: np.ufunc, values: Floats, halo_rows: Ints, group_count: int) -> Floats:
    """Return `np.fmin` or `np.fmax` of `values` over each group; NaN if it has no value."""
    result = np.full(group_count + 1, np.nan)  # the last element collects the index -1
    ufunc.at(result, halo_rows, values)
    return result[:-1]


def compute_group_ranges(values: Floats, halo_rows: Ints, group_count: int) -> list[Floats]:
    """Return the minimum and maximum of `values` in each group; NaN if it has no value."""
    return [reduce_by_group(ufunc, values, halo_rows, group_count) for ufunc in (np.fmin, np.fmax)]
