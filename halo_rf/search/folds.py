"""Cross-validation folds, the holdout split, subsampling, and the scores on validation rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from halo_rf.errors import InputError, Setting
from halo_rf.targets import HALO_MASS, Target
from halo_rf.types import Floats, Ints

type Split = tuple[Ints, Ints]
"""The indices of the training rows, and those of the validation rows."""

N_FOLDS = 5
SCORE_NAMES = ("r2", "r2_err", "rmse_dex")  # in `Scores`, in tables and in MLflow

_SUBSAMPLE_BIN_WIDTH = 0.1  # suits a target in dex
_SUBSAMPLE_BIN_COUNT_RANGE = (10, 200)  # limits the width for a target on another scale


def make_folds(row_count: int, seed: int) -> list[Split]:
    """Return the shuffled splits of `row_count` rows that every five-fold score uses."""
    from sklearn.model_selection import KFold

    if row_count < 2 * N_FOLDS:
        raise InputError(
            t"There are {row_count} halos to fit, but R² requires at least 2 in each of {N_FOLDS} "
            t"folds. Select more halos or, when tuning, decrease {Setting('holdout')}."
        )
    return list(KFold(N_FOLDS, shuffle=True, random_state=seed).split(np.arange(row_count)))


def split_holdout(halo_ids: NDArray[Any], fraction: float, seed: int | None = None) -> Split:
    """Return the training rows, and the `fraction` of rows that is held out for the final test.

    Rows are selected by a hash of `halo_ids`, so the holdout is independent of the folds, and the
    rows of one halo are on the same side. With a `seed`, rows are drawn at random instead.
    """
    setting, default_setting = Setting("holdout", fraction), Setting("holdout", 0.2)
    if not (isinstance(fraction, Real) and 0 < fraction < 1):
        raise InputError(
            t"{setting} cannot be used: it must be a number greater than 0 and less than 1. "
            t"Set {default_setting}, for example."
        )
    sort_keys: NDArray[Any]
    if seed is None:
        hashable_ids = halo_ids.astype(np.int64 if halo_ids.dtype.kind in "iu" else object)
        # Hashed twice, since 0 hashes to 0, which would always hold out a box's largest halo.
        sort_keys = pd.util.hash_array(~pd.util.hash_array(hashable_ids))
    else:
        sort_keys = np.argsort(np.random.RandomState(seed).permutation(len(halo_ids)))
    is_holdout = np.isin(sort_keys, np.sort(sort_keys)[: ceil(fraction * len(halo_ids))])
    if is_holdout.sum() < 2 or (~is_holdout).sum() < 2:
        raise InputError(
            t"{setting} of {len(halo_ids)} halos leaves fewer than 2 for training or for testing. "
            t"Set {default_setting}, or select more halos."
        )
    return np.flatnonzero(~is_holdout), np.flatnonzero(is_holdout)


def subsample_by_bin(estimate: Floats, max_count: int, seed: int = 0) -> Ints:
    """Return about `max_count` row indices, by capping the count in each bin of `estimate`.

    Small halos outnumber large ones by thousands. If `estimate` is a function of a model's inputs,
    and not of the true target, the target's distribution conditional on the inputs is preserved.
    """
    if len(estimate) <= max_count:
        return np.arange(len(estimate))
    max_width, min_width = (np.ptp(estimate) or 1) / np.array(_SUBSAMPLE_BIN_COUNT_RANGE)
    width = np.clip(_SUBSAMPLE_BIN_WIDTH, min_width, max_width)
    bin_indices = ((estimate - estimate.min()) / width).astype(np.int64)
    counts = np.bincount(bin_indices)
    caps = np.sort(np.append(counts, 0))
    cap = np.interp(max_count, np.minimum.outer(caps, counts).sum(axis=1), caps)
    uniform_draws = np.random.default_rng(seed).random(len(bin_indices))
    return np.flatnonzero(uniform_draws * counts[bin_indices] < cap)


@dataclass(frozen=True)
class Scores:
    """The R² and mean squared error of one model in each fold."""

    fold_r2: Floats
    fold_mse: Floats

    @property
    def r2(self) -> float:
        """The mean R² over folds."""
        return float(self.fold_r2.mean())

    @property
    def r2_err(self) -> float:
        """The standard error of `r2`; NaN for a single split."""
        return float(compute_standard_error(self.fold_r2)) if len(self.fold_r2) > 1 else np.nan

    @property
    def rmse_dex(self) -> float:
        """The square root of the mean MSE over folds."""
        return float(np.sqrt(self.fold_mse.mean()))


def compute_holdout_metrics(true_values: Floats, predicted: Floats) -> dict[str, float]:
    """Return the R² (Eq. 3) and RMSE of `predicted`, keyed by their MLflow metric names."""
    mse = float(np.mean((predicted - true_values) ** 2))
    return {"holdout_r2": 1 - mse / float(true_values.var()), "holdout_rmse_dex": mse**0.5}


def compute_standard_error(fold_values: Floats) -> Floats:
    """Return the standard error of the mean over the last axis of `fold_values` (Eq. 4)."""
    return np.asarray(fold_values.std(axis=-1, ddof=1) / np.sqrt(fold_values.shape[-1]))


def validate_target_variance(y: Floats, splits: Sequence[Split], target: Target) -> None:
    """Raise `InputError` if `y` is constant in a validation fold, where Eq. 3 divides by zero."""
    for _, validation_indices in splits:
        values = y[validation_indices]
        if np.ptp(values) == 0:
            raise InputError(
                f"All {len(values)} halos of a validation fold have {target.name} = {values[0]:g}, "
                "and R² is undefined for a constant target. Check the target's column, or select "
                "more halos."
            )


def score_folds(
    y: Floats, predicted: Floats, splits: Sequence[Split], target: Target = HALO_MASS
) -> Scores:
    """Score the out-of-fold predictions `predicted` on the validation rows of each of `splits`."""
    validate_target_variance(y, splits, target)
    mse = np.array([np.mean((predicted[indices] - y[indices]) ** 2) for _, indices in splits])
    variances = np.array([y[indices].var() for _, indices in splits])
    return Scores(fold_r2=1 - mse / variances, fold_mse=mse)
