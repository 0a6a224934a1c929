"""Model URIs, and the registration of the built-in finder."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import halo_rf
from halo_rf.tracking.finder_index import read_finder_index
from halo_rf.tracking.results import register_builtin_model
from halo_rf.tracking.store import Tracking
from tests.cli_helpers import LINEAR_MODEL, SMALL, list_runs, open_client, read_metrics

MODEL_NAME = "mock-paper-200m-sm1"
FINDER_NAME = "builtin-finder-200m"
LOOKUP_SCRIPT = """
import sys
from halo_rf.tracking.results import register_builtin_model
from halo_rf.tracking.store import Tracking

print(register_builtin_model(Tracking()).uri, "mlflow" in sys.modules)
"""


def get_builtin_uri():
    return register_builtin_model(Tracking()).uri


def test_load_model_accepts_all_uri_forms(cli):
    for seed in range(2):
        cli("train", *LINEAR_MODEL, f"seed={seed}", f"out={seed}")
    first_metrics, second_metrics = read_metrics("0"), read_metrics("1")
    open_client().set_registered_model_alias(MODEL_NAME, "production", "1")
    expected_card = halo_rf.load_model(first_metrics["model_uri"]).card
    alias_uri, run_id = f"models:/{MODEL_NAME}@production", first_metrics["run_id"]
    directory = Path("mlruns/artifacts", run_id, "artifacts/model")
    for uri in alias_uri, f"runs:/{run_id}/model", directory:
        assert halo_rf.load_model(uri).card == expected_card
    assert halo_rf.load_model(alias_uri).uri == first_metrics["model_uri"]
    latest_model = halo_rf.load_model(f"models:/{MODEL_NAME}/latest")
    assert latest_model.uri == second_metrics["model_uri"]
    assert latest_model.card == halo_rf.load_model(second_metrics["model_uri"]).card
    assert latest_model.card != expected_card


@pytest.mark.parametrize(
    ("overrides", "difference"),
    [
        (["model=smooth"], "model smooth"),
        (["model=linear", "dataset.stellar_aperture=2rhalf"], "stellar_mass 2rhalf"),
    ],
)
def test_latest_rejects_incompatible_versions(cli, overrides, difference):
    cli("train", *LINEAR_MODEL)
    cli("train", *SMALL, "features=central", *overrides)
    message = cli.assert_input_error("predict", *SMALL, f"model_uri=models:/{MODEL_NAME}/latest")
    assert f"version 2: {difference}" in message
    dataset_overrides = [override for override in overrides if override.startswith("dataset.")]
    cli("predict", *SMALL, *dataset_overrides, re.search(r"model_uri=\S+\d", message)[0], "out=o")
    assert f"models:/{MODEL_NAME}/2" in Path("o/summary.txt").read_text()


def test_builtin_finder_is_registered_once_per_store(cli):
    model = register_builtin_model(Tracking())
    assert model.uri == get_builtin_uri() == f"models:/{FINDER_NAME}/1"
    (run,) = list_runs()
    assert "halo model" in run.inputs.dataset_inputs[0].dataset.name
    assert run.data.metrics == model.card.scores
    assert halo_rf.load_model(f"models:/{FINDER_NAME}/latest").card == model.card
    assert "no command's config" in cli.assert_input_error("train", f"rerun={run.info.run_id}")

    open_client().delete_model_version(FINDER_NAME, "1")
    assert get_builtin_uri() == f"models:/{FINDER_NAME}/2"


def test_builtin_lookup_does_not_import_mlflow(cli):
    uri = get_builtin_uri()
    cli("train", *LINEAR_MODEL)
    output = subprocess.check_output([sys.executable, "-c", LOOKUP_SCRIPT], text=True)
    assert output.split() == [uri, "False"]


def test_finder_index_is_stale_after_database_is_replaced(cli, empty_store):
    get_builtin_uri()
    assert read_finder_index(Tracking().database)
    shutil.copy(empty_store, "mlruns")
    assert read_finder_index(Tracking().database) is None
    assert get_builtin_uri() == f"models:/{FINDER_NAME}/1"
    assert len(open_client().search_model_versions()) == 1


@pytest.mark.parametrize("content", ["", "[]", "{}"])
def test_corrupt_finder_index_is_rebuilt(cli, content):
    expected = get_builtin_uri()
    (cache_path,) = Path("mlruns").glob(".*.json")
    cache_path.write_text(content)
    assert get_builtin_uri() == expected
    assert list(read_finder_index(Tracking().database).values()) == [expected]
