"""The result of a subset search: ranked scores, significance tests and Shapley values."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import comb
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from halo_rf.errors import InputError, Message, Setting
from halo_rf.search.folds import N_FOLDS, compute_standard_error
from halo_rf.search.masks import count_features, decode_mask, encode_mask
from halo_rf.targets import HALO_MASS, Target
from halo_rf.types import Floats, Ints

type SubsetSpec = str | Sequence[str | int]
"""A feature subset, as a label such as `"sm1+sm7"` or as a list of feature names or ranks."""

SIGNIFICANCE_LEVEL = 0.05
MAX_COMPARED_SUBSETS = 40  # of each size; seven features give at most 35
RESAMPLE_COUNT = 2000

_PRUNING_SETTINGS = Message(t"{Setting('efs.max_size')} or {Setting('efs.always')}")


def format_subset(feature_names: Iterable[str]) -> str:
    """Return a label such as `sm1+sm2+sm7`. A name that contains `+` or `"` is quoted as in CSV."""
    return "+".join(
        '"' + name.replace('"', '""') + '"' if "+" in name or '"' in name else name
        for name in feature_names
    )


def parse_subset(subset: SubsetSpec) -> tuple[str, ...]:
    """Return the feature names in `subset`. This is the inverse of `format_subset`."""
    if not isinstance(subset, str):
        return tuple(name if isinstance(name, str) else f"sm{name}" for name in subset)
    matches = re.findall(r'"((?:[^"]|"")*)"|([^+]+)', subset)
    return tuple(unquoted or quoted.replace('""', '"') for quoted, unquoted in matches)


class Difference(NamedTuple):
    """A difference in R², with its standard error."""

    value: float
    err: float


class SubsetTestResult(NamedTuple):
    """The outcome of testing a hypothesis about the best subset, with the deciding comparison.

    It is "best" if `delta_r2 > margin`, "beaten" if `delta_r2 < -margin`, and otherwise "tied".
    """

    outcome: Literal["best", "tied", "beaten"]
    subset: str  # a subset that satisfies the hypothesis
    alternative: str  # a subset that does not
    delta_r2: float  # the R² of `subset` minus that of `alternative`
    err: float
    margin: float


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SearchResult:
    """Five-fold scores of feature subsets, all on the same halos and folds."""

    features: tuple[str, ...]  # the searched columns
    masks: Ints  # the subsets in ascending order; bit i selects `features[i]`
    block_sse: Floats  # (subsets, folds, blocks): the sum of squared errors of each block of halos
    block_sst: Floats  # (folds, blocks): the sum of squared deviations from the fold's mean
    block_sizes: Ints  # (folds, blocks): the number of halos
    target: Target = HALO_MASS
    variance_inflation: float = 1.0  # see `efs.get_variance_inflation`
    predicted: Floats | None = None  # (subsets, halos), out of fold; None if too large or resumed
    resumed_batch_count: int = 0  # the number of batches that were loaded from checkpoints

    def __repr__(self) -> str:
        best_index = self.ranking[0]
        return (
            f"<SearchResult of {len(self.masks):,} subsets for {self.target.name}: the best is "
            f"{self._format_label(best_index)}, with R² {self.r2[best_index]:.4f}>"
        )

    # Scores

    @property
    def is_pruned(self) -> bool:
        """Whether any non-empty subset was not scored."""
        return bool(len(self.masks) < 2 ** len(self.features) - 1)

    @cached_property
    def fold_r2(self) -> Floats:
        """R² (Eq. 3) as (subsets, folds), in the order of `masks`."""
        return np.asarray(1 - self.block_sse.sum(axis=2) / self.block_sst.sum(axis=1))

    @cached_property
    def r2(self) -> Floats:
        """The mean R² over folds, in the order of `masks`."""
        return np.asarray(self.fold_r2.mean(axis=1))

    @cached_property
    def ranking(self) -> Ints:
        """Indices into `masks`, sorted by descending R² and then by ascending subset size."""
        return np.lexsort((count_features(self.masks), -self.r2))

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row for each subset, by descending R²."""
        fold_r2 = self.fold_r2[self.ranking]
        fold_mse = self.block_sse.sum(axis=2)[self.ranking] / self.block_sizes.sum(axis=1)
        columns = {
            "features": [self._format_label(index) for index in self.ranking],
            "n_features": count_features(self.masks[self.ranking]),
            "r2": self.r2[self.ranking],
            "r2_err": compute_standard_error(fold_r2),
            "rmse_dex": np.sqrt(fold_mse.mean(axis=1)),
            **{f"r2_fold{k}": column for k, column in enumerate(fold_r2.T, start=1)},
            **{f"mse_fold{k}": column for k, column in enumerate(fold_mse.T, start=1)},
        }
        return pd.DataFrame(self.target.rename_keys(columns))

    def top(self, k: int) -> pd.DataFrame:
        """Return the best `k` subsets of each size, sorted by size and then by 1-based `rank`."""
        table = self.table.groupby("n_features").head(k).sort_values("n_features", kind="stable")
        table.insert(2, "rank", table.groupby("n_features").cumcount() + 1)
        return table.reset_index(drop=True)

    def get_index(self, subset: SubsetSpec) -> int:
        """Return the index of `subset` in `masks`. Raise `InputError` if it was not scored."""
        if (index := self._find_index(subset)) is None:
            raise InputError(
                t"The search did not score {format_subset(parse_subset(subset))}. Its features are "
                t"{', '.join(self.features)}, and {_PRUNING_SETTINGS} can exclude subsets."
            )
        return index

    def get_out_of_fold_predictions(self, subset: SubsetSpec) -> Floats | None:
        """Return each halo's out-of-fold prediction from `subset`, or None if it is not stored."""
        index = self._find_index(subset)
        return None if index is None or self.predicted is None else self.predicted[index].copy()

    # Significance tests

    @property
    def dof(self) -> int:
        """The degrees of freedom of a paired standard error."""
        return self.block_sst.size - 1

    def difference(self, a: SubsetSpec, b: SubsetSpec) -> Difference:
        """Return the R² of subset `a` minus that of `b`, with a standard error paired by halo."""
        sse_reduction = self.block_sse[self.get_index(b)] - self.block_sse[self.get_index(a)]
        return Difference(*map(float, self._compute_contrast(sse_reduction)))

    def ties(self, seed: int = 0) -> pd.DataFrame:
        """Compare the top subsets of each size with the best of that size.

        `delta_r2` is a subset's R² minus the best subset's, and `tied_with_best` is
        `-delta_r2 <= tie_margin`. For each size, the probability of rejecting any subset whose true
        R² equals the highest is about 5%. `win_rate` is the fraction of bootstrap resamples, drawn
        with `seed`, in which a subset ranks first.
        """
        tables = [
            self._compare_with_best(self._get_ranked_indices(size)[:MAX_COMPARED_SUBSETS], seed)
            for size in np.unique(count_features(self.masks))
        ]
        return pd.concat(tables, ignore_index=True)

    def evaluate_hypothesis(
        self,
        size: int,
        required_features: Sequence[str],
        candidate_features: Sequence[str] | None = None,
        seed: int = 0,
    ) -> SubsetTestResult | None:
        """Test the hypothesis that the best subset of `size` features contains `required_features`.

        Only subsets of `candidate_features` (by default, all features) are compared. Return None
        if any of those was not scored, or if all or none of them satisfy the hypothesis.
        """
        if candidate_features is None:
            candidate_features = self.features
        if not {*required_features, *candidate_features} <= set(self.features):
            return None
        required_mask = encode_mask(required_features, self.features)
        candidate_mask = encode_mask(candidate_features, self.features)
        indices = self._get_ranked_indices(size)
        indices = indices[self.masks[indices] & ~candidate_mask == 0]
        is_match = required_mask & ~self.masks[indices] == 0
        if len(indices) < comb(len(candidate_features), size) or len(set(is_match)) < 2:
            return None

        table = self._compare_with_best(indices, seed)
        # Of the subsets whose `is_match` differs from the best's, the one closest to a tie decides.
        opposing_subsets = table[is_match != is_match[0]]
        closest_subset = opposing_subsets.loc[
            (opposing_subsets["delta_r2"] / opposing_subsets["tie_margin"]).fillna(0).idxmax()
        ]
        labels = table["features"].iloc[0], closest_subset["features"]
        subset, alternative = labels if is_match[0] else labels[::-1]
        outcome: Literal["best", "tied", "beaten"] = "best" if is_match[0] else "beaten"
        return SubsetTestResult(
            "tied" if closest_subset["tied_with_best"] else outcome,
            subset,
            alternative,
            *self.difference(subset, alternative),
            margin=float(closest_subset["tie_margin"]),
        )

    def evaluate_triple_hypothesis(
        self, ranked_features: Sequence[str], seed: int = 0
    ) -> SubsetTestResult | None:
        """Test the paper's hypothesis: the best triple is the first, second and last features."""
        required_features = [*ranked_features[:2], *ranked_features[-1:]]
        return self.evaluate_hypothesis(3, required_features, ranked_features, seed)

    def find_smallest_sufficient(self) -> str | None:
        """Return the best subset of the smallest size not significantly worse than all features.

        Return None if the subset of all features was not scored.
        """
        from scipy.special import stdtrit

        sizes = np.unique(count_features(self.masks))
        if sizes[-1] < len(self.features):
            return None
        best_indices = np.array([self._get_ranked_indices(size)[0] for size in sizes])
        deltas, errors = self._compute_contrast(self.block_sse[-1] - self.block_sse[best_indices])
        is_sufficient = -deltas <= stdtrit(self.dof, 1 - SIGNIFICANCE_LEVEL) * errors
        return self._format_label(best_indices[is_sufficient][0])

    # Shapley values

    @property
    def shapley_skip_reason(self) -> Message | None:
        """The reason that `shapley` raises an error, or None if it does not."""
        if not self.is_pruned:
            return None
        return Message(
            t"Shapley shares require the scores of all {2 ** len(self.features) - 1:,} subsets, "
            t"but {_PRUNING_SETTINGS} limited this search to {len(self.masks):,}."
        )

    def shapley(self) -> pd.DataFrame:
        """Return each feature's marginal R², averaged over all orders of adding the features.

        The empty subset has an R² of 0, so the values sum to the R² of all features.
        """
        if self.shapley_skip_reason:
            raise InputError(self.shapley_skip_reason)
        n, sizes = len(self.features), count_features(self.masks)
        # By size, the probability that a particular subset is the set of a feature's predecessors.
        probabilities = np.array([1 / (n * comb(n - 1, size)) for size in range(n)] + [0])
        records = []
        for bit, feature in enumerate(self.features):
            has_feature = self.masks >> bit & 1
            weights = np.where(has_feature, probabilities[sizes - 1], -probabilities[sizes])
            # The empty subset predicts the fold's mean, and its weight makes all weights sum to 0.
            weighted_sse = np.tensordot(weights, self.block_sse, axes=1)
            sse_reduction = weights.sum() * self.block_sst - weighted_sse
            records.append((feature, *map(float, self._compute_contrast(sse_reduction))))
        return pd.DataFrame(records, columns=["feature", "shapley", "shapley_err"])

    def _find_index(self, subset: SubsetSpec) -> int | None:
        is_feature_name = isinstance(subset, str) and subset in self.features
        feature_names = parse_subset([str(subset)] if is_feature_name else subset)
        if not set(feature_names) <= set(self.features):
            return None
        indices = np.flatnonzero(self.masks == encode_mask(feature_names, self.features))
        return int(indices[0]) if len(indices) else None

    def _format_label(self, index: int) -> str:
        return format_subset([self.features[bit] for bit in decode_mask(int(self.masks[index]))])

    def _get_ranked_indices(self, size: int) -> Ints:
        """Return the indices of the subsets of `size` features, by descending R²."""
        return np.extract(count_features(self.masks)[self.ranking] == size, self.ranking)

    def _compare_with_best(self, indices: Ints, seed: int) -> pd.DataFrame:
        """Return the rows of `ties` for the subsets at `indices`, which are in ranked order."""
        # A multiplier bootstrap: each resample gives the blocks of halos random weights.
        rng = np.random.default_rng(seed)
        normal_weights = rng.standard_normal((self.block_sst.size, RESAMPLE_COUNT))
        t_weights = normal_weights / np.sqrt(rng.chisquare(self.dof, RESAMPLE_COUNT) / self.dof)
        sse_reduction = self.block_sse[indices[0]] - self.block_sse[indices]
        deltas, errors = self._compute_contrast(sse_reduction)
        top_deltas = deltas[:MAX_COMPARED_SUBSETS]
        influence = self._compute_influence(sse_reduction[:MAX_COMPARED_SUBSETS])
        margins = _compute_tie_threshold(-top_deltas, influence, t_weights) * errors
        win_rates = _compute_win_rates(top_deltas[:, None] + influence @ normal_weights)
        return pd.DataFrame(
            {
                "features": [self._format_label(index) for index in indices],
                "n_features": count_features(self.masks[indices]),
                "rank": np.arange(1, len(indices) + 1),
                "r2": self.r2[indices],
                "delta_r2": deltas,
                "delta_err": errors,
                "tie_margin": margins,
                "tied_with_best": -deltas <= margins,
                "win_rate": np.pad(win_rates, (0, len(indices) - len(win_rates))),
            }
        )

    def _compute_contrast(self, sse_reduction: Floats) -> tuple[Floats, Floats]:
        """Return the R² gain from `sse_reduction` (..., folds, blocks), and its standard error."""
        errors = np.linalg.norm(self._compute_influence(sse_reduction), axis=-1)
        return self._compute_r2_gain(sse_reduction), errors

    def _compute_r2_gain(self, sse_reduction: Floats) -> Floats:
        return np.asarray((sse_reduction.sum(axis=-1) / self.block_sst.sum(axis=-1)).mean(axis=-1))

    def _compute_influence(self, sse_reduction: Floats) -> Floats:
        """Return each block's influence on the R² gain, as (..., folds × blocks).

        The squares sum to the variance of the gain. R² is a ratio, so a block's influence is its
        `sse_reduction` in excess of that expected from its share of the target's variance.
        """
        expected = self._compute_r2_gain(sse_reduction)[..., None, None] * self.block_sst
        terms = (sse_reduction - expected) / (N_FOLDS * self.block_sst.sum(axis=-1, keepdims=True))
        scale = np.sqrt(self.variance_inflation * self.block_sst.size / self.dof)
        return np.asarray(scale * terms.reshape(*sse_reduction.shape[:-2], self.block_sst.size))


def _compute_tie_threshold(deficits: Floats, influence: Floats, weights: Floats) -> float:
    """Return the largest deficit in R², in standard errors, that counts as a tie with the best.

    `deficits` is (subsets,), `influence` (subsets, blocks), and `weights` (blocks, resamples).
    The best subset was selected on the same data, so all pairs are compared, as in Tukey's range
    test. Rejected subsets are removed and the test is repeated, as in a model confidence set
    (Hansen, Lunde & Nason 2011), so that clearly worse subsets do not raise the threshold.
    """
    from scipy.special import stdtrit

    # The exact value for one pair is a lower bound, which a Monte Carlo quantile can fall below.
    min_threshold = stdtrit(len(weights) - 1, 1 - SIGNIFICANCE_LEVEL / 2)
    left_index, right_index = np.triu_indices(len(influence), k=1)
    pair_influence = influence[left_index] - influence[right_index]
    pair_errors = np.linalg.norm(pair_influence, axis=1, keepdims=True)
    null_statistics = np.abs(pair_influence / np.where(pair_errors > 0, pair_errors, 1) @ weights)
    errors = np.linalg.norm(influence, axis=1)
    is_tied, threshold = np.ones(len(influence), dtype=bool), 0.0
    while errors[is_tied].any():
        max_statistics = null_statistics[is_tied[left_index] & is_tied[right_index]].max(axis=0)
        threshold = float(max(np.quantile(max_statistics, 1 - SIGNIFICANCE_LEVEL), min_threshold))
        if (deficits <= threshold * errors)[is_tied].all():
            break
        is_tied &= deficits <= threshold * errors
    return threshold


def _compute_win_rates(scores: Floats) -> Floats:
    """Return how often each row of `scores` is its column's maximum. Tied rows share the count."""
    is_maximum = scores == scores.max(axis=0)
    return np.asarray((is_maximum / is_maximum.sum(axis=0)).mean(axis=1))
