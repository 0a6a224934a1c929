"""Finding groups with the built-in model, and training a new one."""

import os
import sys
import threading
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.transform import Rotation

import halo_rf
from halo_rf import threads
from halo_rf.catalogs.catalog import POSITION_COLUMNS, get_vectors, split_vectors
from halo_rf.config import load_preset
from halo_rf.cosmology import convert_mass
from halo_rf.errors import InputError
from halo_rf.finder import __main__ as weights_command
from halo_rf.finder.mocks import build_training_surveys, generate_universe_survey
from halo_rf.finder.model import read_survey_model
from halo_rf.finder.survey import compute_ra_dec
from halo_rf.finder.training import load_builtin_model, train_builtin_model, train_survey_model
from halo_rf.samples.selections import parse_selection

QUANTILE_COLUMNS = ["lo95", "lo68", "log_mhalo", "hi68", "hi95"]


@pytest.fixture(scope="module")
def model():
    return load_builtin_model()


def compute_scores(model, mock):
    """Return the mean mass error, the misclassified fraction, and the 68% and 95% coverage."""
    groups = model.find_groups(mock.survey)
    is_central = groups.central_index == np.arange(len(mock.log_mhalo))
    error = np.abs(groups.masses["log_mhalo"].to_numpy()[groups.group_index] - mock.log_mhalo)
    masses = groups.masses.assign(true=mock.log_mhalo[is_central]).dropna()
    coverage = [masses["true"].between(masses[f"lo{n}"], masses[f"hi{n}"]).mean() for n in (68, 95)]
    return np.nanmean(error), np.mean(is_central != mock.is_central), *coverage


def assert_outperforms_stellar_mass_baseline(model, mock):
    error, misclassified_fraction, coverage68, coverage95 = compute_scores(model, mock)
    # The optimal estimate from stellar mass alone, given this universe's true masses.
    true_log_mhalo = pd.Series(mock.log_mhalo)
    baseline = true_log_mhalo.groupby(np.round(mock.survey.log_mstar, 1)).transform("median")
    assert error < 0.6 * (true_log_mhalo - baseline).abs().mean()
    assert misclassified_fraction < np.mean(~mock.is_central) / 2
    assert 0.4 < coverage68 < coverage95
    assert coverage95 > 0.85


def test_builtin_model_outperforms_baseline_in_unseen_universe(model, mock):
    assert_outperforms_stellar_mass_baseline(model, mock)


def test_intervals_are_ordered_and_errors_add_in_quadrature(model, mock):
    groups = model.find_groups(mock.survey, "200c")
    masses = groups.masses
    assert (np.diff(masses[QUANTILE_COLUMNS], axis=1) > 0).all()
    half_width = (masses["hi68"] - masses["lo68"]) / 2
    assert np.allclose(np.hypot(masses["sigma_stat"], masses["sigma_sys"]), half_width)
    is_central = groups.central_index == np.arange(len(mock.log_mhalo))
    assert groups.p_central[is_central].mean() > 0.8 > 0.3 > groups.p_central[~is_central].mean()
    log_m200m = model.find_groups(mock.survey).masses["log_mhalo"].to_numpy()
    expected = convert_mass(log_m200m, mock.survey.redshift[is_central], "200m", "200c")
    assert np.allclose(masses["log_mhalo"], expected)


def test_groups_are_invariant_to_rotation_and_chunk_size(model, mock, monkeypatch):
    expected = model.find_groups(mock.survey)
    monkeypatch.setattr(threads, "_ROWS_PER_TASK", 64)
    direction = Rotation.from_euler("y", -90, degrees=True).apply(mock.survey.direction)
    actual = model.find_groups(replace(mock.survey, direction=direction))
    assert np.array_equal(actual.central_index, expected.central_index)
    assert np.allclose(
        actual.masses[QUANTILE_COLUMNS], expected.masses[QUANTILE_COLUMNS], atol=1e-4
    )


@pytest.mark.parametrize("worker_count", [1, 2])
def test_finder_starts_threads_only_with_multiple_workers(mock, monkeypatch, worker_count):
    ra, dec = compute_ra_dec(mock.survey.direction)
    columns = {"ra": ra, "dec": dec, "redshift": mock.survey.redshift}
    table = pd.DataFrame(columns | {"stellar_mass": mock.survey.log_mstar})
    started_threads, start_thread = [], threading.Thread.start

    def record_start(thread):
        started_threads.append(thread)
        start_thread(thread)

    monkeypatch.setattr(threads, "_ROWS_PER_TASK", 512)
    monkeypatch.setattr(threading.Thread, "start", record_start)
    monkeypatch.setattr(os, "cpu_count", lambda: 4)  # SciPy's thread count for workers=-1
    with threads.limit_workers(worker_count):
        halo_rf.find_groups(table)
    assert bool(started_threads) == (worker_count > 1)


def test_out_of_distribution_survey_is_flagged_and_has_wider_intervals(model, mock):
    baseline = model.find_groups(mock.survey)
    volume_mpc3 = np.full(len(mock.log_mhalo), 1e9)
    sparse_groups = model.find_groups(replace(mock.survey, volume_mpc3=volume_mpc3))
    assert sparse_groups.shift.distance > 2 * baseline.shift.distance
    assert sparse_groups.shift.is_out_of_distribution
    assert "times too few galaxies" in sparse_groups.shift.description
    assert sparse_groups.masses["sigma_sys"].median() > 2 * baseline.masses["sigma_sys"].median()


def test_saved_model_round_trips_and_truncated_file_is_rejected(model, mock, tmp_path):
    model.save(tmp_path)
    loaded_model = read_survey_model(tmp_path)
    assert "halo model" in loaded_model.card.describe()
    pd.testing.assert_frame_equal(
        loaded_model.find_groups(mock.survey).masses, model.find_groups(mock.survey).masses
    )
    (tmp_path / "networks.npz").write_bytes((tmp_path / "networks.npz").read_bytes()[:999])
    with pytest.raises(InputError, match="Train it again"):
        read_survey_model(tmp_path)


def test_learnt_selection_preserves_groups_across_box_faces(box):
    def find_membership(catalog, **overrides):
        selection = parse_selection(load_preset("selection", "learnt", noise_dex=0, **overrides))
        return selection.find_groups(catalog, catalog.origin, np.random.default_rng(0))

    # Translate the most massive halo to a corner.
    center = get_vectors(box.halos, POSITION_COLUMNS)[0]
    position = (get_vectors(box.galaxies, POSITION_COLUMNS) - center) % box.extent.size_kpc
    galaxies = box.galaxies.assign(**split_vectors(position, POSITION_COLUMNS))
    original_groups, translated_groups = (
        find_membership(box),
        find_membership(replace(box, galaxies=galaxies)),
    )
    expected_richness, actual_richness = (
        np.bincount(membership.group_index)[membership.halo_row == 0].max()
        for membership in (original_groups, translated_groups)
    )
    assert expected_richness > 20
    assert actual_richness == pytest.approx(expected_richness, rel=0.05)
    assert len(original_groups.galaxy_row) == pytest.approx(len(box.galaxies), rel=0.01)
    with pytest.raises(InputError, match="within that range"):
        find_membership(box, mass_limit=8)


def test_training_rejects_too_few_halos():
    catalog = halo_rf.load_catalog("universes", count=1, size_mpc=30, min_log_mstar=10.5)
    with pytest.raises(InputError, match="requires at least 500 halos"):
        train_survey_model(catalog)


def test_training_skips_empty_mock_surveys():
    catalog = halo_rf.load_catalog("universes", count=1, size_mpc=50, min_log_mstar=10.0)
    survey_sizes = [len(mock.central_index) for mock in build_training_surveys(catalog, seed=1)]
    assert 0 in survey_sizes
    assert train_survey_model(catalog, seed=1).card.n_surveys == np.count_nonzero(survey_sizes)


def test_weights_command_saves_accurate_model(mock, tmp_path, monkeypatch):
    monkeypatch.setattr(weights_command, "train_builtin_model", lambda: train_builtin_model(24))
    monkeypatch.setattr(sys, "argv", ["halo_rf.finder", str(tmp_path)])
    weights_command.main()
    assert_outperforms_stellar_mass_baseline(read_survey_model(tmp_path), mock)


@pytest.mark.slow
def test_builtin_intervals_have_nominal_coverage_in_unseen_universes(model):
    mocks = [generate_universe_survey(index, held_out=True, seed=7) for index in range(80)]
    scores = [
        compute_scores(model, mock)
        for mock in mocks
        if mock.survey.redshift.max() < model.card.max_redshift
        and np.isfinite(mock.log_mhalo).sum() > 500
    ]
    error, misclassified_fraction, coverage68, coverage95 = np.mean(scores, axis=0)
    assert error < 0.36
    assert misclassified_fraction < 0.11
    assert coverage68 == pytest.approx(0.68, abs=0.05)
    assert coverage95 == pytest.approx(0.95, abs=0.025)


@pytest.mark.slow
def test_builtin_model_outperforms_tinker_finder_on_tng100(real_data):
    table = pd.read_csv(real_data / "sky" / "tng100.csv.gz")
    survey = table[["ra", "dec", "cz", "log_mstar"]].rename(columns={"log_mstar": "stellar_mass"})
    log_mhalo = halo_rf.find_groups(survey, halo_mass="200c").galaxies["log_mhalo"]
    error, peer_error = (
        (estimate - table["true_log_mhalo"])[table["scored"] == 1].abs()
        for estimate in (log_mhalo, table["peer_log_mhalo"])
    )
    assert error.mean(skipna=False) < 0.315 < peer_error.mean()
