import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from halo_rf import spatial


def compute_periodic_offsets(points, centres, box_size):
    offsets = abs(points - centres[:, None])
    return np.minimum(offsets, box_size - offsets)


def compute_periodic_distances(points, centres, box_size):
    return np.linalg.norm(compute_periodic_offsets(points, centres, box_size), axis=2)


def count_pairs(centre_rows, point_rows, shape):
    assert centre_rows.dtype == point_rows.dtype == np.int64
    counts = np.zeros(shape, int)
    np.add.at(counts, (centre_rows, point_rows), 1)
    return counts


def count_sphere_pairs(points, centres, radii, box_size):
    centre_rows, point_rows = spatial.find_in_spheres(points, centres, radii, box_size)
    assert (np.diff(centre_rows) >= 0).all()
    return count_pairs(centre_rows, point_rows, (len(centres), len(points)))


def count_cylinder_pairs(points, centres, *lengths):
    pair_rows = spatial.find_in_cylinders(points, centres, *lengths)
    return count_pairs(*pair_rows, (len(centres), len(points)))


@given(
    seed=st.integers(0, 2**32 - 1),
    point_count=st.integers(0, 300),
    centre_count=st.integers(0, 12),
    box_size=st.sampled_from([1.0, 7.3, 110_717.4]),
    max_radius=st.sampled_from([1e-4, 3e-3, 0.02, 0.1, 0.6, 2.0]),
    mean_position=st.sampled_from([0, 0.37]),
)
def test_find_in_spheres_matches_brute_force(
    seed, point_count, centre_count, box_size, max_radius, mean_position
):
    """`mean_position=0` clusters the points at a corner, so most spheres cross three faces."""
    rng = np.random.default_rng(seed)
    points, centres = (
        box_size * (mean_position + rng.normal(0, max_radius / 2, (count, 3))) % box_size
        for count in (point_count, centre_count)
    )
    radii = rng.uniform(0, max_radius * box_size, centre_count)
    expected = compute_periodic_distances(points, centres, box_size) <= radii[:, None]
    np.testing.assert_array_equal(count_sphere_pairs(points, centres, radii, box_size), expected)


@pytest.mark.parametrize("radius", [0, 1, 2, 5])
def test_find_in_spheres_includes_surface_on_cell_boundary(radius):
    points = np.stack(np.meshgrid(*[np.arange(-6.0, 7) % 256] * 3), axis=-1).reshape(-1, 3)
    centres = np.array([[0.0, 0, 0], [255, 1, 0]])
    expected = compute_periodic_distances(points, centres, 256) <= radius
    actual = count_sphere_pairs(points, centres, np.full(2, radius), 256)
    np.testing.assert_array_equal(actual, expected)


def test_find_in_spheres_includes_largest_valid_coordinate():
    for box_size in np.linspace(1, 1000, 50):
        points, radii = np.full((1, 3), np.nextafter(box_size, 0)), np.array([box_size / 1e6])
        assert count_sphere_pairs(points, np.zeros((1, 3)), radii, box_size).all()


def test_find_in_spheres_preserves_rows_across_blocks():
    points = np.random.default_rng(0).random((45_000, 3))
    radii = np.full(len(points), 1e-9)
    centre_rows, point_rows = spatial.find_in_spheres(points, points[::-1], radii, 1.0)
    np.testing.assert_array_equal(centre_rows, np.arange(len(points)))
    np.testing.assert_array_equal(point_rows, centre_rows[::-1])


def test_default_selection_does_not_import_numba():
    code = (
        "import sys, halo_rf; halo_rf.select_sample(halo_rf.load_catalog('mock', scale=0.01));"
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@given(
    seed=st.integers(0, 2**32 - 1),
    point_count=st.integers(0, 300),
    centre_count=st.integers(0, 12),
    box_size=st.sampled_from([6000.0, 302_600.0]),
    relative_radius=st.sampled_from([1e-5, 3e-3, 0.1, 0.49]),
    relative_half_length=st.sampled_from([1e-4, 0.05, 0.49]),
    mean_position=st.sampled_from([0, 0.37]),
)
def test_find_in_cylinders_matches_brute_force(
    seed, point_count, centre_count, box_size, relative_radius, relative_half_length, mean_position
):
    rng = np.random.default_rng(seed)
    radius, half_length = relative_radius * box_size, relative_half_length * box_size
    points, centres = (
        rng.normal(mean_position * box_size, [radius, radius, half_length], (count, 3)) % box_size
        for count in (point_count, centre_count)
    )
    x, y, z = np.moveaxis(compute_periodic_offsets(points, centres, box_size), 2, 0)
    actual = count_cylinder_pairs(points, centres, radius, half_length, box_size)
    np.testing.assert_array_equal(actual, (np.hypot(x, y) <= radius) & (z <= half_length))


def test_find_in_cylinders_includes_surface_and_centre():
    steps = 1000 * np.arange(-6.0, 7) % 256_000
    points = np.stack(np.meshgrid(steps, steps, steps), axis=-1).reshape(-1, 3)
    x, y, z = np.moveaxis(compute_periodic_offsets(points, points[::100], 256_000), 2, 0)
    actual = count_cylinder_pairs(points, points[::100], 5000, 2000, 256_000)
    np.testing.assert_array_equal(actual, (np.hypot(x, y) <= 5000) & (z <= 2000))


@given(
    seed=st.integers(0, 1000),
    dec=st.sampled_from(np.radians([-90, -89.5, 0, 60, 90]).tolist()),
    ra=st.sampled_from([0, np.pi]),
    distance_mpc=st.sampled_from([1.0, 8.0, 200.0]),
)
def test_sky_searches_match_brute_force_in_any_direction(seed, dec, ra, distance_mpc):
    rng, galaxy_count = np.random.default_rng(seed), 120
    mean_direction = [np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)]
    direction = rng.normal(mean_direction, 1.5 / distance_mpc, (galaxy_count, 3))
    direction /= np.linalg.norm(direction, axis=1, keepdims=True)
    velocity = rng.uniform(0, 4000, galaxy_count)
    distance = distance_mpc * rng.uniform(1, 1.2, galaxy_count)
    separation = np.linalg.norm(direction[:, None] - direction, axis=2) * distance[:, None]
    speed = np.abs(velocity[:, None] - velocity) + np.diag(np.full(galaxy_count, np.inf))
    index = spatial.build_sky_index(direction, velocity, distance)

    radius, half_length = rng.uniform(0, 4, galaxy_count), rng.uniform(0, 3000, galaxy_count)
    pairs = spatial.find_pairs(index, radius, half_length)
    expected = np.argwhere(np.triu((separation < radius[:, None]) & (speed < half_length[:, None])))
    assert sorted(zip(pairs.host, pairs.galaxy, strict=True)) == list(map(tuple, expected))
    assert pairs.separation_mpc == pytest.approx(separation[pairs.host, pairs.galaxy])

    mstar = rng.random(galaxy_count)
    sums = spatial.sum_in_cylinders(index, mstar, np.ones(galaxy_count))
    mask = (separation[..., None] < spatial.RADII_MPC) & (
        speed[..., None] < spatial.HALF_LENGTHS_KMS
    )
    assert np.array_equal(sums[..., 0], mask.sum(axis=1))
    assert np.allclose(sums[..., 2], (mask * mstar[:, None]).max(axis=1))


def test_join_hosts_sums_probabilities_by_group():
    host, galaxy = np.array([0, 0, 1, 2, 0]), np.array([1, 3, 3, 3, 4])
    pairs = spatial.Pairs(host, galaxy, np.zeros(5), np.zeros(5))
    central_index = spatial.join_hosts(pairs, np.array([0.9, 0.2, 0.2, 0.3, 0.4]), 5, 0.5)
    assert central_index.tolist() == [0, 0, 2, 0, 4]
