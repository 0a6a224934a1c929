"""Redshift-space geometry: cylinders in a box, and members' offsets from their group's centre."""

import numpy as np

from halo_rf.catalogs.catalog import (
    DEC,
    POSITION_COLUMNS,
    RA,
    RADIUS,
    REDSHIFT,
    VELOCITY,
    VELOCITY_COLUMNS,
    Catalog,
    Columns,
)
from halo_rf.catalogs.members import Members
from halo_rf.constants import LIGHT_KMS
from halo_rf.spatial import find_in_cylinders
from halo_rf.types import Floats, Ints


def has_velocities(box: Catalog) -> bool:
    """Return whether the galaxies of `box` have peculiar velocities."""
    return VELOCITY_COLUMNS[0] in box.galaxies


def compute_redshift_space_positions(box: Catalog, galaxy_rows: Ints, axis: int) -> Floats:
    """Return the (n, 3) positions in kpc of `galaxy_rows`, with the line of sight `axis` last.

    Peculiar velocities, if `box` has them, displace the galaxies, which wrap around the box.
    """
    galaxies = box.galaxies
    positions = np.empty((len(galaxy_rows), 3))
    for column in range(3):
        name = POSITION_COLUMNS[(axis + 1 + column) % 3]
        positions[:, column] = galaxies[name].to_numpy()[galaxy_rows]
    if has_velocities(box):
        velocity = galaxies[VELOCITY_COLUMNS[axis]].to_numpy()[galaxy_rows]
        positions[:, 2] += velocity / box.extent.hubble_kms_kpc
        positions[:, 2] %= box.extent.size_kpc
    return positions


def find_cylinder_members(
    box: Catalog,
    centre_rows: Ints,
    galaxy_rows: Ints,
    radius_kpc: float,
    half_length_kpc: float,
    axis: int,
) -> tuple[Ints, Ints]:
    """Return (index into `centre_rows`, galaxy row) for `galaxy_rows` in a centre's cylinder."""
    centre_index, galaxy_index = find_in_cylinders(
        compute_redshift_space_positions(box, galaxy_rows, axis),
        compute_redshift_space_positions(box, centre_rows, axis),
        radius_kpc,
        half_length_kpc,
        box.extent.size_kpc,
    )
    return centre_index, galaxy_rows[galaxy_index]


def compute_box_offsets(box: Catalog, members: Members, galaxy_rows: Ints, axis: int) -> Columns:
    """Return the members' projected radii and, if available, velocities relative to rank 1.

    `galaxy_rows` contains the row in `box` of each of the `members`.
    """
    size_kpc = box.extent.size_kpc
    offsets = compute_redshift_space_positions(box, galaxy_rows, axis)
    offsets -= offsets[members.offsets[members.group]]
    offsets -= size_kpc * np.rint(offsets / size_kpc)
    columns = {RADIUS: np.hypot(offsets[:, 0], offsets[:, 1])}
    if has_velocities(box):
        columns[VELOCITY] = offsets[:, 2] * box.extent.hubble_kms_kpc
    return columns


def compute_sky_offsets(members: Members, group_redshift: Floats) -> Columns:
    """Return the projected radii and velocities that the members' sky coordinates determine.

    Radii are relative to rank 1. Velocities are relative to `group_redshift` or, where that is
    NaN, to the members' median redshift.
    """
    columns, offsets = members.columns, {}
    if REDSHIFT in columns:
        median_redshift = members.median(columns[REDSHIFT])
        group_redshift = np.where(np.isnan(group_redshift), median_redshift, group_redshift)
        redshift_offset = columns[REDSHIFT] - group_redshift[members.group]
        # If every member has its group's redshift, the table contains no velocities.
        if (np.abs(redshift_offset) > 0).any():
            offsets[VELOCITY] = LIGHT_KMS * redshift_offset / (1 + group_redshift[members.group])
    if RA in columns and DEC in columns and (group_redshift > 0).any():
        from astropy.coordinates import angular_separation
        from astropy.cosmology import Planck15

        ra, dec = np.radians(columns[RA]), np.radians(columns[DEC])
        central_rows = members.offsets[members.group]
        grid = np.linspace(0, np.nanmax(group_redshift), 500)
        grid_kpc = Planck15.angular_diameter_distance(grid).to_value("kpc")
        distance_kpc = np.interp(group_redshift, grid, grid_kpc)[members.group]
        angle = angular_separation(ra, dec, ra[central_rows], dec[central_rows])
        offsets[RADIUS] = angle * distance_kpc
    return offsets
