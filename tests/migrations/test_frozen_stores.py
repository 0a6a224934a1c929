"""Stores of earlier formats, from `tests/formats/freeze.py`, reproduce their stored results."""

import tarfile
from pathlib import Path

import pandas as pd
import pytest
import yaml

import halo_rf
from tests.cli_helpers import REPOSITORY, list_runs, open_client, parse_run_id, read_metrics

MODEL_NAME = "mock-paper-200m-sm1_sm2"
ARCHIVES = sorted(REPOSITORY.glob("tests/formats/*/store.tar.xz"))
SAMPLE_OVERRIDES = ("dataset.scale=0.02", "features.ranks=[1,2]")


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.parent.name)
def stored_format(request, cli):
    """Extract a frozen store into the working directory, and return its format number."""
    with tarfile.open(request.param) as archive:
        archive.extractall(filter="data")
    return int(request.param.parent.name)


def test_frozen_store_loads_runs_and_model_versions(cli, stored_format):
    client = open_client()
    experiment_ids = [experiment.experiment_id for experiment in client.search_experiments()]
    runs = client.search_runs(experiment_ids)
    assert len(runs) == 5 + 3 + 5  # the jobs, the subsets and the trials
    assert all(run.info.artifact_uri.startswith("halo-rf:") for run in runs)
    versions = client.search_model_versions()
    assert len(versions) == 5
    for version in versions:
        model = halo_rf.load_model(f"models:/{version.name}/{version.version}")
        assert model.card.name == version.name
    message = cli.assert_input_error("predict", f"model_uri=models:/{MODEL_NAME}/latest")
    assert "version 1, 3: model forest; version 2: model smooth" in message


@pytest.mark.parametrize("name", ["forest", "smooth", "survey"])
def test_predict_and_rerun_reproduce_stored_results(cli, stored_format, name):
    metrics = read_metrics(name)
    cli(
        "predict",
        SAMPLE_OVERRIDES[0],
        "dataset.seed=1",
        f"model_uri={metrics['model_uri']}",
        "out=masses",
    )
    actual = pd.read_csv("masses/predictions.csv")
    expected = pd.read_csv(f"{name}_masses/predictions.csv")
    assert expected["log_mhalo"].count() > 50
    columns = ["halo_id", "n_members", "log_mhalo", "status"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns], rtol=0, atol=1e-9)

    cli("train", f"rerun={metrics['run_id']}", "out=rerun1")
    scores = {key: value for key, value in metrics.items() if isinstance(value, int | float)}
    assert {key: read_metrics("rerun1")[key] for key in scores} == pytest.approx(scores, abs=1e-9)


@pytest.mark.parametrize(("command", "file_name"), [("efs", "efs.csv"), ("tune", "trials.csv")])
def test_rerun_of_search_reproduces_stored_table(cli, stored_format, command, file_name):
    (stored_run,) = [run for run in list_runs() if run.data.params.get("command") == command]
    rerun_id = parse_run_id(cli(command, f"rerun={stored_run.info.run_id}", "out=rerun1"))
    cli(command, f"rerun={rerun_id}", "out=rerun2")
    for output_directory in "rerun1", "rerun2":
        actual, expected = (
            pd.read_csv(Path(output_directory, file_name)),
            pd.read_csv(Path(command, file_name)),
        )
        pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=1e-9)


def test_train_applies_stored_hyperparameters(cli, stored_format):
    run_id = parse_run_id(cli("train", *SAMPLE_OVERRIDES, "tuned=tune/best.yaml", "out=o"))
    best_params = yaml.safe_load(Path("tune/best.yaml").read_text())["model"]
    params = open_client().get_run(run_id).data.params
    assert all(params[f"model.{key}"] == str(value) for key, value in best_params.items())
    # Format 1 did not record which halos were used for tuning.
    assert ("holdout_r2" in read_metrics("o")) == (stored_format > 1)


@pytest.fixture
def estimators_store(cli):
    """The store of format 2 that holds the other estimators and a trained finder."""
    with tarfile.open(REPOSITORY / "tests/formats/2/estimators.tar.xz") as archive:
        archive.extractall(filter="data")


def compute_differences(actual_path, expected_path):
    """Return the absolute difference of every number in two tables of masses."""
    expected = pd.read_csv(expected_path).select_dtypes("number")
    assert expected["log_mhalo"].count() > 50
    actual = pd.read_csv(actual_path)[expected.columns]
    pd.testing.assert_frame_equal(actual.isna(), expected.isna())
    return (actual - expected).abs().fillna(0)


@pytest.mark.parametrize("name", ["boosting", "linear", "extra_trees", "gradient_boosting"])
def test_other_estimators_reproduce_stored_masses_and_scores(cli, estimators_store, name):
    metrics = read_metrics(name)
    cli(
        "predict",
        SAMPLE_OVERRIDES[0],
        "dataset.seed=1",
        f"model_uri={metrics['model_uri']}",
        "out=masses",
    )
    differences = compute_differences("masses/predictions.csv", f"{name}_masses/predictions.csv")
    assert differences.max(axis=None) < 1e-6

    cli("train", f"rerun={metrics['run_id']}", "out=repeat")
    expected = {key: value for key, value in metrics.items() if isinstance(value, int | float)}
    assert {key: read_metrics("repeat")[key] for key in expected} == pytest.approx(
        expected, abs=1e-6
    )


def test_trained_finder_reproduces_stored_masses(cli, estimators_store):
    model_uri = "model_uri=models:/universes-finder-200m/1"
    cli("groups", "dataset.path=survey.csv", model_uri, "figures=false", "out=groups")
    cli("predict", SAMPLE_OVERRIDES[0], "dataset.seed=1", model_uri, "out=masses")
    for actual_path, expected_path in [
        ("groups/group_masses.csv", "finder_groups/group_masses.csv"),
        ("masses/predictions.csv", "finder_masses/predictions.csv"),
    ]:
        differences = compute_differences(actual_path, expected_path).filter(regex="^(lo|hi|n_)")
        # The networks use float32, whose last bit is 1e-6 at these masses and depends on the BLAS
        # kernel. In group_masses.csv, that bit can change the fourth decimal of a rounded value.
        assert (differences < 1e-6).mean(axis=None) > 0.99
        assert differences.max(axis=None) < 1.01e-4
