"""halo-rf replaces only files that it wrote, and a directory contains one dataset's results."""

import hashlib
import json
import shutil
import time
from pathlib import Path

import pandas as pd
import pytest

from halo_rf.cli.help import COMMANDS
from halo_rf.cli.output import OutputDirectory, Provenance, list_output_files
from halo_rf.errors import InputError
from tests.cli_helpers import (
    QUICK,
    QUICK_GRID,
    SMALL,
    TUNE_GRID,
    list_runs,
    read_files,
    write_survey,
)

TINY_MOCK, OTHER_MOCK = "dataset.scale=0.01", "dataset.scale=0.02"
ARGUMENTS_BY_CASE = {
    "sample": ["sample", TINY_MOCK],
    "train": ["train", *QUICK, "tune=true", *(f"tuning.{override}" for override in QUICK_GRID)],
    "efs": ["efs", *QUICK, "efs.register=none"],
    "tune": ["tune", *QUICK, *TUNE_GRID],
    "compare": ["compare", *QUICK],
    "paper": ["paper", *QUICK, *TUNE_GRID],
    "predict": ["predict", *SMALL, "model_uri=models:/mock-paper-200m-sm1_sm2_sm7/1"],
    "groups": ["groups", "dataset.path=survey.csv", "dataset.columns.halo_mass=true_mass"],
    "sweep": ["sample", "-m", TINY_MOCK, "seed=0,1"],
}


def list_visible_files(directory):
    return {name for name in read_files(directory) if not name.startswith(".halo-rf")}


def write_file(path, text="user data"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def open_output(directory, settings="a", **options):
    provenance = Provenance(command="efs", settings=settings)
    return OutputDirectory(directory, time.time(), provenance, **options)


def commit_tables(output, **text_by_name):
    with output:
        for name, text in text_by_name.items():
            write_file(output.staging_directory / f"{name}.csv", text)


def test_cases_cover_every_command_with_outputs():
    command_names = {name for name, command in COMMANDS.items() if command.outputs}
    assert command_names == set(COMMANDS) - {"fetch", "ui"} == set(ARGUMENTS_BY_CASE) - {"sweep"}


@pytest.mark.parametrize("case", ARGUMENTS_BY_CASE)
def test_command_rejects_user_files_before_running(cli, case):
    if case == "predict":
        cli("train", *QUICK)
    if case == "groups":
        write_survey("survey.csv")
    arguments = ARGUMENTS_BY_CASE[case]
    cli(*arguments, "out=results")
    file_names, run_count = list_visible_files("results"), len(list_runs())
    for name in file_names:
        write_file(f"user/{name}", name)
    expected = read_files("user")

    message = cli.assert_input_error(*arguments, "out=user")
    assert (f"{len(file_names)} files" if len(file_names) > 1 else "user/sample.csv") in message
    assert (read_files("user"), len(list_runs())) == (expected, run_count)

    for name in set(read_files("results")) - file_names:
        write_file(f"metadata/{name}")
    expected = read_files("metadata")
    assert "Set out=DIR" in cli.assert_input_error(*arguments, "out=metadata")
    assert read_files("metadata") == expected


def test_list_output_files_depends_on_config():
    assert "best.yaml" in list_output_files({"command": "train", "tune": True})
    assert "best.yaml" not in list_output_files({"command": "train", "tune": False})
    actual = list_output_files({"command": "groups", "format": "fits", "figures": False})
    assert actual == {"summary.txt", "galaxy_masses.fits", "group_masses.fits"}


def test_second_job_replaces_results_and_preserves_user_files(cli):
    write_file("out/notes.txt")
    write_file("out/figures/fig4.pdf")
    cli("paper", *QUICK, "parts=[table1,fig1]", "out=out")
    assert "figures/fig1.pdf" in list_visible_files("out")
    cli("paper", *QUICK, OTHER_MOCK, "parts=[table1]", "out=out")
    cli("paper", *QUICK, OTHER_MOCK, "parts=[table1]", "out=new")
    expected = list_visible_files("new") | {"notes.txt", "figures/fig4.pdf"}
    assert list_visible_files("out") == expected
    assert read_files("out")["sample.csv"] == read_files("new")["sample.csv"]


def test_paper_parts_accumulate_only_with_equal_settings(cli):
    cli("paper", *QUICK, "parts=[table1]", "out=out")
    cli("paper", *QUICK, "parts=[table3]", "out=out")
    assert {"tables/table1.csv", "tables/table3.csv", "efs.csv"} <= list_visible_files("out")
    cli("paper", *QUICK, "parts=[table1]", "seed=1", "out=out")
    assert not {"tables/table3.csv", "efs.csv"} & list_visible_files("out")


@pytest.mark.parametrize(
    ("csv_rows", "is_same_sample"),
    [
        ("7,13.000000000000002,0.0001000000000018,", True),
        ("7,13.001,0.0001,", False),
        ("8,13,0.0001,", False),
        ("7,13,0.0001,9.5", False),
        ("7,13,0.0001,\n8,13,0.0001,", False),
    ],
)
def test_incremental_output_compares_samples_up_to_rounding(tmp_path, csv_rows, is_same_sample):
    header = "halo_id,log_mhalo,gap1_2,sm7\n"
    commit_tables(open_output(tmp_path), table1="1", sample=f"{header}7,13,0.0001,")
    commit_tables(open_output(tmp_path, is_incremental=True), table3="3", sample=header + csv_rows)
    assert (tmp_path / "table1.csv").exists() == is_same_sample


def test_commands_share_directory_only_with_same_sample(cli):
    cli("paper", TINY_MOCK, "parts=[table1]", "out=out")
    cli("sample", TINY_MOCK, "out=out")
    expected = read_files("out")
    assert "tables/table1.csv" in expected
    for overrides in (
        [OTHER_MOCK],
        [TINY_MOCK, "selection.halo_mass=500c"],
        [TINY_MOCK, "-m", "seed=0,1"],
    ):
        assert "would be mixed" in cli.assert_input_error("sample", *overrides, "out=out")
    assert read_files("out") == expected


def test_modified_result_is_not_replaced(cli):
    cli("sample", TINY_MOCK, "out=out")
    write_file("out/sample.csv")
    assert "which the user has modified" in cli.assert_input_error("sample", TINY_MOCK, "out=out")
    Path("out/sample.csv").rename("out/user.csv")
    cli("sample", TINY_MOCK, "out=out")
    assert Path("out/user.csv").read_text() == "user data"


def test_directory_without_manifest_is_rejected_with_hint(cli):
    cli("sample", TINY_MOCK, "out=out")
    shutil.copytree("out", "copy")
    shutil.rmtree("out/.halo-rf")
    message = cli.assert_input_error("sample", TINY_MOCK, "out=out")
    assert "0.1 wrote none). Set out=DIR to a new directory" in message
    cli("sample", OTHER_MOCK, "out=copy")


def test_manifest_of_version_0_2_is_recognized(tmp_path):
    write_file(tmp_path / "a.csv", "1")
    entry = {
        "source": {"command": "efs", "data": "", "sample": "", "settings": "a"},
        "sha256": hashlib.sha256(b"1").hexdigest(),
        "written_at": 0.0,
    }
    manifest = {"format": 1, "files": {"a.csv": entry}}
    write_file(tmp_path / ".halo-rf/files.json", json.dumps(manifest))
    commit_tables(open_output(tmp_path), b="2")
    assert list_visible_files(tmp_path) == {"b.csv"}


def test_result_used_as_input_is_not_replaced(cli):
    cli("sample", *SMALL, "out=.")
    expected = Path("sample.csv").read_bytes()
    dataset = ("dataset=halos", "dataset.path=sample.csv", "target=log_mhalo")
    message = cli.assert_input_error("sample", *dataset, "features.columns=[sm1]", "out=.")
    assert "as its input" in message
    assert Path("sample.csv").read_bytes() == expected


def test_shorter_sweep_removes_earlier_jobs(cli):
    cli("sample", "-m", TINY_MOCK, "seed=0,1,2", "out=s", "hydra.job.chdir=true")
    write_file("s/1/notes.txt")
    expected = read_files("s")
    assert cli.run("sample", "-m", TINY_MOCK, "seed=-1,-2", "out=s")[0] == 1
    assert read_files("s") == expected

    assert cli.run("sample", "-m", OTHER_MOCK, "seed=0,-1", "out=s")[0] == 1
    job_files = {"0/sample.csv", "0/result.txt", "1/error.txt", "1/notes.txt"}
    assert list_visible_files("s") == job_files | {"sweep.csv", "multirun.yaml"}
    assert len(pd.read_csv("s/sweep.csv")) == 2
    assert not Path("s/2").exists()


def test_sweep_rejects_numbered_directory_of_single_job(cli):
    cli("sample", TINY_MOCK, "out=s/2")
    message = cli.assert_input_error("sample", "-m", OTHER_MOCK, "seed=0,1", "out=s")
    assert "s/2 contains other results" in message


def test_commit_preserves_result_used_as_input(tmp_path):
    commit_tables(open_output(tmp_path), a="1", b="1")
    (tmp_path / "link").symlink_to("a.csv")
    commit_tables(open_output(tmp_path, input_paths=[tmp_path / "link"]), c="2")
    assert list_visible_files(tmp_path) == {"a.csv", "c.csv", "link"}


def test_validate_files_rejects_result_of_other_command(tmp_path):
    commit_tables(open_output(tmp_path), efs="1", shapley="1")
    output = OutputDirectory(tmp_path, time.time(), Provenance(command="paper"))
    with pytest.raises(InputError, match="results of `efs`"):
        output.validate_files(["efs.csv"])


@pytest.mark.parametrize("target", ["copy.csv", "missing"])
def test_validate_files_treats_symlink_as_modified(tmp_path, target):
    commit_tables(open_output(tmp_path), a="1")
    (tmp_path / "a.csv").rename(tmp_path / "copy.csv")
    (tmp_path / "a.csv").symlink_to(target)
    with pytest.raises(InputError, match="modified"):
        open_output(tmp_path).validate_files(["a.csv"])


def test_validate_files_follows_directory_symlink(tmp_path):
    write_file(tmp_path / "manuscript/fig1.pdf")
    (tmp_path / "figures").symlink_to("manuscript")
    with pytest.raises(InputError, match="does not list"):
        open_output(tmp_path).validate_files(["figures/fig1.pdf"])


def test_failed_job_changes_no_file(tmp_path):
    commit_tables(open_output(tmp_path), a="1", b="1")
    expected = read_files(tmp_path)
    with pytest.raises(KeyboardInterrupt), open_output(tmp_path, "b") as output:
        write_file(output.staging_directory / "a.csv", "2")
        raise KeyboardInterrupt
    assert read_files(tmp_path) == expected


def test_interrupted_commit_can_be_repeated(tmp_path, monkeypatch):
    commit_tables(open_output(tmp_path), a="1", b="1", c="1")
    original_move = shutil.move

    def move_first_file(source, destination):
        if source.name != "a.csv":
            raise KeyboardInterrupt
        original_move(source, destination)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "move", move_first_file)
        commit_tables(open_output(tmp_path, "b"), a="2", b="2")
    assert list_visible_files(tmp_path) == {"a.csv"}
    commit_tables(open_output(tmp_path, "b"), a="2", b="2")
    assert list_visible_files(tmp_path) == {"a.csv", "b.csv"}


@pytest.mark.parametrize("writer", ["job", "user"])
def test_commit_preserves_both_files_after_concurrent_write(tmp_path, writer):
    output = open_output(tmp_path, "slow")
    output.validate_files(["a.csv"])
    if writer == "job":
        commit_tables(open_output(tmp_path), a="first")
    else:
        write_file(tmp_path / "a.csv", "first")
    with pytest.raises(InputError, match="This job's results are in") as error:
        commit_tables(output, a="second")
    fallback_directory = Path(str(error.value).rpartition(" in ")[2].removesuffix("."))
    assert (tmp_path / "a.csv").read_text() == "first"
    assert (fallback_directory / "a.csv").read_text() == "second"


def test_manifest_entry_outside_directory_is_ignored(tmp_path):
    commit_tables(open_output(tmp_path / "out"), a="1")
    (tmp_path / "out/a.csv").rename(tmp_path / "a.csv")
    path = tmp_path / "out/.halo-rf/files.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | {"files": {"../a.csv": manifest["files"]["a.csv"]}}))
    commit_tables(open_output(tmp_path / "out"), b="2")
    assert (tmp_path / "a.csv").exists()
