import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree

import halo_rf
from halo_rf.catalogs.catalog import POSITION_COLUMNS, get_vectors
from halo_rf.catalogs.universes import LOG_MSTAR_GRID, tabulate_galaxy_density

SETTINGS = {"size_mpc": 60, "min_log_mstar": 9}


@pytest.fixture(scope="module")
def boxes():
    return halo_rf.load_catalog("universes", count=6, **SETTINGS).split_boxes()


def test_boxes_have_consistent_galaxies_and_halos(boxes):
    for box in boxes:
        assert box.origin.is_mock
        position = get_vectors(box.galaxies, POSITION_COLUMNS)
        host_id = box.galaxies["host_id"].to_numpy()
        assert box.galaxies["log_mstar"].min() > 9
        assert 0 <= position.min() <= position.max() < box.extent.size_kpc
        assert np.array_equal(np.unique(host_id), box.halos["id"])
        assert np.array_equal(host_id[box.halos["central_row"]], box.halos["id"])


def test_universes_scatter_around_observed_density(boxes):
    galaxy_counts = np.array([len(box.galaxies) for box in boxes])
    expected = np.interp(9, LOG_MSTAR_GRID, tabulate_galaxy_density()) * 60**3
    assert np.median(galaxy_counts) == pytest.approx(expected, rel=0.4)
    satellite_fractions = 1 - np.array([len(box.halos) for box in boxes]) / galaxy_counts
    assert 0.15 < satellite_fractions.min() < satellite_fractions.max() - 0.05 < 0.65


def test_halos_are_clustered(boxes):
    halos, size_kpc = boxes[0].halos, boxes[0].extent.size_kpc
    tree = KDTree(get_vectors(halos, POSITION_COLUMNS), boxsize=size_kpc)
    poisson_pair_count = len(halos) ** 2 / 2 * (4 / 3 * np.pi) * (4000 / size_kpc) ** 3
    assert 1.5 < len(tree.query_pairs(4000)) / poisson_pair_count < 6


def test_galaxies_depend_on_seed_and_not_on_mass_definition(boxes):
    m500c_box = halo_rf.load_catalog("universes", count=1, halo_mass="500c", **SETTINGS)
    reseeded_box = halo_rf.load_catalog("universes", count=1, seed=1, **SETTINGS)
    pd.testing.assert_frame_equal(m500c_box.galaxies, boxes[0].galaxies, check_exact=True)
    assert (m500c_box.halos["log_mhalo"] < boxes[0].halos["log_mhalo"] - 0.15).all()
    assert len(reseeded_box.galaxies) != len(boxes[0].galaxies)
