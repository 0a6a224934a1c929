"""Estimates with their 68% and 95% intervals."""

from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from halo_rf.types import Bools, Floats

# The column name and the quantile level of each bound.
BOUND_LEVELS = {"lo68": 0.16, "hi68": 0.84, "lo95": 0.025, "hi95": 0.975}

# A unit normal's quantiles at those levels. The two sets differ by 0.6%, and both are needed to
# reproduce stored results: regressors use the exact values, and finders the rounded ones.
EXACT_Z_SCORES = np.array([NormalDist().inv_cdf(level) for level in BOUND_LEVELS.values()])
ROUNDED_Z_SCORES = np.array([-1.0, 1.0, -1.96, 1.96])


@dataclass(frozen=True)
class QuantilePrediction:
    """A point estimate and two intervals for each of n objects. NaN is a missing estimate."""

    median: Floats  # (n,)
    offsets: Floats  # (n, 4): each bound minus the median, in the order of BOUND_LEVELS

    @classmethod
    def from_quantiles(cls, quantiles: NDArray[np.floating]) -> Self:
        """Build from the median and the four bounds, of shape (n, 5), in any order within a row."""
        sorted_values = np.sort(quantiles, axis=1).astype(np.float64)
        return cls(sorted_values[:, 2], sorted_values[:, [1, 3, 0, 4]] - sorted_values[:, 2:3])

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, target_name: str = "log_mhalo") -> Self:
        """Read the column `target_name` and the columns of BOUND_LEVELS from `frame`."""
        median = frame[target_name].to_numpy(float)
        return cls(median, frame[list(BOUND_LEVELS)].to_numpy(float) - median[:, None])

    def to_columns(self, target_name: str = "log_mhalo") -> dict[str, Floats]:
        """Return the columns that `from_frame` reads."""
        return {target_name: self.median} | dict(zip(BOUND_LEVELS, self.bounds.T, strict=True))

    def __getitem__(self, index: NDArray[Any] | slice) -> Self:
        return replace(self, median=self.median[index], offsets=self.offsets[index])

    @property
    def bounds(self) -> Floats:
        """The bounds, of shape (n, 4), in the order of BOUND_LEVELS."""
        return self.median[:, None] + self.offsets

    @property
    def half_width(self) -> Floats:
        """Half the width of the 68% interval, of shape (n,)."""
        return (self.offsets[:, 1] - self.offsets[:, 0]) / 2

    def contains(self, values: Floats) -> Bools:
        """Return whether `values` (n,) lie in the 68% and in the 95% interval, as (n, 2)."""
        bounds, column = self.bounds, values[:, None]
        return (bounds[:, 0::2] <= column) & (column <= bounds[:, 1::2])

    def shift(self, offset: Floats) -> Self:
        """Add `offset` (n,) to the median and to the bounds."""
        return replace(self, median=self.median + offset)

    def scale(self, factor68: ArrayLike, factor95: ArrayLike) -> Self:
        """Multiply each interval's offsets by its factor, which is a scalar or has shape (n,)."""
        factors = np.column_stack([factor68, factor68, factor95, factor95])
        return replace(self, offsets=self.offsets * factors)

    def add_variance(self, variance: ArrayLike, z_scores: ArrayLike = ROUNDED_Z_SCORES) -> Self:
        """Add an independent normal error to the intervals, in quadrature.

        `variance` is a scalar, or has shape (n,), or (n, 4) for one value per bound. A negative
        value removes an error. Each squared offset changes by `variance * z_scores**2`.
        """
        variance = np.asarray(variance)
        variance = variance[:, None] if variance.ndim == 1 else variance
        squared_offsets = np.maximum(self.offsets**2 + variance * np.square(z_scores), 0)
        return replace(self, offsets=np.sign(EXACT_Z_SCORES) * np.sqrt(squared_offsets))

    def sort_bounds(self) -> Self:
        """Swap any bounds that cross, so that the 95% interval contains the 68% interval."""
        return replace(self, offsets=np.sort(self.offsets, axis=1)[:, [1, 2, 0, 3]])
