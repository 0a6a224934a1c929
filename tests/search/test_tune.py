import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

from halo_rf.delimited import write_csv
from halo_rf.models.estimators import resolve_estimator
from halo_rf.search import lattice
from halo_rf.search.kernel import grow_trees
from halo_rf.search.tune import TuneSettings, tune_hyperparameters
from tests.search.factories import make_halos

FOREST = resolve_estimator("forest")
GRID = {
    "n_estimators": [6, 2, 4],
    "max_depth": [None, 1, 3],
    "min_samples_leaf": [10, 40],
    "min_samples_split": [2, 10, 90],
}
TUNING_INDICES = np.arange(240)


def run_tuning(x, y, estimator=FOREST, grid=GRID, strategy="sequential", seed=0):
    settings = TuneSettings(strategy=strategy, n_trials=12, grid={})
    return tune_hyperparameters(
        x, y, estimator, grid, settings, row_indices=TUNING_INDICES, seed=seed
    )


@pytest.mark.parametrize(
    ("estimator", "grid"),
    [
        (FOREST, GRID),
        (FOREST.with_params(n_estimators=3), {"max_features": [0.5, 1.0], "ccp_alpha": [0.01]}),
        (resolve_estimator("smooth"), {"n_knots": [2, 5]}),
        (
            resolve_estimator(make_pipeline(StandardScaler(), SVR())),
            {"svr__kernel": ["linear", "rbf"], "svr__C": [0.1, 1]},
        ),
    ],
)
def test_trial_scores_match_cross_val_score(estimator, grid):
    x, y = make_halos(feature_count=2)
    folds = KFold(5, shuffle=True, random_state=4)
    for trial in run_tuning(x, y, estimator, grid, seed=4).trials.to_dict("records"):
        regressor = estimator.with_params(**{name: trial[name] for name in grid}).build(4)
        expected = cross_val_score(
            regressor, x.to_numpy()[TUNING_INDICES], y[TUNING_INDICES], cv=folds
        )
        assert trial["r2"] == pytest.approx(expected.mean(), abs=1e-9)


def test_sequential_tuning_fixes_best_value_for_later_stages():
    tuning = run_tuning(*make_halos())
    trials, best_params = tuning.trials, tuning.best_params
    assert tuple(trials["stage"].unique()) == tuning.hyperparameters == tuple(GRID)
    assert trials["n_estimators"][:3].tolist() == [2, 4, 6]
    for name, stage in trials.groupby("stage"):
        assert best_params[name] in stage.nlargest(1, "r2", "all")[name].tolist()
        assert set(trials[name][stage.index[-1] + 1 :]) <= {best_params[name]}
    assert tuning.best == FOREST.with_params(**best_params)
    assert best_params["min_samples_split"] == 10  # tied with 2, so the initial value remains
    assert "11 trials on 240 halos" in repr(tuning) and len(repr(tuning)) < 150


@pytest.mark.parametrize("strategy", ["sequential", "joint"])
def test_tuning_is_deterministic_ignores_other_rows_and_prints_nothing(strategy, capfd):
    x, y = make_halos()
    expected = run_tuning(x, y, strategy=strategy)
    y[len(TUNING_INDICES) :], x.iloc[len(TUNING_INDICES) :] = 99, 0
    actual = run_tuning(x, y, strategy=strategy)
    pd.testing.assert_frame_equal(actual.trials, expected.trials, check_exact=True)
    assert capfd.readouterr() == ("", "")


def test_joint_tuning_returns_best_trial():
    grid = GRID | {"max_features": ["log2", "sqrt"]}
    tuning = run_tuning(*make_halos(), grid=grid, strategy="joint")
    assert tuning.trials["stage"].tolist() == ["joint"] * 12
    best_trial = tuning.trials.loc[tuning.trials["r2"].idxmax()].to_dict()
    assert (tuning.best_params | tuning.scores).items() <= best_trial.items()


def test_trials_with_mixed_types_can_be_written_as_csv(tmp_path):
    grid = {"max_features": ["sqrt", 0.5], "monotonic_cst": [None, [-1, -1]]}
    tuning = run_tuning(*make_halos(feature_count=2), FOREST.with_params(n_estimators=2), grid)
    write_csv(tuning.trials, tmp_path / "trials.csv")
    table = pd.read_csv(tmp_path / "trials.csv")
    assert table["max_features"][:2].tolist() == ["sqrt", "0.5"]
    assert table["monotonic_cst"].iloc[-1] == "[-1, -1]"
    assert tuning.best_params["monotonic_cst"] is None


@pytest.fixture
def grown_trees(monkeypatch):
    """The fold, limits and seed of every tree that the kernel grows."""
    tree_keys = []

    def record_trees(fold, limits, masks, seeds, *buffers):
        tree_keys.extend((id(fold), limits, seed) for seed in seeds)
        return grow_trees(fold, limits, masks, seeds, *buffers)

    monkeypatch.setattr(lattice, "grow_trees", record_trees)
    return tree_keys


def test_joint_tuning_grows_no_tree_twice(grown_trees):
    run_tuning(*make_halos(), strategy="joint")
    assert len(grown_trees) == len(set(grown_trees)) > 0


@pytest.mark.parametrize("name", ["n_estimators", "max_depth", "min_samples_split"])
def test_tuning_stage_grows_one_forest_per_fold(grown_trees, name):
    run_tuning(*make_halos(), FOREST.with_params(n_estimators=6), {name: GRID[name]})
    assert len(grown_trees) == 5 * 6
