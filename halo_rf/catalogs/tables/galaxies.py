"""The reader for a table with one row per galaxy, and optionally a table of their hosts."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from halo_rf.catalogs.catalog import (
    DEC,
    RA,
    RADIUS,
    REDSHIFT,
    VELOCITY,
    Catalog,
    CutFlow,
    Origin,
    RequiredData,
    build_frame,
    get_extra_columns,
)
from halo_rf.catalogs.tables import groups, quantities, selection, validation
from halo_rf.catalogs.tables.box import build_box
from halo_rf.catalogs.tables.cells import describe_column, parse_measurements
from halo_rf.catalogs.tables.duplicates import find_duplicate_rows
from halo_rf.catalogs.tables.ids import parse_ids, take_rows
from halo_rf.catalogs.tables.raw import find_table, normalize_name
from halo_rf.catalogs.tables.settings import TableSettings, name_column
from halo_rf.errors import InputError
from halo_rf.types import Bools, Floats, Ints

_HALO_MASS_TOLERANCE_DEX = 1e-3  # allows for rounding
_SKY_COLUMNS = (RA, DEC, REDSHIFT)


class GalaxyTableReader:
    """The stages from a table of galaxies to a Catalog of groups, a survey or a box.

    Rows are masked by `galaxy_cuts` and `halo_cuts`, and removed only when the Catalog is built.
    """

    def __init__(self, settings: TableSettings, required: RequiredData) -> None:
        """Read the files, assign the groups, and convert the columns to standard units."""
        self.members = selection.read_file(settings, required, "members")
        has_hosts = settings.hosts is not None
        self.hosts = selection.read_hosts_file(settings, required) if has_hosts else None
        self.tables = [self.hosts, self.members] if self.hosts else [self.members]
        self.settings = settings = selection.apply_default_names(self.members, settings, required)
        self.required, self.is_box = required, selection.is_box(settings, required)
        columns = settings.columns
        self.has_groups = bool(columns.group or columns.parent or not required.sky)

        self.halo_rows: Ints = np.full(len(self.members.frame), -1)
        self.group_ids: pd.Series = pd.Series([], dtype="int64[pyarrow]")
        self.is_root: Bools | None = None  # the galaxies with no parent, if parents are given
        if self.has_groups:
            self.halo_rows, self.group_ids, self.is_root = groups.assign_groups(
                self.members, settings
            )
        self.member_columns, self.host_columns = selection.select_columns(
            self.members, self.hosts, settings, required
        )
        self.member_values = quantities.convert_columns(self.member_columns, settings)
        self.host_values = quantities.convert_columns(self.host_columns, settings)
        quantities.validate_h_is_used(self.member_columns | self.host_columns, settings)
        if "log_mstar" not in self.member_values:
            self.member_values["log_mstar"] = np.nan
        self.log_mstar: Floats = self.member_values["log_mstar"].to_numpy()
        self.id_column: pd.Series | None = None
        if columns.galaxy:
            self.id_column = self.members.get_column(columns.galaxy, "dataset.columns.galaxy")
        self.declared_limit = np.array(settings.mass_limit, dtype=float)  # None becomes NaN
        if columns.magnitude:
            self.declared_limit = quantities.convert_magnitudes(self.declared_limit, settings)

    def read_catalog(self) -> Catalog:
        """Cut and validate the rows, and return the Catalog that `required` specifies."""
        self._apply_user_cuts()
        members, settings = self.members, self.settings
        if self.has_groups:
            validation.validate_no_parent_pointers(
                members, self.halo_rows, self.group_ids, self.log_mstar, settings
            )
            is_duplicate = find_duplicate_rows(
                members, settings, self.id_column, self._selected_halo_rows, self.log_mstar
            )
            self.galaxy_cuts.apply_cut(~is_duplicate, selection.DUPLICATE_REASON)
        catalog = self._build_groups()
        if settings.columns.central_mass:
            catalog = self._append_centrals(catalog)
        self._cut_unusable_rows(catalog)
        if self.is_box:
            x_column, cut_flows = self.member_columns["x"], (self.galaxy_cuts, self.halo_cuts)
            return build_box(catalog, self.member_values, x_column, *cut_flows, settings)
        catalog = self._build_survey(catalog) if self.required.sky else self._select_rows(catalog)
        return replace(catalog, cuts=tuple(self.galaxy_cuts.cuts))

    @property
    def _selected_halo_rows(self) -> Ints:
        """`halo_rows`, with -1 for the galaxies that are cut."""
        mask = self.galaxy_cuts.mask[: len(self.halo_rows)]
        return self.halo_rows if mask.all() else np.where(mask, self.halo_rows, -1)

    def _apply_user_cuts(self) -> None:
        """Join the hosts file, and apply `dataset.min` and `dataset.max` to both files."""
        settings = self.settings
        row_cuts = selection.evaluate_bounds(settings, self.tables)
        self.host_rows: Ints = np.full(len(self.group_ids), -1)
        memberless_count = 0
        if self.hosts:
            passes_cuts = np.ones(len(self.hosts.frame), dtype=bool)
            for _, row_mask in row_cuts["hosts"]:
                passes_cuts &= row_mask
            self.group_ids, self.host_rows, memberless_count = groups.join_hosts(
                self.group_ids, self.hosts, passes_cuts, settings
            )

        self.galaxy_cuts = CutFlow(settings.name, "galaxies", len(self.halo_rows), [])
        self.galaxy_cuts.record_cut(self.members.commented_row_count, selection.COMMENT_REASON)
        if not (self.required.sky or self.is_box):
            reason = "in no group (an ID such as blank or -1)"
            self.galaxy_cuts.apply_cut(self.halo_rows >= 0, reason)
        for reason, row_mask in row_cuts["members"]:
            self.galaxy_cuts.apply_cut(row_mask, reason)

        self.halo_cuts = CutFlow(settings.name, "halos", len(self.group_ids), self.galaxy_cuts.cuts)
        self.halo_cuts.record_cut(memberless_count, "in the hosts file only")
        for reason, row_mask in row_cuts.get("hosts", []):
            self.halo_cuts.apply_cut(self.host_rows >= 0, "no row in the hosts file to cut on")
            self.halo_cuts.apply_cut(row_mask[self.host_rows], reason)
        self._cut_members_of_removed_groups(self.halo_rows)

    def _cut_members_of_removed_groups(self, halo_rows: Ints) -> None:
        if not self.halo_cuts.mask.all():
            row_mask = take_rows(self.halo_cuts.mask, halo_rows, True)
            self.galaxy_cuts.apply_cut(row_mask, "in a group that was removed")

    def _build_groups(self) -> Catalog:
        """Return a Catalog of kind `groups` with every row, including those that are cut."""
        settings = self.settings
        system = settings.definitions.magnitudes.removesuffix("_h")
        origin = Origin(
            name=settings.name,
            magnitudes=bool(settings.columns.magnitude),
            redshift=settings.redshift,
            definitions=settings.definitions.model_copy(update={"magnitudes": system}),
            source=settings.source,
        )
        halos = {
            "id": self.group_ids.to_numpy(),
            "log_mhalo": self._compute_halo_masses(),
            "mass_limit": self._compute_mass_limits(),
            "redshift": self._compute_redshifts(),
        }
        galaxies = {
            "halo_row": self.halo_rows,
            "log_mstar": self.log_mstar,
            "is_central": self._find_centrals(),
        }
        return Catalog(
            kind="groups",
            origin=origin,
            galaxies=build_frame(galaxies, self._read_galaxy_columns()),
            halos=build_frame(halos, self._read_halo_columns()),
        )

    def _get_host_values(self, name: str) -> Floats:
        """Return the hosts file's converted column `name` by group; NaN where it has no value."""
        if name not in self.host_values:
            return np.full(len(self.group_ids), np.nan)
        return take_rows(self.host_values[name], self.host_rows)

    def _compute_halo_masses(self) -> Floats:
        if "log_mhalo" not in self.member_values:
            return self._get_host_values("log_mhalo")
        column = self.member_columns["halo_mass"]
        values = self.member_values["log_mhalo"].to_numpy()
        return self._compute_common_values(column, values, "halo masses", _HALO_MASS_TOLERANCE_DEX)

    def _compute_common_values(
        self, column: pd.Series, values: Floats, description: str, tolerance: float
    ) -> Floats:
        """Return the one of `values` that each group's members share to within `tolerance`.

        Members may leave it blank. If parents are given, the central's value is used.
        """
        group_count, halo_rows = len(self.group_ids), self._selected_halo_rows
        if self.is_root is not None:
            root_halo_rows = np.where(self.is_root, self.halo_rows, -1)
            return groups.reduce_by_group(np.fmax, values, root_halo_rows, group_count)
        low, high = groups.compute_group_ranges(values, halo_rows, group_count)
        inconsistent_groups = np.flatnonzero(high - low > tolerance)
        if len(inconsistent_groups):
            index = inconsistent_groups[0]
            raise InputError(
                t"{describe_column(column)} gives group {self.group_ids.iloc[index]} two "
                t"{description} ({low[index]:g} and {high[index]:g}); {len(inconsistent_groups)} "
                t"of {group_count} groups are inconsistent. Name a column that describes the host, "
                t"not each galaxy, or set {name_column('group')} to IDs that are unique to a group."
            )
        if halo_rows is self.halo_rows:
            return high
        # The only row with a group's value may have been cut.
        uncut_low, uncut_high = groups.compute_group_ranges(values, self.halo_rows, group_count)
        return np.where(np.isnan(high) & (uncut_low == uncut_high), uncut_high, high)

    def _compute_mass_limits(self) -> Floats:
        """Return each group's shallowest limit, above which all its members are complete."""
        group_count = len(self.group_ids)
        if "mass_limit" in self.host_values:
            return self._get_host_values("mass_limit")
        if "mass_limit" not in self.member_values:
            return np.full(group_count, self.declared_limit)
        limits = self.member_values["mass_limit"].to_numpy()
        return groups.reduce_by_group(np.fmax, limits, self._selected_halo_rows, group_count)

    def _compute_redshifts(self) -> Floats:
        if self.settings.redshift is not None:
            return np.full(len(self.group_ids), self.settings.redshift)
        if REDSHIFT in self.host_values or REDSHIFT not in self.member_values:
            return self._get_host_values(REDSHIFT)
        redshift, halo_rows = self.member_values[REDSHIFT].to_numpy(), self._selected_halo_rows
        low, high = groups.compute_group_ranges(redshift, halo_rows, len(self.group_ids))
        if not np.any(low < high):
            return high
        validation.validate_group_redshifts(redshift, low, high, halo_rows, self.group_ids)
        medians = pd.Series(redshift).groupby(halo_rows).median()
        return np.asarray(medians.reindex(range(len(self.group_ids))))

    def _find_centrals(self) -> Bools | None:
        """Return a mask of the marked centrals, or None if the table marks none."""
        settings, members = self.settings, self.members
        if settings.columns.central:
            is_central = groups.find_flagged_centrals(members, settings)
        elif settings.columns.central_id and self.hosts:
            host_rows = take_rows(self.host_rows, self.halo_rows, -1)
            is_central = groups.find_centrals_by_id(members, self.hosts, host_rows, settings)
        else:
            return self.is_root
        central_halo_rows = self._selected_halo_rows[is_central]
        validation.validate_central_counts(central_halo_rows, self.group_ids, members, settings)
        return is_central

    def _read_galaxy_columns(self) -> dict[str, Floats]:
        """Return the galaxies' extra columns, from either file, and their converted positions."""
        required, sentinels = self.required, self.settings.sentinels
        extra_columns = {}
        if required.all_columns:
            # An unconverted column must not be mistaken for a converted position.
            reserved_names = set(_SKY_COLUMNS) - set(self.member_values)
            for name, values in self.members.parse_numeric_columns(sentinels).items():
                if self.is_box or normalize_name(name) not in reserved_names:
                    extra_columns[name] = values
        key = "survey.completeness" if required.sky else "features"
        for name in required.columns:
            if name in (RADIUS, VELOCITY) and not self.members.has_column(name):
                continue
            table = find_table(self.tables[::-1], name, key)
            values = parse_measurements(table.get_column(name, key), sentinels)
            if table is self.hosts:
                values = take_rows(take_rows(values, self.host_rows), self.halo_rows)
            extra_columns[name] = values
        if selection.requires_positions(required):
            positions = self.member_values.filter([RADIUS, VELOCITY, REDSHIFT, RA, DEC])
            extra_columns |= {str(name): values.to_numpy() for name, values in positions.items()}
        return extra_columns

    def _read_halo_columns(self) -> dict[str, Floats]:
        """Return the groups' extra columns, from either file."""

        def read_column(column: pd.Series, is_host_column: bool) -> Floats:
            values = parse_measurements(column, self.settings.sentinels)
            if is_host_column:
                return take_rows(values, self.host_rows)
            return self._compute_common_values(column, values, "values", 0)

        extra_columns = {}
        if self.required.all_columns and self.has_groups:
            for table in self.tables[::-1]:
                for column in table.iter_columns():
                    with suppress(InputError):  # it is text, or varies within a group
                        extra_columns[str(column.name)] = read_column(column, table is self.hosts)
        for name in self.required.halo_columns:
            table = find_table(self.tables, name, "target")
            extra_columns[name] = read_column(table.get_column(name, "target"), table is self.hosts)
        return extra_columns

    def _append_centrals(self, catalog: Catalog) -> Catalog:
        """Return `catalog` with one more galaxy per group: the central in the hosts file."""
        group_count, log_mstar = len(self.group_ids), self._get_host_values("central_mass")
        validation.validate_centrals_are_unlisted(
            self.host_columns["central_mass"], log_mstar, self.log_mstar, self._selected_halo_rows
        )
        positions = {name: self._get_host_values(name) for name in _SKY_COLUMNS}
        positions |= {RADIUS: np.zeros(group_count), VELOCITY: np.zeros(group_count)}
        satellites = catalog.galaxies.assign(is_central=False)
        central_galaxies = build_frame(
            {"halo_row": np.arange(group_count), "log_mstar": log_mstar}, positions
        ).assign(is_central=True)
        galaxies = pd.concat([satellites, central_galaxies], ignore_index=True)
        central_mask = self.halo_cuts.mask & (self.host_rows >= 0)
        self.galaxy_cuts.mask = np.append(self.galaxy_cuts.mask, central_mask)
        return replace(catalog, galaxies=galaxies[satellites.columns])

    def _cut_unusable_rows(self, catalog: Catalog) -> None:
        """Cut the groups below `min_log_mhalo`, and the galaxies with no mass or magnitude."""
        settings, galaxy_cuts = self.settings, self.galaxy_cuts
        halo_rows = catalog.galaxies["halo_row"].to_numpy()
        log_mstar = catalog.galaxies["log_mstar"].to_numpy()
        log_mhalo = catalog.halos["log_mhalo"].to_numpy()
        if settings.min_log_mhalo is not None and not self.is_box:
            reason = f"log halo mass below {settings.min_log_mhalo:g}"
            self.halo_cuts.apply_cut(~(log_mhalo < settings.min_log_mhalo), reason)
            self._cut_members_of_removed_groups(halo_rows)
        if (rank_key := settings.columns.rank_key) in self.member_columns:
            reason = f"no {rank_key.replace('_', ' ')} (blank, zero or a sentinel)"
            galaxy_cuts.apply_cut(np.isfinite(log_mstar), reason)
        selection.validate_rows_remain(galaxy_cuts, self.members)
        if not catalog.origin.magnitudes:
            validation.validate_stellar_fractions(log_mstar, halo_rows, galaxy_cuts.mask, log_mhalo)

    def _renumber_groups(self, halo_rows: Ints) -> Ints:
        """Return `halo_rows` as indices into the groups that are not cut; -1 for the others."""
        halo_mask = self.halo_cuts.mask
        return take_rows(np.where(halo_mask, np.cumsum(halo_mask) - 1, -1), halo_rows, -1)

    def _select_rows(self, catalog: Catalog) -> Catalog:
        """Return `catalog` without the galaxies and groups that are cut."""
        galaxies = catalog.galaxies[self.galaxy_cuts.mask].reset_index(drop=True)
        if not self.halo_cuts.mask.all():
            galaxies["halo_row"] = self._renumber_groups(galaxies["halo_row"].to_numpy())
        halos = catalog.halos[self.halo_cuts.mask].reset_index(drop=True)
        return replace(catalog, galaxies=galaxies, halos=halos)

    def _build_survey(self, catalog: Catalog) -> Catalog:
        """Return a Catalog of kind `survey` with every row of the members file."""
        values, galaxy_cuts, halo_rows = self.member_values, self.galaxy_cuts, self.halo_rows
        ra, dec, redshift = (values[name].to_numpy() for name in _SKY_COLUMNS)
        galaxy_cuts.apply_cut(np.isfinite(ra + dec), "no position")
        galaxy_cuts.apply_cut(redshift > 0, "no redshift above zero")
        selection.validate_rows_remain(galaxy_cuts, self.members)
        # A galaxy in no group can have a limit and a halo mass in its own row.
        if "mass_limit" in values:
            mass_limit = values["mass_limit"].to_numpy()
        elif "mass_limit" in self.host_values:
            mass_limit = take_rows(catalog.halos["mass_limit"], halo_rows)
        else:
            mass_limit = np.full(len(values), self.declared_limit)
        log_mhalo = take_rows(catalog.halos["log_mhalo"], halo_rows)
        log_mhalo = np.where(np.isnan(log_mhalo), values.get("log_mhalo", np.nan), log_mhalo)
        if self.settings.columns.rank_key not in self.member_columns:
            galaxy_cuts.apply_cut(np.isfinite(log_mhalo), "no halo mass")
        is_central = catalog.galaxies.get("is_central")
        galaxies = {
            "ra": ra,
            "dec": dec,
            "redshift": redshift,
            "log_mstar": self.log_mstar,
            "is_selected": galaxy_cuts.mask,
            "mass_limit": mass_limit,
            "log_mhalo": log_mhalo,
            "halo_row": self._renumber_groups(halo_rows) if self.has_groups else None,
            "is_central": None if is_central is None else is_central.to_numpy(),
            "galaxy_id": None if self.id_column is None else parse_ids(self.id_column),
        }
        return Catalog(
            kind="survey",
            origin=catalog.origin,
            galaxies=build_frame(galaxies, get_extra_columns(catalog.galaxies)),
            area_deg2=self.settings.area_deg2,
        )
