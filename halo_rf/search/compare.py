"""Scoring several models of one target on the same halos."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from halo_rf.errors import Text
from halo_rf.search.folds import Split, score_folds
from halo_rf.search.result import format_subset
from halo_rf.targets import Target
from halo_rf.types import Floats

_BIAS_BIN_WIDTH_DEX = 0.25
_BIAS_BIN_COUNT = 10  # for a target that is not a logarithm
_MIN_HALOS_PER_BIN = 5


class Estimates(NamedTuple):
    """The prediction for each halo of the model named `model`, with the inputs `features`."""

    model: str
    features: Sequence[str]
    predicted: Floats


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The scores of several models on the same halos."""

    table: pd.DataFrame  # one row for each model
    bias: pd.DataFrame  # each model's mean residual, in bins of the target
    skip_reasons: dict[str, Text]  # why a model was skipped, by model name
    target: Target

    @property
    def best(self) -> pd.Series[Any]:
        """The row of `table` with the lowest RMSE."""
        return self.table.iloc[int(self.table[self.target.rename("rmse_dex")].argmin())]

    def __repr__(self) -> str:
        rmse = self.target.format_error(self.best[self.target.rename("rmse_dex")])
        return (
            f"<Comparison of {len(self.table)} models of {self.target.name}: "
            f"the best is {self.best['model']}, with RMSE {rmse}>"
        )


def compare_estimates(
    y: Floats,
    estimates: Sequence[Estimates],
    splits: Sequence[Split],
    target: Target,
    skip_reasons: Mapping[str, Text],
) -> Comparison:
    """Score `estimates` on the validation rows of `splits`, with the first as the baseline."""
    row_indices = np.sort(np.concatenate([validation_indices for _, validation_indices in splits]))
    true_values, baseline_residuals = y[row_indices], (estimates[0].predicted - y)[row_indices]
    bin_width = (
        _BIAS_BIN_WIDTH_DEX if target.unit == "dex" else np.ptp(true_values) / _BIAS_BIN_COUNT
    )
    records, bias_tables = [], []
    for model, features, predicted in estimates:
        scores, residuals = score_folds(y, predicted, splits, target), (predicted - y)[row_indices]
        records.append(
            {
                "model": model,
                "features": format_subset(features),
                "rmse_dex": scores.rmse_dex,
                "r2": scores.r2,
                **_compute_residual_statistics(residuals, baseline_residuals, true_values),
            }
        )
        bias_tables.append(
            _compute_binned_bias(residuals, true_values, bin_width).assign(model=model)
        )
    table = pd.DataFrame(records).rename(columns=target.rename)
    bias = pd.concat(bias_tables, ignore_index=True).rename(columns=target.rename)
    return Comparison(table, bias, dict(skip_reasons), target)


def _compute_residual_statistics(
    residuals: Floats, baseline_residuals: Floats, true_values: Floats
) -> dict[str, float]:
    """Return the RMSE's standard error, its paired difference from the baseline, and the bias."""
    squares, baseline_squares = residuals**2, baseline_residuals**2
    rmse, baseline_rmse = np.sqrt(np.mean(squares)), np.sqrt(np.mean(baseline_squares))
    sqrt_count = np.sqrt(len(true_values))
    delta_mse_error = np.std(squares - baseline_squares, ddof=1) / sqrt_count
    return {
        "rmse_err": np.std(squares, ddof=1) / sqrt_count / (2 * rmse),
        "delta_rmse": rmse - baseline_rmse,
        "delta_err": delta_mse_error / (rmse + baseline_rmse),
        "bias_dex": residuals.mean(),
        "bias_slope_true": _fit_slope(true_values, residuals),
        "bias_slope_predicted": _fit_slope(true_values + residuals, residuals),
    }


def _fit_slope(x: Floats, y: Floats) -> float:
    """Return the least-squares slope of `y` against `x`, or NaN if `x` is constant."""
    return float(np.cov(x, y)[0, 1] / x.var(ddof=1)) if np.ptp(x) > 0 else np.nan


def _compute_binned_bias(residuals: Floats, true_values: Floats, bin_width: float) -> pd.DataFrame:
    """Return the mean residual in bins of the true target, and in bins of the prediction.

    No estimator is unbiased in both.
    """
    tables = []
    for variable, values in {"true": true_values, "predicted": true_values + residuals}.items():
        halos = pd.DataFrame({"log_mhalo": values, "residual": residuals})
        bins = halos.groupby(values // bin_width).agg(
            log_mhalo=("log_mhalo", "mean"),
            n=("residual", "size"),
            bias_dex=("residual", "mean"),
            bias_err=("residual", "sem"),
        )
        tables.append(bins[bins["n"] >= _MIN_HALOS_PER_BIN].assign(against=variable))
    return pd.concat(tables, ignore_index=True)
