"""Converts Subfind fields to a Catalog of resolved galaxies and their halos, in physical units."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from halo_rf.catalogs.catalog import (
    POSITION_COLUMNS,
    VELOCITY_COLUMNS,
    BoxInfo,
    Catalog,
    Columns,
    Cut,
    CutFlow,
    Origin,
    build_frame,
    split_vectors,
    wrap_positions,
)
from halo_rf.catalogs.subfind import fields
from halo_rf.catalogs.subfind.chunks import Chunks, FieldArrays
from halo_rf.catalogs.subfind.datasets import SubfindDataset
from halo_rf.catalogs.subfind.fields import FieldSelection, Formula
from halo_rf.catalogs.subfind.header import GROUP, SUBHALO
from halo_rf.catalogs.subfind.simulations import (
    compute_completeness_limit,
    estimate_particle_mass,
    is_excerpt,
    is_stellar_photometry,
    validate_simulation,
)
from halo_rf.constants import LIGHT_KMS
from halo_rf.errors import InputError, Setting
from halo_rf.types import Floats, Ints, Progress

_MAX_MASS = 1e10  # in 1e10 Msun/h: far above any halo, and below any sentinel value
_MAX_MAGNITUDE = 90  # starless subhalos have a larger sentinel value
_UNSIGNED_NO_SUBHALO = 2**32 - 1  # -1, where GroupFirstSub is stored unsigned
_SAMPLE_SIZE = 100_000  # subhalos, for the checks of particle mass and photometry
_NO_BAND = Setting("dataset.band", None)


class BoxExtractor:
    """Builds the Catalog of one box. It applies neither `min_log_mhalo` nor `mstar_factor`."""

    def __init__(
        self, chunks: Chunks, selection: FieldSelection, dataset: SubfindDataset, box_name: str
    ) -> None:
        self.chunks, self.selection = chunks, selection
        self.header, self.location = chunks.header, chunks.location
        self.box_name, self.band = box_name, dataset.band
        self.box, self.box_key = dataset.boxes[box_name], dataset.get_box_key(box_name)
        self.size_kpc = self.header.box_size * self.header.length_unit_kpc
        self.arrays: FieldArrays = {}  # in the stored units
        self.cuts: list[Cut] = []

    def extract_catalog(self, progress: Progress) -> Catalog:
        """Return the resolved galaxies, and the halos whose central is one of them."""
        task, header = f"Reading {self.box_name}", self.header
        progress(task, 0, 2)
        self.arrays = self.chunks.load_table(SUBHALO)
        subhalo_ids, log_mstar, completeness_limit = self._select_galaxies()
        galaxies = self._build_galaxies(subhalo_ids, log_mstar)
        # The smallest subhalos are at the end of the table.
        particle_mass = estimate_particle_mass(
            self.arrays[self.selection.mass_by_type][-_SAMPLE_SIZE:, fields.DARK_MATTER]
        )
        validate_simulation(self.box, self.box_key, self.location, header.box_size, particle_mass)
        self._release_subhalo_fields()

        progress(task, 1, 2)
        self.arrays |= self.chunks.load_table(GROUP)
        first_subhalo_ids = self._get_first_subhalo_ids()
        halos = self._build_halos(first_subhalo_ids, subhalo_ids)
        if self.selection.include_hosts:
            galaxies["host_id"] = self._compute_host_ids(first_subhalo_ids, subhalo_ids)
        progress(task, 2, 2)

        halo_mass = self.arrays[self.selection.halo_mass]
        info = BoxInfo(
            name=self.box_name,
            size_mpc=header.box_size / header.h / 1000,  # comoving
            min_log_mstar=self.box.min_log_mstar,
            min_log_mhalo=0,
            mstar_factor=1,
            resolved_above=completeness_limit,
            simulation=self.box.simulation,
            partial=is_excerpt(self.box.simulation, header.redshift, halo_mass, particle_mass),
        )
        redshift = round(header.redshift, 6) + 0.0  # the sum converts -0.0 to 0.0
        origin = Origin(name=self.box_name, redshift=redshift, boxes=(info,))
        box = (galaxies, halos, self.size_kpc, header.hubble_kms_kpc)
        return Catalog.from_boxes(origin, [box], self.cuts)

    def _select_galaxies(self) -> tuple[Ints, Floats, float]:
        """Return the resolved galaxies' subhalo IDs and `log_mstar`, and its completeness limit."""
        min_log_mstar, mass_field = self.box.min_log_mstar, self.selection.mass_by_type
        mass = self.arrays[mass_field][:, fields.STARS].copy()  # contiguous, for repeated passes
        self._validate_range(mass_field, mass, 0, _MAX_MASS)  # before the cut removes any NaN
        cut_flow = CutFlow(self.box_name, "galaxies", len(mass), self.cuts)
        is_resolved = mass > np.float64(10**min_log_mstar / self.header.mass_unit_msun)
        mask = cut_flow.apply_cut(is_resolved, f"stellar mass below 10^{min_log_mstar:g} Msun")
        if not mask.any():
            raise self._build_no_galaxies_error(mass)
        is_cosmological: Any = True
        if self._has_optional_field(fields.FLAG):
            is_cosmological = self.arrays[fields.FLAG] != 0
            mask = cut_flow.apply_cut(is_cosmological, "not of cosmological origin (SubhaloFlag)")
        for entry in self.selection.magnitude_entries:
            self._validate_magnitudes(entry, mass)
        if not self.band:
            subhalo_ids = np.flatnonzero(mask)
            return subhalo_ids, self._convert_to_log_msun(mass.take(subhalo_ids)), min_log_mstar

        log_luminosity = -0.4 * self._get_entry(fields.MAGNITUDE_ENTRIES[self.band], slice(None))
        has_magnitude = np.isfinite(log_luminosity)
        subhalo_ids = np.flatnonzero(cut_flow.apply_cut(has_magnitude, f"no {self.band} magnitude"))
        if not len(subhalo_ids):
            raise InputError(
                t"No galaxy in {self.location} has a {self.band} magnitude. Set {_NO_BAND}."
            )
        completeness_limit = compute_completeness_limit(
            log_luminosity[subhalo_ids],
            self._convert_to_log_msun(mass.take(subhalo_ids)),
            min_log_mstar,
            log_luminosity[has_magnitude & is_cosmological & ~is_resolved],
        )
        return subhalo_ids, log_luminosity[subhalo_ids], completeness_limit

    def _build_no_galaxies_error(self, mass: NDArray[Any]) -> InputError:
        if not mass.any():
            return InputError(
                t"{self.location} has no stars: all its {len(mass):,} subhalos have a stellar mass "
                t"of zero, as in a dark-matter-only run. Set {Setting(f'{self.box_key}.path')} "
                t"to a run with galaxies."
            )
        return InputError(
            t"No galaxy in {self.location} is above "
            t"{Setting(f'{self.box_key}.min_log_mstar', self.box.min_log_mstar)}. Set it below "
            t"{self._convert_to_log_msun(mass.max()):.2f}, the largest log stellar mass."
        )

    def _validate_magnitudes(self, entry: str, mass: NDArray[Any]) -> None:
        """Raise InputError if `entry` is not a magnitude. CAMELS-SIMBA stores arbitrary values."""
        subhalo_ids = np.flatnonzero(mass)
        subhalo_ids = subhalo_ids[:: len(subhalo_ids) // _SAMPLE_SIZE + 1]
        magnitude = self._get_entry(entry, subhalo_ids)
        is_finite = np.isfinite(magnitude)
        log_mstar = self._convert_to_log_msun(mass[subhalo_ids[is_finite]])
        is_simba = "SIMBA" in (str(self.box.simulation).upper(), *self.location.parts)
        if is_simba or not is_stellar_photometry(magnitude[is_finite], log_mstar):
            reason = "is from SIMBA" if is_simba else "is inconsistent with stellar mass"
            raise InputError(
                t"{fields.PHOTOMETRY} in {self.location} {reason}, so it contains no magnitudes. "
                t"Set {_NO_BAND}, and use no magnitude or colour as a feature."
            )

    def _build_galaxies(self, subhalo_ids: Ints, log_mstar: Floats) -> pd.DataFrame:
        columns = {"log_mstar": log_mstar}
        columns |= self._compute_positions(fields.SUBHALO_POSITION, subhalo_ids)
        if self._has_optional_field(fields.SUBHALO_VELOCITY):  # peculiar km/s at any redshift
            velocity = self._take_rows(fields.SUBHALO_VELOCITY, subhalo_ids, -LIGHT_KMS, LIGHT_KMS)
            columns |= split_vectors(velocity.astype(float, order="F"), VELOCITY_COLUMNS)
        formulas = self.selection.galaxy_formulas
        return build_frame(columns, self._compute_columns(formulas, {SUBHALO: subhalo_ids}))

    def _release_subhalo_fields(self) -> None:
        """Free the memory of the subhalo fields that no halo column uses."""
        self.arrays = {
            field: self.arrays[field]
            for formula in self.selection.halo_formulas.values()
            for field, _ in map(fields.parse_entry, formula.entries)
            if field in self.arrays
        }

    def _get_first_subhalo_ids(self) -> NDArray[Any]:
        """Return every group's central subhalo ID, or -1 if it has no subhalo."""
        subhalo_ids = self.arrays[fields.FIRST_SUBHALO]
        if subhalo_ids.dtype != np.int32:
            is_sentinel = subhalo_ids == _UNSIGNED_NO_SUBHALO
            subhalo_ids = np.where(is_sentinel, -1, subhalo_ids.astype(np.int64))
        max_id = self.header.row_counts[SUBHALO] - 1
        self._validate_range(fields.FIRST_SUBHALO, subhalo_ids, -1, max_id)
        return subhalo_ids

    def _build_halos(self, first_subhalo_ids: NDArray[Any], subhalo_ids: Ints) -> pd.DataFrame:
        """Return the halos that have a mass, and whose central is among `subhalo_ids`."""
        mass = self.arrays[self.selection.halo_mass]
        self._validate_range(self.selection.halo_mass, mass, 0, _MAX_MASS)
        # One extra element, so that the index -1 of a group with no subhalo selects False.
        is_galaxy = np.zeros(self.header.row_counts[SUBHALO] + 1, bool)
        is_galaxy[subhalo_ids] = True
        cut_flow = CutFlow(self.box_name, "halos", len(mass), self.cuts)
        if fields.ZOOM_TARGET in self.arrays:
            is_target = self.arrays[fields.ZOOM_TARGET] == 1
            cut_flow.apply_cut(is_target, "not the target of a zoom, so possibly contaminated")
        cut_flow.apply_cut(mass > 0, f"no mass in {self.selection.halo_mass}")
        cut_flow.apply_cut(first_subhalo_ids >= 0, "no subhalo")
        mask = cut_flow.apply_cut(is_galaxy[first_subhalo_ids], "central unresolved or flagged")
        halo_ids = np.flatnonzero(mask)
        central_ids = first_subhalo_ids.take(halo_ids)
        if self.header.chunk_count > 1:  # two swapped chunks would pass every other check
            self._validate_order(central_ids)
        radius = self._take_rows(self.selection.halo_radius, halo_ids, 0, self.header.box_size)
        columns = {
            "id": halo_ids,
            "log_mhalo": self._convert_to_log_msun(mass.take(halo_ids)),
            "radius_kpc": np.multiply(radius, self.header.length_unit_kpc, dtype=float),
            **self._compute_positions(fields.GROUP_POSITION, halo_ids),
            "central_row": np.searchsorted(subhalo_ids, central_ids),
        }
        row_indices = {GROUP: halo_ids, SUBHALO: central_ids}
        return build_frame(
            columns, self._compute_columns(self.selection.halo_formulas, row_indices)
        )

    def _compute_host_ids(self, first_subhalo_ids: NDArray[Any], subhalo_ids: Ints) -> Ints:
        """Return the FoF group of every subhalo ID, or -1. Subhalos are stored in group order."""
        group_ids = np.flatnonzero(first_subhalo_ids >= 0)
        if not len(group_ids):
            return np.full(len(subhalo_ids), -1)
        start_ids = first_subhalo_ids.take(group_ids)
        self._validate_order(start_ids)
        indices = np.searchsorted(start_ids, subhalo_ids.astype(start_ids.dtype), side="right") - 1
        host_ids = group_ids.take(indices)
        is_member = indices >= 0
        if fields.SUBHALO_COUNT in self.arrays:  # an excerpt may have subhalos of omitted groups
            subhalo_counts = self.arrays[fields.SUBHALO_COUNT].take(host_ids)
            is_member &= subhalo_ids - start_ids.take(indices) < subhalo_counts
        return np.where(is_member, host_ids, -1)

    def _validate_order(self, first_subhalo_ids: NDArray[Any]) -> None:
        if (first_subhalo_ids[1:] <= first_subhalo_ids[:-1]).any():
            raise InputError(
                f"The catalogue in {self.location} is out of order: {fields.FIRST_SUBHALO} must "
                "increase with the group ID. Download or copy it again, with the original chunk "
                "numbers."
            )

    def _compute_columns(
        self, formulas: dict[str, Formula], row_indices: dict[str, Ints]
    ) -> Columns:
        """Return the values of `formulas` for the objects at `row_indices`, which are by table."""
        columns = {}
        for name, formula in formulas.items():
            arguments = [
                self._get_entry(entry, row_indices[fields.get_table(entry)])
                for entry in formula.entries
            ]
            with np.errstate(all="ignore"):  # such as the logarithm of a zero gas mass
                values = formula.compute(self.header, *arguments)
            columns[name] = np.where(np.isfinite(values), values, np.nan)
        return columns

    def _compute_positions(self, field: str, row_indices: Ints) -> dict[str, Floats]:
        """Return POSITION_COLUMNS within [0, size). Stored values can be slightly outside."""
        box_size = self.header.box_size
        stored_positions = self._take_rows(field, row_indices, -box_size, 2 * box_size)
        positions = np.multiply(stored_positions, self.header.length_unit_kpc, dtype=float)
        return split_vectors(wrap_positions(positions, self.size_kpc), POSITION_COLUMNS)

    def _convert_to_log_msun(self, mass: NDArray[Any]) -> Floats:
        log_mass: Floats = np.log10(np.multiply(mass, self.header.mass_unit_msun, dtype=float))
        return log_mass

    def _has_optional_field(self, field: str) -> bool:
        return field in self.selection.optional and field in self.arrays

    def _get_entry(self, entry: str, row_indices: Ints | slice) -> Floats:
        """Return `entry` at `row_indices`, in the stored units. A missing magnitude is NaN."""
        field, index = fields.parse_entry(entry)
        array = self.arrays[field]
        if array.ndim == 1 and index is not None:
            raise InputError(f"{field} has one value per object. Use {field}, with no [{index}].")
        if array.ndim > 1 and index not in range(width := array.shape[1]):
            raise InputError(
                f"{field} has {width} values per object. Choose one, from {field}[0] to "
                f"{field}[{width - 1}]."
            )
        values = (array if index is None else array[:, index])[row_indices].astype(float)
        if field == fields.PHOTOMETRY:
            values[abs(values) >= _MAX_MAGNITUDE] = np.nan
        return values

    def _take_rows(self, field: str, row_indices: Ints, low: float, high: float) -> NDArray[Any]:
        """Return `field` at `row_indices`, after validating that it is within [low, high]."""
        values = self.arrays[field].take(row_indices, axis=0)
        self._validate_range(field, values, low, high)
        return values

    def _validate_range(self, field: str, values: NDArray[Any], low: float, high: float) -> None:
        # A NaN fails both comparisons.
        if values.size and not (values.min() >= low and values.max() <= high):
            invalid_values = values[~((values >= low) & (values <= high))]
            raise InputError(
                f"{field} in {self.location} contains {invalid_values[0]}, outside the valid range "
                f"{low:.10g} to {high:.10g} (invalid values: {len(invalid_values):,}). The "
                "catalogue is corrupt or in other units; download or copy it again."
            )
