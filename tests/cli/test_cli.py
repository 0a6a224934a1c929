"""Help, config composition and error messages, for every command."""

import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml
from tabulate import tabulate

from halo_rf.cli.help import COMMANDS
from halo_rf.cli.text import format_table
from halo_rf.config import CONF_DIRECTORY
from tests.cli_helpers import QUICK, SMALL, list_runs, run_subprocess

GROUP_OVERRIDES = [
    f"{path.parent.name}={path.stem}"
    for group in ("dataset", "selection", "features", "model")
    for path in sorted((CONF_DIRECTORY / group).glob("*.yaml"))
]
RECIPES = sorted(path.stem for path in (CONF_DIRECTORY / "experiments").glob("*.yaml"))


def run_with_import_trace(*arguments, cwd):
    """Return the CompletedProcess of `halo-rf ARGUMENTS`, and the modules that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "halo_rf", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    return process, {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}


@pytest.mark.parametrize("arguments", [["--help"], ["efs", "--help"], ["trian"]])
def test_help_and_unknown_command_import_no_large_library(tmp_path, arguments):
    process, module_names = run_with_import_trace(*arguments, cwd=tmp_path)
    assert "halo_rf.cli.main" in module_names
    assert not module_names & {"numpy", "pandas", "hydra", "mlflow", "pydantic"}
    if arguments == ["trian"]:
        assert process.returncode == 1
        assert "Did you mean train?" in process.stderr
    else:
        assert "Examples:" in process.stdout


def test_sample_sweep_does_not_import_mlflow(tmp_path):
    arguments = ("sample", "-m", "dataset.scale=0.01", "seed=0,1")
    process, module_names = run_with_import_trace(*arguments, cwd=tmp_path)
    assert process.returncode == 0
    assert "mlflow" not in module_names


@pytest.mark.parametrize("command", COMMANDS)
def test_cfg_prints_command_config(cli, command):
    assert yaml.safe_load(cli(command, "--cfg", "job"))["command"] == command


def test_search_path_contains_only_conf_directory(tmp_path):
    # --info reconfigures the root logger, which would affect later tests in this process.
    stdout = run_subprocess("groups", "--info", "searchpath", cwd=tmp_path).stdout
    sources = re.findall(r"\| (\w+://.*?) *\|", stdout)
    assert sources == ["pkg://hydra.conf", f"file://{CONF_DIRECTORY}", "structured://"]


@pytest.mark.parametrize("override", GROUP_OVERRIDES)
def test_config_group_option_composes(cli, override):
    group, option = override.split("=")
    expected = yaml.safe_load((CONF_DIRECTORY / group / f"{option}.yaml").read_text())
    assert yaml.safe_load(cli("train", override, "--cfg", "job"))[group] == expected


@pytest.mark.parametrize(
    "recipe", [name for name in RECIPES if name not in ("depth", "observables")]
)
def test_recipe_runs_sweep(cli, recipe):
    cli("sample", f"+experiments={recipe}", "dataset.scale=0.01", "out=sweep")
    table = pd.read_csv("sweep/sweep.csv")
    assert table.iloc[:, 1].nunique() == len(table) > 1
    assert (table["status"] == "finished").all()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["efs", "dataset=tng100", "dataset.path=nowhere"], "nowhere"),
        (["efs", "dataset=tng"], "dataset.root"),
        (["efs", "dataset=tng1000"], "There is no dataset 'tng1000'"),
        (["efs", "model.max_dept=3"], "Did you mean model.max_depth?"),
        (["efs", "sed=3"], "Did you mean seed?"),
        (["efs", "+model.typo=3"], "no setting model.typo"),
        (["efs", "+typo=3"], "no setting typo"),
        (["efs", "model.max_depth=0"], "model.max_depth=0"),
        (["efs", "model.max_depth=3,4"], "Add -m"),
        (["efs", "seed=range(0,2)", "--cfg", "job"], "Add -m"),
        (["efs", "model.max_features=3"], "model.max_features=3"),
        (["efs", "efs.register=some"], "efs.register=some"),
        (["efs", "selection.mass_limit=9"], "or selection=survey"),
        (["efs", "--seed", "3"], "Write seed=VALUE"),
        (["efs", "features.top=3", "features.ranks=[1,7]"], "only one"),
        (["train", "tune=true", "tune.strategy=joint"], "tuning.strategy"),
        (["tune", "tune.stratgy=joint"], "Did you mean tune.strategy?"),
        (["paper", "parts=table1"], "a list"),
        (["efs", "seed=-1"], "seed=-1"),
        (["efs", "seed"], "KEY=VALUE"),
        (["efs", "features.ranks=[1,1]"], "sm1 is repeated"),
        (["efs", "features.ranks=[0,1]"], "features.ranks=0"),
        (["efs", "features.top=25"], "efs.max_size"),
        (["efs", "features=top12", "efs.register=all"], "at most 255"),
        (["efs", *SMALL, "selection.min_members=3"], "selection.min_members=7"),
        (["efs", *SMALL, "selection.min_members=5000"], "Too few halos"),
        (["train", "tuned=missing.yaml"], "cannot be read"),
        (["train", "tune=true", "model=linear"], "no hyperparameters to tune"),
        (["train", "out=mlruns/mlflow.db"], "Set out=DIR"),
        (["sample", "out=~nobody-at-all/x"], "is known for ~nobody-at-all"),
        (["sample", "-m", "seed=0,1", "out=~nobody-at-all/x"], "is known for ~nobody-at-all"),
        (["sample", "-m", "out=a,b"], "out cannot be swept"),
        (["sample", "--config-name", "project"], "--config-dir DIR"),
        (["sample", "--config-dir", "nowhere"], "no config directory"),
        (["sample", "features=[1,2,7]"], "features.ranks=[1,2,7]"),
        (["train", "model=boosting", "model.loss=gamma"], "here. To pass it to the estimator"),
        (["sample", "--cfg"], "expected one argument"),
        (["sample", "out=${nothing}"], "nothing"),
        (["train", "rerun=0123"], "0123"),
        (["paper", "parts=[table9]"], "no part table9"),
        (["sample", "dataset=table", "dataset.path=a", "dataset.min.p=high"], "min.p=high"),
        (["train", "model=3"], "must be a string"),
        (["predict", "model=smooth"], "takes no model=NAME"),
        (["predict", "model_uri=models:/absent/1"], "No model is registered as absent"),
        (["predict", "model_uri=models:/a/1", "tracking.dir=absent"], "no MLflow store"),
        (["fetch", "dataset=mock"], "Only simulations"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_invalid_input_prints_one_line_and_writes_nothing(cli, arguments, expected):
    assert expected in cli.assert_input_error(*arguments)
    assert [path.name for path in Path().iterdir()] == ["mlruns"]
    assert not list_runs()


@pytest.mark.parametrize("directory", ["mes données (2024), a=b", "2024.10", "100% sûr? #1"])
def test_paths_with_special_characters_require_no_quotes(cli, directory):
    Path("mlruns").rename(directory)
    cli("train", *QUICK, f"out={directory}/out", f"tracking.dir={directory}")
    model_uri = "model_uri=models:/mock-paper-200m-sm1_sm2_sm7/1"
    cli("predict", *SMALL, model_uri, f"out={directory}/masses", f"tracking.dir={directory}")
    assert [path.name for path in Path().iterdir()] == [directory]
    assert Path(directory, "masses", "predictions.csv").exists()


def test_default_output_directory_is_unique(cli):
    cli("sample", "dataset.scale=0.01")
    cli("sample", "dataset.scale=0.01")
    assert len(list(Path("outputs").glob("*/*/sample.csv"))) == 2


def test_format_table_selects_float_format_by_magnitude():
    frame = pd.DataFrame({"id": ["007", "b"], "r2": [0.5, None], "err": [2e-5, 0], "m": [1e14, 3]})
    assert format_table(frame).splitlines() == [
        "id       r2       err         m",
        "007  0.5000  2.00e-05  1.00e+14",
        "b            0.00e+00  3.00e+00",
    ]


def test_format_table_does_not_change_padding_of_markdown_tables():
    assert format_table(pd.DataFrame({"id": [], "r2": []})) == "id  r2"
    assert tabulate([["a"]], ["id"], "pipe").startswith("| id   |")
