"""The random forest engine: prepares the input of `kernel.py`, and converts its output."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from math import floor, frexp, log2
from typing import Any, Self

import numpy as np
from scipy.spatial import KDTree
from sklearn.tree._tree import TREE_LEAF, TREE_UNDEFINED

from halo_rf.search.folds import Split
from halo_rf.search.kernel import (
    STORED_NODE_DTYPE,
    Fold,
    Limits,
    add_truncated_predictions,
    allocate_workspace,
    grow_trees,
)
from halo_rf.search.masks import count_features, make_full_mask
from halo_rf.search.trees import build_forest, build_tree
from halo_rf.search.workers import Runner, Task
from halo_rf.types import Floats, Ints

MAX_PREDICTIONS = 2**21  # subsets × validation rows in one job: 17 MB
MIN_BATCH_SIZE = 2**7  # the subsets of a smaller batch would share too few nodes
INITIAL_CAPACITY_FACTOR = 16  # see `allocate_workspace`
JOB_SECONDS = (0.02, 0.5)  # long enough to amortise dispatch, short enough to interrupt


@dataclass(frozen=True)
class LatticeEngine:
    """Predicts one split's validation rows, with a forest for each of many feature subsets."""

    forest: Any  # an unfitted RandomForestRegressor
    fold: Fold
    output_indices: Ints  # the index of each validation row in the kernel's output
    target_offset: float  # a target is `fold.y * target_scale + target_offset`
    target_scale: float

    @classmethod
    def from_split(cls, forest: Any, x: Floats, y: Floats, split: Split) -> Self:
        """Sort the training rows of `split` by each feature, and quantise their targets."""
        # In k-d tree order, the rows of a node are close together in memory.
        train_order, validation_order = (KDTree(x[indices]).indices for indices in split)
        train_indices, validation_indices = split[0][train_order], split[1][validation_order]
        columns = np.ascontiguousarray(x[np.r_[train_indices, validation_indices]].T, np.float32)
        targets = y[train_indices]
        offset = (targets.min() + targets.max()) / 2
        # The sum over all rows must stay under 2**51, and that over 100,000 trees under 2**63.
        bit_count = min(45, 51 - len(train_indices).bit_length())
        scale = 2.0 ** (frexp(targets.max() - offset)[1] - bit_count)
        fold = Fold(
            x=columns,
            y=np.rint((targets - offset) / scale).astype(np.int64),
            sorted_rows=np.argsort(columns[:, : len(train_indices)]).astype(np.uint32, order="C"),
            bootstrap_rows=np.argsort(train_order).astype(np.uint32),
        )
        return cls(forest, fold, np.argsort(validation_order), offset, scale)

    @property
    def limits(self) -> Limits:
        """The effective limits: forests with equal limits and seeds grow equal trees."""
        forest, row_count = self.forest, len(self.fold.y)
        min_leaf = min(forest.min_samples_leaf, row_count)
        return Limits(
            max_depth=min(forest.max_depth or row_count, row_count),
            min_samples_leaf=min_leaf,
            min_samples_split=max(min(forest.min_samples_split, row_count + 1), 2 * min_leaf),
        )

    def make_batches(self, masks: Ints) -> list[Ints]:
        """Divide `masks` into batches that fit in memory, and whose trees share many nodes."""
        max_size = 2 ** floor(log2(MAX_PREDICTIONS / len(self.output_indices)))
        batch_size = max(MIN_BATCH_SIZE, max_size)
        # Subsets that differ in an important feature share few nodes, so they sort far apart.
        sort_keys = np.zeros_like(masks)
        for bit, feature in enumerate(np.argsort(self._estimate_importances())):
            sort_keys |= (masks >> feature & 1) << bit
        masks = masks[np.argsort(-sort_keys)]
        return [masks[start : start + batch_size] for start in range(0, len(masks), batch_size)]

    def make_task(self, masks: Ints) -> Task:
        """Return the task that computes the predictions, as (validation rows, masks)."""
        return self.make_sum_task(masks, slice(None))._replace(finalize=self.average_predictions)

    def make_sum_task(self, masks: Ints, tree_slice: slice) -> Task:
        """Return the task that sums the integer predictions of the trees in `tree_slice`."""
        return Task(
            partial(self._sum_predictions, masks), self._make_seed_chunks(masks, tree_slice)
        )

    def make_truncated_sum_task(
        self, masks: Ints, tree_slice: slice, limits: Sequence[Limits]
    ) -> Task:
        """Return `make_sum_task` for one mask, with an output column for each of `limits`.

        `limits` are ordered from the most restrictive to the least.
        """
        function = partial(self._sum_truncated_predictions, masks, limits)
        return Task(function, self._make_seed_chunks(masks, tree_slice))

    def average_predictions(self, prediction_sums: Ints) -> Floats:
        """Convert `prediction_sums` over all trees to predictions, in the split's row order."""
        scale = self.target_scale / self.forest.n_estimators
        return np.asarray(prediction_sums[self.output_indices] * scale + self.target_offset)

    def fit_forest(self, run_jobs: Runner) -> Any:
        """Return a `RandomForestRegressor` fitted to all features of the training rows."""
        masks = make_full_mask(len(self.fold.x))
        chunks = self._make_seed_chunks(masks, slice(None))
        jobs = (partial(self._grow_sklearn_trees, masks, seeds) for seeds in chunks)
        trees = chain.from_iterable(run_jobs(jobs))
        shape = len(self.fold.y), len(self.fold.x)
        return build_forest(self.forest, shape, np.concatenate(chunks).tolist(), trees)

    def _make_seed_chunks(self, masks: Ints, tree_slice: slice) -> list[Ints]:
        """Return scikit-learn's seeds for the trees in `tree_slice`, in one chunk per job."""
        generator = np.random.RandomState(self.forest.random_state)
        seeds = generator.randint(2**31 - 1, size=self.forest.n_estimators)[tree_slice]
        # These time estimates affect only the chunk size. A job with a large output runs longer,
        # to amortise the transfer of that output.
        tree_seconds = 4e-8 * len(self.fold.y) * int(count_features(masks).sum()) ** 0.5
        job_seconds = np.clip(3e-7 * len(self.output_indices) * len(masks), *JOB_SECONDS)
        chunk_size = max(1, round(job_seconds / tree_seconds))
        return [seeds[start : start + chunk_size] for start in range(0, len(seeds), chunk_size)]

    def _estimate_importances(self) -> Floats:
        """Return each standardised feature's |simple slope| + |multiple-regression slope|."""
        x = self.fold.x[:, : len(self.fold.y)].T.astype(np.float64)
        x = (x - x.mean(axis=0)) / np.maximum(x.std(axis=0), 1e-30)
        simple_slopes = x.T @ self.fold.y / len(x)
        partial_slopes = np.linalg.pinv(x.T @ x / len(x)) @ simple_slopes
        return np.asarray(np.abs(simple_slopes) + np.abs(partial_slopes))

    def _sum_predictions(self, masks: Ints, seeds: Ints) -> Ints:
        return self._run_kernel(self.limits, masks, seeds, stored_node_count=0)[0]

    def _sum_truncated_predictions(
        self, masks: Ints, limits: Sequence[Limits], seeds: Ints
    ) -> Ints:
        prediction_sums = np.zeros((len(self.output_indices), len(limits)), dtype=np.int64)
        trees = self._grow_stored_trees(limits[-1], masks, seeds)
        add_truncated_predictions(self.fold, trees, np.array(limits), prediction_sums)
        return prediction_sums

    def _grow_sklearn_trees(self, masks: Ints, seeds: Ints) -> list[Any]:
        trees = self._grow_stored_trees(self.limits._replace(min_validation_rows=0), masks, seeds)
        return [self._convert_tree(nodes[nodes["row_count"] > 0]) for nodes in trees]

    def _grow_stored_trees(self, limits: Limits, masks: Ints, seeds: Ints) -> Any:
        max_leaf_count = min(
            len(self.fold.y) // limits.min_samples_leaf, 2 ** min(limits.max_depth, 62)
        )
        return self._run_kernel(limits, masks, seeds, stored_node_count=2 * max_leaf_count)[1]

    def _run_kernel(
        self, limits: Limits, masks: Ints, seeds: Ints, stored_node_count: int
    ) -> tuple[Ints, Any]:
        """Return the outputs of `grow_trees`, retrying with a larger workspace if it overflows."""
        capacity_factor = INITIAL_CAPACITY_FACTOR
        while True:
            workspace = allocate_workspace(self.fold, len(masks), capacity_factor)
            prediction_sums = np.zeros((len(self.output_indices), len(masks)), dtype=np.int64)
            trees = np.zeros((len(seeds), stored_node_count), STORED_NODE_DTYPE)
            if grow_trees(self.fold, limits, masks, seeds, workspace, prediction_sums, trees):
                return prediction_sums, trees
            capacity_factor *= 4

    def _convert_tree(self, nodes: Any) -> Any:
        """Convert `nodes`, an array of `STORED_NODE_DTYPE`, to scikit-learn's `Tree`."""
        left_children = nodes["left_child"]
        weights, row_counts = nodes["weight"], nodes["row_count"]
        is_split, means = left_children > 0, nodes["target_sum"] / weights
        variances = np.maximum(nodes["squared_target_sum"] / weights - means**2, 0)
        node_fields = {
            "left_child": np.where(is_split, left_children, TREE_LEAF),
            "right_child": np.where(is_split, left_children + 1, TREE_LEAF),
            "feature": np.where(is_split, nodes["feature"], TREE_UNDEFINED),
            "threshold": np.where(is_split, nodes["threshold"], TREE_UNDEFINED),
            "impurity": variances * self.target_scale**2,
            "n_node_samples": row_counts,
            "weighted_n_node_samples": weights,
            "missing_go_to_left": is_split & (2 * row_counts[left_children] > row_counts),
        }
        values = means * self.target_scale + self.target_offset
        return build_tree(node_fields, values, nodes["depth"].max(), len(self.fold.x))
