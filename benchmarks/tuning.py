"""The speed of `tune` against the same trials in scikit-learn, on the mock and two cores."""

import time

import joblib

from benchmarks.engine import (
    CORE_COUNT,
    FOREST,
    build_sklearn_forest,
    load_mock_features,
    measure_fit,
)
from benchmarks.harness import print_measurement, print_target
from halo_rf.config import load_preset
from halo_rf.models.estimators import Estimator
from halo_rf.search.folds import N_FOLDS, split_holdout
from halo_rf.search.tune import TuneSettings, Tuning, tune_hyperparameters
from halo_rf.search.workers import Parallel

TIMED_TREE_COUNT = 10  # scikit-learn's time per trial is extrapolated from this many, on one fold


def _estimate_sklearn_seconds(tuning: Tuning[Estimator]) -> float:
    """Estimate the time of the trials of `tuning` in scikit-learn."""
    features, targets = load_mock_features(7)
    x, y = features.to_numpy()[tuning.row_indices], targets[tuning.row_indices]
    trials = tuning.trials[list(tuning.hyperparameters)].assign(n_estimators=TIMED_TREE_COUNT)
    forests = [FOREST.with_params(**trial) for trial in trials.to_dict("records")]
    measurements = joblib.Parallel(n_jobs=CORE_COUNT)(
        joblib.delayed(measure_fit)(build_sklearn_forest, forest, x, y) for forest in forests
    )
    seconds_per_tree = [seconds / TIMED_TREE_COUNT for seconds, _ in measurements]
    return float(tuning.trials["n_estimators"] @ seconds_per_tree) * N_FOLDS / CORE_COUNT


def _benchmark_strategy(strategy: str) -> None:
    x, y = load_mock_features(7)
    settings = TuneSettings.parse(load_preset("tuning", "default", strategy=strategy))
    train_indices, _ = split_holdout(x.index.to_numpy(), 0.2)
    start = time.perf_counter()
    tuning = tune_hyperparameters(
        x,
        y,
        FOREST,
        FOREST.grid,
        settings,
        row_indices=train_indices,
        parallel=Parallel(workers=CORE_COUNT),
    )
    seconds, sklearn_seconds = time.perf_counter() - start, _estimate_sklearn_seconds(tuning)
    print_measurement(
        f"mock, {len(y):,} halos, {len(tuning.trials)} {strategy} trials: {seconds:.1f} s"
    )
    print_measurement(
        f"sklearn: {sklearn_seconds:.0f} s, from {TIMED_TREE_COUNT} trees per trial on one fold"
    )
    print_target(
        f"{strategy} tuning, speedup over scikit-learn", sklearn_seconds / seconds, at_least=8
    )


def main() -> None:
    _benchmark_strategy("sequential")
    _benchmark_strategy("joint")
