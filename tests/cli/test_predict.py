"""`halo-rf predict`, and its agreement with `halo_rf.predict` and with MLflow's pyfunc."""

import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest

import halo_rf
from halo_rf.constants import LIGHT_KMS
from halo_rf.cosmology import convert_mass
from halo_rf.models.intervals import Conditions
from halo_rf.tracking.pyfunc import _load_pyfunc
from tests.cli_helpers import (
    QUICK,
    SMALL,
    find_free_port,
    is_responding,
    read_metrics,
    start_background_process,
    wait_until,
)
from tests.flux_limited import CYLINDER, build_flux_limited_table

MASS_COLUMNS = ["log_mhalo", "lo68", "hi68", "lo95", "hi95"]
TABLE = ("dataset=table", "dataset.path=groups.csv", "allow_mock=true")
LIMIT_COLUMN = "dataset.columns.mass_limit=limit"
MEMBERSHIP = f"dataset.definitions.membership={CYLINDER}"
DECLARATIONS = (LIMIT_COLUMN, MEMBERSHIP)
LIMITS_IN_RANGE = (LIMIT_COLUMN, "+dataset.max.limit=10.3")
REFERENCE_COLUMN = "dataset.columns.halo_mass=halo_mass"
SURVEY_MODEL = (*SMALL, "selection=survey", "selection.mass_limit=[9,10.3]")
SURVEY_MODEL += ("model=smooth", "features=all_members")


@pytest.fixture
def members(cli, small_mock):
    """A flux-limited table of members, which is also written to `groups.csv`."""
    table = build_flux_limited_table(small_mock)
    table.to_csv("groups.csv", index=False)
    return table


@pytest.fixture
def model_uri(cli):
    """The URI of a registered regressor that was trained on a simulated survey."""
    return train_model(cli, *SURVEY_MODEL)


def train_model(cli, *overrides, output_directory="model"):
    cli("train", *overrides, f"out={output_directory}")
    return read_metrics(output_directory)["model_uri"]


def build_store_environment():
    return os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{Path('mlruns/mlflow.db').resolve()}"}


def parse_retraining_hint(text):
    return re.search(r"again with `(.*?)`", text)[1].split()


def test_predict_reports_assumptions_and_matches_python(cli, members, model_uri):
    stdout = cli(
        "predict", f"model_uri={model_uri}", *TABLE, *DECLARATIONS, REFERENCE_COLUMN, "out=o"
    )
    for statement in ("mock (not real data)", CYLINDER, "0.35 dex for applying", "too_shallow"):
        assert statement in stdout
    assert "200m for the estimates and unspecified for the references" in stdout
    assert Path("o/reference.png").exists()

    actual = pd.read_csv("o/predictions.csv")
    assert list(actual)[:8] == ["halo_id", "n_members", *MASS_COLUMNS, "status"]
    assert actual["halo_id"].tolist() == members["group"].unique().tolist()
    settings = {"columns": {"mass_limit": "limit"}, "definitions": {"membership": CYLINDER}}
    catalog = halo_rf.load_catalog("table", path="groups.csv", **settings)
    expected = halo_rf.predict(halo_rf.load_model(model_uri), catalog, allow_mock=True)
    np.testing.assert_allclose(actual[MASS_COLUMNS], expected[MASS_COLUMNS], rtol=0, atol=1e-9)
    assert actual["status"].tolist() == expected["status"].tolist()
    assert set(actual["model_uri"]) == {model_uri}


@pytest.mark.parametrize(("redshift_column", "unit"), [("redshift", LIGHT_KMS), ("cz", 1)])
def test_command_and_python_use_columns_with_default_names(cli, redshift_column, unit):
    table = pd.DataFrame(
        {
            "group": [1, 1, 1, 1, 2, 2],
            "stellar_mass": [11.32, 10.81, 10.44, 10.12, 10.74, 9.93],
            "ra": [150.10, 150.18, 149.95, 150.22, 153.40, 153.45],
            "dec": [2.20, 2.25, 2.11, 2.08, 4.70, 4.66],
            redshift_column: np.array([6010, 6240, 5790, 6130, 5200, 5290]) / unit,
        }
    )
    table.to_csv("groups.csv", index=False)
    columns = {name: name for name in ("ra", "dec", redshift_column)}
    expected = halo_rf.predict(None, halo_rf.load_catalog(table, columns=columns))[MASS_COLUMNS]
    without_positions = halo_rf.predict(None, table[["group", "stellar_mass"]])
    assert (without_positions["log_mhalo"] - expected["log_mhalo"]).abs().max() > 0.02

    stdout = cli("predict", *TABLE, "out=o")
    python_masses = halo_rf.predict(None, table)
    for actual in (pd.read_csv("o/predictions.csv"), python_masses):
        np.testing.assert_allclose(actual[MASS_COLUMNS], expected, rtol=0, atol=1e-6)
    note = "radii and velocities were used. They are from the columns ra, dec, and cz or redshift"
    assert note in stdout
    assert note in " ".join(python_masses.attrs["caveats"])


def test_regressor_validates_redshift_column_with_default_name(cli, small_mock):
    model = halo_rf.fit(halo_rf.select_sample(small_mock), "central", "linear")
    table = pd.DataFrame({"group": [1, 2], "stellar_mass": 11.5, "redshift": [0.05, 0.8]})
    table.to_csv("groups.csv", index=False)
    stdout = cli("predict", f"model_uri={model.save('model')}", *TABLE, "out=o")
    assert "from the column cz or redshift" in stdout
    for actual in (
        pd.read_csv("o/predictions.csv"),
        halo_rf.predict(model, table, allow_mock=True),
    ):
        assert actual["status"].tolist() == ["ok", "redshift_out_of_range"]


def test_calibrate_rejects_fewer_than_five_references(cli):
    table = pd.DataFrame({"group": range(1, 7), "stellar_mass": np.linspace(10.5, 11.5, 6)})
    table["halo_mass"] = [12.1, 12.4, 12.8, 13.1, np.nan, np.nan]
    table.to_csv("groups.csv", index=False)
    reference = (REFERENCE_COLUMN, "dataset.definitions.halo_mass=200m")
    pattern = r"4 groups .* a calibration needs 5"
    assert re.search(
        pattern, cli.assert_input_error("predict", *TABLE, *reference, "calibrate=true")
    )
    settings = {"columns": {"halo_mass": "halo_mass"}, "definitions": {"halo_mass": "200m"}}
    with pytest.raises(halo_rf.InputError, match=pattern):
        halo_rf.predict(None, halo_rf.load_catalog(table, **settings), calibrate=True)


def test_reference_scores_and_calibration_convert_mass_definition(cli):
    table = pd.DataFrame({"group": range(1, 21), "stellar_mass": np.linspace(10.5, 11.5, 20)})
    log_m200m = halo_rf.predict(None, table)["log_mhalo"].to_numpy()
    table["halo_mass"] = convert_mass(log_m200m + 0.1, 0.0, "200m", "500c")
    table.to_csv("groups.csv", index=False)
    reference = (REFERENCE_COLUMN, "dataset.definitions.halo_mass=500c")
    stdout = cli("predict", *TABLE, *reference, "calibrate=true", "out=o")
    scores = pd.read_csv("o/reference.csv").iloc[0]
    assert scores["bias_dex"] == pytest.approx(-0.1, abs=0.005)
    assert (scores["reference"], scores["estimate"]) == ("500c converted to 200m", "200m")
    assert "converted from M500c to M200m" in stdout
    assert "as estimated: offset -0.10 dex" in stdout


def test_selection_is_rejected_for_table_of_groups(cli, members):
    assert "already selected" in cli.assert_input_error("predict", *TABLE, "selection=survey")


@pytest.mark.parametrize(
    "overrides",
    [
        DECLARATIONS,
        (*LIMITS_IN_RANGE, "dataset.definitions.membership=cylinder_500kpc_750kms"),
        (*LIMITS_IN_RANGE, MEMBERSHIP, "dataset.definitions.stellar_mass=2rhalf"),
    ],
    ids=["mass_limit", "membership", "aperture"],
)
def test_retraining_hint_yields_applicable_model(cli, members, model_uri, overrides):
    _, stdout, stderr = cli.run("predict", f"model_uri={model_uri}", *TABLE, *overrides)
    hint = parse_retraining_hint(stdout + stderr)
    retrained_uri = train_model(cli, *SURVEY_MODEL, *hint, output_directory="retrained")
    cli("predict", f"model_uri={retrained_uri}", *TABLE, *overrides, "out=o")
    statuses = pd.read_csv("o/predictions.csv")["status"]
    assert "too_shallow" not in set(statuses)
    assert (statuses == "ok").sum() > 200


def test_retraining_hint_for_band_yields_applicable_model(cli, excerpt_path):
    model = ("dataset=tng100", f"dataset.path={excerpt_path}", "features=central", "model=linear")
    Path("groups.csv").write_text("group,M_r\na,-24\n")
    table = (*TABLE, "dataset.columns.magnitude=M_r", "dataset.definitions.stellar_mass=r")
    message = cli.assert_input_error("predict", f"model_uri={train_model(cli, *model)}", *table)
    table += (f"model_uri={train_model(cli, *model, *parse_retraining_hint(message))}",)
    system_override = re.search(r"Set (\S+)", cli.assert_input_error("predict", *table))[1]
    cli("predict", *table, system_override, "out=o")
    assert 13.2 < pd.read_csv("o/predictions.csv")["log_mhalo"].item() < 14.2


def test_builtin_model_accepts_groups_of_any_richness(cli, members):
    table = ("dataset=table", "dataset.path=groups.csv", LIMIT_COLUMN)
    cli("predict", *table, "out=m200m")
    calibration = (REFERENCE_COLUMN, "dataset.definitions.halo_mass=200m", "calibrate=true")
    stdout = cli("predict", *table, *calibration, "selection.halo_mass=500c", "out=m500c")
    m200m, m500c = (pd.read_csv(f"{name}/predictions.csv") for name in ("m200m", "m500c"))
    assert (m200m["status"] == "ok").mean() > 0.95
    assert m200m["model_uri"][0].startswith("models:/builtin")
    assert (m200m["log_mhalo"] - m500c["log_mhalo_uncalibrated"]).dropna().between(0.15, 0.4).all()
    assert "out of fold" in stdout
    expected = halo_rf.predict(None, halo_rf.load_catalog(members, columns={"mass_limit": "limit"}))
    np.testing.assert_allclose(m200m[MASS_COLUMNS], expected[MASS_COLUMNS], atol=1e-6)


def test_model_of_halo_table_estimates_custom_target(cli):
    rng = np.random.default_rng(0)
    halos = pd.DataFrame(rng.uniform(0, 1e6, (400, 2)), columns=["a", "log(b)"])
    halos["c"] = 3 * halos["a"] - halos["log(b)"] + rng.normal(0, 1e4, 400)
    halos[:300].to_csv("train.csv", index=False)
    test_halos = halos[300:].copy()
    test_halos.iloc[0, 0], test_halos.iloc[1, 0] = np.nan, 1e8
    test_halos.to_csv("test.csv", index=False)
    problem = ("target=c", "features.columns=[a,log(b)]", "model=linear")
    model = f"model_uri={train_model(cli, 'dataset=halos', 'dataset.path=train.csv', *problem)}"
    stdout = cli("predict", model, "dataset=halos", "dataset.path=test.csv", "out=o")
    predictions = pd.read_csv("o/predictions.csv")
    assert predictions["status"][:3].tolist() == ["missing_feature", "above_target_range", "ok"]
    assert np.std(predictions["c"] - test_halos["c"].to_numpy()) == pytest.approx(1e4, rel=0.3)
    assert "dex" not in stdout + Path("o/reference.csv").read_text()
    assert "no column 'a'" in cli.assert_input_error("predict", model, *SMALL)


def test_pyfunc_matches_command_in_new_process(cli):
    uri = train_model(cli, *QUICK)
    cli("predict", *SMALL, f"model_uri={uri}", "transfer_scatter_dex=0.35", "out=o")
    script = (
        "import mlflow, pandas\n"
        f"model = mlflow.pyfunc.load_model({uri!r})\n"
        "inputs = pandas.read_csv('model/sample.csv')[['sm1', 'sm2', 'sm7']]\n"
        "model.predict(inputs).to_csv('pyfunc.csv')"
    )
    environment = build_store_environment() | {"MLFLOW_ALLOW_PICKLE_DESERIALIZATION": "false"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    actual = pd.read_csv("pyfunc.csv")
    expected = pd.read_csv("o/predictions.csv").query("n_members >= 7")
    assert (actual["status"] == "ok").sum() > 50
    np.testing.assert_allclose(actual[MASS_COLUMNS], expected[MASS_COLUMNS], rtol=0, atol=1e-9)


def test_pyfunc_of_rank_columns_uses_intervals_for_any_richness(members):
    catalog = halo_rf.load_catalog(members, columns={"halo_mass": "halo_mass"})
    model = halo_rf.fit(halo_rf.select_sample(catalog, min_members=1), [1], "linear")
    served_model = _load_pyfunc(model.save("model"))
    actual = served_model.predict(pd.DataFrame({"sm1": [11.6]}), {"transfer_scatter_dex": 0})
    expected = model.intervals.any_richness.predict(Conditions(actual["log_mhalo"].to_numpy()))
    np.testing.assert_allclose(actual[MASS_COLUMNS[1:]], expected.bounds, equal_nan=False)


@pytest.mark.slow
def test_served_model_matches_command(cli, members, model_uri):
    cli("predict", f"model_uri={model_uri}", *TABLE, *DECLARATIONS, "out=o")
    groups = members.groupby("group").agg(
        members=("stellar_mass", list), mass_limit=("limit", "first")
    )
    request = {"dataframe_records": groups.to_dict("records")}
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    arguments = ("models", "serve", "-m", model_uri, "--env-manager", "local", "-h", "127.0.0.1")
    environment = build_store_environment()
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    with start_background_process("mlflow", *arguments, "-p", str(port), cwd=".", env=environment):
        wait_until(lambda: is_responding(f"{url}/ping"))
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
            error_response = client.post("/invocations", json=request)
            request["params"] = {"membership": CYLINDER}
            response = client.post("/invocations", json=request)
    assert error_response.status_code == 400
    assert f"the parameter membership={CYLINDER}" in error_response.text
    actual, expected = (
        pd.DataFrame(response.json()["predictions"]),
        pd.read_csv("o/predictions.csv"),
    )
    np.testing.assert_allclose(
        actual[MASS_COLUMNS].astype(float), expected[MASS_COLUMNS], rtol=0, atol=1e-9
    )
    assert actual["status"].tolist() == expected["status"].tolist()


def test_predict_scores_cosmos_groups(cli, real_data, excerpt_path):
    box = ("dataset=tng100", f"dataset.path={excerpt_path}", "selection.halo_mass=200c")
    directory = real_data / "cosmos-xray-groups"
    columns = {"group": "group_id", "stellar_mass": "sm", "central": "mmggs", "halo_mass": "m200c"}
    stdout = cli(
        "predict",
        f"model_uri={train_model(cli, *box, 'model=smooth')}",
        "dataset=table",
        f"dataset.path={directory / 'xray_group_members_cleaned.csv'}",
        f"dataset.hosts={directory / 'xgroups.tbl'}",
        *(f"dataset.columns.{key}={name}" for key, name in columns.items()),
        "+dataset.min.p_mem=0.5",
        "dataset.definitions.halo_mass=200c",
        "out=o",
    )
    assert len(pd.read_csv("o/predictions.csv")) == 129
    assert "Warning" not in stdout
    assert 0.1 < pd.read_csv("o/reference.csv")["scatter_dex"][0] < 0.35
