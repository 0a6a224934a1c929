import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestRegressor

import halo_rf
from halo_rf.catalogs.catalog import (
    POSITION_COLUMNS,
    VELOCITY_COLUMNS,
    RequiredData,
    get_extra_columns,
    get_vectors,
)
from halo_rf.catalogs.mock.generate import Mock, generate_mock
from halo_rf.catalogs.mock.halos import compute_c200c, compute_radius_kpc, convert_m200m
from halo_rf.config import load_preset
from halo_rf.cosmology import COSMOLOGY
from halo_rf.errors import InputError

TOP7 = [f"sm{rank}" for rank in range(1, 8)]
SURVEY_DATA = RequiredData(velocities=True, fof_hosts=True)
COLUMNS = {"columns": ["g_r", "sfr"], "halo_columns": ["concentration", "radius_kpc", "log_m200c"]}


def generate_catalog(required_data=SURVEY_DATA, **overrides):
    mock = Mock.parse(load_preset("dataset", "mock", **{"scale": 0.01} | overrides))
    return generate_mock(mock, required_data)


def generate_box(index, required_data=SURVEY_DATA, **overrides):
    return generate_catalog(required_data, **overrides).split_boxes()[index]


def get_centrals(box):
    return box.galaxies.take(box.halos["central_row"]).reset_index(drop=True)


def select_mass_range(sample, min_log_mhalo, max_log_mhalo):
    return sample.take((sample.log_mhalo > min_log_mhalo) & (sample.log_mhalo <= max_log_mhalo))


@pytest.fixture(scope="module")
def mock_sample():
    return halo_rf.select_sample(halo_rf.load_catalog("mock"))


@pytest.fixture(scope="module")
def excerpt_sample(excerpt):
    return halo_rf.select_sample(excerpt)


def test_halo_counts_approximate_paper(mock_sample):
    assert mock_sample.about.datasets == ("mock_tng100", "mock_tng300")
    assert "mock" in mock_sample.about.label
    np.testing.assert_allclose(np.bincount(mock_sample.dataset), [1235, 8413], rtol=0.3)


def test_seed_determines_realisation():
    log_mstars = [generate_box(0, seed=seed).galaxies["log_mstar"] for seed in (1, 1, 2)]
    np.testing.assert_array_equal(log_mstars[0], log_mstars[1])
    assert log_mstars[0][0] != log_mstars[2][0]


@settings(max_examples=8)
@given(seed=st.integers(0, 2**32 - 1), halo_mass=st.sampled_from(["200m", "200c", "500c", "vir"]))
def test_required_data_does_not_change_galaxies(seed, halo_mass):
    minimal_catalog = generate_catalog(RequiredData(), seed=seed, scale=0.001)
    required_data = RequiredData(halo_mass=halo_mass, velocities=True, fof_hosts=True, **COLUMNS)
    full_catalog = generate_catalog(required_data, seed=seed, scale=0.001)
    assert full_catalog.origin.definitions.halo_mass == halo_mass
    assert list(minimal_catalog.galaxies) == ["log_mstar", *POSITION_COLUMNS]
    assert minimal_catalog.extents == full_catalog.extents
    np.testing.assert_array_equal(
        minimal_catalog.galaxies, full_catalog.galaxies[minimal_catalog.galaxies.columns]
    )
    for box in full_catalog.split_boxes():
        positions = get_vectors(box.galaxies, POSITION_COLUMNS)
        assert ((positions >= 0) & (positions < box.extent.size_kpc)).all()
        assert box.galaxies["log_mstar"].min() > box.info.resolved_above


def test_centrals_match_halos_after_raising_min_log_mstar():
    catalog = generate_catalog(boxes={"tng100": {"min_log_mstar": 9.5}})
    box = catalog.split_boxes()[0]
    centrals = get_centrals(box)
    np.testing.assert_array_equal(
        get_vectors(centrals, POSITION_COLUMNS), get_vectors(box.halos, POSITION_COLUMNS)
    )
    np.testing.assert_array_equal(centrals["host_id"], box.halos["id"])
    halo_cut = next(cut for cut in catalog.cuts if cut.objects == "halos")
    assert halo_cut.left == len(box.halos)
    assert halo_cut.removed == len(generate_box(0).halos) - halo_cut.left > 0


@pytest.mark.parametrize("definition", ["200c", "500c", "vir"])
def test_mass_definitions_match_colossus(definition):
    from colossus.cosmology import cosmology
    from colossus.halo.mass_defs import changeMassDefinition

    log_m200m, c200m = np.array([11.0, 13.0, 15.0]), np.array([25.0, 9.0, 2.0])
    h = COSMOLOGY["H0"] / 100
    cosmology.setCosmology("test", persistence="", relspecies=False, **COSMOLOGY)
    try:
        mass, radius, concentration = changeMassDefinition(
            10**log_m200m * h, c200m, 0, "200m", definition
        )
    finally:
        cosmology.setCurrent(None)
    log_mhalo = convert_m200m(log_m200m, np.log10(c200m), definition)
    np.testing.assert_allclose(log_mhalo, np.log10(mass / h), atol=1e-3)
    np.testing.assert_allclose(compute_radius_kpc(log_mhalo, definition), radius / h, rtol=1e-3)
    if definition == "200c":
        actual = compute_c200c(log_m200m, np.log10(c200m))
        np.testing.assert_allclose(actual, concentration, rtol=1e-3)


def test_extra_columns_align_with_rows():
    required_data = RequiredData(halo_mass="200c", **COLUMNS)
    box = generate_box(0, required_data, boxes={"tng100": {"min_log_mstar": 9}})
    halo_columns, galaxy_columns = get_extra_columns(box.halos), get_extra_columns(box.galaxies)
    np.testing.assert_array_equal(halo_columns["radius_kpc"], box.halos["radius_kpc"])
    np.testing.assert_array_equal(halo_columns["log_m200c"], box.halos["log_mhalo"])
    assert 4 < np.median(halo_columns["concentration"]) < 12
    colour, is_star_forming = galaxy_columns["g_r"], galaxy_columns["sfr"] > 0
    assert colour[is_star_forming].mean() < 0.5 < 0.7 < colour[~is_star_forming].mean()
    central_fraction = is_star_forming[box.halos["central_row"]].mean()
    assert central_fraction > is_star_forming[len(box.halos) :].mean() + 0.2


@pytest.mark.parametrize(
    ("key", "expected_names"), [("columns", "g_r, sfr"), ("halo_columns", "radius_kpc")]
)
def test_unknown_column_error_lists_available_columns(key, expected_names):
    with pytest.raises(InputError, match=f"no column 'log_mgas'.*{expected_names}"):
        generate_catalog(RequiredData(**{key: ["log_mgas"]}))


def test_satellite_orbits_extend_beyond_r200m():
    box = generate_box(1)
    satellites = box.galaxies[len(box.halos) :]
    host_rows = box.find_host_rows()[len(box.halos) :]
    hosts, centrals = box.halos.take(host_rows), get_centrals(box).take(host_rows)
    offsets = abs(get_vectors(satellites, POSITION_COLUMNS) - get_vectors(hosts, POSITION_COLUMNS))
    distance = np.linalg.norm(np.minimum(offsets, box.extent.size_kpc - offsets), axis=1)
    assert 0.1 < np.mean(distance > hosts["radius_kpc"]) < 0.16
    circular_velocity = np.sqrt(4.3e-6 * 10 ** hosts["log_mhalo"] / hosts["radius_kpc"]).to_numpy()
    velocity = get_vectors(satellites, VELOCITY_COLUMNS) - get_vectors(centrals, VELOCITY_COLUMNS)
    assert 0.6 < np.std(velocity / circular_velocity[:, None]) < 0.85


def test_stellar_to_halo_relation_is_steep_at_low_mass():
    box = generate_box(0)
    log_mhalo, log_mstar = box.halos["log_mhalo"], get_centrals(box)["log_mstar"]
    assert 11 <= log_mhalo.min() < 11.02
    assert 8.4 < np.median(log_mstar[log_mhalo < 11.1]) < 9.1
    assert (log_mstar - log_mhalo).max() < np.log10(0.157)  # the cosmic baryon fraction


def test_mstar_factor_corrects_tng300_deficit():
    uncorrected_box = generate_box(1, boxes={"tng300": {"mstar_factor": 1}})
    shift = generate_box(1).galaxies["log_mstar"] - uncorrected_box.galaxies["log_mstar"]
    np.testing.assert_allclose(shift, np.log10(1.4))


def test_aperture_contains_half_to_all_stellar_mass():
    total_log_mstar, aperture_log_mstar = (
        get_centrals(generate_box(0, stellar_aperture=aperture))["log_mstar"].to_numpy()
        for aperture in ("total", "2rhalf")
    )
    loss_dex = total_log_mstar - aperture_log_mstar
    assert loss_dex.min() >= 0 and loss_dex.max() < 0.302 and loss_dex.mean() > 0.05


def test_keep_flagged_only_appends_galaxies():
    unflagged_log_mstar, all_log_mstar = (
        generate_box(1, keep_flagged=keep_flagged).galaxies["log_mstar"]
        for keep_flagged in (False, True)
    )
    assert len(all_log_mstar) > len(unflagged_log_mstar)
    np.testing.assert_array_equal(all_log_mstar[: len(unflagged_log_mstar)], unflagged_log_mstar)


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ({"scale": 0}, "dataset.scale"),
        ({"scale": 1000}, "dataset.scale"),
        ({"boxes": {"tng300": {"min_log_mstar": 6}}}, "dataset.boxes.tng300.min_log_mstar"),
        ({"boxes": {"tng100": {"min_log_mhalo": 10}}}, "dataset.boxes.tng100.min_log_mhalo"),
    ],
)
def test_settings_reject_values_outside_generated_range(overrides, key):
    with pytest.raises(InputError, match=key):
        Mock.parse(load_preset("dataset", "mock", **overrides), "dataset")


@pytest.mark.slow
def test_generate_mock_has_no_colossus_side_effects(tmp_path):
    code = (
        "import halo_rf; halo_rf.load_catalog('mock', scale=0.001);"
        "from colossus.cosmology import cosmology; assert cosmology.current_cosmo is None"
    )
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"HOME": str(tmp_path)}, check=True
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("min_log_mhalo", "max_log_mhalo"), [(12.8, 13.1), (13.1, 13.5), (13.5, 14.5)]
)
def test_rank_distributions_match_tng100(mock_sample, excerpt_sample, min_log_mhalo, max_log_mhalo):
    actual, expected = (
        select_mass_range(sample, min_log_mhalo, max_log_mhalo).features(TOP7)
        for sample in (mock_sample, excerpt_sample)
    )
    np.testing.assert_allclose(actual.median(), expected.median(), atol=0.15, rtol=0)
    np.testing.assert_allclose(actual.std(), expected.std(), rtol=0.3)


def test_central_satellite_correlations_match_tng100(mock_sample, excerpt_sample):
    def compute_correlations(sample):
        sample = select_mass_range(sample, 12.8, 14.5)
        features, design = sample.features(TOP7).to_numpy(), np.vander(sample.log_mhalo - 13, 3)
        residuals = features - design @ np.linalg.lstsq(design, features)[0]
        return np.corrcoef(residuals.T)[0, 1:]

    # The standard error of each TNG100 correlation is 0.045.
    actual, expected = compute_correlations(mock_sample), compute_correlations(excerpt_sample)
    np.testing.assert_allclose(actual, expected, atol=0.12)


@pytest.mark.slow
def test_forest_trained_on_mock_predicts_tng100_masses(mock_sample, excerpt_sample):
    test_sample = select_mass_range(excerpt_sample, 12.8, 14.5)
    forest = RandomForestRegressor(190, max_depth=11, min_samples_leaf=10, random_state=0)
    forest.fit(mock_sample.features(TOP7), mock_sample.log_mhalo)
    errors = forest.predict(test_sample.features(TOP7)) - test_sample.log_mhalo
    assert np.sqrt(np.mean(errors**2)) < 0.12
