"""User config directories, passed with --config-dir or --config-path."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml

from halo_rf.config import CONF_DIRECTORY

SEED_SWEEP = "hydra: {mode: MULTIRUN, sweeper: {params: {seed: '1,2'}}}"
# The last lines of common.yaml in version 0.2.0, under `hydra`.
OBSOLETE_CALLBACK = """\
  callbacks:
    sweep:
      _target_: halo_rf.commands.launch.BeforeSweep
"""


def write_configs(directory):
    text_by_name = {
        "study_a.yaml": "defaults: [sample, override dataset: tiny, _self_]\nseed: 4",
        "dataset/tiny.yaml": "defaults: [mock]\nscale: 0.01",
        "features/pair.yaml": "defaults: [top7]\nranks: [1, 3]",
        "model/shallow.yaml": "defaults: [forest]\nmax_depth: 2",
        "experiments/two.yaml": f"# @package _global_\n{SEED_SWEEP}",
    }
    for name, text in text_by_name.items():
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text(text)


@pytest.mark.parametrize("option", ["--config-dir", "--config-path"])
def test_config_directory_extends_builtin_configs(cli, option):
    write_configs("user")
    arguments = (option, "user", "features=pair", "--config-name", "study_a", "model=shallow")
    config = yaml.safe_load(cli("sample", *arguments, "--cfg", "job"))
    assert (config["seed"], config["dataset"]["scale"]) == (4, 0.01)
    assert (config["features"]["ranks"], config["model"]["max_depth"]) == ([1, 3], 2)
    cli("sample", *arguments, "+experiments=two", "out=s")
    assert pd.read_csv("s/sweep.csv")["seed"].tolist() == [1, 2]
    assert "defaults: [train, _self_]" in cli.assert_input_error("train", *arguments)


@pytest.mark.parametrize(
    "defaults", [f"[sample, _self_]\n{SEED_SWEEP}", "[sample, sweep_settings, _self_]"]
)
def test_multirun_mode_in_config_works_without_flag(cli, defaults):
    Path("user").mkdir()
    Path("user/sweep_settings.yaml").write_text(SEED_SWEEP)
    Path("user/project.yaml").write_text(f"defaults: {defaults}")
    cli("sample", "--config-dir=user", "--config-name=project", "dataset.scale=0.01", "out=s")
    assert pd.read_csv("s/sweep.csv")["seed"].tolist() == [1, 2]


@pytest.mark.parametrize(("key", "value"), [("figures", "false"), ("out", "results")])
def test_subdirectory_named_like_setting_is_rejected(cli, key, value):
    Path("user", key).mkdir(parents=True)
    message = cli.assert_input_error("groups", "--config-dir=user", f"{key}={value}")
    assert f"{key} cannot be set" in message


def test_user_option_overrides_builtin_option(cli):
    arguments = ("sample", "features=top5", "--config-dir=user")
    Path("user/features").mkdir(parents=True)
    Path("user/features/top5.yaml").write_text("ranks: [1, 9]")
    assert yaml.safe_load(cli(*arguments, "--cfg", "job"))["features"] == {"ranks": [1, 9]}
    Path("user/features/top5.yaml").write_text("ranks: [1, 9")
    assert "not valid YAML" in cli.assert_input_error(*arguments)


@pytest.mark.parametrize(
    ("name", "text", "argument"),
    [
        ("study.yaml", "defaults: [train, _self_]\nseed: 4", "--config-name=my_study"),
        ("model/forest.yaml", "defaults: [forest]\nmax_depth: 4", "model=my_forest"),
    ],
)
def test_config_shadowing_its_dependency_is_rejected(cli, name, text, argument):
    path = Path("user", name)
    path.parent.mkdir(parents=True)
    path.write_text(text)
    message = cli.assert_input_error("train", "--config-dir=user")
    assert f"Rename it, as in my_{path.name}" in message
    path.rename(path.with_name(f"my_{path.name}"))
    config = yaml.safe_load(cli("train", "--config-dir=user", argument, "--cfg", "job"))
    assert 4 in (config["seed"], config["model"]["max_depth"])


def test_full_copy_of_conf_can_be_edited(cli):
    path = shutil.copytree(CONF_DIRECTORY, Path("user")) / "common.yaml"
    path.write_text(path.read_text().replace("seed: 0", "seed: 4"))
    assert yaml.safe_load(cli("train", "--config-dir=user", "--cfg", "job"))["seed"] == 4


@pytest.mark.parametrize("sweep_arguments", [[], ["-m", "seed=0,1"]])
def test_full_copy_of_conf_with_obsolete_callback_runs(cli, sweep_arguments):
    path = shutil.copytree(CONF_DIRECTORY, Path("user")) / "common.yaml"
    path.write_text(path.read_text() + OBSOLETE_CALLBACK)
    assert "sweep" in yaml.safe_load(path.read_text())["hydra"]["callbacks"]
    cli("sample", "--config-dir=user", "dataset.scale=0.01", "out=s", *sweep_arguments)
    assert list(Path("s").rglob("sample.csv"))
