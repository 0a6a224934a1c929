"""Opens a Subfind file, and parses its header: cosmology, units and row counts."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py

from halo_rf.errors import InputError, Setting

GROUP, SUBHALO = "Group", "Subhalo"  # the two tables, which are HDF5 groups
HDF5_ERRORS = (OSError, KeyError, RuntimeError, TypeError, ValueError)  # for a corrupt file

_EXPECTED_UNITS = {
    "UnitLength_in_cm": 3.085678e21,
    "UnitMass_in_g": 1.989e43,
    "UnitVelocity_in_cm_per_s": 1e5,
}
_COSMOLOGY_ATTRIBUTES = ("BoxSize", "HubbleParam", "Omega0", "Redshift")
_FORMAT_HINT = (
    t"Only the format of IllustrisTNG, Illustris and CAMELS is supported; export any other "
    t"catalogue as a table, for {Setting('dataset', 'table')}."
)


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open `path` to read. An HDF5 error within the block becomes an InputError that names it."""
    try:
        # Locks fail on many read-only and network file systems. The default driver cannot open
        # a file that this process, such as a notebook, has open with other locking flags.
        with h5py.File(path, "r", driver="stdio", locking=False) as file:
            yield file
    except InputError:
        raise
    except HDF5_ERRORS as error:
        if path.exists() and not os.access(path, os.R_OK):
            raise InputError(f"{path} cannot be read: permission denied.") from None
        raise InputError(
            f"{path} is truncated, corrupt or not HDF5 ({error}). Download or copy it again."
        ) from None


@dataclass(frozen=True)
class Header:
    """The attributes that all the chunks of a catalogue share."""

    box_size: float  # comoving kpc/h
    h: float
    omega_m: float
    omega_lambda: float
    redshift: float
    chunk_count: int
    row_counts: dict[str, int]  # by table, over all chunks
    count_names: dict[str, str]  # by table: `groups` in Ngroups_Total

    @property
    def hubble_kms_kpc(self) -> float:
        """H(z), from the Friedmann equation."""
        one_plus_z, omega_k = 1 + self.redshift, 1 - self.omega_m - self.omega_lambda
        e_squared = self.omega_m * one_plus_z**3 + omega_k * one_plus_z**2 + self.omega_lambda
        return 0.1 * self.h * math.sqrt(e_squared)

    @property
    def mass_unit_msun(self) -> float:
        """The stored unit of mass, 1e10 Msun/h, in Msun."""
        return 1e10 / self.h

    @property
    def length_unit_kpc(self) -> float:
        """The stored unit of length, a comoving kpc/h, in physical kpc."""
        return 1 / (1 + self.redshift) / self.h


def read_header(path: Path) -> Header:
    """Return the header of the chunk at `path`. Raise InputError for an unsupported format."""
    with open_hdf5(path) as file:
        _validate_format(path, file)
        attributes = file["Header"].attrs
        subhalo_name = "subhalos" if "Nsubhalos_Total" in attributes else "subgroups"
        count_names = {GROUP: "groups", SUBHALO: subhalo_name}
        header = Header(
            box_size=float(attributes["BoxSize"]),
            h=float(attributes["HubbleParam"]),
            omega_m=float(attributes["Omega0"]),
            omega_lambda=float(attributes.get("OmegaLambda", 1 - attributes["Omega0"])),
            redshift=float(attributes["Redshift"]),
            chunk_count=int(attributes["NumFiles"]),
            row_counts={
                table: int(attributes[f"N{name}_Total"]) for table, name in count_names.items()
            },
            count_names=count_names,
        )
    values = (header.box_size, header.h, header.omega_m, 1 + header.redshift, header.chunk_count)
    if not all(0 < value < math.inf for value in values):
        raise InputError(
            f"{path} has an invalid header: BoxSize={header.box_size:g}, HubbleParam={header.h:g}, "
            f"Omega0={header.omega_m:g}, NumFiles={header.chunk_count} and "
            f"1+Redshift={1 + header.redshift:g} must be positive and finite. Copy it again."
        )
    return header


def _validate_format(path: Path, file: h5py.File) -> None:
    """Raise InputError for other formats. Gadget-4 has the same file names, but other units."""
    if "Header" not in file or "Ngroups_Total" not in file["Header"].attrs:
        raise InputError(
            t"{path} is not a Subfind group catalogue: it has no Header with Ngroups_Total. "
            t"{_FORMAT_HINT}"
        )
    attributes = file["Header"].attrs
    parameters = {**(file["Parameters"].attrs if "Parameters" in file else {}), **attributes}
    mismatches = [
        f"{unit} is {float(parameters[unit]):g}, not {expected:g}"
        for unit, expected in _EXPECTED_UNITS.items()
        if unit in parameters and not math.isclose(parameters[unit], expected, rel_tol=1e-3)
    ]
    if missing_names := [name for name in _COSMOLOGY_ATTRIBUTES if name not in attributes]:
        mismatches.append(f"its header has no {' or '.join(missing_names)}")
    if not mismatches:
        return
    is_gadget4 = "Nsubhalos_Total" in attributes and "HubbleParam" not in attributes
    description = "a Gadget-4 catalogue" if is_gadget4 else "a catalogue"
    if attributes.get("NumFiles", 1) > 1:
        description = f"one of {attributes['NumFiles']} chunks of {description}"
    raise InputError(
        t"{path} is {description} with other fields or units: {'; '.join(mismatches)}. "
        t"{_FORMAT_HINT}"
    )
