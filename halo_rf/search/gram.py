"""The engine for least squares and ridge regression: solves every subset from one Gram matrix.

A model's terms for a subset of features are a subset of its terms for all features. The Gram
matrix of all terms is therefore computed once, over the training rows. Each subset is then solved
from a submatrix, at a cost that does not depend on the number of rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.linear_model import LinearRegression

from halo_rf.search.folds import Split
from halo_rf.search.masks import count_features
from halo_rf.search.workers import Task
from halo_rf.types import Floats, Ints

MAX_BATCH_SIZE = 64
MAX_PREDICTIONS = 2**21  # subsets × validation rows in one job: 17 MB
EXACT_ROW_COUNT = 512  # see `PenaltySelector`


@dataclass(frozen=True)
class GramEngine:
    """Predicts one split's validation rows, with a linear fit for each of many feature subsets.

    Terms and targets are centred on their training means, so the fit needs no intercept.
    """

    term_masks: Ints  # (terms,): the features that each term depends on
    gram: Floats  # (terms, terms)
    moments: Floats  # (terms,): the dot product of each term with the target
    validation_terms: Floats  # (terms, validation rows)
    target_mean: float
    tolerance: float  # least squares drops singular values below this fraction of the largest
    penalty_selector: PenaltySelector | None  # None for least squares

    @classmethod
    def from_split(cls, estimator: Any, x: Floats, y: Floats, split: Split) -> Self:
        """Compute the terms of all features, and their Gram matrix over the training rows."""
        train_indices, validation_indices = split
        compute_terms, term_masks = _fit_term_expansion(estimator, x[train_indices])
        terms, target_mean = compute_terms(x[train_indices]), y[train_indices].mean()
        term_means = terms.mean(axis=0)
        terms -= term_means
        gram, targets = terms.T @ terms, y[train_indices] - target_mean
        if type(estimator) is LinearRegression:
            tolerance, selector = estimator.tol, None
        else:
            tolerance = 0
            selector = PenaltySelector.from_terms(estimator[-1].alphas, terms, targets, gram)
        validation_terms = compute_terms(x[validation_indices]) - term_means
        return cls(
            term_masks=term_masks,
            gram=gram,
            moments=targets @ terms,
            validation_terms=np.ascontiguousarray(validation_terms.T),
            target_mean=target_mean,
            tolerance=tolerance,
            penalty_selector=selector,
        )

    def make_batches(self, masks: Ints) -> list[Ints]:
        """Divide `masks` into batches of equal subset size, whose submatrices can be stacked."""
        batch_size = min(MAX_BATCH_SIZE, MAX_PREDICTIONS // self.validation_terms.shape[1] + 1)
        subset_sizes = count_features(masks)
        groups = [masks[subset_sizes == size] for size in np.unique(subset_sizes)]
        return [
            group[start : start + batch_size]
            for group in groups
            for start in range(0, len(group), batch_size)
        ]

    def make_task(self, masks: Ints) -> Task:
        """Return a task of one job that computes the predictions, as (validation rows, masks)."""
        return Task(self._predict_subsets, [masks])

    def _predict_subsets(self, masks: Ints) -> Floats:
        is_used = self.term_masks & ~masks[:, None] == 0  # (masks, terms)
        term_indices = np.nonzero(is_used)[1].reshape(len(masks), -1)
        # In the eigenbasis of a subset's submatrix, the fit is one division for any penalty.
        submatrices = self.gram[term_indices[:, :, None], term_indices[:, None, :]]
        eigenvalues, eigenvectors = np.linalg.eigh(submatrices)
        moments = (self.moments[term_indices][:, None, :] @ eigenvectors)[:, 0]
        if self.penalty_selector is None:
            cutoffs = self.tolerance**2 * eigenvalues[:, -1:]
            divisors = np.where(eigenvalues > cutoffs, eigenvalues, np.inf)
        else:
            eigenvalues = np.maximum(eigenvalues, 0)
            subsets = zip(term_indices, eigenvalues, eigenvectors, moments, strict=True)
            alphas = np.array([self.penalty_selector.select_alpha(*subset) for subset in subsets])
            divisors = eigenvalues + alphas[:, None]
        coefficients = np.zeros(is_used.shape)
        coefficients[is_used] = (eigenvectors @ (moments / divisors)[:, :, None]).ravel()
        return np.asarray(self.validation_terms.T @ coefficients.T + self.target_mean)


@dataclass(frozen=True)
class PenaltySelector:
    """Selects a ridge penalty by its leave-one-out error, as `RidgeCV` does.

    A row's leave-one-out residual is its residual divided by 1 − its leverage. That is computed
    exactly for the `EXACT_ROW_COUNT` rows of highest leverage. The other rows all have low
    leverage, so they use their mean leverage, as in generalised cross-validation (Golub, Heath &
    Wahba 1979), and only their sums are needed.
    """

    alphas: Floats
    row_count: int
    target_sum_of_squares: float
    exact_terms: Floats  # (terms, rows of highest leverage)
    exact_targets: Floats  # (rows of highest leverage,)

    @classmethod
    def from_terms(cls, alphas: Any, terms: Floats, targets: Floats, gram: Floats) -> Self:
        """Select the rows of `terms` (rows, terms) that have the highest leverage.

        Leverage is evaluated with all terms and the smallest of `alphas`, where it is largest.
        """
        alphas = np.atleast_1d(np.asarray(alphas, dtype=np.float64))
        inverse = np.linalg.inv(gram + alphas.min() * np.eye(len(gram)))
        exact_indices = np.argsort(np.einsum("ij,ij->i", terms @ inverse, terms))[-EXACT_ROW_COUNT:]
        exact_terms, sum_of_squares = terms[exact_indices].T.copy(), float(targets @ targets)
        return cls(alphas, len(targets), sum_of_squares, exact_terms, targets[exact_indices])

    def select_alpha(
        self, term_indices: Ints, eigenvalues: Floats, eigenvectors: Floats, moments: Floats
    ) -> float:
        """Return the best penalty for one subset, from the eigendecomposition of its submatrix.

        `moments` are in that eigenbasis. A whole batch of subsets would not fit in the CPU cache.
        """
        inverses = 1 / (eigenvalues + self.alphas[:, None])  # (alphas, terms)
        rotated_terms = eigenvectors.T @ self.exact_terms[term_indices]
        squared_errors = (self.exact_targets - (moments * inverses) @ rotated_terms) ** 2
        leverages = 1 / self.row_count + inverses @ np.square(rotated_terms, out=rotated_terms)
        loo_errors = (squared_errors / (1 - leverages) ** 2).sum(axis=1)
        if other_count := self.row_count - len(self.exact_targets):
            explained_sum = (moments**2 * inverses * (2 - eigenvalues * inverses)).sum(axis=1)
            other_sse = self.target_sum_of_squares - explained_sum - squared_errors.sum(axis=1)
            other_leverage = 1 + (eigenvalues * inverses).sum(axis=1) - leverages.sum(axis=1)
            loo_errors += other_sse / (1 - other_leverage / other_count) ** 2
        return float(self.alphas[loo_errors.argmin()])


def _fit_term_expansion(estimator: Any, x: Floats) -> tuple[Callable[[Floats], Floats], Ints]:
    """Return the transform from features to terms, fitted to `x`, and each term's feature mask."""
    feature_masks = 1 << np.arange(x.shape[1])
    if type(estimator) is LinearRegression:
        return np.copy, feature_masks
    expansion = clone(estimator[:-1]).fit(x)
    transformers = expansion[-1].named_transformers
    spline_masks = np.repeat(feature_masks, transformers["splines"].n_features_out_ // x.shape[1])
    product_masks = (transformers["products"].powers_ > 0) @ feature_masks
    return expansion.transform, np.concatenate([feature_masks, spline_masks, product_masks])
