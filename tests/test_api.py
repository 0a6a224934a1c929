import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from astropy.table import Table
from sklearn.linear_model import Ridge

import halo_rf
from halo_rf import InputError


@pytest.fixture(scope="module")
def halos():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200, 3)), columns=["a", "total", "noise"])
    return frame.assign(c=2 * frame["a"] + frame["total"] + rng.normal(0, 0.1, 200))


def test_dataframe_is_read_as_member_table():
    members = pd.DataFrame({"group": [2**62 + 1, 2**62 + 1, 2**62], "stellar_mass": [10, 11, 9.5]})
    sample = halo_rf.select_sample(halo_rf.load_catalog("table", path=members), min_members=1)
    assert sample.halo_id.tolist() == [2**62 + 1, 2**62]
    assert sample.members.rank(1).tolist() == [11, 9.5]
    with pytest.raises(InputError, match=r"needs halo masses.*columns={'halo_mass': COLUMN}"):
        halo_rf.fit(sample, "central")


def test_table_members_retain_columns_and_have_projected_geometry():
    members = {"group": [1, 1, 1], "stellar_mass": [10, 11, 9], "age": [1.0, 2, 6]}
    members |= {"ra": [359.9, 0, 0], "dec": [0, 0, 0.2], "z": [0.051, 0.05, 0.049]}
    catalog = halo_rf.load_catalog(
        Table(members), columns={"ra": "ra", "dec": "dec", "redshift": "z"}
    )
    feature_names = [
        "rank2:age",
        "mean:age",
        "rank2:r_proj_kpc",
        "rank3:r_proj_kpc",
        "std:v_los_kms",
    ]
    actual = halo_rf.select_sample(catalog, min_members=3).features(feature_names)
    assert actual.iloc[0].tolist() == pytest.approx([1, 3, 363.3, 726.7, 285.5], rel=0.002)


@pytest.mark.parametrize("convert", [pd.DataFrame, Table.from_pandas])
def test_search_subsets_accepts_halo_table_with_any_target(halos, convert):
    search = halo_rf.search_subsets(convert(halos), ["a", "total", "noise"], Ridge(), target="c")
    assert search.top(1)["features"].tolist()[:2] == ["a", "a+total"]
    assert search.top(1)["rmse"][1] == pytest.approx(0.1, rel=0.2)
    assert search.shapley().set_index("feature")["shapley"].idxmax() == "a"


def test_results_have_figures_and_short_repr(halos):
    arguments = {"sample": halos, "features": ["a", "total"], "target": "c"}
    tuning = halo_rf.tune(**arguments, model=Ridge(), grid={"alpha": [0.1, 1000]})
    assert tuning.best.params["alpha"] == 0.1
    cases = [
        (tuning, ["tuning"]),
        (halo_rf.compare(**arguments, n_estimators=5), ["compare"]),
        (halo_rf.fit(**arguments, n_estimators=5), ["holdout", "coverage", "importances"]),
        (halo_rf.search_subsets(**arguments, model=tuning.best), ["efs", "contenders", "shapley"]),
    ]
    for result, expected_names in cases:
        assert len(repr(result)) < 200
        assert all(halo_rf.draw(result, name).axes for name in expected_names)
        with pytest.raises(InputError, match=", ".join(expected_names)):
            halo_rf.draw(result, "other")


def test_report_computes_single_parts(small_mock):
    report = halo_rf.report(small_mock, [1, 2, 7], "linear")
    assert report.table("table3")["n_features"].max() == 3
    assert report.figure("fig1").axes


def test_fit_drops_and_counts_halos_with_missing_feature(halos):
    incomplete_halos = halos.assign(a=halos["a"].where(halos.index >= 30))
    card = halo_rf.fit(incomplete_halos, ["a"], "linear", target="c").card
    assert card.n_halos == 170
    assert (card.trained_on.cuts[-1].reason, card.trained_on.cuts[-1].removed) == ("no a", 30)
    with pytest.raises(InputError, match="is the target"):
        halo_rf.fit(halos, ["a", "c"], target="c")


def test_invalid_user_feature_is_rejected(small_mock):
    @halo_rf.feature()
    def compute_per_galaxy(members):
        return members.log_mstar

    sample = halo_rf.select_sample(small_mock)
    with pytest.raises(InputError, match="one number for each"):
        halo_rf.fit(sample, [compute_per_galaxy])
    with pytest.raises(InputError, match="member_columns"):
        halo_rf.fit(sample, ["mean:g_r"])
    with pytest.raises(InputError, match="halo_columns"):
        halo_rf.fit(sample, target="concentration")


def test_user_features_with_same_name_stay_distinct(small_mock):
    def make_rank_feature(rank):
        return halo_rf.feature(lambda members: members.rank(rank))

    sample = halo_rf.select_sample(small_mock)
    features = (make_rank_feature(1), make_rank_feature(2), 1, 2)
    models = [halo_rf.fit(sample, [feature], "linear") for feature in features]
    errors = [model.card.rmse_dex for model in models]
    assert errors[:2] == pytest.approx(errors[2:], abs=0.01)
    assert abs(errors[0] - errors[1]) > 0.05
    from_function, from_rank = (halo_rf.predict(models[i], small_mock)["log_mhalo"] for i in (0, 2))
    assert (from_function - from_rank).abs().max() < 1e-6


def test_predict_preserves_dataframe_index(halos):
    reversed_halos = halos[::-1]
    model = halo_rf.fit(reversed_halos, ["A", "total"], "linear", target="c")
    assert reversed_halos["c"].corr(halo_rf.predict(model, reversed_halos)["c"]) > 0.99
    with pytest.raises(InputError, match="C is the target"):
        halo_rf.fit(halos, ["a", "C"], target="c")


def test_halo_mass_is_valid_feature_but_invalid_alternative_target():
    catalog = halo_rf.load_catalog(scale=0.03, halo_columns=["radius_kpc", "log_m200c"])
    sample = halo_rf.select_sample(catalog)
    assert halo_rf.fit(sample, ["log_mhalo"], "smooth", target="radius_kpc").card.rmse_dex < 10
    assert "radius_kpc" in sample.to_frame()
    with pytest.raises(InputError, match="halo_mass='200c'"):
        halo_rf.fit(sample, target="log_m200c")


def test_kinematic_features_improve_rmse_on_excerpt(excerpt):
    noiseless_settings = {"centres": "halos", "mass_limit": 6, "noise_dex": 0}
    samples = [
        halo_rf.select_sample(excerpt, "survey", axis=axis, **noiseless_settings) for axis in "xyz"
    ]
    assert np.mean([halo_rf.fit(s, "observables", "smooth").card.rmse_dex for s in samples]) < 0.085


@pytest.mark.parametrize("seed", [-1, 2**32, 0.5])
def test_invalid_seed_is_rejected(small_mock, seed):
    sample = halo_rf.select_sample(small_mock)
    calls = [(halo_rf.select_sample, small_mock), (halo_rf.report, small_mock)]
    calls += [(halo_rf.fit, sample), (halo_rf.predict, None, small_mock)]
    for function, *arguments in calls:
        with pytest.raises(InputError, match=f"seed={seed} cannot be used"):
            function(*arguments, seed=seed)


def test_fit_rejects_catalog_and_names_select_sample(small_mock):
    with pytest.raises(InputError, match="from select_sample, got a Catalog"):
        halo_rf.fit(small_mock)


def test_error_names_python_keyword_and_its_function(small_mock):
    sample = halo_rf.select_sample(small_mock)
    with pytest.raises(
        InputError, match=r"Set min_members=12\..*keywords to select_sample"
    ) as error_info:
        halo_rf.fit(sample, [1, 12])
    assert "selection.min_members=12" in str(error_info.value.message)


@pytest.mark.slow
def test_api_leaves_logging_and_environment_unchanged(tmp_path):
    script = """
import logging, os
from matplotlib import rcParams
def get_state():
    return dict(os.environ), logging.root.level, logging.root.handlers[:], rcParams["font.size"]
import sklearn  # which sets variables of its own
before = get_state()
import halo_rf
model = halo_rf.fit(halo_rf.select_sample(halo_rf.load_catalog(scale=0.02)), [1], "linear")
halo_rf.draw(model)
halo_rf.load_model(halo_rf.log(model))
for old, new in zip(before, get_state()):
    assert old == new, set(old.items()) ^ set(new.items()) if isinstance(old, dict) else new
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, b"", b"")
