"""Any file name or column name passes through the command line unchanged."""

from pathlib import Path

import pandas as pd
import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from halo_rf.cli.overrides import decode_columns, quote_override

COLUMN_NAMES = [
    "log(M*)",
    "p mem",
    "2mass",
    "MAG[2]",
    "007",
    "r'",
    "f(a,b)",
    "σ_v",
    "int(x)",
    "a.b",
    "[Fe/H]",
]
TABLE_OVERRIDES = (
    *("dataset=table", "features=central", "selection.min_members=1", "dataset.columns.group=Grp"),
    *("dataset.columns.stellar_mass=log(M*)", "dataset.columns.halo_mass=logMh"),
)


def parse_override(argument, is_sweep=False):
    return OverridesParser.create().parse_override(quote_override(argument, is_sweep))


def parse_swept_values(argument):
    """Return each job's value. Hydra's sweeper serializes the values, and each job parses one."""
    texts = parse_override(argument, is_sweep=True).sweep_string_iterator()
    return [OverridesParser.create().parse_override(f"key={text}").value() for text in texts]


def write_members(path, group_count=3):
    lines = [
        f"{group},{log_mstar},{13 + group / 10}"
        for group in range(1, group_count + 1)
        for log_mstar in (11, 10.5, 9.9)
    ]
    Path(path).write_text("\n".join(["Grp,log(M*),logMh", *lines]))


@pytest.mark.parametrize("name", COLUMN_NAMES)
def test_quote_override_preserves_name_in_scalar_list_and_sweep(name):
    assert parse_override(f"target={name}").value() == name
    assert parse_override(f"features.columns=[{name},b]").value() == [name, "b"]
    assert parse_swept_values(f"target={name},b") == [name, "b"]
    assert parse_swept_values(f"features.columns=[{name}],[b,{name}]") == [[name], ["b", name]]
    assert parse_swept_values(f"target=choice({name},b)") == [name, "b"]


def test_quote_override_preserves_user_quotes():
    assert parse_override("features.columns=['a,b', \"c]\",d]").value() == ["a,b", "c]", "d"]
    assert parse_override("target='null'").value() == "null"
    assert parse_override("target=null").value() is None


@given(st.text(min_size=1).filter(lambda text: "$hex" not in text))
def test_cut_key_round_trips_any_column_name(name):
    override = parse_override(f"+dataset.min.{name}=1.5")
    assert (decode_columns(override.key_or_group), override.value()) == (f"dataset.min.{name}", 1.5)


def test_cut_with_encoded_column_is_printed_applied_and_swept(cli):
    write_members("m.csv")
    arguments = ("sample", *TABLE_OVERRIDES, "dataset.path=m.csv")
    config = yaml.safe_load(cli(*arguments, "+dataset.min.log(M*)=10", "--cfg", "job"))
    assert config["dataset"]["min"] == {"log(M*)": 10}
    cli(*arguments, "-m", "dataset.min.log(M*)=9,10", "out=s")
    assert pd.read_csv("s/sweep.csv")["dataset.min.log(M*)"].tolist() == [9, 10]
    member_counts = [pd.read_csv(f"s/{job}/sample.csv")["n_members"].sum() for job in (0, 1)]
    assert member_counts == [9, 6]


@pytest.mark.parametrize("name", ["[old] a,b.csv", "'tis.csv", "${x}.csv", "[a]", "range(1,3)"])
def test_dataset_path_accepts_any_file_name(cli, name):
    write_members(name)
    stdout = cli("sample", *TABLE_OVERRIDES, f"dataset.path={name}", "dataset.format=csv")
    assert "3 halos" in stdout


@pytest.mark.parametrize("paths", ["choice(a.csv,b (2).csv)", "a.csv,b (2).csv"])
def test_dataset_path_can_be_swept(cli, paths):
    write_members("a.csv", 2)
    write_members("b (2).csv", 3)
    cli("sample", *TABLE_OVERRIDES, f"dataset.path={paths}", "-m", "out=s")
    table = pd.read_csv("s/sweep.csv", index_col="dataset.path")
    assert table["n_halos"].to_dict() == {"a.csv": 2, "b (2).csv": 3}
