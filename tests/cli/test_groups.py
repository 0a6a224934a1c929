"""`halo-rf groups`, on a generated survey that was not in training, and on the real ECO survey."""

import re
from dataclasses import replace
from itertools import count
from pathlib import Path

import astropy.table
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.transform import Rotation

import halo_rf
from halo_rf import threads
from halo_rf.constants import LIGHT_KMS
from halo_rf.cosmology import convert_mass
from halo_rf.finder.mocks import generate_universe_survey
from halo_rf.finder.survey import compute_directions, compute_ra_dec
from halo_rf.finder.training import BUILTIN_DIRECTORY

MASS_COLUMNS = ["log_mhalo", "lo68", "hi68", "lo95", "hi95"]
FIGURE_NAMES = ["sky_map", "wedge", "mass_limit", "mass_function"]
# Loading the built-in model from its directory avoids registering it in each test's store.
BASE_OVERRIDES = ("dataset.path=survey.csv", "out=out", f"model_uri={BUILTIN_DIRECTORY}")


@pytest.fixture(scope="module")
def survey():
    """A nearby survey with a sharp mass limit, in random row order."""
    for universe_index in count():
        mock = generate_universe_survey(universe_index, True, 99)
        redshift, log_mstar = mock.survey.redshift, mock.survey.log_mstar
        mass_limit = mock.survey.mass_limit.max()
        if redshift.max() < 0.05 and mass_limit < 9.5 and np.sum(log_mstar > mass_limit) > 2500:
            break
    ra, dec = compute_ra_dec(mock.survey.direction)
    frame = pd.DataFrame(
        {
            "ra": ra,
            "dec": dec,
            "cz": (redshift * LIGHT_KMS).round(1),
            "stellar_mass": log_mstar.round(2),
            "true_log_mhalo": mock.log_mhalo,
            "is_true_central": mock.is_central,
        }
    )
    frame = frame[(frame["stellar_mass"] >= mass_limit) & (frame["cz"] > 700)]
    return frame.sample(frac=1, random_state=0).reset_index(drop=True)


def run_groups(cli, frame, *overrides, figures=False):
    """Return the command's stdout, its galaxy table and its group table."""
    frame.to_csv("survey.csv", index=False)
    stdout = cli("groups", *BASE_OVERRIDES, f"figures={figures}", *overrides)
    return stdout, pd.read_csv("out/galaxy_masses.csv"), pd.read_csv("out/group_masses.csv")


def capture_input_error(cli, frame, *overrides):
    frame.to_csv("survey.csv", index=False)
    return cli.assert_input_error("groups", *BASE_OVERRIDES, *overrides)


def parse_overrides(message):
    """Return the overrides that `message` suggests."""
    return [override.rstrip(".,)") for override in re.findall(r"[a-z][\w.]*=\S+", message)]


def add_magnitudes(frame):
    return frame.assign(r=-2.5 * (frame["stellar_mass"] - 2.2))


def test_groups_writes_consistent_tables_summary_and_figures(cli, survey):
    stdout, galaxies, groups = run_groups(cli, survey, "model_uri=null", figures=True)
    assert list(galaxies)[:9] == ["group_id", "is_central", "p_central", *MASS_COLUMNS, "status"]
    assert list(groups)[:5] == ["group_id", "n_members", "ra", "dec", "redshift"]
    assert list(groups)[5:11] == [*MASS_COLUMNS, "status"]
    assert (galaxies["status"] == "ok").mean() > 0.99
    assert (galaxies["log_mhalo"] - survey["true_log_mhalo"]).abs().median() < 0.35
    assert (galaxies["is_central"] == survey["is_true_central"]).mean() > 0.8

    # The two tables agree, and each group has the position of its most massive galaxy.
    members = survey.join(galaxies).query("status != 'duplicate'").groupby("group_id")
    assert members.size().tolist() == groups["n_members"].tolist()
    centrals = survey.join(galaxies).query("is_central == 1").sort_values("group_id")
    assert centrals["stellar_mass"].tolist() == members["stellar_mass"].max().tolist()
    shared_columns = ["ra", "dec", *MASS_COLUMNS]
    np.testing.assert_allclose(centrals[shared_columns], groups[shared_columns])
    np.testing.assert_allclose(members["cz"].mean(), groups["redshift"] * LIGHT_KMS, atol=0.1)
    quantiles = groups[["lo95", "lo68", "log_mhalo", "hi68", "hi95"]].dropna()
    assert (np.diff(quantiles, axis=1) >= 0).all()

    assert stdout.startswith("model_uri=models:/builtin-finder-200m/1\n")
    assert "a halo model" in stdout
    assert f"Limit: log M* {survey['stellar_mass'].min():.2f} (estimated" in stdout
    assert stdout.startswith(Path("out/summary.txt").read_text("utf-8").strip())
    assert sorted(path.stem for path in Path("out").glob("*.png")) == sorted(FIGURE_NAMES)


def test_groups_is_invariant_to_row_order_and_sky_rotation(cli, survey):
    expected = run_groups(cli, survey)[1]
    direction = compute_directions(survey["ra"].to_numpy(), survey["dec"].to_numpy())
    rotation_to_pole = Rotation.align_vectors([[0, 0, -1]], [direction.mean(axis=0)])[0]
    ra, dec = compute_ra_dec(rotation_to_pole.apply(direction))
    rotated_survey = survey.assign(ra=ra, dec=dec).sample(frac=1, random_state=1)
    actual = run_groups(cli, rotated_survey)[1].set_axis(rotated_survey.index).sort_index()
    pd.testing.assert_frame_equal(actual, expected, atol=2e-3)


def test_galaxy_table_has_status_for_every_input_row(cli, survey):
    invalid_galaxies = survey[:7].assign(quality=[1, 1, 0, 1, 1, 1, 1])
    invalid_galaxies.loc[1, "stellar_mass"] = np.nan
    invalid_galaxies.loc[3:5, "cz"] = [-150, 300, 1.5 * LIGHT_KMS]
    invalid_galaxies.loc[6, ["cz", "stellar_mass"]] = [survey["cz"].max() + 3000, 6.2]
    frame = pd.concat([survey.assign(quality=1), invalid_galaxies], ignore_index=True)
    frame["name"] = [f"G{row}" for row in frame.index]
    stdout, galaxies, groups = run_groups(
        cli, frame, "+dataset.min.quality=1", "dataset.columns.galaxy=name"
    )
    assert galaxies["galaxy_id"].tolist() == frame["name"].tolist()
    appended_galaxies = galaxies[-7:]
    assert appended_galaxies["status"].tolist() == [
        *("duplicate", "missing_value", "cut"),
        *["redshift_out_of_range"] * 3,
        "below_mass_range",
    ]
    shared_columns = ["group_id", *MASS_COLUMNS]
    assert appended_galaxies.iloc[0][shared_columns].equals(galaxies.iloc[0][shared_columns])
    assert appended_galaxies[1:][MASS_COLUMNS].isna().all(axis=None)
    assert (appended_galaxies["group_id"][1:6] == -1).all()
    assert galaxies["is_central"].sum() == len(groups)
    assert re.search(r" 3 +0  redshift_out_of_range", stdout)


def test_group_at_edge_is_flagged_and_widened(cli, survey):
    _, galaxies, groups = run_groups(cli, survey)
    cluster = groups.query("near_edge == 0").nlargest(1, "n_members").iloc[0]
    central_row = survey.loc[galaxies["group_id"] == cluster["group_id"], "stellar_mass"].idxmax()
    original_offset = galaxies.loc[central_row, "hi95"] - cluster["log_mhalo"]
    for column in ("cz", "dec"):
        distance = survey[column] - survey.loc[central_row, column]
        truncated_survey = survey[distance >= 0 if distance.median() > 0 else distance <= 0]
        central = (
            run_groups(cli, truncated_survey)[1].set_axis(truncated_survey.index).loc[central_row]
        )
        assert central["near_edge"] == 1
        assert central["hi95"] - central["log_mhalo"] > original_offset


def test_halo_mass_setting_converts_masses(cli, survey):
    m200m = run_groups(cli, survey[:300])[2]
    stdout, _, m500c = run_groups(cli, survey[:300], "selection.halo_mass=500c")
    assert "M500c" in stdout
    assert (m200m["log_mhalo"] - m500c["log_mhalo"]).between(0.15, 0.45).all()


@pytest.mark.parametrize("command", ["groups", "predict"])
def test_workers_setting_limits_threads(cli, survey, monkeypatch, command):
    pool_sizes, executor_class = [], threads.ThreadPoolExecutor

    def create_executor(thread_count, **options):
        pool_sizes.append(thread_count)
        return executor_class(thread_count, **options)

    monkeypatch.setattr(threads, "ThreadPoolExecutor", create_executor)
    monkeypatch.setattr(threads, "_ROWS_PER_TASK", 50)
    survey[:300].assign(group=range(1, 301)).to_csv("survey.csv", index=False)
    arguments = (command, "dataset=table", *BASE_OVERRIDES)
    arguments += ("figures=false",) if command == "groups" else ()
    cli(*arguments, "parallel.workers=1")
    assert not pool_sizes
    cli(*arguments, "parallel.workers=3")
    assert max(pool_sizes) == 3


@pytest.mark.slow
def test_output_formats_match_csv(cli, survey):
    frame = survey[:50].assign(name=[f"G{row}" for row in range(50)])
    frame.loc[3, "cz"] = np.nan
    expected = run_groups(cli, frame, "dataset.columns.galaxy=name")[1]
    command = ("groups", *BASE_OVERRIDES, "dataset.columns.galaxy=name", "figures=false")
    for file_format in ("parquet", "fits", "ecsv", "vot", "hdf5"):
        cli(*command, f"format={file_format}", f"out={file_format}")
        path = f"{file_format}/galaxy_masses.{file_format}"
        if file_format == "parquet":
            actual = pd.read_parquet(path)
        else:
            table = astropy.table.Table.read(path)
            table.convert_bytestring_to_unicode()
            actual = table.to_pandas()
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False)

    frame.assign(name="é" + frame["name"]).to_csv("survey.csv", index=False)
    cli(*command, *parse_overrides(cli.assert_input_error(*command, "format=fits")))
    assert astropy.table.Table.read("out/galaxy_masses.ecsv")["galaxy_id"][0] == "éG0"


@pytest.mark.parametrize("galaxy_count", [1, 3, 40])
def test_groups_accepts_very_small_catalogue(cli, survey, galaxy_count):
    stdout, galaxies, _ = run_groups(cli, survey[:galaxy_count], figures=galaxy_count == 1)
    assert galaxies["log_mhalo"].notna().all()
    assert "Area: unknown" in stdout


def test_groups_loads_saved_finder(cli, survey):
    halo_rf.load_model().save("finder")
    stdout, galaxies, _ = run_groups(cli, survey[:200], "model_uri=finder")
    assert stdout.splitlines()[0].endswith("finder")
    pd.testing.assert_frame_equal(galaxies, run_groups(cli, survey[:200])[1])


def test_find_groups_matches_command_and_draws_figures(cli, survey):
    frame = add_magnitudes(survey[:400])
    galaxies = run_groups(cli, frame, "dataset.columns.magnitude=r", "survey.completeness=0.5")[1]
    result = halo_rf.find_groups(frame, columns={"magnitude": "r"}, survey={"completeness": 0.5})
    np.testing.assert_allclose(result.galaxies[MASS_COLUMNS], galaxies[MASS_COLUMNS])
    assert len(repr(result)) < 80
    assert "survey['completeness']" in result.summary
    (axes,) = result.figure("mass_limit").axes
    assert axes.yaxis_inverted()
    assert sorted(axes.lines[0].get_ydata()) == pytest.approx(sorted(frame["r"]))


def test_finder_trained_on_mock_requires_allow_mock(cli, survey):
    model = halo_rf.load_model()
    replace(model, card=model.card.model_copy(update={"is_mock": True})).save("mock")
    assert "allow_mock=true" in capture_input_error(cli, survey[:50], "model_uri=mock")
    galaxies = run_groups(cli, survey[:50], "model_uri=mock", "allow_mock=true")[1]
    assert galaxies["log_mhalo"].notna().all()


def test_magnitudes_approximate_stellar_mass_result(cli, survey):
    expected = run_groups(cli, survey)[1]
    frame = add_magnitudes(survey).drop(columns="stellar_mass")
    stdout, actual, _ = run_groups(cli, frame, "dataset.columns.magnitude=r")
    assert "Limit: magnitude -" in stdout
    assert (actual["log_mhalo"] - expected["log_mhalo"]).abs().median() < 0.25


def test_intervals_from_magnitudes_include_cosmic_variance(real_data):
    frame = pd.read_csv(real_data / "sky" / "eco-mock-1.csv.gz")
    cluster_field = frame[frame["ra"].between(163, 175) & frame["dec"].between(16, 27)]
    r_band = {"stellar_mass": "r", "magnitudes": "ab"}
    result = halo_rf.find_groups(cluster_field, columns={"magnitude": "abs_r"}, definitions=r_band)
    galaxies = result.galaxies.assign(true=cluster_field["true_log_mhalo"].to_numpy())
    centrals = galaxies.query("is_central == 1")
    assert centrals["true"].between(centrals["lo95"], centrals["hi95"]).mean() > 0.7


def test_summary_reports_sparse_survey_as_out_of_distribution(survey):
    assert "times too few galaxies" in halo_rf.find_groups(survey[::12]).summary


def test_invalid_stellar_mass_masks_only_its_galaxy(survey):
    galaxies = halo_rf.find_groups(survey).galaxies
    richest_group_id = galaxies["group_id"].mode()[0]
    satellite_row = galaxies.query(f"group_id == {richest_group_id} and is_central == 0").index[0]
    corrupted_survey = survey.copy()
    corrupted_survey.loc[satellite_row, "stellar_mass"] = 13.45
    statuses = halo_rf.find_groups(corrupted_survey).galaxies["status"]
    assert statuses.index[statuses == "above_mass_range"].tolist() == [satellite_row]


@pytest.mark.parametrize(
    "invalid_override",
    ["dataset.mass_limit=7.5", "dataset.mass_limit=11.9", "dataset.area_deg2=0.5"],
)
def test_error_hint_restores_default_result(cli, survey, invalid_override):
    expected = run_groups(cli, survey)[1]
    hint = parse_overrides(capture_input_error(cli, survey, invalid_override))
    pd.testing.assert_frame_equal(run_groups(cli, survey, invalid_override, *hint)[1], expected)


def test_groups_rejects_survey_outside_redshift_range(cli, survey):
    distant_galaxies = survey[:300].assign(cz=survey["cz"] + 2 * LIGHT_KMS)
    assert "at redshifts 0.002 to" in capture_input_error(cli, distant_galaxies)


def test_reference_table_calibrates_masses(cli, survey):
    _, galaxies, groups = run_groups(cli, survey)
    richest_groups = groups.nlargest(15, "n_members")
    redshift = richest_groups["redshift"].to_numpy()
    log_m500c = convert_mass(richest_groups["log_mhalo"].to_numpy() + 0.3, redshift, "200m", "500c")
    clusters = richest_groups[["ra", "dec", "redshift"]].assign(M500=10 ** (log_m500c - 14))
    background_cluster = clusters[:1].assign(redshift=0.3)
    pd.concat([clusters, background_cluster]).to_csv("xray.csv", index=False)
    reference = (
        "reference.path=xray.csv",
        "reference.columns.halo_mass=M500",
        "reference.units.halo_mass=1e14_msun",
    )
    message = capture_input_error(cli, survey, *reference, "calibrate=true")
    assert "reference.definitions.halo_mass" in message
    assert "reference.columns" in capture_input_error(cli, survey, reference[0])
    reference += ("reference.definitions.halo_mass=500c",)

    stdout, uncalibrated_galaxies, _ = run_groups(cli, survey, *reference)
    assert "15 of 16 reference clusters" in stdout
    assert "as estimated: offset -0.30 dex" in stdout
    pd.testing.assert_frame_equal(uncalibrated_galaxies, galaxies)

    hint = parse_overrides(stdout)[-1]
    _, galaxies, calibrated_groups = run_groups(cli, survey, *reference, hint, figures=True)
    changes = calibrated_groups["log_mhalo"] - groups["log_mhalo"]
    # With 15 references, the shrinkage is small.
    assert 0.2 < changes[richest_groups.index].median() < 0.3
    assert changes[groups["log_mhalo"].idxmin()] < 0.05
    assert galaxies["log_mhalo"].max() == calibrated_groups["log_mhalo"].max()
    assert Path("out/calibration.png").exists()


def test_reference_column_calibrates_masses(cli, survey):
    frame = survey.assign(reference=survey["true_log_mhalo"] + 0.4)
    reference = ("dataset.columns.halo_mass=reference", "dataset.definitions.halo_mass=200m")
    groups = run_groups(cli, frame, *reference, "calibrate=true")[2]
    assert abs((groups["log_mhalo"] - groups["log_mhalo_reference"]).median()) < 0.05
    scores = pd.read_csv("out/calibration.csv").iloc[-1]
    assert scores["coverage68"] == pytest.approx(0.68, abs=0.05)
    assert "a calibration needs 5" in capture_input_error(cli, survey, "calibrate=true")


@pytest.mark.slow
def test_groups_agrees_with_eco_catalogue(cli, real_data):
    path = real_data / "eco" / "ECO_DR1_withradec.csv"
    columns = {"ra": "RADEG", "dec": "DEDEG", "cz": "CZ", "stellar_mass": "LOGMSTAR"}
    overrides = [f"dataset.columns.{key}={name}" for key, name in columns.items()]
    stdout = cli("groups", "dataset=table", f"dataset.path={path}", *overrides, "out=out")
    galaxies = pd.read_csv("out/galaxy_masses.csv").join(pd.read_csv(path))
    assert galaxies["log_mhalo"].notna().mean() > 0.99
    centrals = galaxies.query("is_central == 1 and FC == 1")  # according to both finders
    assert centrals["log_mhalo"].corr(centrals["LOGMH"]) > 0.8
    # ECO's published masses are 0.3 dex below those of its X-ray clusters.
    assert 0 < (centrals["log_mhalo"] - centrals["LOGMH"]).median() < 0.5
    assert re.search(r"Area: 4,[78]\d\d", stdout)  # RA 130.05 to 237.45, Dec -1 to 49.85
    coma = pd.read_csv("out/group_masses.csv").nlargest(1, "n_members").iloc[0]
    assert (coma["ra"], coma["dec"]) == pytest.approx((195, 28), abs=0.5)
    assert coma["near_edge"] == 1
