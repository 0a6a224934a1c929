from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import halo_rf
from halo_rf.catalogs.catalog import (
    POSITION_COLUMNS,
    VELOCITY_COLUMNS,
    BoxInfo,
    Catalog,
    Definitions,
    Origin,
    build_frame,
    split_vectors,
)
from halo_rf.samples.completeness import estimate_completeness_limit
from halo_rf.samples.sample import compute_sample_hash, load_sample, save_sample

SIZE_KPC, HUBBLE_KMS_KPC = 6000.0, 0.5
GALAXY_COUNT, HALO_COUNT = 150, 30


def generate_box(seed):
    """Return a random one-box Catalog and its arrays. Halo i has ID i and central galaxy i."""
    rng = np.random.default_rng(seed)
    box = SimpleNamespace(
        position=rng.choice([0, 1, SIZE_KPC - 1, *rng.uniform(0, SIZE_KPC, 60)], (GALAXY_COUNT, 3)),
        log_mstar=rng.uniform(8, 12, GALAXY_COUNT),
        velocity=rng.normal(0, 400, (GALAXY_COUNT, 3)),
        host_id=rng.integers(0, 40, GALAXY_COUNT),
        log_mhalo=rng.uniform(11, 14, HALO_COUNT),
        radius_kpc=rng.uniform(100, 2000, HALO_COUNT),
    )
    galaxies = {
        "log_mstar": box.log_mstar,
        **split_vectors(box.position, POSITION_COLUMNS),
        **split_vectors(box.velocity, VELOCITY_COLUMNS),
        "host_id": box.host_id,
    }
    halos = {
        "id": np.arange(HALO_COUNT),
        "log_mhalo": box.log_mhalo,
        "radius_kpc": box.radius_kpc,
        **split_vectors(box.position[:HALO_COUNT], POSITION_COLUMNS),
        "central_row": np.arange(HALO_COUNT),
    }
    info = BoxInfo(
        name="toy", size_mpc=6, min_log_mstar=8, min_log_mhalo=12, mstar_factor=1, resolved_above=8
    )
    origin = Origin(name="toy", definitions=Definitions(halo_mass="200m"), boxes=(info,))
    frames = build_frame(galaxies), build_frame(halos)
    return Catalog.from_boxes(origin, [(*frames, SIZE_KPC, HUBBLE_KMS_KPC)]), box


def wrap_offsets(offsets):
    return (offsets + SIZE_KPC / 2) % SIZE_KPC - SIZE_KPC / 2


def get_masses_by_halo(sample):
    groups = np.split(sample.members.log_mstar, sample.members.offsets[1:-1])
    return dict(zip(sample.halo_id.tolist(), [masses.tolist() for masses in groups], strict=True))


@given(st.integers(0, 999), st.sampled_from(["sphere", "fof"]))
def test_paper_selection_matches_brute_force_across_box_faces(seed, members):
    catalog, box = generate_box(seed)
    expected = {}
    for halo in np.flatnonzero(box.log_mhalo > 12):
        distance = np.linalg.norm(wrap_offsets(box.position - box.position[halo]), axis=1)
        mask = distance <= box.radius_kpc[halo] if members == "sphere" else box.host_id == halo
        mask[halo] = False
        expected[halo] = [box.log_mstar[halo], *sorted(box.log_mstar[mask], reverse=True)]
    sample = halo_rf.select_sample(catalog, min_members=1, members=members)
    assert get_masses_by_halo(sample) == expected


@given(st.integers(0, 999), st.sampled_from([0, 1, 2]), st.sampled_from(["halos", "observed"]))
def test_survey_selection_matches_brute_force(seed, axis, centres):
    catalog, box = generate_box(seed)
    expected = []
    for centre, host in enumerate(range(HALO_COUNT) if centres == "halos" else box.host_id):
        offsets = box.position - box.position[centre]
        offsets[:, axis] += (box.velocity[:, axis] - box.velocity[centre, axis]) / HUBBLE_KMS_KPC
        offsets = wrap_offsets(offsets)
        radius, depth = np.linalg.norm(np.delete(offsets, axis, axis=1), axis=1), offsets[:, axis]
        in_cylinder = (radius <= 700) & (np.abs(depth) * HUBBLE_KMS_KPC <= 450)
        member_rows = np.flatnonzero(in_cylinder & (box.log_mstar >= 9))
        member_rows = member_rows[np.argsort(-box.log_mstar[member_rows])]
        if host < HALO_COUNT and box.log_mstar[centre] >= 9 and member_rows[0] == centre:
            expected += [
                (box.log_mhalo[host], box.log_mstar[row], radius[row], depth[row])
                for row in member_rows
            ]
    cylinder = {"aperture_kpc": 700, "velocity_kms": 450, "noise_dex": 0, "axis": "xyz"[axis]}
    sample = halo_rf.select_sample(catalog, "survey", centres=centres, **cylinder)
    members = sample.members
    offsets = members["r_proj_kpc"], members["v_los_kms"] / HUBBLE_KMS_KPC
    actual = np.column_stack([sample.log_mhalo[members.group], members.log_mstar, *offsets])
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_survey_selection_rejects_cylinder_longer_than_box():
    with pytest.raises(halo_rf.InputError, match=r"8\.0 Mpc long does not fit in toy"):
        halo_rf.select_sample(generate_box(0)[0], "survey", velocity_kms=2000)


def test_survey_selection_centres_one_sixth_of_excerpt_groups_on_satellites(excerpt):
    observed_count, central_count = (
        len(halo_rf.select_sample(excerpt, "survey", centres=centres))
        for centres in ("observed", "halos")
    )
    assert 0.1 < 1 - central_count / observed_count < 0.25


def test_paper_selection_reproduces_expected_excerpt_sample(excerpt, excerpt_path):
    expected = pd.read_csv(excerpt_path.parent / "expected_sample.csv")
    actual = halo_rf.select_sample(excerpt).to_frame()[expected.columns]
    assert len(actual) == 617
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


def test_survey_selection_has_continuous_prior_across_boxes(small_mock):
    def compute_count_ratio(sample):
        lower_count, upper_count = np.histogram(sample.log_mhalo, [12.6, 12.8, 13.0])[0]
        return upper_count / lower_count

    assert compute_count_ratio(halo_rf.select_sample(small_mock)) > 5
    sample = halo_rf.select_sample(small_mock, "survey")
    assert 0.4 < compute_count_ratio(sample) < 1
    assert (sample.members.counts == 1).mean() > 0.3


def test_survey_selection_draws_resolved_limit_per_group(small_mock):
    sample = halo_rf.select_sample(small_mock, "survey", mass_limit=[6.5, 9])
    assert (sample.members.log_mstar >= sample.mass_limit[sample.members.group]).all()
    assert sample.mass_limit[sample.dataset == 0].min() < 7
    assert sample.mass_limit[sample.dataset == 1].min() >= 7 + np.log10(1.4)
    assert sample.get_context_names(["sm1"]) == ("mass_limit",)
    with pytest.raises(halo_rf.InputError, match="resolves galaxies only to"):
        halo_rf.select_sample(small_mock, "survey", mass_limit=5)


def test_survey_selection_adds_noise_before_applying_limit():
    catalog, box = generate_box(0)
    settings = {"aperture_kpc": 1, "mass_limit": 10, "noise_dex": 1, "centres": "halos"}
    sample = halo_rf.select_sample(catalog, "survey", **settings)
    assert (sample.members.rank(1) >= 10).all()
    assert (box.log_mstar[sample.halo_id] < 10).any()


def test_estimate_completeness_limit_detects_sharp_cut_and_turnover():
    rng = np.random.default_rng(0)
    log_mhalo = 11 + rng.exponential(0.5, 400_000)
    assert estimate_completeness_limit(log_mhalo) == pytest.approx(11, abs=0.01)
    detection_mask = log_mhalo + rng.normal(0, 0.1, len(log_mhalo)) > 12.5
    assert 12.65 < estimate_completeness_limit(log_mhalo[detection_mask]) < 12.85


def test_min_members_raises_completeness_limit(small_mock):
    assert halo_rf.select_sample(small_mock, min_members=100).about.complete_above > 13.2


def test_save_sample_round_trips(small_mock, tmp_path):
    sample = halo_rf.select_sample(small_mock, "survey")
    save_sample(sample, tmp_path / "sample.npz")
    loaded_sample = load_sample(tmp_path / "sample.npz")
    assert loaded_sample.about == sample.about
    assert compute_sample_hash(loaded_sample) == compute_sample_hash(sample)
    pd.testing.assert_frame_equal(loaded_sample.features(["sigma_v"]), sample.features(["sigma_v"]))
    loaded_sample.members.log_mstar[-1] += 1e-4
    assert compute_sample_hash(loaded_sample) != compute_sample_hash(sample)
