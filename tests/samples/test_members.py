import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from halo_rf import InputError
from halo_rf.catalogs.catalog import Origin
from halo_rf.catalogs.members import Members
from halo_rf.config import load_preset
from halo_rf.samples.features import FeatureInput, FeatureSettings, find_feature

MASSES = st.sampled_from([8.0, 9.5, 11.0]) | st.floats(6, 13)
GROUPS = st.lists(st.lists(MASSES, max_size=9), min_size=1, max_size=8)


def split_groups(members):
    return [masses.tolist() for masses in np.split(members.log_mstar, members.offsets[1:-1])]


def build_members(groups):
    counts = np.array([len(masses) for masses in groups])
    return Members.from_counts(counts, np.array([mass for masses in groups for mass in masses]))


def compute_features(feature_names, members, mass_limit, origin):
    groups = FeatureInput(members, mass_limit, origin)
    return pd.DataFrame({name: find_feature(name).compute(groups) for name in feature_names})


@given(GROUPS, st.integers(0, 99), st.booleans())
def test_from_unsorted_sorts_within_groups_for_any_row_order(groups, seed, marks_centrals):
    source = build_members(groups)
    order = np.random.default_rng(seed).permutation(len(source.log_mstar))
    log_mstar = source.log_mstar[order]
    is_central = source.is_central[order] if marks_centrals else None
    arguments = len(groups), source.group[order], log_mstar, is_central
    members = Members.from_unsorted(*arguments, {"doubled": 2 * log_mstar})
    assert members["doubled"].tolist() == (2 * members.log_mstar).tolist()
    assert split_groups(Members.from_unsorted(*arguments)) == split_groups(members)
    start = int(marks_centrals)
    expected = [masses[:start] + sorted(masses[start:], reverse=True) for masses in groups]
    assert split_groups(members) == expected


@given(GROUPS, MASSES)
def test_drop_satellites_below_retains_centrals(groups, limit):
    members = build_members(groups).drop_satellites_below(np.full(len(groups), limit))
    expected = [masses[:1] + [mass for mass in masses[1:] if mass >= limit] for masses in groups]
    assert split_groups(members) == expected


def test_mass_features_match_known_values():
    members = build_members([[11.0, 10.0, 9.0, 7.0], [10.0]])
    feature_names = ["sm2", "gap1_2", "sum2", "total", "richness"]
    actual = compute_features(feature_names, members, np.array([8.0, 9.0]), Origin(name="test"))
    expected = [10, 1, np.log10(1.1e11), np.log10(1.11e11), np.log10(3)]
    assert actual.iloc[0].tolist() == pytest.approx(expected)
    assert actual["sm2"][1] < 9
    assert actual.iloc[1, 2:].tolist() == pytest.approx([10, 10, 0])


def test_column_features_match_known_values():
    columns = {
        "r_proj_kpc": np.array([0, 100, 400, 50, 0.0]),
        "v_los_kms": np.array([0, 300, -300, 900, 0.0]),
        "p mem": np.array([1, np.nan, 0.5, 0.1, 0.9]),
    }
    members = build_members([[11.0, 10.0, 9.0, 7.0], [10.0]]).replace_columns(columns)
    expected = {
        "sigma_v": np.log10([np.hypot(300, 30), 30]),
        "median_radius": np.log10([np.hypot(100, 30), 30]),
        "richness_250kpc": np.log10([2, 1]),
        "total_250kpc": np.log10([1.1e11, 1e10]),
        "mean:p mem": [0.75, 0.9],
        "rank3:p mem": [0.5, np.nan],
    }
    actual = compute_features(expected, members, np.array([8.0, 9.0]), Origin(name="test"))
    pd.testing.assert_frame_equal(actual, pd.DataFrame(expected))


def test_total_of_magnitudes_sums_luminosity():
    origin = Origin(name="test", magnitudes=True)
    members = build_members([[origin.from_user_units(-20.0)] * 2])
    actual = compute_features(["sm1", "total"], members, np.array([np.nan]), origin)
    assert actual.iloc[0].tolist() == pytest.approx([-20, -20 - 2.5 * np.log10(2)])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"ranks": [1, 1]}, "repeated"),
        ({"ranks": [0]}, "greater than or equal to 1"),
        ({"ranks": []}, "No features"),
        ({"extra": ["gap2_1"]}, "no feature"),
        ({"extra": ["sum99999999999"]}, "maximum rank"),
        ({"extra": ["mass_limit"]}, "automatically"),
    ],
)
def test_feature_settings_reject_invalid_values(values, message):
    with pytest.raises(InputError, match=message):
        FeatureSettings.parse(load_preset("features", "top7", **values), "features")
