"""Hyperparameter tuning (section 3.4) with Optuna, by five-fold R²."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
from pydantic import Field

from halo_rf.config import Count, Settings
from halo_rf.logs import suppress_logger
from halo_rf.search.engines import (
    LoopEngine,
    convert_to_arrays,
    make_engines,
    merge_fold_predictions,
    select_engine,
    validate_scales,
)
from halo_rf.search.folds import (
    SCORE_NAMES,
    Scores,
    make_folds,
    score_folds,
    validate_target_variance,
)
from halo_rf.search.masks import make_full_mask
from halo_rf.search.workers import Parallel, Runner, run_tasks, start_workers
from halo_rf.targets import HALO_MASS, Target
from halo_rf.types import Floats, Ints, Progress, ignore_progress

type Grid = Mapping[str, Sequence[Any]]
"""The candidate values of each hyperparameter."""

type _TreeRange = tuple[int, int]
"""The start and stop indices of consecutive trees in a forest."""


class TuneSettings(Settings):
    """Whether to tune one hyperparameter at a time, or all jointly with `n_trials` of TPE."""

    strategy: Literal["sequential", "joint"]
    n_trials: Count = Field(le=10_000)
    grid: dict[str, Any]  # overrides of the model's grid


class Tunable(Protocol):
    """Hyperparameters from which a scikit-learn estimator can be built."""

    def get_param(self, name: str) -> Any:
        """Return the value of the hyperparameter `name`."""

    def with_params(self, /, **params: Any) -> Self:
        """Return a copy with `params` replaced."""

    def build(self, seed: int) -> Any:
        """Return an unfitted scikit-learn estimator, seeded with `seed`."""


@dataclass(frozen=True, eq=False, repr=False)
class Tuning[T: Tunable]:
    """The result of tuning: the best estimator, and a table with one row for each trial."""

    best: T
    hyperparameters: tuple[str, ...]  # the names of the tuned hyperparameters
    scores: dict[str, float]  # the scores of `best`
    trials: pd.DataFrame  # a hyperparameter's column is text unless all its values are numbers
    row_indices: Ints  # the rows that the trials were scored on
    target: Target

    @property
    def best_params(self) -> dict[str, Any]:
        """The best value of each tuned hyperparameter."""
        return {name: self.best.get_param(name) for name in self.hyperparameters}

    def __repr__(self) -> str:
        params = ", ".join(f"{name}={value}" for name, value in self.best_params.items())
        return (
            f"<Tuning of {len(self.trials)} trials on {len(self.row_indices):,} halos: "
            f"{params} gives R² {self.scores['r2']:.4f}>"
        )


def tune_hyperparameters[T: Tunable](
    x: pd.DataFrame,
    y: Floats,
    initial_estimator: T,
    grid: Grid,
    settings: TuneSettings,
    *,
    row_indices: Ints,
    target: Target = HALO_MASS,
    seed: int = 0,
    parallel: Parallel = Parallel(),
    progress: Progress = ignore_progress,
) -> Tuning[T]:
    """Find the values in `grid` with the highest five-fold R², reading only `row_indices`.

    A hyperparameter has its value in `initial_estimator` until the stage that tunes it.
    """
    grid = {name: _sort_unique_values(values) for name, values in grid.items()}
    is_joint = settings.strategy == "joint"
    stages = [("joint", grid)] if is_joint else [(name, {name: grid[name]}) for name in grid]
    trial_count = settings.n_trials if is_joint else sum(map(len, grid.values()))
    features, y = convert_to_arrays(x.iloc[row_indices], y[row_indices], target)
    validate_scales(x.iloc[row_indices], initial_estimator.build(seed))
    scorer = _CachingScorer(
        features, y, target, seed, grid.get("n_estimators", ()), parallel.thread_count
    )
    best_estimator, records, progress_counter = initial_estimator, [], iter(range(trial_count + 1))

    with start_workers(parallel) as run_jobs:

        def score_params(params: dict[str, Any]) -> Scores:
            scores = scorer.score_estimator(
                best_estimator.with_params(**params).build(seed), run_jobs
            )
            progress("Tuning", next(progress_counter), trial_count)
            return scores

        progress("Tuning", next(progress_counter), trial_count)
        for stage, space in stages:
            if stage in ("max_depth", "min_samples_split"):
                # The most restrictive value is the smallest depth, but the largest split size.
                values = grid[stage] if stage == "max_depth" else grid[stage][::-1]
                forests = [
                    best_estimator.with_params(**{stage: value}).build(seed) for value in values
                ]
                scorer.cache_truncated_forests(forests, run_jobs)
            trials = _run_study(score_params, space, settings.n_trials if is_joint else None, seed)
            current_params = {name: best_estimator.get_param(name) for name in grid}
            records += [
                {"stage": stage, **current_params, **trial.params, **trial.scores}
                for trial in trials
            ]
            best_trial = _select_best_trial(trials, current_params)
            best_estimator = best_estimator.with_params(**best_trial.params)

    table = pd.DataFrame(records, dtype=object).apply(_unify_column_type)
    table = table.rename(columns=target.rename).rename_axis("trial").reset_index()
    return Tuning(
        best_estimator,
        tuple(grid),
        target.rename_keys(best_trial.scores),
        table,
        row_indices,
        target,
    )


class _Trial(NamedTuple):
    params: dict[str, Any]
    scores: dict[str, float]


def _run_study(
    score_params: Callable[[dict[str, Any]], Scores], space: Grid, n_trials: int | None, seed: int
) -> list[_Trial]:
    """Run an Optuna study over `space`: `n_trials` of TPE, or the whole grid if that is None."""
    import optuna

    def evaluate_trial(trial: optuna.Trial) -> float:
        params = {}
        for name, choices in space.items():
            # Optuna samples an index into `choices`. An integer index tells TPE their order.
            if _is_numeric(choices):
                index = trial.suggest_int(name, 0, len(choices) - 1)
            else:
                index = trial.suggest_categorical(name, range(len(choices)))
            params[name] = choices[index]
        scores = score_params(params)
        trial.set_user_attr("result", (params, {key: getattr(scores, key) for key in SCORE_NAMES}))
        return scores.r2

    index_grid = {name: range(len(choices)) for name, choices in space.items()}
    samplers = optuna.samplers
    sampler = samplers.TPESampler(seed=seed) if n_trials else samplers.GridSampler(index_grid, seed)
    with suppress_logger("optuna"):
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.optimize(evaluate_trial, n_trials=n_trials)
    trials = study.trials
    if not n_trials:  # GridSampler shuffles the grid
        trials = sorted(trials, key=lambda trial: list(trial.params.values()))
    return [_Trial(*trial.user_attrs["result"]) for trial in trials]


def _select_best_trial(trials: Sequence[_Trial], current_params: dict[str, Any]) -> _Trial:
    """Return the trial of highest R². In a tie, prefer `current_params`, and then the first."""
    return max(
        trials,
        key=lambda trial: (trial.scores["r2"], current_params | trial.params == current_params),
    )


def _is_numeric(values: Sequence[Any]) -> bool:
    """Return whether all `values` are numbers or None, which means "no limit"."""
    return all(value is None or isinstance(value, int | float) for value in values)


def _sort_unique_values(values: Sequence[Any]) -> list[Any]:
    """Return `values` without duplicates. Numeric values are sorted, with None last."""
    unique_values = list({repr(value): value for value in values}.values())
    if not _is_numeric(unique_values):
        return unique_values
    return sorted(unique_values, key=lambda value: np.inf if value is None else value)


def _unify_column_type(column: pd.Series[Any]) -> pd.Series[Any]:
    """Return `column` as all numbers or all strings, for writing. None is unchanged."""
    if not _is_numeric(column.tolist()):
        strings = [None if value is None else str(value) for value in column]
        column = pd.Series(strings, dtype=object)
    return column if column.isna().any() else column.infer_objects()


class _CachingScorer:
    """Computes five-fold scores of successive estimators, reusing trees between forests.

    A small forest is the first trees of a larger one. A tree with a smaller `max_depth` or a
    larger `min_samples_split` is a truncation of the less restricted tree.
    """

    def __init__(
        self,
        x: Floats,
        y: Floats,
        target: Target,
        seed: int,
        forest_sizes: Sequence[Any],
        thread_count: int,
    ) -> None:
        self.x, self.y, self.forest_sizes, self.thread_count = x, y, forest_sizes, thread_count
        self.splits, self.masks = make_folds(len(y), seed), make_full_mask(x.shape[1])
        validate_target_variance(y, self.splits, target)
        self.lattice_engines: list[Any] = []  # one per fold; all forests share their sorted rows
        self.cached_sums: dict[Hashable, list[Ints]] = {}  # of a range of trees, for each fold

    def score_estimator(self, estimator: Any, run_jobs: Runner) -> Scores:
        """Return the five-fold scores of the unfitted `estimator`."""
        if engines := self._get_lattice_engines(estimator):
            fold_predictions = self._predict_forest(engines, run_jobs)
        else:
            engines = [LoopEngine(estimator, self.x, self.y, split) for split in self.splits]
            tasks = [engine.make_task(self.masks) for engine in engines]
            fold_predictions = run_tasks(tasks, run_jobs)
        predicted = merge_fold_predictions(fold_predictions, self.splits, len(self.y))
        return score_folds(self.y, predicted, self.splits)

    def cache_truncated_forests(self, forests: Sequence[Any], run_jobs: Runner) -> None:
        """Cache the sums of all `forests` by truncating the last, which is the least restricted."""
        engines_by_forest = [self._get_lattice_engines(forest) for forest in forests]
        if not all(engines_by_forest):
            return
        tree_ranges = self._get_tree_ranges(forests[-1])
        tasks = [
            fold_engines[-1].make_truncated_sum_task(
                self.masks, slice(*tree_range), [engine.limits for engine in fold_engines]
            )
            for tree_range in tree_ranges
            for fold_engines in zip(*engines_by_forest, strict=True)
        ]
        results = run_tasks(tasks, run_jobs)
        for tree_range in tree_ranges:
            fold_sums = [next(results) for _ in self.splits]
            for forest_index, engines in enumerate(engines_by_forest):
                key = self._make_cache_key(engines, tree_range)
                self.cached_sums[key] = [sums[:, [forest_index]] for sums in fold_sums]

    def _predict_forest(self, engines: Sequence[Any], run_jobs: Runner) -> Iterator[Floats]:
        """Yield each fold's predictions, growing only the trees that are not cached."""
        keys = {
            tree_range: self._make_cache_key(engines, tree_range)
            for tree_range in self._get_tree_ranges(engines[0].forest)
        }
        new_ranges = [tree_range for tree_range, key in keys.items() if key not in self.cached_sums]
        tasks = [
            engine.make_sum_task(self.masks, slice(*tree_range))
            for tree_range in new_ranges
            for engine in engines
        ]
        results = run_tasks(tasks, run_jobs)
        for tree_range in new_ranges:
            self.cached_sums[keys[tree_range]] = [next(results) for _ in engines]
        for fold_index, engine in enumerate(engines):
            range_sums = (self.cached_sums[key][fold_index] for key in keys.values())
            yield engine.average_predictions(sum(range_sums))

    def _get_lattice_engines(self, estimator: Any) -> list[Any]:
        """Return a `LatticeEngine` for each fold, or none if it does not support `estimator`."""
        if select_engine(estimator, self.x.shape[1], is_search=False) != "lattice":
            return []
        if not self.lattice_engines:
            self.lattice_engines += make_engines(
                "lattice", estimator, self.x, self.y, self.splits, self.thread_count
            )
        return [replace(engine, forest=estimator) for engine in self.lattice_engines]

    def _get_tree_ranges(self, forest: Any) -> list[_TreeRange]:
        """Divide the trees of `forest` at each smaller `n_estimators` in the grid."""
        smaller_sizes = [size for size in self.forest_sizes if size < forest.n_estimators]
        return list(pairwise([0, *smaller_sizes, forest.n_estimators]))

    @staticmethod
    def _make_cache_key(engines: Sequence[Any], tree_range: _TreeRange) -> Hashable:
        return *(engine.limits for engine in engines), engines[0].forest.random_state, tree_range
