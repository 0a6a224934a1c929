"""The results of the workflows on a sample, with their tables, figures and MLflow logging."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from halo_rf.config import load_default
from halo_rf.models.estimators import Estimator
from halo_rf.models.fitting import CrossValidation, Problem, compute_importances
from halo_rf.models.model import Model, compute_coverage
from halo_rf.results import Figures, Tables
from halo_rf.samples.sample import Sample
from halo_rf.search.compare import Comparison
from halo_rf.search.folds import SCORE_NAMES
from halo_rf.search.result import SearchResult, parse_subset
from halo_rf.search.tune import Tuning
from halo_rf.tracking import results as tracking
from halo_rf.types import Floats, Progress, ignore_progress

if TYPE_CHECKING:
    from halo_rf.tracking.runs import BackgroundRun


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SampleResult:
    """Base class of the results. `problem` holds the workflow's inputs."""

    command: ClassVar[str]  # the command that calls the same workflow
    optimizes: ClassVar[tracking.OptimizedParam] = None

    problem: Problem
    config: dict[str, Any] = field(default_factory=dict)  # the workflow's other settings

    @property
    def label(self) -> str:
        """The dataset's name, which is included in every table and figure."""
        return self.problem.sample.about.label

    @property
    def scored_halo_count(self) -> int:
        """The number of halos on which the scores were computed."""
        return len(self.problem.sample)

    def get_tables(self) -> Tables:
        """Return each table, by its file name without the suffix."""
        tables = self._build_tables()
        return {name: table.assign(dataset=self.label) for name, table in tables.items()}

    def get_figures(self) -> Figures:
        """Return a function that draws each figure, by its file name without the suffix."""
        raise NotImplementedError

    def log_to(self, run: BackgroundRun) -> None:
        """Log the scores, child runs and models to `run`."""
        raise NotImplementedError

    def _build_tables(self) -> dict[str, pd.DataFrame]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FitResult(SampleResult, Model):
    """A Model with its training sample and cross-validation."""

    command = "train"

    validation: CrossValidation
    # The fraction of halos held out for a final test; None if tuning may have used them.
    holdout: float | None = field(default_factory=partial(load_default, "study", "holdout"))

    @property
    def scores(self) -> dict[str, float]:
        """The five-fold scores."""
        return {name: getattr(self.validation.scores, name) for name in SCORE_NAMES}

    @cached_property
    def coverage(self) -> pd.DataFrame:
        """The intervals' coverage, on halos that were not used to calibrate them."""
        return compute_coverage(self.problem.sample, self.validation.predicted, self.problem.seed)

    @cached_property
    def importances(self) -> pd.DataFrame | None:
        """Each feature's mean decrease in impurity; None unless the estimator is a forest."""
        return compute_importances(self.estimator, self.problem.feature_names)

    @cached_property
    def holdout_predictions(self) -> tuple[Floats, Floats]:
        """The true and the predicted targets of the held-out halos."""
        assert self.holdout is not None
        return self.problem.predict_holdout(self.holdout)

    @cached_property
    def diagnostics(self) -> dict[str, float]:
        """The scores of each fold, the overall coverage, and any importances."""
        fold_scores = {"r2": self.validation.scores.fold_r2, "mse": self.validation.scores.fold_mse}
        metrics = {
            f"{name}_fold{number}": value
            for name, values in fold_scores.items()
            for number, value in enumerate(values, start=1)
        }
        metrics |= {name: self.coverage[name].iloc[0] for name in ("coverage68", "coverage95")}
        if self.importances is not None:
            metrics |= dict(self.importances.set_index("feature")["mdi"].add_prefix("mdi_"))
        return metrics

    def get_figures(self) -> Figures:
        from halo_rf.figures import fits

        figures = {}
        if self.holdout is not None:
            figures["holdout"] = lambda: fits.plot_predicted_against_true(
                *self.holdout_predictions, self.label, self.card.target
            )
        figures["coverage"] = lambda: fits.plot_interval_coverage(self.coverage, self.label)
        if (importances := self.importances) is not None:
            figures["importances"] = lambda: fits.plot_importances(importances, self.label)
        return figures

    def log_to(self, run: BackgroundRun) -> None:
        run.log({}, self.scores)
        tracking.log_model(run, self, self.scores)
        run.log({}, self.diagnostics)

    def _build_tables(self) -> dict[str, pd.DataFrame]:
        tables = {"coverage": self.coverage.rename(columns=self.card.target.rename)}
        return tables if self.importances is None else tables | {"importances": self.importances}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SubsetSearchResult(SampleResult, SearchResult):
    """A SearchResult that can refit any of its subsets."""

    command = "efs"
    optimizes = "features"

    @cached_property
    def contenders(self) -> pd.DataFrame:
        """The top subsets of each size, and which of them are tied with the best."""
        return self.ties(self.problem.seed)

    def get_figures(self) -> Figures:
        from halo_rf.figures import subsets

        figures = {
            "efs": lambda: subsets.plot_top_subsets(self, self.label),
            "contenders": lambda: subsets.plot_contenders(self.contenders, self.label),
        }
        if not self.shapley_skip_reason:
            figures["shapley"] = lambda: subsets.plot_shapley(self.shapley(), self.label)
        return figures

    def log_to(
        self,
        run: BackgroundRun,
        runs_per_size: int = 4,
        registered_subsets: Collection[str] = (),
        progress: Progress = ignore_progress,
    ) -> None:
        """Log each subset as a child run, and refit and register `registered_subsets`.

        A large search logs only the best `runs_per_size` subsets of each size.
        """
        params = {"model": self.problem.estimator.config, "seed": self.problem.seed}
        children = tracking.log_search(run, self, params, runs_per_size, registered_subsets)
        for count, (subset, child) in enumerate(children.items(), start=1):
            model, _ = self.problem.with_features(parse_subset(subset)).fit_model(search=self)
            tracking.log_child_with_model(run, child, model)
            progress("Registering", count, len(children))

    def _build_tables(self) -> dict[str, pd.DataFrame]:
        tables = {"efs": self.table, "contenders": self.contenders}
        return tables if self.shapley_skip_reason else tables | {"shapley": self.shapley()}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TuningResult(SampleResult, Tuning[Estimator]):
    """A Tuning of a sample."""

    command = "tune"
    optimizes = "model"

    @property
    def scored_halo_count(self) -> int:
        return len(self.row_indices)

    def get_figures(self) -> Figures:
        from halo_rf.figures import fits

        return {"tuning": lambda: fits.plot_tuning_curves(self.trials, self.label)}

    def log_to(self, run: BackgroundRun) -> None:
        run.log({}, self.scores)
        tracking.log_trials(run, self, self.problem.feature_names)

    def _build_tables(self) -> dict[str, pd.DataFrame]:
        return {"trials": self.trials}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ComparisonResult(SampleResult, Comparison):
    """A Comparison on a sample, or on a second sample after training on the first."""

    command = "compare"

    test_sample: Sample | None

    @property
    def label(self) -> str:
        label = self.problem.sample.about.label
        return f"{label}, scored on {self.test_sample.about.label}" if self.test_sample else label

    @property
    def scored_halo_count(self) -> int:
        return len(self.test_sample or self.problem.sample)

    def get_figures(self) -> Figures:
        from halo_rf.figures import fits

        plot = partial(fits.plot_comparison, self.table, self.bias, self.label, self.target)
        return {"compare": plot}

    def log_to(self, run: BackgroundRun) -> None:
        tracking.log_comparison(run, self, self.problem.estimator.name)

    def _build_tables(self) -> dict[str, pd.DataFrame]:
        return {"compare": self.table, "bias": self.bias}
