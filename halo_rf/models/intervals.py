"""A regressor's intervals: quantiles of out-of-fold residuals, scaled by a model of the spread."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from halo_rf.config import Settings
from halo_rf.quantiles import BOUND_LEVELS, EXACT_Z_SCORES, QuantilePrediction
from halo_rf.search.folds import subsample_by_bin
from halo_rf.types import Bools, Floats, Ints

# The label and the minimum member count of each class.
RICHNESS_CLASSES = {"1 member": 1, "2-6 members": 2, "7+ members": 7}

_MIN_CLASS_SIZE = 100  # a smaller class uses the quantiles of all halos
_MAX_FIT_HALOS = 20_000
_MAX_KNOTS = 12
_HALOS_PER_KNOT = 150
_PRIOR_HALO_COUNT = 5.0  # the strength of the regularization towards a constant spread


@dataclass(frozen=True)
class Conditions:
    """The variables on which each halo's intervals depend. Every array has shape (halos,)."""

    predicted: Floats
    member_counts: Ints | None = None
    mass_limit: Floats | None = None

    def __getitem__(self, row_indices: Ints) -> Self:
        return type(self)(
            self.predicted[row_indices],
            None if self.member_counts is None else self.member_counts[row_indices],
            None if self.mass_limit is None else self.mass_limit[row_indices],
        )

    def compute_inputs(self) -> list[Floats]:
        """Return the input columns of the spread model."""
        columns = [self.predicted]
        if self.member_counts is not None:
            columns.append(1 / np.sqrt(self.member_counts))
        if self.mass_limit is not None:
            columns.append(self.predicted - self.mass_limit)
        return columns

    def compute_class_indices(self) -> Ints:
        """Return each halo's richness class, or 0 if the member counts are not known."""
        if self.member_counts is None:
            return np.zeros(len(self.predicted), np.int64)
        return classify_richness(self.member_counts)


class Curve(Settings):
    """A piecewise linear function through `values` at `knots`, constant beyond the end knots."""

    knots: tuple[float, ...]
    values: tuple[float, ...]

    def __call__(self, x: Floats) -> Floats:
        return np.asarray(np.interp(x, self.knots, self.values))


class Intervals(Settings):
    """A model of a regressor's residuals. The field names are stored.

    The log of the mean absolute error is a sum of `curves`, one for each condition. `quantiles`
    holds the bounds in units of that error, for each richness class, since the skewness of the
    residuals depends on richness.
    """

    curves: tuple[Curve, ...]
    quantiles: tuple[tuple[float, ...], ...]
    any_richness: Intervals | None = None  # for groups whose member count is not known

    @classmethod
    def calibrate(cls, conditions: Conditions, true_values: Floats) -> Self:
        """Fit to the out-of-fold residuals, `true_values` (halos,) - `conditions.predicted`."""
        residuals = true_values - conditions.predicted
        fit_indices = subsample_by_bin(conditions.predicted, _MAX_FIT_HALOS)
        curves = _fit_spread(conditions[fit_indices], np.abs(residuals[fit_indices]))
        scaled_residuals = residuals / _compute_spread(curves, conditions)
        class_indices = conditions.compute_class_indices()
        quantiles = []
        for class_index in range(len(RICHNESS_CLASSES)):
            class_residuals = scaled_residuals[class_indices == class_index]
            if len(class_residuals) < _MIN_CLASS_SIZE:
                class_residuals = scaled_residuals
            # Weibull's plotting positions give the nominal coverage at any sample size.
            bounds = np.quantile(class_residuals, list(BOUND_LEVELS.values()), method="weibull")
            # An interval must contain its estimate.
            quantiles.append(tuple(np.where(bounds * EXACT_Z_SCORES > 0, bounds, 0)))
        # A model that takes a mass limit always receives the member counts too.
        any_richness = None
        if conditions.member_counts is not None and conditions.mass_limit is None:
            any_richness = cls.calibrate(Conditions(conditions.predicted), true_values)
        return cls(curves=curves, quantiles=tuple(quantiles), any_richness=any_richness)

    def predict(self, conditions: Conditions) -> QuantilePrediction:
        """Return `conditions.predicted` with its intervals within the training distribution."""
        if len(self.curves) == 1:  # calibrated on the estimate alone
            conditions = Conditions(conditions.predicted)
        quantiles = np.array(self.quantiles).take(conditions.compute_class_indices(), axis=0)
        spread = _compute_spread(self.curves, conditions)
        return QuantilePrediction(conditions.predicted, spread[:, None] * quantiles)


def _fit_spread(conditions: Conditions, absolute_errors: Floats) -> tuple[Curve, ...]:
    """Fit a gamma regression of `absolute_errors` on one hat basis function for each knot."""
    from sklearn.linear_model import GammaRegressor

    knot_count = int(np.clip(len(absolute_errors) // _HALOS_PER_KNOT, 2, _MAX_KNOTS))
    columns = conditions.compute_inputs()
    column_knots = [np.unique(np.quantile(x, np.linspace(0, 1, knot_count))) for x in columns]
    basis = [
        np.interp(x, knots, unit_vector)
        for x, knots in zip(columns, column_knots, strict=True)
        for unit_vector in np.eye(len(knots))
    ]
    positive_errors = absolute_errors + 1e-3 * (absolute_errors.mean() or 1)
    regressor = GammaRegressor(alpha=_PRIOR_HALO_COUNT / len(absolute_errors))
    regressor.fit(np.array(basis).T, positive_errors)
    weights = regressor.coef_ + regressor.intercept_ / len(columns)
    column_values = np.split(weights, np.cumsum([len(knots) for knots in column_knots])[:-1])
    return tuple(
        Curve(knots=tuple(knots), values=tuple(values))
        for knots, values in zip(column_knots, column_values, strict=True)
    )


def _compute_spread(curves: Sequence[Curve], conditions: Conditions) -> Floats:
    """Return each halo's expected absolute error."""
    terms = (curve(x) for x, curve in zip(conditions.compute_inputs(), curves, strict=True))
    return np.asarray(np.exp(sum(terms)))


def classify_richness(member_counts: Ints) -> Ints:
    """Return each group's index in RICHNESS_CLASSES."""
    return np.digitize(member_counts, list(RICHNESS_CLASSES.values())[1:])


def cross_validate_intervals(
    conditions: Conditions, true_values: Floats, folds: Sequence[tuple[Ints, Ints]]
) -> QuantilePrediction:
    """Return each halo's intervals, as calibrated on the training rows of its fold."""
    offsets = np.empty((len(true_values), len(BOUND_LEVELS)))
    for train_indices, test_indices in folds:
        intervals = Intervals.calibrate(conditions[train_indices], true_values[train_indices])
        offsets[test_indices] = intervals.predict(conditions[test_indices]).offsets
    return QuantilePrediction(conditions.predicted, offsets)


def tabulate_coverage(
    true_values: Floats, estimates: QuantilePrediction, member_counts: Ints
) -> pd.DataFrame:
    """Return the bias, scatter and coverage: overall, by tercile of estimate, and by richness."""
    terciles = np.digitize(estimates.median, np.quantile(estimates.median, [1 / 3, 2 / 3]))
    masks: dict[str, Bools] = {"all": np.ones(len(true_values), dtype=bool)}
    masks |= {f"{name} third": terciles == i for i, name in enumerate(["low", "middle", "high"])}
    if member_counts.any():
        class_indices = classify_richness(member_counts)
        masks |= {name: class_indices == i for i, name in enumerate(RICHNESS_CLASSES)}
    is_covered, errors = estimates.contains(true_values), estimates.median - true_values
    records = [
        (name, mask.sum(), errors[mask].mean(), errors[mask].std(), *is_covered[mask].mean(axis=0))
        for name, mask in masks.items()
        if mask.any()
    ]
    column_names = ["halos", "n", "bias_dex", "scatter_dex", "coverage68", "coverage95"]
    return pd.DataFrame(records, columns=column_names)
