"""The process of a command: warnings, the import path, encodings and read-only installs."""

import os
import shutil
import sys
import warnings

import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.linear_model import Lasso

from halo_rf.cli.diagnostics import capture_warnings
from halo_rf.cli.job import extend_import_path
from tests.cli_helpers import QUICK, REPOSITORY, SMALL, TUNE_GRID, run_subprocess


def test_capture_warnings_reports_only_relevant_warnings_once(tmp_path):
    messages, features = [], np.random.default_rng(0).normal(size=(30, 5))
    with capture_warnings(messages.append):
        for row_count in (20, 30):
            Lasso(alpha=1e-6, max_iter=1).fit(
                features[:row_count], features[:row_count].sum(axis=1)
            )
        np.mean([])
        figure = Figure()
        figure.suptitle("\N{CJK UNIFIED IDEOGRAPH-661F}")  # a glyph that the font lacks
        figure.savefig(tmp_path / "figure.png")
        warnings.warn("From user\ncode.", stacklevel=1)
    assert len(messages) == 2
    assert messages[0].startswith("Objective did not converge.")
    assert messages[1] == "From user code."


@pytest.mark.parametrize("sweep_arguments", [[], ["-m", "seed=0,1"]])
def test_command_prints_convergence_warning_once(cli, sweep_arguments):
    lasso = ("model=custom", "model._target_=sklearn.linear_model.Lasso", "+model.max_iter=1")
    status, _, stderr = cli.run("train", *SMALL, *lasso, "+model.alpha=1e-6", *sweep_arguments)
    assert (status, stderr.count("Warning: Objective did not converge.")) == (0, 1), stderr


def test_extend_import_path_appends_directory_only_for_named_module(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    for name in ("user.py", "user.csv"):
        (tmp_path / name).touch()
    extend_import_path({"path": "user.csv", "name": "user", "trust": ["other"]}, tmp_path)
    assert str(tmp_path) not in sys.path
    extend_import_path({"trust": ["user"]}, tmp_path)
    assert sys.path[-1] == str(tmp_path)


def test_stdout_escapes_unencodable_character(tmp_path):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = run_subprocess("sample", "dataset.scale=0.01", "out=σ", cwd=tmp_path, env=environment)
    assert r"Output: \u03c3" in process.stdout


@pytest.mark.slow
def test_paper_runs_with_read_only_install_and_home(tmp_path):
    # Permissions do not apply to root, so a regular file blocks the creation of each directory.
    install_directory, working_directory = tmp_path / "install", tmp_path / "work"
    for name in ("halo_rf", "conf"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(REPOSITORY / name, install_directory / name, ignore=ignore)
    for package_directory in {path.parent for path in install_directory.rglob("*.py")}:
        (package_directory / "__pycache__").touch()
    (tmp_path / "file").touch()
    working_directory.mkdir()
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path / "file" / "home"),
        "PYTHONPATH": str(install_directory),
        "PYTHONIOENCODING": "cp1252",
    }
    process = run_subprocess(
        "paper", *QUICK, *TUNE_GRID, cwd=working_directory, env=environment, encoding="cp1252"
    )
    assert "report.html" in process.stdout
    assert [line for line in process.stderr.splitlines() if not line.endswith(" left")] == []
