"""The speed and scaling of the search engines, against scikit-learn and faster forest libraries.

An engine is timed on complete searches. A baseline library's time is estimated from one subset of
each size on one fold, with one process per core, so that it has no threading overhead.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib.util import find_spec
from itertools import product
from math import comb
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd

import halo_rf
from benchmarks.harness import measure_process, measure_seconds, print_measurement, print_target
from halo_rf.models.estimators import Estimator, resolve_estimator
from halo_rf.search.efs import SearchSettings, search_subsets
from halo_rf.search.engines import predict_splits
from halo_rf.search.folds import N_FOLDS, make_folds, score_folds
from halo_rf.search.workers import Parallel
from halo_rf.types import Floats, Ints

CORE_COUNT = 2
FOREST = resolve_estimator("forest")
# For long searches, whose time is proportional to the number of trees.
SMALL_FOREST = FOREST.with_params(n_estimators=38)

type ForestFactory = Callable[[Estimator], Any]
"""Builds one library's single-threaded equivalent of a forest."""


def build_sklearn_forest(forest: Estimator) -> Any:
    """Return the reference implementation of `forest`."""
    return forest.build(seed=0)


def _build_sklearnex_forest(forest: Estimator) -> Any:
    from sklearnex.ensemble import RandomForestRegressor

    return RandomForestRegressor(**forest.params, random_state=0, n_jobs=1)


def _build_xgboost_forest(forest: Estimator) -> Any:
    from xgboost import XGBRFRegressor

    return XGBRFRegressor(
        n_estimators=forest.params["n_estimators"],
        max_depth=forest.params["max_depth"],
        min_child_weight=forest.params["min_samples_leaf"],
        subsample=1 - 1 / np.e,  # the fraction of distinct rows in a bootstrap sample
        colsample_bynode=1,
        reg_lambda=0,
        n_jobs=1,
    )


BASELINES = {
    "sklearn": build_sklearn_forest,
    "sklearnex": _build_sklearnex_forest,
    "xgboost": _build_xgboost_forest,
}


@cache
def load_mock_features(feature_count: int, scale: float = 1) -> tuple[pd.DataFrame, Floats]:
    """Return the masses of the top `feature_count` members of the mock's halos, and the target."""
    catalog = halo_rf.load_catalog("mock", scale=scale)
    sample = halo_rf.select_sample(catalog, min_members=feature_count)
    return sample.features([f"sm{rank}" for rank in range(1, feature_count + 1)]), sample.y


def measure_fit(
    build_forest: ForestFactory, forest: Estimator, x: Floats, y: Floats
) -> tuple[float, float]:
    """Return the seconds to fit `forest` and predict the first fold, and that fold's R²."""
    train_indices, validation_indices = split = make_folds(len(y), seed=0)[0]
    predicted = np.full(len(y), np.nan)
    regressor = build_forest(forest)
    start = time.perf_counter()
    regressor.fit(x[train_indices], y[train_indices])
    predicted[validation_indices] = regressor.predict(x[validation_indices])
    return time.perf_counter() - start, score_folds(y, predicted, [split]).r2


@cache
def estimate_baseline_search(
    library: str, feature_count: int, tree_count: int = 190
) -> tuple[float, float]:
    """Return the estimated seconds of a search with `library`, and its R² on all features."""
    x, y = load_mock_features(feature_count)
    make_job, rng = joblib.delayed(measure_fit), np.random.default_rng(0)
    forest, single_tree = (FOREST.with_params(n_estimators=count) for count in (tree_count, 1))
    total_seconds = 0.0
    with joblib.Parallel(n_jobs=CORE_COUNT) as run_jobs:
        # A warm-up, so that imports are not timed.
        run_jobs(CORE_COUNT * [make_job(BASELINES[library], single_tree, x.to_numpy(), y)])
        for size in range(1, feature_count + 1):
            columns = x.to_numpy()[:, np.sort(rng.choice(feature_count, size, replace=False))]
            results = run_jobs(CORE_COUNT * [make_job(BASELINES[library], forest, columns, y)])
            fit_seconds, r2 = np.mean(results, axis=0)
            total_seconds += comb(feature_count, size) * N_FOLDS * fit_seconds / CORE_COUNT
    return total_seconds, r2


def estimate_sklearn_search_seconds() -> float:
    """Estimate the seconds that scikit-learn takes for the mock's 127 subsets on two cores."""
    return estimate_baseline_search("sklearn", 7)[0]


def measure_search(
    x: pd.DataFrame, y: Floats, model: Estimator, core_count: int = CORE_COUNT, repeats: int = 1
) -> float:
    """Return the seconds of a complete search with `model`: the minimum of `repeats` runs."""
    estimator, parallel = model.build(0), Parallel(workers=core_count)
    return measure_seconds(lambda: search_subsets(x, y, estimator, parallel=parallel), repeats)


def _benchmark_7_features() -> None:
    x, y = load_mock_features(7)
    splits = make_folds(len(y), seed=0)[:1]
    r2 = score_folds(y, predict_splits(x, y, FOREST.build(0), splits), splits).r2
    seconds = measure_search(x, y, FOREST, repeats=2)
    print_measurement(
        f"mock, {len(y):,} halos, 7 features, {CORE_COUNT} cores; R² of all features on one fold"
    )
    print_measurement(f"engine: {seconds:.2f} s, R² {r2:.4f}")
    speedups = {}
    for library in BASELINES:
        if find_spec(library) is None:
            print_measurement(f"{library}: not installed (it is in the bench extra)")
            continue
        baseline_seconds, r2 = estimate_baseline_search(library, 7)
        speedups[library] = baseline_seconds / seconds
        print_measurement(
            f"{library}: {baseline_seconds:.0f} s, from one subset of each size, R² {r2:.4f}"
        )
    print_target(
        "speedup over scikit-learn (the goal is 200)", speedups.pop("sklearn"), at_least=120
    )
    if speedups:
        min_speedup = min(speedups.values())
        print_target("speedup over the fastest library (the goal is 40)", min_speedup, at_least=20)
    serial_seconds = measure_search(x, y, FOREST, core_count=1)
    print_target("speedup of two cores over one", serial_seconds / seconds, at_least=1.8)

    # Loaded in a subprocess, because a command that this process starts inherits its peak memory.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        large_x, large_y = pool.submit(load_mock_features, 7, scale=10).result()
    large_seconds = measure_search(large_x, large_y, SMALL_FOREST)
    ratio = large_seconds / measure_search(x, y, SMALL_FOREST, repeats=2)
    print_target("time ratio for ten times the halos, with 38 of 190 trees", ratio, at_most=14)


def _benchmark_12_features() -> None:
    x, y = load_mock_features(12)
    seconds = measure_search(x, y, SMALL_FOREST)
    sklearn_seconds, _ = estimate_baseline_search("sklearn", 12, tree_count=38)
    print_measurement(
        f"mock, {len(y):,} halos, 12 features, 38 of 190 trees: engine {seconds:.1f} s"
    )
    print_measurement(f"sklearn: {sklearn_seconds:.0f} s, from one subset of each size on one fold")
    print_target(
        "speedup over scikit-learn at 12 features", sklearn_seconds / seconds, at_least=300
    )


_SEARCH_SCRIPT = """
import pandas as pd
from halo_rf.models.estimators import resolve_estimator
from halo_rf.search import efs, workers

x = pd.read_parquet("mock.parquet")
y = x.pop("log_mhalo").to_numpy()
forest = resolve_estimator("forest", n_estimators=4).build(0)
result = efs.search_subsets(x, y, forest, parallel=workers.Parallel(workers=2))
result.table, result.ties(), result.shapley()
"""


def _benchmark_15_features() -> None:
    x, y = load_mock_features(15)
    with tempfile.TemporaryDirectory() as directory:
        x.assign(log_mhalo=y).to_parquet(Path(directory, "mock.parquet"))
        cost = measure_process(sys.executable, "-c", _SEARCH_SCRIPT, cwd=Path(directory))
    print_measurement(f"mock, {len(y):,} halos, 15 features, 4 of 190 trees: {cost.seconds:.0f} s")
    print_target("peak GB at 15 features, with statistics", cost.peak_gb, at_most=2)


def _benchmark_gram_engine(model_name: str, feature_count: int) -> None:
    """Compare a complete search with `efs.engine=sklearn`, which runs on 127 random subsets."""
    (x, y), model = load_mock_features(feature_count), resolve_estimator(model_name)
    result, seconds = search_subsets(x, y, model.build(0)), measure_search(x, y, model, repeats=3)
    sampled_masks = np.sort(np.random.default_rng(0).choice(result.masks, 127, replace=False))

    class SampledSettings(SearchSettings):
        def enumerate_masks(self, feature_names: Sequence[str]) -> Ints:
            return sampled_masks

    settings, parallel = SampledSettings(engine="sklearn"), Parallel(workers=CORE_COUNT)
    start = time.perf_counter()
    loop_result = search_subsets(x, y, model.build(0), settings=settings, parallel=parallel)
    loop_seconds = (time.perf_counter() - start) * len(result.masks) / len(sampled_masks)
    max_difference = np.abs(loop_result.r2 - result.r2[np.isin(result.masks, sampled_masks)]).max()
    label = f"{model_name}, {feature_count} features"
    print_measurement(
        f"{label}: {seconds:.2f} s; loop {loop_seconds:.1f} s, from {len(sampled_masks)} subsets"
    )
    print_target(f"{label}, speedup over the loop", loop_seconds / seconds, at_least=40)
    print_target(f"{label}, maximum difference in R²", max_difference, at_most=5e-4)


def main() -> None:
    _benchmark_7_features()
    _benchmark_12_features()
    _benchmark_15_features()
    for model_name, feature_count in product(("smooth", "linear"), (7, 12)):
        _benchmark_gram_engine(model_name, feature_count)
