"""sample, train, efs, tune, paper and compare: what each writes and logs."""

import re
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import halo_rf
from halo_rf.threads import map_in_threads
from tests.cli_helpers import (
    QUICK,
    QUICK_GRID,
    SMALL,
    list_runs,
    open_client,
    parse_run_id,
    read_metrics,
)


def list_children(run_id):
    return [run for run in list_runs() if run.data.tags.get("mlflow.parentRunId") == run_id]


def test_sample_reports_cuts_and_logs_no_run(cli):
    text = cli("sample", *SMALL, "features.ranks=[1,9]", "features.extra=[total]", "out=o")
    assert "fewer than 9 members" in text
    assert "mock (not real data)" in text
    header = Path("o/sample.csv").read_text().splitlines()[0]
    ranks = ",".join(f"sm{k}" for k in range(1, 10))
    assert header == f"dataset,halo_id,log_mhalo,n_members,{ranks},total"
    assert not list_runs()


def test_efs_logs_every_subset_and_registers_best_of_each_size(cli):
    run_id = parse_run_id(cli("efs", *QUICK, "out=o"))
    table, client = pd.read_csv("o/efs.csv", index_col="features"), open_client()
    children = {run.data.params["features"]: run for run in list_children(run_id)}
    assert set(children) == set(table.index)
    assert {run.info.status for run in list_runs()} == {"FINISHED"}
    for name, run in children.items():
        folds = [run.data.metrics[f"r2_fold{k}"] for k in range(1, 6)]
        assert np.mean(folds) == pytest.approx(table["r2"][name]) == run.data.metrics["r2"]
        assert run.data.params["model.n_estimators"] == "8"

    best_subsets = table.groupby("n_features")["r2"].idxmax()
    assert {(version.name, version.run_id) for version in client.search_model_versions()} == {
        (f"mock-paper-200m-{name.replace('+', '_')}", children[name].info.run_id)
        for name in best_subsets
    }
    assert {name for name, run in children.items() if "runner_up" not in run.data.tags} == set(
        best_subsets
    )
    assert children["sm1+sm2+sm7"].info.run_name == "[127] best of size 3"
    assert len(client.search_logged_models(["1"])) == 3
    version = client.get_model_version("mock-paper-200m-sm1_sm2_sm7", "1")
    assert version.tags["model.n_estimators"] == "8"
    for text in version.description, client.get_registered_model(version.name).description:
        assert re.search(r"sm1: .*central", text)

    artifact_paths = {file.path for file in client.list_artifacts(run_id)}
    assert artifact_paths >= {
        "efs.csv",
        "efs.png",
        "config.yaml",
        "sample.csv",
        "samples",
        "shapley.csv",
    }
    params = client.get_run(run_id).data.params
    assert params.keys() >= {"seed", "sample_hash", "version.scikit-learn"}
    assert params["features"] == table.index[0]
    assert "code_sha256" in client.get_run(run_id).data.tags
    assert pd.read_csv("o/shapley.csv")["shapley"].sum() == pytest.approx(
        table["r2"]["sm1+sm2+sm7"]
    )


def test_large_search_logs_only_best_subsets(cli):
    overrides = ("features.top=9", "model.n_estimators=2", "efs.register=none", "efs.child_runs=2")
    run_id = parse_run_id(cli("efs", *SMALL, *overrides, "out=o"))
    assert len(pd.read_csv("o/efs.csv")) == 511
    assert len(list_children(run_id)) == 2 * 8 + 1
    assert not open_client().search_model_versions()

    assert "Shapley shares require" in cli("efs", *SMALL, *overrides, "efs.max_size=1", "out=o")
    assert not list(Path("o").glob("shapley*"))


def test_train_efs_and_table3_report_equal_scores(cli):
    cli("train", *QUICK, "seed=3", "out=train")
    cli("efs", *QUICK, "seed=3", "efs.register=none", "out=efs")
    cli("paper", *QUICK, "seed=3", "parts=[table3]", "out=paper")
    r2 = pd.read_csv("efs/efs.csv", index_col="features")["r2"]
    metrics = read_metrics("train")
    assert metrics["r2"] == pytest.approx(r2["sm1+sm2+sm7"], abs=1e-9)
    table3 = pd.read_csv("paper/tables/table3.csv", index_col="features")["r2"]
    pd.testing.assert_series_equal(table3.sort_index(), r2.sort_index())
    logged_data = open_client().get_run(metrics["run_id"]).data.metrics
    assert logged_data["rmse_dex"] == metrics["rmse_dex"]
    assert logged_data.keys() >= {"holdout_r2", "coverage68", "mdi_sm1"}
    assert logged_data["holdout_r2"] not in [logged_data[f"r2_fold{k}"] for k in range(1, 6)]
    assert len({run.inputs.dataset_inputs[0].dataset.digest for run in list_runs()}) == 1
    assert len({run.data.params.get("sample_hash") for run in list_runs()} - {None}) == 1


def test_tuned_hyperparameters_apply_to_other_commands(cli):
    run_id = parse_run_id(cli("tune", *QUICK, *(f"tune.{item}" for item in QUICK_GRID), "out=t"))
    assert len(list_children(run_id)) == len(pd.read_csv("t/trials.csv")) == 7
    best_params = yaml.safe_load(Path("t/best.yaml").read_text())["model"]
    tuning, trials = open_client().get_run(run_id).data, pd.read_csv("t/trials.csv")
    expected_params = {f"model.{key}": str(value) for key, value in best_params.items()}
    assert expected_params.items() <= tuning.params.items()
    assert tuning.metrics["r2"] == pytest.approx(trials["r2"].iloc[-1])
    assert tuning.metrics["n_halos"] == int(0.8 * len(pd.read_csv("t/sample.csv")))

    features = QUICK[:2]
    cli("train", *features, "tuned=t/best.yaml", "out=a")
    cli("train", *QUICK, "tune=true", *(f"tuning.{item}" for item in QUICK_GRID), "out=b")
    assert read_metrics("a")["r2"] == read_metrics("b")["r2"]
    params = open_client().get_run(read_metrics("b")["run_id"]).data.params
    assert expected_params.items() <= params.items()
    run_id = parse_run_id(cli("train", *features, "tuned=t/best.yaml", "model.max_depth=2"))
    params = open_client().get_run(run_id).data.params
    assert params["model.max_depth"] == "2"
    assert params["model.n_estimators"] == str(best_params["n_estimators"])


def test_holdout_is_scored_only_if_excluded_from_tuning(cli):
    ridge = ("features=central", "model=custom", "model._target_=sklearn.linear_model.Ridge")
    output = cli("tune", *SMALL, *ridge, "+tune.grid.alpha=[0.1,100]", "out=t")
    tuned_overrides = re.search("Use it with (.*)", output)[1].split()
    assert "only a holdout score is independent" in cli(
        "train", *SMALL, ridge[0], *tuned_overrides, "seed=4", "out=a"
    )
    assert "holdout_r2" in read_metrics("a")
    for override in "dataset.seed=1", "holdout=0.3":
        assert "no score here is known to be independent" in cli(
            "train", *SMALL, ridge[0], *tuned_overrides, override, "out=b"
        )
        assert "holdout_r2" not in read_metrics("b")
    cli("train", f"rerun={read_metrics('b')['run_id']}", "out=c")
    assert "holdout_r2" not in read_metrics("c")
    other_target = cli("train", *SMALL, ridge[0], *tuned_overrides, "target=concentration")
    assert "for the target log_mhalo, not concentration" in other_target
    assert " ".join(ridge[1:]) in cli.assert_input_error("train", *SMALL, "tuned=t/best.yaml")


def test_custom_estimator_target_and_column_names_are_logged(cli):
    x = np.random.default_rng(0).normal(size=(3, 80))
    columns = {"log(M*)": x[0], "a+b/c": x[1], "v [km/s]": 300 * (x[0] + x[1] + 0.1 * x[2])}
    pd.DataFrame(columns).to_csv("h.csv", index=False)
    table = ("dataset=halos", "dataset.path=h.csv", "target=v [km/s]")
    overrides = (
        *table,
        "features.columns=['log(M*)','a+b/c']",
        "model=custom",
        "+model.n_estimators=4",
    )
    overrides += ("model._target_=sklearn.ensemble.ExtraTreesRegressor",)
    for command, *extra_overrides in (
        ["train"],
        ["efs"],
        ["compare"],
        ["tune", "+tune.grid.max_depth=[2,5]"],
    ):
        text = cli(command, *overrides, *extra_overrides, f"out={command}")
        logged_data = open_client().get_run(parse_run_id(text)).data
        assert logged_data.params["model.name"] == "ExtraTreesRegressor"
        assert logged_data.params["model.n_estimators"] == "4"
        assert logged_data.metrics["rmse"] > 10
        tables = [path.read_text() for path in Path(command).glob("*.[cj]s*")]
        assert not re.search("dex|log_mhalo", " ".join([text, *tables, *logged_data.metrics]))
    assert "mdi_log(M*)" in read_metrics("train")
    model = halo_rf.load_model(read_metrics("train")["model_uri"])
    assert model.card.features == ("log(M*)", "a+b/c")
    cli("train", f"rerun={read_metrics('train')['run_id']}", "out=repeat")
    assert read_metrics("repeat")["rmse"] == read_metrics("train")["rmse"]


def test_paper_logs_all_figures_to_one_run(cli):
    grid = (f"tune.{item}" for item in QUICK_GRID)
    text = cli("paper", *SMALL, "model.n_estimators=4", *grid, "out=o")
    (run,) = list_runs()
    figures = {file.path for file in open_client().list_artifacts(run.info.run_id, "figures")}
    assert figures >= {f"figures/fig{n}.{kind}" for n in range(1, 10) for kind in ("pdf", "png")}
    assert "report.html" in text


def test_compare_uses_same_folds_as_train(cli):
    run_id = parse_run_id(cli("compare", *QUICK, "out=o"))
    cli("train", *QUICK, "out=t")
    table = pd.read_csv("o/compare.csv", index_col="model")
    assert table["rmse_dex"]["forest"] == pytest.approx(read_metrics("t")["rmse_dex"])
    assert {"smooth", "linear", "central_gap1_4", "abundance_matching"} < set(table.index)
    assert table["delta_rmse"]["central"] > 3 * table["delta_err"]["central"] > 0
    assert set(pd.read_csv("o/bias.csv")["against"]) == {"true", "predicted"}
    assert len(list_children(run_id)) == len(table)
    logged_data = open_client().get_run(run_id).data
    assert logged_data.metrics["rmse_dex"] == pytest.approx(table["rmse_dex"]["forest"])
    assert logged_data.params["best_model"] == table["rmse_dex"].idxmin()


def test_compare_scores_test_dataset_and_excludes_incomparable_counts(cli):
    test_overrides = (
        "+dataset@test_dataset=mock",
        "test_dataset.scale=0.02",
        "test_dataset.seed=1",
    )
    cli("compare", *QUICK, *test_overrides, "out=similar")
    brighter_overrides = [
        f"test_dataset.boxes.{box}.mstar_factor=4" for box in ("tng100", "tng300")
    ]
    text = cli("compare", *QUICK, *test_overrides, *brighter_overrides, "out=brighter")
    similar_scores, brighter_scores = (
        pd.read_csv(f"{name}/compare.csv", index_col=0) for name in ("similar", "brighter")
    )
    assert abs(similar_scores["bias_dex"]["smooth"]) < 0.05
    assert brighter_scores["bias_dex"]["smooth"] > 0.2
    assert "richness" in similar_scores.index
    assert "Left out richness" in text
    same_dataset = (test_overrides[0], "test_dataset.scale=0.03")
    assert "are training halos" in cli.assert_input_error("compare", *QUICK, *same_dataset)


@pytest.mark.parametrize("command", ["train", "efs"])
def test_rerun_does_not_read_catalog(cli, small_mock, command):
    sample = halo_rf.select_sample(small_mock)
    group = sample.members.group
    members = {"group": [f"g{i}" for i in group], "stellar_mass": sample.members.log_mstar}
    pd.DataFrame(members | {"m": sample.log_mhalo[group]}).to_csv("t.csv", index=False)
    table = ("dataset=table", "dataset.path=t.csv", "dataset.columns.halo_mass=m")
    original_run_id = parse_run_id(cli(command, *table, *QUICK[1:], "seed=5", "out=a"))
    Path("t.csv").unlink()
    repeated_run_id = parse_run_id(cli(command, f"rerun={original_run_id}", "out=b"))
    assert (
        open_client().get_run(original_run_id).data.metrics
        == open_client().get_run(repeated_run_id).data.metrics
    )
    assert Path("a/sample.csv").read_bytes() == Path("b/sample.csv").read_bytes()
    assert "cannot be set" in cli.assert_input_error(command, f"rerun={original_run_id}", "seed=1")


CUSTOM_MODULE = """
from pathlib import Path
from sklearn.linear_model import Ridge

Path("imported").touch()

class CustomRidge(Ridge):
    pass
"""


def test_rerun_rejects_untrusted_code_and_ignores_stored_local_settings(cli, monkeypatch):
    run_id = parse_run_id(cli("train", *SMALL, "model=linear", "features=central", "out=a"))
    config_path = Path("mlruns/artifacts", run_id, "artifacts/config.yaml")
    stored_config, rerun = (
        yaml.safe_load(config_path.read_text()),
        ("train", f"rerun={run_id}", "out=b"),
    )
    Path("custom_module.py").write_text(CUSTOM_MODULE)
    monkeypatch.syspath_prepend(".")

    def write_config(**changes):
        config_path.write_text(
            yaml.safe_dump(stored_config | {"trust": ["custom_module"]} | changes)
        )

    for change in [
        {"features": stored_config["features"] | {"extra": ["custom_module.f"]}},
        {"features": stored_config["features"] | {"columns": ["custom_module.f"]}},
        {
            "tuning": stored_config["tuning"]
            | {"grid": {"x": [{"_target_": "custom_module.CustomRidge"}]}}
        },
        {"model": {"name": "custom", "_target_": "custom_module.CustomRidge"}},
    ]:
        write_config(**change)
        assert "trust=[custom_module]" in cli.assert_input_error(*rerun)
        assert not Path("imported").exists()
    cli(*rerun, "trust=[custom_module]")
    assert Path("imported").exists()
    del sys.modules["custom_module"]

    write_config(
        out="stored_path",
        tracking={"dir": "stored_path"},
        tuned="${oc.env:HOME}",
        target="custom_module.g",
    )
    assert open_client().get_run(parse_run_id(cli(*rerun))).data.params["tuned"] == "${oc.env:HOME}"
    assert not Path("stored_path").exists()
    assert "custom_module" not in sys.modules
    write_config(hydra={"launcher": {"_target_": "custom_module.CustomRidge"}})
    assert "no setting hydra" in cli.assert_input_error(*rerun)
    write_config(features=3)
    assert "damaged" in cli.assert_input_error(*rerun)
    write_config()
    config_path.with_name("samples").joinpath("sample.npz").rename(
        config_path.with_name("samples") / "x.npz"
    )
    assert "cannot be repeated" in cli.assert_input_error(*rerun)


def test_python_log_matches_command_run(cli):
    sample = halo_rf.select_sample(halo_rf.load_catalog(scale=0.03))
    arguments = {"features": [1, 2, 7], "n_estimators": 8}
    grid = dict.fromkeys(("n_estimators", "min_samples_leaf", "min_samples_split"))
    cases = {
        "efs": (halo_rf.search_subsets(sample, **arguments), ["efs.register=none"]),
        "compare": (halo_rf.compare(sample, **arguments), []),
        "tune": (
            halo_rf.tune(sample, grid=grid | {"max_depth": [2, 4]}, **arguments),
            [*(f"tune.grid.{name}=null" for name in grid), "tune.grid.max_depth=[2,4]"],
        ),
    }
    for command, (result, settings) in cases.items():
        run_ids = halo_rf.log(result), parse_run_id(cli(command, *QUICK, *settings))
        python_run, command_run = (open_client().get_run(run_id) for run_id in run_ids)
        assert python_run.info.run_name == command_run.info.run_name
        assert python_run.data.metrics == command_run.data.metrics
        for key in "features", "model.max_depth", "sample_hash":
            assert python_run.data.params[key] == command_run.data.params[key]
        actual, expected = (
            {child.info.run_name: child.data.metrics for child in list_children(run_id)}
            for run_id in run_ids
        )
        assert actual == expected != {}


@pytest.mark.slow
def test_train_registers_finder_for_box_and_light_cone(cli):
    box = ("dataset=universes", "dataset.count=1", "dataset.size_mpc=60", "model=linear")
    uris = re.findall(r"model_uri=(\S+)", cli("train", *box, "selection=learnt"))
    assert [type(halo_rf.load_model(uri)).__name__ for uri in uris] == ["Model", "FinderModel"]

    rng = np.random.default_rng(0)
    mass = 11.5 + rng.exponential(0.5, 1500).clip(max=3)
    group = np.repeat(np.arange(1500), 1 + rng.poisson(10 ** (mass - 12.5)))
    ra, dec, z = rng.uniform([150, 0, 0.02], [180, 20, 0.05], (1500, 3))[group].T
    cone = {"ra": rng.normal(ra, 0.05), "dec": rng.normal(dec, 0.05), "z": rng.normal(z, 5e-4)}
    cone |= {"group": group, "m": mass[group], "stellar_mass": 9.5 + rng.exponential(0.4, len(z))}
    pd.DataFrame(cone).to_csv("cone.csv", index=False)
    columns = [
        f"dataset.columns.{item}" for item in ["ra=ra", "dec=dec", "redshift=z", "halo_mass=m"]
    ]
    table = ("dataset=table", "dataset.path=cone.csv", *columns)
    text = cli("train", *table, "dataset.definitions.halo_mass=200m", "selection=learnt")
    (uri,) = re.findall(r"model_uri=(\S+)", text)
    assert uri == "models:/table-finder-200m/1"
    cli("groups", *table, f"model_uri={uri}", "out=o")
    assert uri in Path("o/summary.txt").read_text()


def test_finder_training_uses_workers_setting(cli, monkeypatch):
    def report_thread_count(*arguments):
        thread_ids = map_in_threads(lambda _: threading.get_ident(), range(2))
        raise halo_rf.InputError(f"main thread only: {set(thread_ids) == {threading.get_ident()}}")

    monkeypatch.setattr("halo_rf.finder.training.train_survey_model", report_thread_count)
    overrides = (*SMALL, "selection=learnt", "model=linear", "features=central")
    assert "main thread only: True" in cli("train", *overrides, "parallel.workers=1")
    assert "main thread only: False" in cli("train", *overrides, "parallel.workers=2")


def test_efs_on_excerpt_matches_scikit_learn(cli, excerpt_path):
    cli("efs", "dataset=tng100", f"dataset.path={excerpt_path}", "efs.register=none", "out=o")
    actual, expected = (
        pd.read_csv(path, index_col="features")["r2"]
        for path in ("o/efs.csv", excerpt_path.parent / "expected_efs.csv")
    )
    assert len(actual) == 127
    assert (actual - expected).abs().max(skipna=False) < 5e-4
