"""`halo_rf.predict` with a regressor: validation, statuses, and the transfer error."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import halo_rf
from benchmarks.transfer import build_catalog_loaders, compute_transfer_scores
from halo_rf import InputError
from halo_rf.models.prediction import Predictor
from tests.flux_limited import CYLINDER, build_flux_limited_table

RICH_GROUP = [11.5, 11.0, 10.8, 10.6, 10.5, 10.4, 10.3, 10.2, 10.1, 9.8, 9.5, 9.3, 9.1]
RICH_GROUP_MAGNITUDES = [-2 * log_mstar for log_mstar in RICH_GROUP]
MAGNITUDE_COLUMN = {"magnitude": "stellar_mass"}


@pytest.fixture(scope="module")
def counting_model(small_mock):
    sample = halo_rf.select_sample(small_mock, "survey", mass_limit=[9, 10])
    return halo_rf.fit(sample, "all_members", "smooth")


@pytest.fixture(scope="module")
def rank_model(small_mock):
    return halo_rf.fit(halo_rf.select_sample(small_mock), "top7", "smooth")


@pytest.fixture
def fit_to_table(small_mock):
    """A function that fits a model to the mock's groups, read as a table with any settings."""
    sample = halo_rf.select_sample(small_mock)
    all_members = np.split(sample.members.log_mstar, sample.members.offsets[1:-1])
    groups = [log_mstar[log_mstar > 8] for log_mstar in all_members]

    def fit_model(features, *, magnitudes=False, **settings):
        catalog = build_catalog(
            *([-2 * group for group in groups] if magnitudes else groups),
            group_columns={"halo_mass": sample.log_mhalo},
            columns=MAGNITUDE_COLUMN if magnitudes else {},
            **settings,
        )
        return halo_rf.fit(halo_rf.select_sample(catalog), features, "smooth")

    return fit_model


def build_catalog(
    *groups, membership=CYLINDER, group_columns=None, columns=None, definitions=None, **settings
):
    """Return a Catalog of `groups`, each a list of log stellar masses."""
    group_columns = group_columns or {}
    records = [
        {"group": f"g{index}", "stellar_mass": log_mstar}
        | {name: values[index] for name, values in group_columns.items()}
        for index, group in enumerate(groups)
        for log_mstar in group
    ]
    return halo_rf.load_catalog(
        pd.DataFrame(records),
        columns={name: name for name in group_columns} | (columns or {}),
        definitions={"membership": membership} | (definitions or {}),
        **settings,
    )


def predict_masses(model, catalog, **options):
    return halo_rf.predict(model, catalog, allow_mock=True, **options)


def predict_statuses(model, catalog, **options):
    """Return the statuses, and assert that exactly the `ok` groups have estimates."""
    masses = predict_masses(model, catalog, **options)
    estimates = masses[["log_mhalo", "lo68", "hi68", "lo95", "hi95"]]
    assert estimates.notna().eq(masses["status"] == "ok", axis=0).all(axis=None)
    return masses["status"].tolist()


def test_regressor_and_finder_share_predictor_interface(rank_model, small_mock):
    sample = halo_rf.select_sample(small_mock)
    models = [rank_model, halo_rf.load_model()]
    assert all(isinstance(model, Predictor) for model in models)
    regressor_table, finder_table = (model.predict(sample).table for model in models)
    assert list(regressor_table) == list(finder_table)
    assert regressor_table["status"].dtype == finder_table["status"].dtype


def test_public_functions_reject_wrong_model_type(rank_model, small_mock):
    with pytest.raises(InputError, match=r"model must be a model .* got a str"):
        halo_rf.predict("smooth", small_mock)
    with pytest.raises(InputError, match=r"model must be a group finder.*model=None"):
        halo_rf.find_groups(pd.DataFrame(), rank_model)


def test_counting_model_requires_mass_limit(counting_model, rank_model):
    with pytest.raises(InputError, match=r"mass_limit=LIMIT"):
        predict_masses(counting_model, build_catalog(RICH_GROUP))
    assert predict_statuses(rank_model, build_catalog(RICH_GROUP)) == ["ok"]


def test_predict_drops_members_below_declared_limit(counting_model):
    masses = predict_masses(
        counting_model, build_catalog(RICH_GROUP, RICH_GROUP[:9], mass_limit=10)
    )
    assert masses["n_members"].tolist() == [9, 9]
    assert masses["log_mhalo"][0] == pytest.approx(masses["log_mhalo"][1], abs=1e-9)
    deeper_limit_masses = predict_masses(
        counting_model, build_catalog(RICH_GROUP[:9], mass_limit=9)
    )
    assert masses["log_mhalo"][0] > deeper_limit_masses["log_mhalo"][0] + 0.05


def test_predict_drops_members_below_training_limit(counting_model):
    deep_catalog = build_catalog([*RICH_GROUP, 8.5, 8.4, 8.3], mass_limit=8)
    expected = predict_masses(counting_model, build_catalog(RICH_GROUP, mass_limit=9))
    pd.testing.assert_frame_equal(predict_masses(counting_model, deep_catalog), expected)


def test_status_depends_on_mass_limit_of_each_group(counting_model):
    catalog = build_catalog(*[RICH_GROUP] * 3, group_columns={"mass_limit": [9, 10.4, np.nan]})
    assert predict_statuses(counting_model, catalog) == ["ok", "too_shallow", "no_mass_limit"]


def test_mass_limit_is_validated_for_richness_within_true_radius(small_mock):
    model = halo_rf.fit(halo_rf.select_sample(small_mock), "all_members", "smooth")
    catalog = build_catalog(RICH_GROUP, mass_limit=9, membership="r200m")
    assert predict_statuses(model, catalog) == ["too_shallow"]


@pytest.mark.parametrize(
    ("membership", "expected_message"),
    [
        ("unspecified", f"definitions={{'membership': '{CYLINDER}'}}"),
        ("r200c", r"rule is r200c.*built-in model"),
        ("cylinder_500kpc_1000kms", "aperture_kpc=500 "),
    ],
)
def test_counting_model_requires_matching_membership(counting_model, membership, expected_message):
    with pytest.raises(InputError, match=expected_message):
        predict_masses(
            counting_model, build_catalog(RICH_GROUP, mass_limit=9, membership=membership)
        )


def test_estimates_below_min_estimate_are_masked(rank_model, small_mock):
    card = rank_model.card
    assert card.min_estimate >= 12.8 + 2 * card.rmse_dex
    masses = predict_masses(rank_model, small_mock)
    assert card.min_estimate <= masses["log_mhalo"].min() < card.min_estimate + 0.05
    assert (masses["status"] == "below_mass_range").sum() > 50


def test_model_of_incomplete_box_masks_low_mass_groups(excerpt, small_mock):
    training_sample = halo_rf.select_sample(excerpt, "survey", centres="halos")
    model = halo_rf.fit(training_sample, "all_members", "smooth")
    assert 12.7 < model.card.trained_on.complete_above < 13
    true_values = halo_rf.select_sample(small_mock, "survey", centres="halos").log_mhalo
    is_ok = predict_masses(model, small_mock)["status"] == "ok"
    assert is_ok[true_values < 12.6].mean() < 0.01
    assert is_ok[true_values > 13.5].mean() > 0.9


def test_status_marks_too_few_members(rank_model, counting_model):
    expected = ["ok", "too_few_members"]
    assert predict_statuses(rank_model, build_catalog(RICH_GROUP, RICH_GROUP[:6])) == expected
    assert predict_statuses(rank_model, build_catalog(RICH_GROUP, mass_limit=10.45)) == expected[1:]
    assert (
        predict_statuses(counting_model, build_catalog([10.6], [9.2], mass_limit=9.5)) == expected
    )


def test_status_marks_feature_outside_training_range(rank_model, tmp_path):
    model, expected = halo_rf.Model.load(rank_model.save(tmp_path)), ["features_out_of_range"]
    for sm7_range in (7, RICH_GROUP[6] - 0.2), (RICH_GROUP[6] + 0.2, 12):
        update = {"feature_ranges": model.card.feature_ranges | {"sm7": sm7_range}}
        restricted_model = replace(model, card=model.card.model_copy(update=update))
        assert predict_statuses(restricted_model, build_catalog(RICH_GROUP)) == expected
    assert predict_statuses(model, build_catalog([13.4, *RICH_GROUP[1:]])) == expected


def test_status_depends_on_redshift_of_each_group(rank_model):
    catalog = build_catalog(RICH_GROUP, RICH_GROUP, group_columns={"redshift": [0.05, 0.8]})
    assert predict_statuses(rank_model, catalog) == ["ok", "redshift_out_of_range"]
    assert predict_statuses(rank_model, catalog, max_redshift_offset=1) == ["ok", "ok"]


def test_status_marks_missing_central(rank_model):
    members = pd.DataFrame(
        {"group": np.repeat([1, 2], len(RICH_GROUP)), "stellar_mass": RICH_GROUP * 2}
    )
    members["central"] = (members.index == 0).astype(int)
    catalog = halo_rf.load_catalog(members, columns={"central": "central"})
    assert predict_statuses(rank_model, catalog) == ["ok", "no_central"]


def test_predict_rejects_other_measure_aperture_or_real_data(rank_model):
    with pytest.raises(InputError, match="has magnitudes, and this model takes stellar masses"):
        predict_masses(rank_model, build_catalog(RICH_GROUP_MAGNITUDES, columns=MAGNITUDE_COLUMN))
    with pytest.raises(InputError, match="stellar_aperture='2rhalf'"):
        predict_masses(
            rank_model, build_catalog(RICH_GROUP, definitions={"stellar_mass": "2rhalf"})
        )
    with pytest.raises(InputError, match="allow_mock=True"):
        halo_rf.predict(rank_model, build_catalog(RICH_GROUP))


def test_magnitude_model_validates_band_and_limit(fit_to_table):
    r_band = {"stellar_mass": "r", "magnitudes": "ab"}
    model = fit_to_table("all_members", magnitudes=True, definitions=r_band, mass_limit=-18)
    assert model.card.name.startswith("table_rmag-")

    def predict_group(**settings):
        magnitudes = RICH_GROUP_MAGNITUDES + [-18.4] * 20
        catalog = build_catalog(magnitudes, columns=MAGNITUDE_COLUMN, **settings)
        return predict_statuses(model, catalog)

    assert predict_group(definitions=r_band, mass_limit=-17) == ["ok"]
    assert predict_group(definitions=r_band, mass_limit=-19) == ["too_shallow"]
    with pytest.raises(InputError, match="as an absolute magnitude"):
        predict_group(definitions=r_band, mass_limit=17.77)
    with pytest.raises(InputError, match=r"has magnitudes \(K\), and this model takes"):
        predict_group(definitions={"stellar_mass": "K"})
    with pytest.raises(InputError, match="has stellar masses, and this model takes magnitudes"):
        predict_masses(model, build_catalog(RICH_GROUP, mass_limit=9))


def test_counting_model_requires_declarations_in_training(fit_to_table):
    with pytest.raises(InputError, match="training table declared no mass limit"):
        predict_masses(fit_to_table("all_members"), build_catalog(RICH_GROUP, mass_limit=9))
    settings = {"mass_limit": 9, "membership": "unspecified"}
    model = fit_to_table("all_members", **settings)
    with pytest.raises(InputError, match="training table declared no membership rule"):
        predict_masses(model, build_catalog(RICH_GROUP, **settings))


def test_high_redshift_model_masks_nearby_groups(fit_to_table):
    model = fit_to_table("top7", redshift=1)
    catalog = build_catalog(RICH_GROUP, RICH_GROUP, group_columns={"redshift": [0.05, 0.9]})
    assert predict_statuses(model, catalog) == ["redshift_out_of_range", "ok"]


def test_forest_masks_saturated_estimates(small_mock):
    sample = halo_rf.select_sample(small_mock)
    forest = halo_rf.fit(sample.take(sample.log_mhalo < 13.9), n_estimators=20)
    masses = predict_masses(forest, small_mock).query("n_members >= 7")
    assert set(masses["status"][sample.log_mhalo > 14.1]) == {"above_mass_range"}


def test_model_of_survey_ranks_most_massive_member_first(counting_model):
    members = {"group": [1, 1, 2, 2], "stellar_mass": [11, 10] * 2, "central": [1, 0, 0, 1]}
    settings = {"columns": {"central": "central"}, "definitions": {"membership": CYLINDER}}
    catalog = halo_rf.load_catalog(pd.DataFrame(members), mass_limit=9, **settings)
    first_mass, second_mass = predict_masses(counting_model, catalog)["log_mhalo"]
    assert first_mass == pytest.approx(second_mass)


def test_rank_model_uses_all_resolved_members_of_box(rank_model, small_mock):
    has_enough_members = predict_masses(rank_model, small_mock)["status"] != "too_few_members"
    assert has_enough_members.sum() == len(halo_rf.select_sample(small_mock))


def test_extra_scatter_widens_intervals_in_quadrature(rank_model):
    baseline_row, widened_row = (
        predict_masses(rank_model, build_catalog(RICH_GROUP), extra_scatter_dex=scatter).iloc[0]
        for scatter in (0, 0.3)
    )
    expected = np.hypot(baseline_row["hi68"] - baseline_row["log_mhalo"], 0.3)
    assert widened_row["hi68"] - widened_row["log_mhalo"] == pytest.approx(expected, rel=0.01)


def test_prediction_records_its_provenance(rank_model, small_mock):
    masses = predict_masses(rank_model, small_mock)
    assert not masses.duplicated(["dataset", "halo_id"]).any()
    assert set(masses["trained_on"]) == {"mock"}
    assert "within the simulation" in masses.attrs["caveats"][0]
    assert "model=None" in masses.attrs["remedies"]["below_mass_range"]
    assert rank_model.card.overlaps_training_data(halo_rf.select_sample(small_mock))
    independent_mock = halo_rf.load_catalog(scale=0.05, seed=1)
    assert not rank_model.card.overlaps_training_data(halo_rf.select_sample(independent_mock))


def test_magnitude_systems_are_validated_and_converted(excerpt_path):
    box = halo_rf.load_catalog("tng100", path=excerpt_path, band="K")
    model = halo_rf.fit(halo_rf.select_sample(box), "central", "linear")

    def predict_mass(magnitude, system, band="K", **settings):
        settings["definitions"] = {"stellar_mass": band, "magnitudes": system}
        catalog = build_catalog([magnitude], columns=MAGNITUDE_COLUMN, **settings)
        return predict_masses(model, catalog)["log_mhalo"][0]

    expected = pytest.approx(predict_mass(-26.5, "vega"))
    assert predict_mass(-26.5 + 1.85, "ab") == expected
    assert predict_mass(-26.5 - 5 * np.log10(0.7), "vega_h", h=0.7) == expected
    with pytest.raises(InputError, match="system of the magnitudes is not declared"):
        predict_mass(-26.5, "unspecified")
    with pytest.raises(InputError, match="band is not declared"):
        predict_mass(-26.5, "vega", band="unspecified")
    with pytest.raises(InputError, match="apparent"):
        predict_mass(15, "vega")


def test_unknown_aperture_is_treated_as_undeclared(rank_model):
    catalog = build_catalog(RICH_GROUP, definitions={"stellar_mass": "petrosian"})
    masses = predict_masses(rank_model, catalog)
    pd.testing.assert_frame_equal(masses, predict_masses(rank_model, build_catalog(RICH_GROUP)))
    assert any("petrosian" in note for note in masses.attrs["caveats"])


def test_status_marks_features_jointly_out_of_range(excerpt):
    model = halo_rf.fit(halo_rf.select_sample(excerpt), "top7", "smooth")
    outliers = [[12.1, *np.linspace(sm2, sm2 - 1, 6)] for sm2 in (8, 9.5)]
    statuses = predict_statuses(model, build_catalog(RICH_GROUP, *outliers))
    assert statuses == ["ok", *["features_out_of_range"] * 2]


@pytest.mark.parametrize("features", ["top7", "all_members"])
def test_model_of_incomplete_box_is_unbiased_despite_isolated_dwarfs(excerpt, real_data, features):
    model = halo_rf.fit(halo_rf.select_sample(excerpt, "survey"), features, "smooth")
    catalog = halo_rf.load_catalog(
        pd.read_csv(real_data / "sky" / "tng100.csv.gz"),
        columns={"group": "true_halo", "stellar_mass": "log_mstar", "halo_mass": "true_log_mhalo"},
        mass_limit=9,
        definitions={"membership": CYLINDER},
    )
    scores = compute_transfer_scores(model, catalog)
    assert scores["groups"] > 30
    assert abs(scores["bias"]) < 0.4
    assert scores["coverage95"] > 0.9


def test_transfer_error_applies_to_modified_training_data(rank_model, small_mock):
    rescaled_mock = halo_rf.load_catalog(scale=0.02, boxes={"tng100": {"mstar_factor": 1.4}})
    assert predict_masses(rank_model, rescaled_mock)["sigma_sys"].min() > 0.3
    assert predict_masses(rank_model, small_mock, shift_dex=0.1)["sigma_sys"].min() > 0.3

    def load_table(frame):
        return halo_rf.load_catalog(frame, columns={"halo_mass": "halo_mass"})

    members = build_flux_limited_table(small_mock)
    model = halo_rf.fit(halo_rf.select_sample(load_table(members), min_members=1), [1], "linear")
    assert predict_masses(model, load_table(members))["sigma_sys"].max() == 0
    rescaled_members = members.assign(stellar_mass=members["stellar_mass"] + 0.3)
    extended_members = pd.concat([members, rescaled_members.assign(group=members["group"] + 10**6)])
    for modified_members in (rescaled_members, extended_members):
        assert predict_masses(model, load_table(modified_members))["sigma_sys"].min() > 0.3


def test_model_of_undeclared_magnitudes_rejects_other_catalogues(fit_to_table):
    catalog = build_catalog(RICH_GROUP_MAGNITUDES, columns=MAGNITUDE_COLUMN)
    with pytest.raises(InputError, match="did not declare the band and the system"):
        predict_masses(fit_to_table("top7", magnitudes=True), catalog)


@pytest.mark.parametrize("true_limit", [9.3, 9.5, 9.9])
def test_error_for_wrong_mass_limit_suggests_true_limit(counting_model, small_mock, true_limit):
    members = halo_rf.select_sample(small_mock, "survey", mass_limit=true_limit, seed=1).members
    groups = np.split(members.log_mstar, members.offsets[1:-1])
    with pytest.raises(InputError, match="not complete down to") as error_info:
        predict_masses(counting_model, build_catalog(*groups, mass_limit=9))
    suggested_limit = float(re.search(r"mass_limit=(\d+\.\d+)", str(error_info.value))[1])
    assert suggested_limit == pytest.approx(true_limit, abs=0.03)
    statuses = predict_statuses(counting_model, build_catalog(*groups, mass_limit=suggested_limit))
    assert statuses.count("ok") > len(groups) / 2


def test_transfer_error_applies_only_outside_training_simulation(rank_model):
    same_simulation_masses = predict_masses(
        rank_model, halo_rf.load_catalog(scale=0.02, seed=1)
    ).dropna()
    assert (same_simulation_masses["sigma_sys"] == 0).all()
    half_widths = (same_simulation_masses["hi68"] - same_simulation_masses["lo68"]) / 2
    assert same_simulation_masses["sigma_stat"].to_numpy() == pytest.approx(half_widths)
    table_masses = predict_masses(rank_model, build_catalog(RICH_GROUP)).iloc[0]
    assert table_masses["sigma_sys"] > 0.3
    total_error = np.hypot(table_masses["sigma_stat"], table_masses["sigma_sys"])
    assert (table_masses["hi68"] - table_masses["lo68"]) / 2 == pytest.approx(total_error, rel=0.02)


@pytest.mark.parametrize(
    ("catalog_name", "baseline_ok_count"), [("cosmos", 87), ("tng100", 90), ("mocks", 385)]
)
def test_intervals_of_excerpt_model_cover_other_catalogues(
    excerpt, real_data, catalog_name, baseline_ok_count
):
    model = halo_rf.fit(halo_rf.select_sample(excerpt), "top7", "smooth")
    scores = compute_transfer_scores(model, build_catalog_loaders(real_data)[catalog_name]())
    assert scores["groups"] >= 0.9 * baseline_ok_count
    assert scores["coverage68"] >= 0.55
    assert scores["coverage95"] >= 0.88
    assert scores["half_width"] <= 0.4


def test_shift_applies_to_stellar_masses_and_limit(counting_model):
    catalog = build_catalog(RICH_GROUP, mass_limit=9.25)
    shifted_catalog = build_catalog(np.add(RICH_GROUP, 0.125), mass_limit=9.375)
    pd.testing.assert_frame_equal(
        predict_masses(counting_model, catalog, shift_dex=0.125),
        predict_masses(counting_model, shifted_catalog),
    )


@pytest.mark.slow
def test_counting_model_is_unbiased_on_independent_flux_limited_mock():
    training_sample = halo_rf.select_sample(
        halo_rf.load_catalog(), "survey", mass_limit=[8.5, 10.5]
    )
    model = halo_rf.fit(training_sample, "all_members", "smooth")
    members = build_flux_limited_table(halo_rf.load_catalog(seed=1))
    catalog = halo_rf.load_catalog(
        members, columns={"mass_limit": "limit"}, definitions={"membership": CYLINDER}
    )
    masses = predict_masses(model, catalog, transfer_scatter_dex=0)
    groups = masses.join(members.groupby("group").first(), on="halo_id")
    assert (groups["n_members"] == 1).mean() > 0.5
    for _, tercile in groups.groupby(pd.qcut(groups["distance"], 3)):
        is_ok = tercile["status"] == "ok"
        assert is_ok[tercile["halo_mass"] > model.card.min_estimate].mean() >= 0.9
        valid_groups = tercile[is_ok]
        assert abs((valid_groups["log_mhalo"] - valid_groups["halo_mass"]).mean()) < 0.05
        coverage = (
            valid_groups["halo_mass"].between(valid_groups["lo68"], valid_groups["hi68"]).mean()
        )
        assert coverage == pytest.approx(0.68, abs=0.05)
