"""The examples and links in the documentation are valid."""

import os
import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest

from halo_rf.cli.context import CommandResult
from halo_rf.cli.help import COMMANDS
from tests.cli_helpers import REPOSITORY, list_runs, read_metrics

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
EXTENDING_PAGE = REPOSITORY / "docs" / "extending.md"
QUICK_GUIDE_PAGE = REPOSITORY / "docs" / "quick-guide.md"


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def list_documented_commands():
    """Return the `halo-rf` lines of `--help`, and of every page but extending.md."""
    pages = [page for page in PAGES if page != EXTENDING_PAGE]
    scripts = [block for page in pages for block in read_code_blocks(page, "sh")]
    for name, command in COMMANDS.items():
        scripts += [f"halo-rf {name} {example}" for example in command.examples]
    lines = {line for script in scripts for line in script.replace("\\\n", " ").splitlines()}
    return sorted(line for line in lines if re.match(r"halo-rf \w", line))


def run_shell_blocks(page):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = "\n".join(read_code_blocks(page, "sh"))
    subprocess.run(["sh", "-ec", script], env=os.environ | {"PATH": path}, check=True)


def write_extension_files():
    """Write each code block of extending.md to the path in its first line."""
    for language in ("python", "yaml"):
        for block in read_code_blocks(EXTENDING_PAGE, language):
            path = Path(block.splitlines()[0].removeprefix("# "))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block)


@pytest.mark.parametrize("line", list_documented_commands(), ids=lambda line: line[8:60])
def test_documented_command_has_valid_config(cli, monkeypatch, line):
    _, command, *arguments = shlex.split(line, comments=True)
    module = import_module(f"halo_rf.cli.commands.{command}")

    def parse_config(values, context):
        return CommandResult("", {"seed": module.Config.parse(values).seed})

    monkeypatch.setattr(module, "run", parse_config)
    cli(command, *[argument for argument in arguments if "launcher" not in argument])


def test_quick_guide_predicts_masses(cli):
    run_shell_blocks(QUICK_GUIDE_PAGE)
    predictions = pd.read_csv("masses/predictions.csv", index_col="halo_id")
    assert predictions["status"].tolist() == ["ok"] * 4
    galaxies = pd.read_csv("groups/galaxy_masses.csv")
    assert galaxies["status"].tolist() == ["ok"] * 9
    assert galaxies["group_id"][:5].nunique() == 1
    masses = predictions.dropna()
    assert masses["log_mhalo"].is_monotonic_decreasing
    assert masses["log_mhalo"].between(masses["lo68"], masses["hi68"], inclusive="neither").all()


@pytest.mark.slow
def test_extending_page_adds_feature_target_and_estimator(cli):
    write_extension_files()
    run_shell_blocks(EXTENDING_PAGE)
    shapley = pd.read_csv("colours/shapley.csv")
    assert shapley["feature"].tolist() == ["sm1", "my_features.red_fraction", "richness"]
    assert 0.5 < pd.read_csv("profiles/sample.csv")["my_targets.log_concentration"].median() < 1
    assert pd.read_csv("neighbours/trials.csv")["k"].tolist() == [3, 10, 30]
    assert (pd.read_csv("masses/predictions.csv")["status"] == "ok").sum() > 100

    # Without `trust`, a stored model or run must not import these modules.
    for module_path in Path().glob("my_*.py"):
        module_path.write_text("open('imported', 'w')")
    for arguments in (
        ("predict", f"model_uri={read_metrics('neighbours')['model_uri']}"),
        ("predict", "model_uri=models:/mock-paper-200m-sm1_my_features.red_fraction_richness/1"),
        ("train", f"rerun={read_metrics('neighbours')['run_id']}"),
    ):
        assert "trust=[my_" in cli.assert_input_error(*arguments)
    cli("train", f"rerun={read_metrics('profiles')['run_id']}")  # its sample stores the target
    assert not Path("imported").exists()


@pytest.mark.slow
def test_notebook_runs(cli):
    import nbclient
    import nbformat

    notebook = nbformat.read(REPOSITORY / "experiments" / "next_question.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=600).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [output for output in outputs if "mlflow" in output.get("text", "")]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert {run.data.tags["command"] for run in list_runs()} == {"efs", "train"}


def test_python_page_runs():
    (example,) = read_code_blocks(REPOSITORY / "docs" / "python.md", "python")
    exec(example, namespace := {})
    assert len(namespace["search"].table) == 15
    assert (namespace["masses"]["status"] == "ok").mean() > 0.9


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists()
