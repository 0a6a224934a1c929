"""Maps required data to Subfind fields, for both the reader and the download.

A *field* is an HDF5 dataset, such as `SubhaloMassType`. An *entry* has one value per object: it is
a scalar field, or one component of a vector field, such as `SubhaloMassType[0]`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations
from typing import get_args

import numpy as np

from halo_rf.catalogs.catalog import RequiredData
from halo_rf.catalogs.subfind.datasets import Band, SharedSettings
from halo_rf.catalogs.subfind.header import GROUP, SUBHALO, Header
from halo_rf.cosmology import compute_nfw_enclosed_mass
from halo_rf.errors import InputError
from halo_rf.types import Floats

FIRST_SUBHALO, SUBHALO_COUNT = "GroupFirstSub", "GroupNsubs"
GROUP_POSITION, ZOOM_TARGET = "GroupPos", "GroupPrimaryZoomTarget"
SUBHALO_POSITION, SUBHALO_VELOCITY = "SubhaloPos", "SubhaloVel"
FLAG, PHOTOMETRY = "SubhaloFlag", "SubhaloStellarPhotometrics"
DARK_MATTER, STARS = 1, 4  # particle types; gas is 0
BANDS: tuple[str, ...] = get_args(Band)
MAGNITUDE_ENTRIES = {band: f"{PHOTOMETRY}[{index}]" for index, band in enumerate(BANDS)}

_OVERDENSITIES = {"200m": "Mean200", "200c": "Crit200", "500c": "Crit500", "vir": "TopHat200"}
_APERTURE_FIELDS = {"total": "SubhaloMassType", "2rhalf": "SubhaloMassInRadType"}
_ROW_SHAPES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys([FIRST_SUBHALO, SUBHALO_COUNT, FLAG, ZOOM_TARGET], ()),
    **{f"Group_{symbol}_{name}": () for symbol in "MR" for name in _OVERDENSITIES.values()},
    **dict.fromkeys([GROUP_POSITION, SUBHALO_POSITION, SUBHALO_VELOCITY], (3,)),
    **dict.fromkeys(_APERTURE_FIELDS.values(), (6,)),
    PHOTOMETRY: (len(BANDS),),
}
_ENTRY_PATTERN = re.compile(r"(Group|Subhalo)\w+(\[\d{1,4}\])?", re.ASCII)
_GRAVITATIONAL_CONSTANT = 43009.1  # in the stored units: kpc (km/s)² / 1e10 Msun


@dataclass(frozen=True)
class Formula:
    """A column of galaxies or halos: `compute(header, *arrays)`, with one array per entry.

    For a halo, a Subhalo field has the central's value. A non-finite result is a missing value.
    """

    entries: tuple[str, ...]
    compute: Callable[..., Floats] = lambda header, values: values


def _define_log_mass(entry: str) -> Formula:
    return Formula((entry,), lambda header, mass: np.log10(mass * header.mass_unit_msun))


def _define_length(entry: str) -> Formula:
    return Formula((entry,), lambda header, length: length * header.length_unit_kpc)


def _compute_concentration(header: Header, vmax: Floats, mass: Floats, radius: Floats) -> Floats:
    """Return the NFW c200c for the ratio Vmax / V200c (Prada et al. 2012), or NaN if none fits."""
    # The h in the mass cancels the h in the radius, which is comoving.
    ratio = vmax / np.sqrt(_GRAVITATIONAL_CONSTANT * mass * (1 + header.redshift) / radius)
    c = np.geomspace(2.163, 1000, 2000)  # the circular velocity peaks at 2.163 scale radii
    nfw_ratio = np.sqrt(c / compute_nfw_enclosed_mass(c) * compute_nfw_enclosed_mass(c[0]) / c[0])
    return np.asarray(np.interp(ratio, nfw_ratio, c, left=np.nan, right=np.nan))


_GALAXY_FORMULAS = {
    "sfr": Formula(("SubhaloSFR",)),  # Msun/yr
    "log_sfr": Formula(("SubhaloSFR",), lambda header, sfr: np.log10(sfr)),
    "log_mgas": _define_log_mass("SubhaloMassType[0]"),
    "log_mbh": _define_log_mass("SubhaloBHMass"),
    "log_msub": _define_log_mass("SubhaloMass"),
    "half_mass_radius_kpc": _define_length(f"SubhaloHalfmassRadType[{STARS}]"),
    "vmax_kms": Formula(("SubhaloVmax",)),
}
_PHOTOMETRY_FORMULAS = {
    **{f"mag_{band}": Formula((entry,)) for band, entry in MAGNITUDE_ENTRIES.items()},
    **{
        f"{first_band}_{second_band}": Formula(
            (MAGNITUDE_ENTRIES[first_band], MAGNITUDE_ENTRIES[second_band]),
            lambda header, first, second: first - second,
        )
        for first_band, second_band in permutations(BANDS, 2)
    },
}
_HALO_FORMULAS = {
    "concentration": Formula(
        ("SubhaloVmax", "Group_M_Crit200", "Group_R_Crit200"), _compute_concentration
    ),
    "sfr": Formula(("GroupSFR",)),
    "log_mgas": _define_log_mass("GroupMassType[0]"),
    "log_mbh": _define_log_mass("GroupBHMass"),
    "log_mfof": _define_log_mass("GroupMass"),
    **{f"log_m{key}": _define_log_mass(f"Group_M_{name}") for key, name in _OVERDENSITIES.items()},
}


@dataclass(frozen=True)
class FieldSelection:
    """The fields from which one box is built."""

    halo_mass: str
    halo_radius: str
    mass_by_type: str  # within the configured aperture
    galaxy_formulas: dict[str, Formula]  # by column name
    halo_formulas: dict[str, Formula]
    magnitude_entries: tuple[str, ...]  # those that the band or a column uses
    include_hosts: bool  # whether to compute `host_id`, which requires only GroupFirstSub
    required: tuple[str, ...]  # in download order
    optional: tuple[str, ...]  # used if the catalogue has them

    @property
    def download_fields(self) -> tuple[str, ...]:
        """The fields to download, in order."""
        return tuple(dict.fromkeys(self.required + self.optional))

    @property
    def input_fields(self) -> tuple[str, ...]:
        """The fields to read. Those not downloaded matter only for zooms and excerpts."""
        extra_fields = (ZOOM_TARGET, SUBHALO_COUNT) if self.include_hosts else (ZOOM_TARGET,)
        return tuple(dict.fromkeys(self.download_fields + extra_fields))


def select_fields(
    dataset: SharedSettings, requirements: RequiredData, simulation: str | None
) -> FieldSelection:
    """Return the minimal fields for `dataset` and `requirements`, in the public `simulation`."""
    mass, radius = (f"Group_{symbol}_{_OVERDENSITIES[requirements.halo_mass]}" for symbol in "MR")
    mass_by_type = _APERTURE_FIELDS[dataset.stellar_aperture]
    galaxy_formulas = {name: _get_galaxy_formula(name) for name in requirements.columns}
    halo_formulas = {name: _get_halo_formula(name, radius) for name in requirements.halo_columns}
    required = [mass, radius, GROUP_POSITION, FIRST_SUBHALO, mass_by_type, SUBHALO_POSITION]
    if dataset.band:
        required.append(MAGNITUDE_ENTRIES[dataset.band])
    if simulation == "TNG-Cluster":
        required.append(ZOOM_TARGET)
    for formula in (*galaxy_formulas.values(), *halo_formulas.values()):
        required += formula.entries
    # Illustris and SIMBA have no SubhaloFlag. Code that uses velocities checks that they exist.
    optional_fields = {SUBHALO_VELOCITY: requirements.velocities, FLAG: not dataset.keep_flagged}
    return FieldSelection(
        halo_mass=mass,
        halo_radius=radius,
        mass_by_type=mass_by_type,
        galaxy_formulas=galaxy_formulas,
        halo_formulas=halo_formulas,
        magnitude_entries=tuple(entry for entry in MAGNITUDE_ENTRIES.values() if entry in required),
        include_hosts=requirements.fof_hosts,
        required=tuple(dict.fromkeys(parse_entry(entry)[0] for entry in required)),
        optional=tuple(field for field, is_requested in optional_fields.items() if is_requested),
    )


def _get_galaxy_formula(column_name: str) -> Formula:
    if formula := (_GALAXY_FORMULAS | _PHOTOMETRY_FORMULAS).get(column_name):
        return formula
    if _ENTRY_PATTERN.fullmatch(column_name) and get_table(column_name) == SUBHALO:
        return Formula((column_name,))
    raise InputError(
        f"A simulation's galaxies have no column {column_name!r}. Choose "
        f"{', '.join(_GALAXY_FORMULAS)}, a magnitude such as mag_r or a colour such as g_r (in "
        f"{', '.join(BANDS)}), or a Subfind field such as SubhaloSFR or SubhaloMassType[0]."
    )


def _get_halo_formula(column_name: str, radius_field: str) -> Formula:
    formulas = {"radius_kpc": _define_length(radius_field)} | _HALO_FORMULAS
    if column_name in formulas:
        return formulas[column_name]
    if _ENTRY_PATTERN.fullmatch(column_name):
        return Formula((column_name,))
    raise InputError(
        f"A simulation's halos have no column {column_name!r}. Choose {', '.join(formulas)}, or a "
        "Subfind field such as GroupNsubs or GroupMassType[0]."
    )


def parse_entry(entry: str) -> tuple[str, int | None]:
    """Return the field of `entry`, and its component index or None."""
    field, _, index = entry.removesuffix("]").partition("[")
    return field, int(index) if index else None


def validate_shape(file_name: str, field: str, shape: tuple[int, ...], row_count: int) -> None:
    """Raise InputError unless `shape` suits `row_count` objects. Unlisted fields have any width."""
    expected = (row_count, *_ROW_SHAPES.get(field, shape[1:2]))
    if shape != expected:
        raise InputError(
            f"{file_name} has {field} of shape {shape}, but its {row_count:,} objects require "
            f"{expected}. Download or copy it again."
        )


def get_table(field: str) -> str:
    """Return the table that contains `field`: GROUP or SUBHALO."""
    return SUBHALO if field.startswith(SUBHALO) else GROUP


def get_hdf5_path(field: str) -> str:
    """Return the path of `field` within a file."""
    return f"{get_table(field)}/{field}"
