"""Fitting and cross-validating any scikit-learn regressor, with the fastest applicable engine.

Random forests use `lattice.py`, linear models use `gram.py`, and all other estimators use
`LoopEngine`. `select_engine` is the only function that chooses between them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, Protocol

import numpy as np
import pandas as pd

from halo_rf.errors import InputError, Message, Setting
from halo_rf.search.folds import Split
from halo_rf.search.masks import MAX_COLUMNS, decode_mask, make_full_mask
from halo_rf.search.workers import Parallel, Task, run_tasks, start_workers
from halo_rf.targets import HALO_MASS, Target
from halo_rf.types import Floats, Ints, Progress, ignore_progress

type EngineName = Literal["lattice", "gram", "loop"]

MAX_GRAM_COLUMNS = 24  # the Gram matrix of `smooth` grows as the fourth power of this
MAX_TREES = 100_000  # the kernel's sums must fit in 63 bits
_TREE_MODULES = ("sklearn.tree", "sklearn.ensemble._forest", "sklearn.ensemble._gb")
_MIN_TREE_FEATURE_SCALE = 1e-5
_INTEGER_FOREST_PARAMS = ("n_estimators", "min_samples_leaf", "min_samples_split", "random_state")


class Engine(Protocol):
    """Predicts one split's validation rows, for many subsets of the columns."""

    def make_batches(self, masks: Ints) -> list[Ints]:
        """Divide `masks` into batches that are efficient to compute together."""

    def make_task(self, masks: Ints) -> Task:
        """Return the task that computes a batch's predictions, as (validation rows, masks)."""


def select_engine(estimator: Any, column_count: int, *, is_search: bool) -> EngineName:
    """Return the fastest engine that reproduces the unfitted `estimator`.

    A Gram matrix saves time only if `is_search`, when many subsets share it.
    """
    from sklearn.ensemble import RandomForestRegressor
    from sklearn.linear_model import LinearRegression

    supported_params = [*_INTEGER_FOREST_PARAMS, "max_depth", "n_jobs", "verbose"]
    forests = [RandomForestRegressor(max_features=value) for value in (1.0, None)]
    if (
        any(_is_equivalent(estimator, forest, ignore=supported_params) for forest in forests)
        and all(
            isinstance(getattr(estimator, name), int | np.integer)
            for name in _INTEGER_FOREST_PARAMS
        )
        and estimator.n_estimators <= MAX_TREES
        and column_count <= MAX_COLUMNS
    ):
        return "lattice"
    is_least_squares = _is_equivalent(estimator, LinearRegression(), ignore=["n_jobs"])
    is_linear = is_least_squares or is_smooth(estimator)
    return "gram" if is_linear and is_search and column_count <= MAX_GRAM_COLUMNS else "loop"


def is_smooth(estimator: Any) -> bool:
    """Return whether `estimator` has the structure of `halo_rf.models.smooth.smooth`."""
    from sklearn.linear_model import RidgeCV
    from sklearn.pipeline import FeatureUnion, Pipeline
    from sklearn.preprocessing import PolynomialFeatures, SplineTransformer, StandardScaler

    steps = [step for _, step in estimator.steps] if type(estimator) is Pipeline else []
    if list(map(type, steps)) != [StandardScaler, FeatureUnion, RidgeCV]:
        return False
    scaler, union, ridge = steps
    terms = dict(union.transformer_list)
    expected_splines = SplineTransformer(extrapolation="linear")
    return (
        list(terms) == list(union.transformer_weights or ()) == ["line", "splines", "products"]
        # Fitting replaces "passthrough" with a FunctionTransformer whose `func` is None.
        and (terms["line"] == "passthrough" or getattr(terms["line"], "func", True) is None)
        and _is_equivalent(terms["splines"], expected_splines, ignore=["n_knots"])
        and _is_equivalent(terms["products"], PolynomialFeatures((2, 2), include_bias=False))
        and _is_equivalent(scaler, StandardScaler())
        and _is_equivalent(ridge, RidgeCV(), ignore=["alphas"])
    )


def _is_equivalent(estimator: Any, reference: Any, ignore: Sequence[str] = ()) -> bool:
    """Return whether `estimator` has the class and parameters of `reference`, except `ignore`."""
    if type(estimator) is not type(reference):
        return False
    actual, expected = estimator.get_params(deep=False), reference.get_params(deep=False)
    # Compared by repr, because scikit-learn reads 1 as a count and 1.0 as a fraction.
    return all(repr(actual[name]) == repr(expected[name]) for name in expected.keys() - ignore)


def make_engines(
    name: EngineName,
    estimator: Any,
    x: Floats,
    y: Floats,
    splits: Sequence[Split],
    thread_count: int,
) -> list[Engine]:
    """Return an engine of the type `name` for each of `splits`."""
    if name == "loop":
        return [LoopEngine(estimator, x, y, split) for split in splits]
    make_engine: Callable[..., Engine]
    if name == "lattice":
        from halo_rf.search.lattice import LatticeEngine  # Numba is slow to import

        make_engine = LatticeEngine.from_split
    else:
        from halo_rf.search.gram import GramEngine

        make_engine = GramEngine.from_split
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(partial(make_engine, estimator, x, y), splits))


@dataclass(frozen=True)
class LoopEngine:
    """The engine for any estimator: one scikit-learn fit for each subset."""

    estimator: Any
    x: Floats
    y: Floats
    split: Split

    def make_batches(self, masks: Ints) -> list[Ints]:
        """Divide `masks` into batches of 1, since a fit may be slow; up to 32 in a large search."""
        batch_size = min(1 + len(masks) // 256, 32)
        return [masks[start : start + batch_size] for start in range(0, len(masks), batch_size)]

    def make_task(self, masks: Ints) -> Task:
        """Return a task of one job that computes the predictions, as (validation rows, masks)."""
        return Task(self._predict_subsets, [masks])

    def _predict_subsets(self, masks: Ints) -> Floats:
        from sklearn.base import clone

        train_indices, validation_indices = self.split
        predictions = []
        # Boosting would start OpenMP threads. Their limit must be set in each worker.
        with _get_threadpool_controller().limit(limits=1, user_api="openmp"):
            for mask in masks.tolist():
                x = self.x[:, decode_mask(mask)]
                with _convert_fit_errors(self.estimator, x[train_indices]):
                    regressor = clone(self.estimator).fit(x[train_indices], self.y[train_indices])
                    predictions.append(np.ravel(regressor.predict(x[validation_indices])))
                    if not np.isfinite(predictions[-1]).all():
                        raise ValueError("Its predictions contain NaN or infinity.")
        return np.column_stack(predictions)


@cache
def _get_threadpool_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def _convert_fit_errors(estimator: Any, x: Floats) -> Iterator[None]:
    """Convert scikit-learn's `ValueError` for invalid data or parameters to an `InputError`."""
    try:
        yield
    except ValueError as error:
        reason = str(error).rstrip(".")
        raise InputError(
            t"{type(estimator).__name__} cannot be used on {len(x):,} halos with {x.shape[1]} of "
            t"the features: {reason}. Change the hyperparameters of {Setting('model')}."
        ) from error


def convert_to_arrays(
    x: pd.DataFrame, y: Floats, target: Target = HALO_MASS
) -> tuple[Floats, Floats]:
    """Return `x` and `y` as float64 arrays. Raise `InputError` unless finite in float32."""
    features, y = x.to_numpy(dtype=np.float64), np.asarray(y, dtype=np.float64)
    if y.shape != (len(x),) or x.shape[1] == 0:
        raise InputError(
            f"The features have shape {x.shape}, and the target has shape {y.shape}. "
            f"Pass at least one column, and one value of {target.name} for each row."
        )
    for name, values in [*zip(x.columns, features.T, strict=True), (target.name, y)]:
        if invalid_count := np.count_nonzero(~np.isfinite(values)):
            raise InputError(
                f"{name} is missing or infinite for {invalid_count} of {len(values)} halos, but "
                "fitting requires finite values. Remove those halos, or that feature."
            )
        if (max_magnitude := np.abs(values).max(initial=0)) > np.finfo(np.float32).max:
            raise InputError(
                f"{name} reaches {max_magnitude:.3g}, which exceeds the float32 range that fitting "
                "requires. Use its logarithm."
            )
    return features, y


def describe_scale_problem(x: pd.DataFrame, estimator: Any) -> Message | None:
    """Return why `estimator` would ignore a column of `x` because of its scale, or None."""
    from sklearn.linear_model import LinearRegression

    x = x.loc[:, x.std() > 1e-9 * x.abs().max()]  # a constant column has no information
    if type(estimator).__module__.startswith(_TREE_MODULES):
        for name, column in x.items():
            if (scale := np.median(np.abs(column[column != 0]))) < _MIN_TREE_FEATURE_SCALE:
                return Message(
                    f"{name} has a median magnitude of {scale:.2g}, but trees cannot split values "
                    "that differ by less than 1e-7. Use its logarithm, or a smaller unit."
                )
    if type(estimator) is LinearRegression and x.shape[1] > 1:
        # It drops singular values under `tol` times the largest. These matrices have their squares.
        effective_rank = np.linalg.matrix_rank(np.cov(x.T), rtol=(3 * estimator.tol) ** 2)
        if effective_rank < np.linalg.matrix_rank(np.corrcoef(x.T), rtol=1e-8):
            deviations = x.std()
            largest_column, smallest_column = deviations.idxmax(), deviations.idxmin()
            return Message(
                t"{largest_column} has {deviations.max() / deviations.min():.2g} times the "
                t"standard deviation of {smallest_column}, which least squares would therefore "
                t"ignore. Use the logarithm of {largest_column}, or {Setting('model', 'smooth')}."
            )
    return None


def validate_scales(x: pd.DataFrame, estimator: Any) -> None:
    """Raise `InputError` if `estimator` would ignore a column of `x` because of its scale."""
    if message := describe_scale_problem(x, estimator):
        raise InputError(message)


def predict_splits(
    x: pd.DataFrame,
    y: Floats,
    estimator: Any,
    splits: Sequence[Split],
    *,
    target: Target = HALO_MASS,
    parallel: Parallel = Parallel(),
    progress: Progress = ignore_progress,
) -> Floats:
    """Predict the validation rows of each of `splits` from its training rows. Others are NaN."""
    features, y = convert_to_arrays(x, y, target)
    validate_scales(x, estimator)
    engine_name = select_engine(estimator, x.shape[1], is_search=False)
    with start_workers(parallel) as run_jobs:
        engines = make_engines(engine_name, estimator, features, y, splits, parallel.thread_count)
        tasks = [engine.make_task(make_full_mask(x.shape[1])) for engine in engines]
        fold_predictions = run_tasks(tasks, run_jobs, partial(progress, "Cross-validating"))
        return merge_fold_predictions(fold_predictions, splits, len(y))


def fit_rows(
    x: pd.DataFrame,
    y: Floats,
    estimator: Any,
    *,
    target: Target = HALO_MASS,
    parallel: Parallel = Parallel(),
) -> Any:
    """Return a clone of `estimator`, fitted locally to all rows. Its `predict` takes an array."""
    from sklearn.base import clone

    features, y = convert_to_arrays(x, y, target)
    validate_scales(x, estimator)
    with start_workers(Parallel(workers=parallel.thread_count)) as run_jobs:
        if select_engine(estimator, x.shape[1], is_search=False) == "lattice":
            from halo_rf.search.lattice import LatticeEngine

            split = np.arange(len(y)), np.arange(0)
            return LatticeEngine.from_split(estimator, features, y, split).fit_forest(run_jobs)
        # Inside `start_workers`, an estimator with `n_jobs=None` uses `thread_count` threads.
        with _convert_fit_errors(estimator, features):
            return clone(estimator).fit(features, y)


def merge_fold_predictions(
    fold_predictions: Iterable[Floats], splits: Sequence[Split], row_count: int
) -> Floats:
    """Merge one array (validation rows, 1) per split into (`row_count`,). Other rows are NaN."""
    predicted = np.full(row_count, np.nan)
    for predictions, (_, validation_indices) in zip(fold_predictions, splits, strict=True):
        predicted[validation_indices] = predictions[:, 0]
    return predicted
