"""The installed package behaves like the checkout."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pandas as pd
import pytest
from uv import find_uv_bin

from halo_rf.config import CONF_DIRECTORY
from tests.cli.test_config_directories import write_configs
from tests.cli_helpers import QUICK, REPOSITORY, SMALL, list_runs
from tests.test_docs import (
    EXTENDING_PAGE,
    QUICK_GUIDE_PAGE,
    list_documented_commands,
    read_code_blocks,
    write_extension_files,
)

pytestmark = pytest.mark.slow

# Matches the documented commands that need a file, a service or an earlier run, or take minutes.
NOT_SELF_CONTAINED = re.compile(
    r"^halo-rf (fetch|ui)\b|\b(path|root|address|rerun|tuned)=|selection=learnt"
)
MOCK_COMMANDS = sorted(
    {
        shlex.join(shlex.split(line, comments=True))
        for line in list_documented_commands()
        if not NOT_SELF_CONTAINED.search(line)
    }
)
CUSTOM_FEATURE_SOURCE = """
import halo_rf

@halo_rf.feature()
def member_count(members):
    return members.counts
"""


def run_uv(*arguments):
    subprocess.run([find_uv_bin(), "--quiet", *arguments], check=True)


def get_site_packages(venv):
    return Path(sysconfig.get_path("purelib", "venv", {"base": venv}))


def install_package(requirement, directory):
    """Return a new environment with `requirement` and the dependencies of the current one."""
    venv = directory / "venv"
    run_uv("venv", "--python", sys.executable, venv)
    run_uv("pip", "install", "--python", venv, "--no-deps", "--compile-bytecode", requirement)
    # Python does not read .pth files in these directories, so the editable install is excluded.
    dependency_paths = [path for path in sys.path if path.endswith("-packages")]
    (get_site_packages(venv) / "dependencies.pth").write_text("\n".join(dependency_paths))
    return venv


@pytest.fixture(scope="module")
def wheel_venv(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_uv("build", "--out-dir", directory, REPOSITORY)  # through the source distribution
    (wheel,) = directory.glob("*.whl")
    return install_package(wheel, directory)


@pytest.fixture(scope="module")
def git_venv(tmp_path_factory):
    return install_package(f"git+{REPOSITORY.as_uri()}", tmp_path_factory.mktemp("git"))


@pytest.fixture(params=["wheel_venv", "git_venv"])
def venv(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def _isolate_from_checkout(cli, monkeypatch):
    """Run each test in the temporary directory of `cli`, which contains an empty store."""
    monkeypatch.delenv("PYTHONPATH", raising=False)


def run_script(venv, script):
    """Run a shell script with `venv` first on PATH, and return its standard output."""
    environment = os.environ | {"PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.run(
        ["sh", "-ec", script], env=environment, capture_output=True, text=True, timeout=900
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def run_command(venv, *arguments):
    return run_script(venv, shlex.join(["halo-rf", *arguments]))


def list_config_files(directory):
    return {
        path.relative_to(directory) for path in directory.rglob("*.yaml", recurse_symlinks=True)
    }


def build_quick_overrides(line):
    """Return the overrides that make the documented command `line` finish in seconds."""
    command = line.split()[1]
    overrides = [*SMALL]
    if command != "sample" and not re.search(r"model=|experiments=observables", line):
        overrides.append("model.n_estimators=4")
    if command == "efs":
        overrides.append("efs.register=none")
    if "experiments=depth" in line:
        overrides.append("features.top=5,6")
    if command in ("tune", "paper") or "tune=true" in line:
        group = "tuning" if command == "train" else "tune"
        overrides += [f"{group}.strategy=joint", f"{group}.n_trials=2"]
    return overrides


def test_search_path_contains_only_installed_configs(venv):
    search_path = run_command(venv, "groups", "--info", "searchpath")
    assert "pkg://halo_rf" not in search_path
    (directory,) = map(Path, re.findall(r"file://(.*?) *\|", search_path))
    assert directory.is_relative_to(venv)
    assert list_config_files(directory) == list_config_files(CONF_DIRECTORY)


def test_install_contains_every_tracked_package_file(venv):
    command = ["git", "ls-tree", "-r", "--name-only", "HEAD", "halo_rf"]
    tracked_files = subprocess.check_output(command, cwd=REPOSITORY, text=True).splitlines()
    site_packages = get_site_packages(venv)
    missing_files = [name for name in tracked_files if not (site_packages / name).exists()]
    assert not [name for name in missing_files if (REPOSITORY / name).exists()]


def test_run_records_build_commit(venv):
    run_command(venv, "train", *SMALL, "model=linear")
    tags = [run.data.tags for run in list_runs()]
    (commit,) = {
        tag["mlflow.source.git.commit"] for tag in tags if "mlflow.source.git.commit" in tag
    }
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=REPOSITORY, text=True)
    assert commit.startswith(head.strip())


# Both installs contain the same files, and each would compile the Numba kernels again. The
# remaining tests therefore use only the wheel.
def test_efs_registers_models(wheel_venv):
    assert "Registered 3 models" in run_command(wheel_venv, "efs", *QUICK)


def test_quick_guide_runs_with_and_without_figures(wheel_venv):
    run_script(wheel_venv, "\n".join(read_code_blocks(QUICK_GUIDE_PAGE, "sh")))
    assert pd.read_csv("masses/predictions.csv")["status"].tolist() == ["ok"] * 4
    assert list(Path("groups").glob("*.png"))

    run_command(wheel_venv, "groups", "dataset.path=survey.csv", "figures=false", "out=tables")
    assert not list(Path("tables").glob("*.png"))
    expected = pd.read_csv("groups/galaxy_masses.csv")
    pd.testing.assert_frame_equal(pd.read_csv("tables/galaxy_masses.csv"), expected)


def test_efs_on_excerpt_matches_expected_scores(wheel_venv, excerpt_path):
    dataset = ("dataset=tng100", f"dataset.path={excerpt_path}")
    run_command(wheel_venv, "efs", *dataset, "efs.register=none", "out=search")
    expected = pd.read_csv(excerpt_path.parent / "expected_efs.csv", index_col="features")
    actual = pd.read_csv("search/efs.csv", index_col="features")
    assert len(actual) == len(expected) == 127
    actual = actual.loc[expected.index, expected.columns]
    pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=5e-4)


def test_builtin_and_custom_recipes_run_sweeps(wheel_venv):
    run_command(wheel_venv, "sample", "+experiments=seeds", "dataset.scale=0.01", "out=seeds")
    assert pd.read_csv("seeds/sweep.csv")["status"].tolist() == ["finished"] * 5

    write_configs("user")
    Path("my_features.py").write_text(CUSTOM_FEATURE_SOURCE)
    configs = ("--config-dir=user", "--config-name=study_a", "features=pair", "+experiments=two")
    run_command(
        wheel_venv, "sample", *configs, "features.extra=[my_features.member_count]", "out=custom"
    )
    assert "my_features.member_count" in Path("custom/1/sample.csv").read_text()


@pytest.mark.parametrize("line", MOCK_COMMANDS, ids=lambda line: line[8:60])
def test_documented_command_runs_on_mock(wheel_venv, line):
    output = run_script(wheel_venv, f"{line} {shlex.join(build_quick_overrides(line))}")
    assert "Output: " in output


def test_paper_writes_report(wheel_venv):
    tuning = ("tune.strategy=joint", "tune.n_trials=2")
    assert "report.html" in run_command(wheel_venv, "paper", *QUICK, *tuning)


def test_extension_guide_runs(wheel_venv):
    write_extension_files()
    run_script(wheel_venv, "\n".join(read_code_blocks(EXTENDING_PAGE, "sh")))
    assert (pd.read_csv("masses/predictions.csv")["status"] == "ok").sum() > 100
