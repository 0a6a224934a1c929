"""An environment that is built from a logged model's requirements.txt loads the model."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

import halo_rf
from tests.cli_helpers import REPOSITORY, SMALL, read_metrics

LIBRARY_SOURCE = """
from sklearn.linear_model import Ridge

class ExampleRidge(Ridge):
    pass
"""
PREDICT_SCRIPT = """
import sys
import mlflow.pyfunc
import pandas as pd

inputs = pd.DataFrame({"sm1": [11.4], "sm2": [10.8]})
print(mlflow.pyfunc.load_model(sys.argv[1]).predict(inputs)["log_mhalo"][0])
"""


@pytest.fixture
def model_directory(cli, tmp_path, monkeypatch):
    """The MLflow model of an estimator from a library that was installed from a directory."""
    source, site = tmp_path / "library", tmp_path / "site"
    dist_info = site / "example_ridge-1.0.dist-info"
    for directory in source, dist_info:
        directory.mkdir(parents=True)
    for directory in source, site:
        (directory / "example_ridge.py").write_text(LIBRARY_SOURCE)
    (source / "pyproject.toml").write_text('[project]\nname = "example-ridge"\nversion = "1.0"\n')
    (dist_info / "METADATA").write_text("Name: example-ridge\nVersion: 1.0\n")
    (dist_info / "top_level.txt").write_text("example_ridge\n")
    (dist_info / "direct_url.json").write_text(json.dumps({"url": source.as_uri(), "dir_info": {}}))
    monkeypatch.syspath_prepend(site)
    estimator = "model=custom", "model._target_=example_ridge.ExampleRidge"
    cli("train", *SMALL, "features.ranks=[1,2]", *estimator, "out=results")
    yield next(Path("mlruns").rglob("requirements.txt")).parent.resolve()
    del sys.modules["example_ridge"]


def test_requirements_name_halo_rf_and_estimator_library(model_directory, tmp_path):
    lines = (model_directory / "requirements.txt").read_text().splitlines()
    (wheel,) = model_directory.glob("wheels/*.whl")
    assert f"halo-rf=={wheel.name.split('-')[1]}" in lines
    assert f"example-ridge @ {(tmp_path / 'library').as_uri()}" in lines


@pytest.mark.slow
def test_environment_from_requirements_loads_model(model_directory, tmp_path, monkeypatch):
    uv, python = find_uv_bin(), tmp_path / "venv" / "bin" / "python"
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, "venv"], check=True)
    install = [uv, "pip", "install", "--quiet", "--python", python]
    install += ["-r", model_directory / "requirements.txt", "-c", REPOSITORY / "requirements.lock"]
    subprocess.run(install, check=True)
    monkeypatch.setenv("HALO_RF_TRUST", "example_ridge")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    actual = float(subprocess.check_output([python, "-c", PREDICT_SCRIPT, model_directory]))
    model = halo_rf.load_model(read_metrics("results")["model_uri"], trust=["example_ridge"])
    assert actual == pytest.approx(model.estimator.predict([[11.4, 10.8]])[0], abs=1e-9)
