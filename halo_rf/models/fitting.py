"""A regression problem on a sample: cross-validation, holdout, final fit, search and tuning."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from halo_rf.errors import InputError, Placeholder, Setting, rename_settings
from halo_rf.extensions import UserFunction
from halo_rf.models.card import Card
from halo_rf.models.estimators import Estimator
from halo_rf.models.intervals import Intervals
from halo_rf.models.model import Model, build_conditions
from halo_rf.models.storage import FitRecord
from halo_rf.samples.sample import Sample
from halo_rf.search.efs import SearchSettings, search_subsets
from halo_rf.search.engines import convert_to_arrays, fit_rows, predict_splits
from halo_rf.search.folds import (
    Scores,
    Split,
    make_folds,
    score_folds,
    split_holdout,
    subsample_by_bin,
)
from halo_rf.search.result import SearchResult
from halo_rf.search.tune import TuneSettings, Tuning, tune_hyperparameters
from halo_rf.search.workers import Parallel
from halo_rf.types import Floats, Ints, Progress, ignore_progress


@dataclass(frozen=True)
class CrossValidation:
    """Each halo's out-of-fold prediction, and the five-fold scores."""

    predicted: Floats
    scores: Scores


@dataclass(frozen=True, repr=False)
class Problem:
    """Estimating the target of `sample` from `feature_names` with `estimator`."""

    sample: Sample
    feature_names: Sequence[str]
    estimator: Estimator
    seed: int = 0  # of the folds and of the estimator
    parallel: Parallel = Parallel()
    functions: tuple[UserFunction, ...] = ()  # the features and target that were passed as objects

    def with_features(self, feature_names: Sequence[str]) -> Self:
        return replace(self, feature_names=feature_names)

    def cross_validate(
        self, progress: Progress = ignore_progress, search: SearchResult | None = None
    ) -> CrossValidation:
        """Run five-fold cross-validation on the whole sample (section 4.2).

        A `search` with the same sample, estimator and seed may already contain the predictions.
        """
        sample, feature_names = self.sample, self.feature_names
        folds, predicted = make_folds(len(sample), self.seed), None
        # The search's predictions are the same only if it used the same rows and context columns.
        max_row_count = sample.about.max_fit_halos or np.inf
        uses_all_rows = all(len(train_indices) <= max_row_count for train_indices, _ in folds)
        if (
            search
            and uses_all_rows
            and sample.get_context_names(feature_names) == sample.get_context_names(search.features)
        ):
            predicted = search.get_out_of_fold_predictions(feature_names)
        if predicted is None:
            predicted = self.predict_splits(
                sample.compute_inputs(feature_names), sample.y, folds, progress
            )
        scores = score_folds(sample.y, predicted, folds, sample.about.target)
        return CrossValidation(predicted, scores)

    def split_holdout(self, fraction: float) -> Split:
        """Return the indices of the tuning rows, and of the `fraction` of rows held out."""
        return split_holdout(self.sample.halo_id, fraction, self.sample.about.holdout_seed)

    def predict_holdout(self, fraction: float) -> tuple[Floats, Floats]:
        """Return the held-out halos' true targets, and their predictions (section 4.1)."""
        _, holdout_indices = split = self.split_holdout(fraction)
        x, y = self.sample.compute_inputs(self.feature_names), self.sample.y
        return y[holdout_indices], self.predict_splits(x, y, [split])[holdout_indices]

    def predict_splits(
        self,
        x: pd.DataFrame,
        y: Floats,
        splits: Sequence[Split],
        progress: Progress = ignore_progress,
    ) -> Floats:
        """Predict each split's validation rows, subsampling its training rows as the final fit."""
        return predict_splits(
            x,
            y,
            self.estimator.build(self.seed),
            [(self._subsample_rows(x, y, train), test) for train, test in splits],
            target=self.sample.about.target,
            parallel=self.parallel,
            progress=progress,
        )

    def fit_estimator(self) -> tuple[Any, FitRecord]:
        """Return a scikit-learn estimator fitted to the whole sample, and its fit record."""
        x, y = self.sample.compute_inputs(self.feature_names), self.sample.y
        row_indices = self._subsample_rows(x, y, np.arange(len(y)))
        x, y = x.iloc[row_indices], y[row_indices]
        estimator, target = self.estimator.build(self.seed), self.sample.about.target
        regressor = fit_rows(x, y, estimator, target=target, parallel=self.parallel)
        return regressor, FitRecord.from_training_rows(x.to_numpy(float), y, self.seed)

    def fit_model(
        self, progress: Progress = ignore_progress, search: SearchResult | None = None
    ) -> tuple[Model, CrossValidation]:
        """Return a model with intervals, and the cross-validation that calibrated them."""
        sample, validation = self.sample, self.cross_validate(progress, search)
        regressor, fit_record = self.fit_estimator()
        card = Card.from_sample(sample, self.feature_names, self.estimator, validation.predicted)
        intervals = Intervals.calibrate(build_conditions(sample, validation.predicted), sample.y)
        return Model(card, regressor, intervals, fit_record, functions=self.functions), validation

    def search_subsets(
        self,
        settings: SearchSettings,
        checkpoint_directory: Path | None = None,
        progress: Progress = ignore_progress,
    ) -> SearchResult:
        """Score every subset of the features (section 4.2)."""
        return search_subsets(
            self.sample.compute_inputs(self.feature_names),
            self.sample.y,
            self.estimator.build(self.seed),
            target=self.sample.about.target,
            seed=self.seed,
            settings=settings,
            parallel=self.parallel,
            context=self.sample.get_context_names(self.feature_names),
            checkpoint_directory=checkpoint_directory,
            progress=progress,
        )

    def tune(
        self, settings: TuneSettings, holdout: float, progress: Progress = ignore_progress
    ) -> Tuning[Estimator]:
        """Choose the hyperparameters on the halos outside the `holdout` fraction (section 3.4)."""
        return tune_hyperparameters(
            self.sample.compute_inputs(self.feature_names),
            self.sample.y,
            self.estimator,
            build_tuning_grid(self.estimator, settings),
            settings,
            row_indices=self.split_holdout(holdout)[0],
            target=self.sample.about.target,
            seed=self.seed,
            parallel=self.parallel,
            progress=progress,
        )

    def _subsample_rows(self, x: pd.DataFrame, y: Floats, row_indices: Ints) -> Ints:
        """Return about `max_fit_halos` of `row_indices`, drawn in bins of a linear estimate."""
        max_row_count = self.sample.about.max_fit_halos
        if max_row_count is None or len(row_indices) <= max_row_count:
            return row_indices
        inputs, y = convert_to_arrays(x, y, self.sample.about.target)
        design_matrix = np.column_stack([inputs[row_indices], np.ones(len(row_indices))])
        gram_matrix = design_matrix.T @ design_matrix
        coefficients = np.linalg.lstsq(gram_matrix, design_matrix.T @ y[row_indices])[0]
        return row_indices[subsample_by_bin(design_matrix @ coefficients, max_row_count, self.seed)]


def build_tuning_grid(estimator: Estimator, settings: TuneSettings) -> dict[str, list[Any]]:
    """Return the validated values to try: `estimator.grid`, overridden by `settings.grid`."""
    grid = {}
    for name, values in (estimator.grid | settings.grid).items():
        key = f"{'tune' if name in settings.grid else 'model'}.grid.{name}"
        if values is None:
            continue
        if not isinstance(values, list | tuple | range | np.ndarray) or not len(values):
            raise InputError(
                t"{Setting(key, values)} cannot be used: give a list of values, as in [3,5]."
            )
        with rename_settings({f"model.{name}": key}):
            grid[name] = [
                estimator.with_params(**{name: value}).get_param(name) for value in values
            ]
    if not grid:
        raise InputError(
            t"{Setting('model', estimator.name)} has no hyperparameters to tune. List the values "
            t"to try with {Setting('tune.grid.NAME', Placeholder('[a,b]'))}, or set "
            t"{Setting('model', 'forest')}."
        )
    return grid


def compute_importances(regressor: Any, feature_names: Sequence[str]) -> pd.DataFrame | None:
    """Return a forest's mean decrease in impurity (appendix A) and its spread over the trees."""
    from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor

    if not isinstance(regressor, RandomForestRegressor | ExtraTreesRegressor):
        return None
    tree_importances = np.array([tree.feature_importances_ for tree in regressor.estimators_])
    feature_count = len(feature_names)  # a context column may follow the features
    return pd.DataFrame(
        {
            "feature": list(feature_names),
            "mdi": regressor.feature_importances_[:feature_count],
            "mdi_std": tree_importances.std(axis=0)[:feature_count],
        }
    )
