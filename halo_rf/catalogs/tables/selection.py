"""Selection of the files, columns and rows that the settings specify."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from halo_rf.catalogs.catalog import DEC, RA, REDSHIFT, CutFlow, RequiredData
from halo_rf.catalogs.tables import cells, raw
from halo_rf.catalogs.tables.files import read_raw_table
from halo_rf.catalogs.tables.raw import RawTable, Role
from halo_rf.catalogs.tables.settings import (
    POSITION_KEYS,
    VELOCITY_KEYS,
    HaloTableSettings,
    TableFile,
    TableSettings,
    name_column,
)
from halo_rf.errors import InputError, Setting, rename_settings
from halo_rf.types import Bools

COMMENT_REASON = "commented out with #"
DUPLICATE_REASON = "a repeat of an earlier row"
_ID_KEYS = ("id", "group", "host", "galaxy", "parent", "central", "central_id")
# The setting that replaces each of the members' settings for the hosts file.
_HOST_KEYS = {key: f"hosts_{key}" for key in ("part", "format", "read_options")} | {"path": "hosts"}

type RowCuts = list[tuple[str, Bools]]
"""The reason for each cut, with a mask of the rows that pass it."""


def requires_positions(required: RequiredData) -> bool:
    """Return whether `required` includes the galaxies' positions on the sky or in their groups."""
    return required.sky or required.all_columns or required.geometry


def is_box(settings: TableSettings, required: RequiredData) -> bool:
    """Return whether the table is read as a periodic box."""
    return bool(settings.box_size) and not required.sky


def read_file(
    settings: TableSettings | HaloTableSettings, required: RequiredData, role: Role
) -> RawTable:
    """Return the table in `settings.path`, with the columns in `settings` and `required`."""
    id_names = [name for key, name in settings.columns if name and key in _ID_KEYS]
    numeric_names = [name for key, name in settings.columns if name and key not in _ID_KEYS]
    numeric_names += [*settings.min, *settings.max, *required.halo_columns]
    if role != "halos":
        numeric_names += [*required.columns, REDSHIFT, "cz"]
        numeric_names += [RA, DEC] if requires_positions(required) else []
    request = raw.ColumnRequest(role, numeric_names, id_names, include_all=required.all_columns)
    return read_raw_table(settings, request)


def read_hosts_file(settings: TableSettings, required: RequiredData) -> RawTable:
    """Return the table in `settings.hosts`. Errors name the hosts file's settings."""
    update = {key: getattr(settings, host_key) for key, host_key in _HOST_KEYS.items()}
    setting_names = {
        f"dataset.{key}": f"dataset.{host_key}" for key, host_key in _HOST_KEYS.items()
    }
    with rename_settings(setting_names):
        return read_file(settings.model_copy(update=update), required, "hosts")


def apply_default_names(
    members: RawTable, settings: TableSettings, required: RequiredData
) -> TableSettings:
    """Return `settings` with the `members`' columns ra, dec, and cz or redshift, unless named.

    A survey requires these columns, but no groups. Groups use those that exist and are not blank.
    """

    def has_values(name: str) -> bool:
        if not members.has_column(name):
            return False
        column = members.get_column(name, f"dataset.columns.{name}")
        return any(cells.strip_text(rows).notna().any() for rows in (column.head(100), column))

    if is_box(settings, required):
        return settings
    columns = settings.columns
    defaults: dict[str, str | None] = {}
    is_named = columns.ra or columns.dec
    if (
        required.sky
        or is_named
        or (requires_positions(required) and all(map(has_values, (RA, DEC))))
    ):
        defaults |= {"ra": columns.ra or RA, "dec": columns.dec or DEC}
    if not (columns.cz or columns.redshift):
        if name := next(filter(has_values, ("cz", REDSHIFT)), None):
            defaults[name] = name
        elif required.sky:
            keys = ("dataset.columns.cz", "dataset.columns.redshift")
            raise raw.build_missing_column_error([members], "cz or redshift that has values", *keys)
    if required.sky and columns.central_mass:
        raise InputError(
            t"A survey needs all its galaxies in one file, but {name_column('central_mass')} reads "
            t"the centrals from the hosts file. Join the two files first."
        )
    has_groups = columns.group != "group" or members.has_column("group")
    if required.sky and not has_groups and settings.hosts is None:
        defaults["group"] = None
    return settings.model_copy(update={"columns": columns.model_copy(update=defaults)})


def select_columns(
    members: RawTable, hosts: RawTable | None, settings: TableSettings, required: RequiredData
) -> tuple[dict[str, pd.Series], dict[str, pd.Series]]:
    """Return the numeric columns of `members` and of `hosts`, by their keys.

    A group's property is read from `hosts` if both files have the column.
    """
    columns = settings.columns
    _validate_rank_column(hosts, settings, required)
    member_keys, host_keys = [columns.rank_key], ["central_mass"]
    for key in ("halo_mass", "mass_limit", columns.redshift_key):
        if name := getattr(columns, key):
            tables = [members] if hosts is None else [hosts, members]
            table = raw.find_table(tables, name, f"dataset.columns.{key}")
            (host_keys if table is hosts else member_keys).append(key)
    if required.sky and members.has_column(columns.mass_limit):
        member_keys.append("mass_limit")
    if requires_positions(required):
        member_keys += ["ra", "dec", "radius", "velocity"]
        if required.sky or members.has_column(columns.cz or columns.redshift):
            member_keys.append(columns.redshift_key)
        if hosts and columns.central_mass and hosts.has_column(columns.ra):
            host_keys += ["ra", "dec"]
    elif settings.h:
        member_keys.append("radius")  # its unit may be the one that depends on h
    if is_box(settings, required):
        member_keys += [*POSITION_KEYS, *(VELOCITY_KEYS if required.velocities else ())]

    def get_columns(table: RawTable, keys: list[str]) -> dict[str, pd.Series]:
        return {
            key: table.get_column(name, f"dataset.columns.{key}")
            for key in keys
            if (name := getattr(columns, key))
        }

    return get_columns(members, member_keys), get_columns(hosts, host_keys) if hosts else {}


def _validate_rank_column(
    hosts: RawTable | None, settings: TableSettings, required: RequiredData
) -> None:
    columns = settings.columns
    name = getattr(columns, columns.rank_key)
    if not name and not (required.sky and columns.halo_mass):  # reference clusters need none
        raise InputError(
            t"Galaxies are ranked by one column: set {name_column('stellar_mass')} or "
            t"{name_column('magnitude')}."
        )
    has_central = columns.central or columns.central_id or columns.central_mass or columns.parent
    if hosts and hosts.has_column(name) and not has_central:
        raise InputError(
            t"The hosts file also has a column {name}. If it describes the central, and the "
            t"members file lists only satellites, set {name_column('central_mass', name)}. To "
            t"ignore it, set {name_column(columns.rank_key, f'members.{name}')}."
        )


def evaluate_bounds(settings: TableFile, tables: Sequence[RawTable]) -> dict[Role, RowCuts]:
    """Return the cuts that `settings.min` and `settings.max` make on each of `tables`.

    Bounds are inclusive and in the column's unit. A missing value fails the cut.
    """
    cuts: dict[Role, RowCuts] = {table.role: [] for table in tables}
    for bound_type, bounds in (("min", settings.min), ("max", settings.max)):
        key = f"dataset.{bound_type}"
        for name, bound in bounds.items():
            if sum(table.has_column(name) for table in tables) > 1:
                raise InputError(
                    t"Both files have a column {name}, so the cut is ambiguous. Set "
                    t"{Setting(f'{key}.members.{name}', bound)} to cut galaxies, or "
                    t"{Setting(f'{key}.hosts.{name}', bound)} to cut whole groups."
                )
            table = raw.find_table(tables, name, f"{key}.COLUMN")
            column = table.get_column(name, f"{key}.COLUMN")
            values = cells.parse_measurements(column, settings.sentinels)
            # 0.7 in single precision is below 0.7 in double precision.
            threshold = float(np.float32(bound)) if column.dtype == "float[pyarrow]" else bound
            row_mask = values >= threshold if bound_type == "min" else values <= threshold
            if not row_mask.any():
                low, high = cells.compute_range(values)
                extent = "is blank" if np.isnan(low) else f"runs from {low:g} to {high:g}"
                raise InputError(
                    t"{cells.describe_column(column)} {extent}, so no row passes "
                    t"{Setting(f'{key}.{name}', bound)}. Relax or remove that cut."
                )
            direction = "below" if bound_type == "min" else "above"
            cuts[table.role] += [
                (f"no value of {column.name} to cut on", np.isfinite(values)),
                (f"{column.name} {direction} {bound:g}", row_mask),
            ]
    return cuts


def validate_rows_remain(cut_flow: CutFlow, table: RawTable) -> None:
    """Raise InputError, listing the cuts, if `cut_flow` has removed every row of `table`."""
    if not cut_flow.mask.any():
        cuts = [cut for cut in cut_flow.cuts if cut.removed]
        summary = "; ".join(f"{cut.removed} {cut.objects}: {cut.reason}" for cut in cuts)
        raise InputError(
            t"No row of {table.label} is left ({summary}). Relax the cuts, such as "
            t"{Setting('dataset.min')} and {Setting('dataset.max')}."
        )
