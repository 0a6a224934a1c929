"""Neighbour searches: cylinders on the sky, and cylinders and spheres in a periodic box.

On the sky, separations are comoving Mpc. Velocities are rest-frame km/s divided by √(1 + z), which
makes the velocity dispersion at fixed M200m independent of redshift.
"""

from collections.abc import Callable
from functools import cache
from itertools import chain, product
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from halo_rf.constants import LIGHT_KMS
from halo_rf.threads import map_in_threads, split_rows
from halo_rf.types import Bools, Floats, Ints

Floats32 = NDArray[np.float32]

# Radii and half-lengths of the nested cylinders of `sum_in_cylinders`.
RADII_MPC = np.array([0.1, 0.25, 0.55, 1.1, 2.4])
HALF_LENGTHS_KMS = np.array([250.0, 400.0, 600.0, 1000.0, 1400.0])

_SHELL_KMS, _BAND_MPC = 1400.0, 2.4  # the cell size of a SkyIndex
_INITIAL_PAIR_CAPACITY = 2**19  # per task
# A box is searched as a tangent plane at this distance, in box sides. The plane's coordinates
# differ from angles by under 0.2%, which the margin on the search radius covers.
_PLANE_DISTANCE, _RADIUS_MARGIN = 20.0, 1.01
_GRID_SIZE = 256  # cells per side of the grid that prefilters a sphere search; a power of two


def convert_redshift_to_velocity(redshift: Floats | float) -> Floats:
    """Return the line-of-sight coordinate whose differences are velocities over √(1 + z)."""
    return np.asarray(2 * LIGHT_KMS * (1 - (1 + redshift) ** -0.5))


def convert_velocity_to_redshift(velocity: Floats) -> Floats:
    """Invert `convert_redshift_to_velocity`."""
    return (1 - velocity / (2 * LIGHT_KMS)) ** -2 - 1


class SkyIndex(NamedTuple):
    """Galaxies sorted by velocity shell, then by declination band, then by RA."""

    input_row: Ints  # (n,) each galaxy's row in the arguments of `build_sky_index`
    points: Floats  # (n, 5): the direction vector, velocity and distance
    ra: Floats  # (n,) radians, from -π to π
    shell_offsets: Ints  # (shells + 1,) the first band of each shell
    band_offsets: Ints  # (bands + 1,) the first galaxy of each band


class Pairs(NamedTuple):
    """Pairs of a candidate host and a galaxy in its cylinder, both as input rows."""

    host: Ints
    galaxy: Ints
    separation_mpc: Floats
    velocity: Floats  # the galaxy's minus the host's

    def take(self, indices: slice | Ints) -> Pairs:
        """Return the pairs at `indices`."""
        return Pairs._make(values[indices] for values in self)


def build_sky_index(direction: Floats, velocity: Floats, distance: Floats) -> SkyIndex:
    """Index galaxies with (n, 3) unit vectors `direction`, `velocity` >= 0 and `distance`."""
    shell = (velocity / _SHELL_KMS).astype(np.int64)
    max_distance = np.zeros(shell.max(initial=0) + 1)
    np.maximum.at(max_distance, shell, distance)
    band_counts = (np.pi * max_distance / _BAND_MPC).astype(np.int64) + 1
    shell_offsets = np.concatenate([[0], np.cumsum(band_counts)])
    dec_fraction = np.arcsin(np.clip(direction[:, 2], -1, 1)) / np.pi + 0.5
    band_in_shell = np.minimum(dec_fraction * band_counts[shell], band_counts[shell] - 1)
    band = shell_offsets[shell] + band_in_shell.astype(np.int64)
    ra = np.arctan2(direction[:, 1], direction[:, 0])
    order = np.argsort(band * 8.0 + ra)
    band_offsets = np.concatenate([[0], np.cumsum(np.bincount(band, minlength=shell_offsets[-1]))])
    points = np.column_stack([direction, velocity, distance]).take(order, axis=0)
    return SkyIndex(order, points, ra[order], shell_offsets, band_offsets)


def sum_in_cylinders(index: SkyIndex, mstar: Floats, weight: Floats) -> Floats32:
    """Return (n, cylinders, 4) statistics of each galaxy's neighbours in the nested cylinders.

    The last axis contains Σ weight, Σ weight × mstar, max(mstar) and Σ weight × Δvelocity².
    """
    kernel = _compile_kernel(_write_cylinder_sums)
    sums: Floats32 = np.empty((len(mstar), len(RADII_MPC), 4), dtype=np.float32)
    mstar, weight = mstar[index.input_row], weight[index.input_row]
    map_in_threads(
        lambda task: kernel(index, task.start, task.stop, mstar, weight, sums),
        split_rows(len(mstar)),
    )
    return sums


def find_pairs(index: SkyIndex, radius_mpc: Floats, half_length_kms: Floats) -> Pairs:
    """Pair each galaxy, as host, with the galaxies of later rows that lie in its cylinder.

    `radius_mpc` and `half_length_kms` have one value per galaxy. A radius of 0 gives no pairs.
    """
    kernel = _compile_kernel(_write_pairs)
    radius_mpc = radius_mpc[index.input_row].astype(np.float64)
    half_length_kms = half_length_kms[index.input_row].astype(np.float64)

    def run_task(task: slice, capacity: int = _INITIAL_PAIR_CAPACITY) -> Floats:
        output = np.empty((4, capacity))
        pair_count = kernel(index, task.start, task.stop, radius_mpc, half_length_kms, output)
        return output[:, :pair_count] if pair_count <= capacity else run_task(task, pair_count)

    outputs = map_in_threads(run_task, split_rows(len(radius_mpc)))
    host, galaxy, separation, velocity = np.hstack(outputs)
    return Pairs(host.astype(np.int64), galaxy.astype(np.int64), separation, velocity)


def join_hosts(pairs: Pairs, probability: Floats, galaxy_count: int, threshold: float) -> Ints:
    """Return the row of each galaxy's central, given each pair's membership `probability`.

    In row order, each galaxy joins the group with the largest summed probability. It remains a
    central unless its probabilities over all hosts sum to more than `threshold`.
    """
    order = np.argsort(pairs.galaxy * galaxy_count + pairs.host)
    offsets = np.concatenate([[0], np.cumsum(np.bincount(pairs.galaxy, minlength=galaxy_count))])
    central_index = np.arange(galaxy_count)
    _compile_kernel(_write_centrals)(
        offsets, pairs.host[order], probability[order].astype(np.float64), threshold, central_index
    )
    return central_index


def add_periodic_images(points: Floats, box_size: float, margin: Floats) -> tuple[Ints, Floats]:
    """Return the rows and positions of `points`, then of their images near the box.

    `points` has shape (n, 3) and lies in [0, box_size]. `margin` is the maximum distance of an
    image from the box along each axis.
    """
    shifts = box_size * np.array([0, -1, 1])
    axis_masks = [
        np.abs(points[:, axis] + shifts[:, None] - box_size / 2) <= box_size / 2 + margin[axis]
        for axis in range(3)
    ]
    image_rows = [np.flatnonzero(x & y & z) for x, y, z in product(*axis_masks)]
    image_shifts = np.repeat(list(product(shifts, repeat=3)), list(map(len, image_rows)), axis=0)
    row_indices = np.concatenate(image_rows)
    return row_indices, points.take(row_indices, axis=0) + image_shifts


def find_in_cylinders(
    points: Floats, centres: Floats, radius: float, half_length: float, box_size: float
) -> tuple[Ints, Ints]:
    """Return (centre row, point row) for every point in a cylinder along z in a periodic box.

    `points` and `centres` have shape (n, 3) and lie in [0, box_size]. Lengths are in kpc, and
    `radius` and `half_length` must be less than half of `box_size`.
    """
    radius, half_length = radius * (1 + 1e-9), half_length * (1 + 1e-9)  # includes the surface
    image_rows, images = add_periodic_images(
        points, box_size, np.array([radius, radius, half_length])
    )
    # The centres are the first rows, because `find_pairs` pairs a host with later rows only.
    x, y, z = np.concatenate([centres, images]).T
    row_count, distance = len(z), _PLANE_DISTANCE * box_size
    # Chords between points of a tangent plane equal their separations in the box.
    plane = np.column_stack([np.ones(row_count), *((c - box_size / 2) / distance for c in (x, y))])
    kms_per_kpc = 0.07  # roughly H0; it only sets the depth of a shell of the index
    index = build_sky_index(
        plane, (z + box_size) * kms_per_kpc, np.full(row_count, distance / 1000)
    )
    radius_mpc = np.where(np.arange(row_count) < len(centres), _RADIUS_MARGIN * radius / 1000, 0.0)
    pairs = find_pairs(index, radius_mpc, np.full(row_count, half_length * kms_per_kpc))
    host, point = pairs.host, pairs.galaxy
    is_inside = (x[point] - x[host]) ** 2 + (y[point] - y[host]) ** 2 <= radius**2
    is_inside &= point >= len(centres)
    return host[is_inside], image_rows[point[is_inside] - len(centres)]


def mark_cell_maxima(points: Floats, values: Floats, radius: float, half_length: float) -> Bools:
    """Return whether each of the (n, 3) non-negative `points` has the largest value in its cell.

    The cells are so small that their points all lie in each other's cylinders along z. Only a
    cell's maximum can therefore be the maximum of its cylinder.
    """
    cell_size = np.array([0.7 * radius, 0.7 * radius, 0.99 * half_length])
    x, y, z = (points / cell_size).astype(np.int64).T
    cell = (x * (y.max(initial=0) + 1) + y) * (z.max(initial=0) + 1) + z
    cell_maximum = pd.Series(values).groupby(cell, sort=False).transform("max")
    return np.asarray(values == cell_maximum.to_numpy())


def find_in_spheres(
    points: Floats, centres: Floats, radii: Floats, box_size: float
) -> tuple[Ints, Ints]:
    """Return (centre row, point row) for every point within a centre's radius, sorted by centre.

    `points` and `centres` have shape (n, 3) and lie in [0, box_size). `radii` has one per centre.
    """
    from scipy.spatial import KDTree

    candidate_rows = _prefilter_points(points, centres, radii, box_size)
    # Building the tree takes half of the time, and these options shorten it.
    tree = KDTree(
        points.take(candidate_rows, axis=0),
        leafsize=64,
        balanced_tree=False,
        compact_nodes=False,
        boxsize=box_size,
    )
    counts, tree_rows = np.zeros(len(centres), np.int64), []
    for block in split_rows(len(centres)):  # bounds the size of SciPy's result lists
        matches = tree.query_ball_point(centres[block], radii[block], return_sorted=False)
        counts[block] = np.fromiter(map(len, matches), np.int64, len(matches))
        tree_rows.append(np.fromiter(chain.from_iterable(matches), np.int64, counts[block].sum()))
    centre_rows = np.repeat(np.arange(len(centres)), counts)
    return centre_rows, candidate_rows.take(np.concatenate(tree_rows))


def _prefilter_points(points: Floats, centres: Floats, radii: Floats, box_size: float) -> Ints:
    """Return the rows of the points in grid cells that overlap a sphere's bounding cube."""
    scale = _GRID_SIZE / box_size
    cell_radii = radii[:, None] * scale + 1e-6  # with a margin for rounding
    corners = np.floor(centres * scale - cell_radii).astype(np.int64)
    widths = (np.floor(centres * scale + cell_radii).astype(np.int64) - corners).max(axis=1) + 1
    if (widths.astype(float) ** 3).sum() > _GRID_SIZE**3 / 2:  # the filter would be slower
        return np.arange(len(points))
    cell_mask = np.zeros((_GRID_SIZE,) * 3, bool)
    for width in np.unique(widths):
        x, y, z = (corners[widths == width].T[:, :, None] + np.arange(width)) % _GRID_SIZE
        cell_mask[x[:, :, None, None], y[:, None, :, None], z[:, None, None, :]] = True
    point_mask = np.empty(len(points), bool)
    for block in split_rows(len(points)):  # a block fits in the CPU cache
        x, y, z = ((points[block] * scale).astype(np.int32) & (_GRID_SIZE - 1)).T
        point_mask[block] = cell_mask.take((x * _GRID_SIZE + y) * _GRID_SIZE + z)
    return np.flatnonzero(point_mask)


@cache
def _compile_kernel[Kernel: Callable[..., object]](kernel: Kernel) -> Kernel:
    """Compile `kernel` on first use, so that a sphere search does not import Numba."""
    from numba.extending import register_jitable

    from halo_rf.compiled import compile_cached

    register_jitable(_bisect_left)
    register_jitable(_search_cylinder)
    return compile_cached(nogil=True)(kernel)


# The remaining functions are compiled by Numba. Their galaxy indices are rows of the SkyIndex.


def _bisect_left(values: Floats, low: int, high: int, value: float) -> int:
    while low < high:
        middle = (low + high) // 2
        if values[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


def _search_cylinder(
    index: SkyIndex,
    centre: int,
    radius: float,
    half_length: float,
    neighbours: Ints,
    separations: Floats,
) -> int:
    """Write the galaxies in a cylinder to `neighbours` and `separations`. Return their count."""
    points, ra = index.points, index.ra
    x, y, z = points[centre, 0], points[centre, 1], points[centre, 2]
    velocity, distance = points[centre, 3], points[centre, 4]
    chord = min(radius / distance, 2.0)
    angle, dec = 2 * np.arcsin(chord / 2), np.arcsin(min(max(z, -1.0), 1.0))
    contains_pole = abs(dec) + angle >= np.pi / 2
    ra_width = np.pi if contains_pole else np.arcsin(np.sin(angle) / np.cos(dec))
    ra_centre = 0.0 if contains_pole else ra[centre]
    west, east = ra_centre - ra_width, ra_centre + ra_width
    # An RA range that crosses ±π wraps around to the start of the band.
    if west < -np.pi:
        west, east = west + 2 * np.pi, east + 2 * np.pi

    neighbour_count = 0
    last_shell = min(int((velocity + half_length) / _SHELL_KMS), len(index.shell_offsets) - 2)
    for shell in range(max(int((velocity - half_length) / _SHELL_KMS), 0), last_shell + 1):
        first_band = index.shell_offsets[shell]
        band_count = index.shell_offsets[shell + 1] - first_band
        south = max(int(((dec - angle) / np.pi + 0.5) * band_count), 0)
        north = min(int(((dec + angle) / np.pi + 0.5) * band_count), band_count - 1)
        for band in range(first_band + south, first_band + north + 1):
            start, stop = index.band_offsets[band], index.band_offsets[band + 1]
            for wrap in range(2 if east > np.pi else 1):
                row = _bisect_left(ra, start, stop, west - wrap * 2 * np.pi)
                while row < stop and ra[row] <= east - wrap * 2 * np.pi:
                    dx, dy, dz = points[row, 0] - x, points[row, 1] - y, points[row, 2] - z
                    chord_squared = dx * dx + dy * dy + dz * dz
                    # An unconditional write with a conditional increment is faster than a branch.
                    neighbours[neighbour_count] = row
                    separations[neighbour_count] = np.sqrt(chord_squared) * distance
                    in_range = abs(points[row, 3] - velocity) < half_length
                    neighbour_count += in_range & (chord_squared < chord * chord) & (row != centre)
                    row += 1
    return neighbour_count


def _write_cylinder_sums(
    index: SkyIndex, start: int, stop: int, mstar: Floats, weight: Floats, sums: Floats32
) -> None:
    """Fill `sums` for the galaxies from `start` to `stop`."""
    neighbours, separations = np.empty(len(mstar) + 1, dtype=np.int64), np.empty(len(mstar) + 1)
    ring_sums = np.empty((len(RADII_MPC), 4))
    for centre in range(start, stop):
        ring_sums[:] = 0.0
        neighbour_count = _search_cylinder(
            index, centre, RADII_MPC[-1], HALF_LENGTHS_KMS[-1], neighbours, separations
        )
        for match in range(neighbour_count):
            row = neighbours[match]
            speed = abs(index.points[row, 3] - index.points[centre, 3])
            ring = 0
            for inner in range(len(RADII_MPC) - 1):
                ring += (separations[match] > RADII_MPC[inner]) | (speed > HALF_LENGTHS_KMS[inner])
            ring_sums[ring, 0] += weight[row]
            ring_sums[ring, 1] += weight[row] * mstar[row]
            ring_sums[ring, 2] = max(ring_sums[ring, 2], mstar[row])
            ring_sums[ring, 3] += weight[row] * speed * speed
        for statistic in range(4):
            total = 0.0
            for ring in range(len(RADII_MPC)):
                value = ring_sums[ring, statistic]
                total = max(total, value) if statistic == 2 else total + value
                sums[index.input_row[centre], ring, statistic] = total


def _write_pairs(
    index: SkyIndex, start: int, stop: int, radius: Floats, half_length: Floats, output: Floats
) -> int:
    """Write pairs to the (4, capacity) `output`. Return their count, which may exceed capacity."""
    neighbours, separations = np.empty(len(radius) + 1, dtype=np.int64), np.empty(len(radius) + 1)
    pair_count = 0
    for centre in range(start, stop):
        if radius[centre] == 0:
            continue
        neighbour_count = _search_cylinder(
            index, centre, radius[centre], half_length[centre], neighbours, separations
        )
        for match in range(neighbour_count):
            row = neighbours[match]
            if index.input_row[row] > index.input_row[centre]:
                if pair_count < output.shape[1]:
                    output[0, pair_count] = index.input_row[centre]
                    output[1, pair_count] = index.input_row[row]
                    output[2, pair_count] = separations[match]
                    output[3, pair_count] = index.points[row, 3] - index.points[centre, 3]
                pair_count += 1
    return pair_count


def _write_centrals(
    offsets: Ints, host: Ints, probability: Floats, threshold: float, central_index: Ints
) -> None:
    """Update `central_index` in place. Galaxy i has the pairs `offsets[i]:offsets[i + 1]`."""
    group_probability = np.zeros(len(central_index))
    for galaxy in range(len(central_index)):
        total_probability, best_group = 0.0, galaxy
        for pair in range(offsets[galaxy], offsets[galaxy + 1]):
            group = central_index[host[pair]]
            total_probability += probability[pair]
            group_probability[group] += probability[pair]
            if group_probability[group] > group_probability[best_group]:
                best_group = group
        for pair in range(offsets[galaxy], offsets[galaxy + 1]):
            group_probability[central_index[host[pair]]] = 0.0
        if total_probability > threshold:
            central_index[galaxy] = best_group
