"""The built-in model's masses for externally defined groups."""

import numpy as np
import pandas as pd
import pytest

import halo_rf
from halo_rf.errors import InputError
from halo_rf.finder.survey import compute_ra_dec

QUANTILE_COLUMNS = ["lo95", "lo68", "log_mhalo", "hi68", "hi95"]


@pytest.fixture
def members(mock):
    """The true groups of `mock`, with positions and redshifts."""
    survey = mock.survey
    ra, dec = compute_ra_dec(survey.direction)
    columns = {"group": mock.central_index, "stellar_mass": survey.log_mstar}
    return pd.DataFrame(columns | {"ra": ra, "dec": dec, "redshift": survey.redshift})


def test_predict_estimates_masses_from_stellar_masses_only(members, mock):
    true_log_mhalo = pd.Series(mock.log_mhalo, name="true").dropna()
    masses = halo_rf.predict(None, members[["group", "stellar_mass"]]).set_index("halo_id")
    masses = masses.join(true_log_mhalo, how="inner")
    assert (masses["status"] == "ok").all()
    assert masses["true"].between(masses["lo95"], masses["hi95"]).mean() > 0.85
    assert (masses["log_mhalo"] - masses["true"]).abs().mean() < 0.3


def test_predict_widens_intervals_for_out_of_distribution_survey(members):
    baseline = halo_rf.predict(None, members)
    # Compressed to a number density above that of every training universe.
    dense_masses = halo_rf.predict(None, members.assign(dec=90 - (90 - members["dec"]) / 5))
    assert "is unlike" in str(dense_masses.attrs)
    assert "is unlike" not in str(baseline.attrs)
    assert dense_masses["sigma_sys"].median() > 1.5 * baseline["sigma_sys"].median()


def test_predict_ignores_velocities_from_photometric_redshifts(members):
    members = members[members.groupby("group")["ra"].transform("size") > 2]
    noise = np.random.default_rng(0).normal(0, 0.004, len(members))
    exact_masses = halo_rf.predict(None, members)
    noisy_masses = halo_rf.predict(
        None, members.assign(redshift=np.abs(members["redshift"] + noise))
    )
    assert "photometric" in str(noisy_masses.attrs)
    assert "photometric" not in str(exact_masses.attrs)
    assert abs((noisy_masses["log_mhalo"] - exact_masses["log_mhalo"]).median()) < 0.15


def test_predict_rejects_group_with_widely_separated_members():
    columns = {"group": [1, 1, 2, 2], "stellar_mass": [10.5, 10] * 2, "redshift": 0.02}
    masses = halo_rf.predict(
        None, pd.DataFrame(columns | {"ra": [150, 150.1, 160, 190], "dec": 2.0})
    )
    assert masses["status"].tolist() == ["ok", "too_wide"]
    assert masses.loc[1, QUANTILE_COLUMNS].isna().all()


def test_predict_accepts_small_groups_and_flags_mass_below_range():
    table = pd.DataFrame({"group": [1, 1, 1, 2, 3], "stellar_mass": [10.9, 10.1, 9.4, 9.5, 5.5]})
    masses = halo_rf.predict(None, table)
    assert masses["status"].tolist() == ["ok", "ok", "below_mass_range"]
    assert 13.3 > masses["log_mhalo"][0] > 12 > masses["log_mhalo"][1] > 11
    assert masses.loc[2, QUANTILE_COLUMNS].isna().all()


def test_predict_converts_magnitudes_and_widens_intervals():
    def predict_from_magnitudes(band):
        table = pd.DataFrame({"group": 1, "M": [-21.7, -20.2, -19.2]})
        definitions = {"stellar_mass": band, "magnitudes": "ab"}
        catalog = halo_rf.load_catalog(table, columns={"magnitude": "M"}, definitions=definitions)
        return halo_rf.predict(None, catalog).iloc[0]

    table = pd.DataFrame({"group": 1, "stellar_mass": [10.84, 10.12, 9.64]})
    expected, actual = halo_rf.predict(None, table).iloc[0], predict_from_magnitudes("r")
    assert actual["log_mhalo"] == pytest.approx(expected["log_mhalo"], abs=0.05)
    assert actual["sigma_sys"] > expected["sigma_sys"]
    with pytest.raises(InputError, match="Name the nearest"):
        predict_from_magnitudes("F814W")
