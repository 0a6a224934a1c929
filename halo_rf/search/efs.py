"""Exhaustive feature selection (section 3.3): five-fold scores for every subset of features."""

from collections.abc import Sequence
from functools import partial
from hashlib import sha256
from math import comb
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from halo_rf.config import Count, Settings
from halo_rf.errors import InputError, Setting
from halo_rf.search.checkpoints import CheckpointStore
from halo_rf.search.engines import (
    Engine,
    EngineName,
    convert_to_arrays,
    is_smooth,
    make_engines,
    select_engine,
    validate_scales,
)
from halo_rf.search.folds import make_folds, validate_target_variance
from halo_rf.search.masks import MAX_COLUMNS, count_features, encode_mask
from halo_rf.search.result import SearchResult
from halo_rf.search.workers import Parallel, Task, run_tasks, start_workers
from halo_rf.targets import HALO_MASS, Target
from halo_rf.types import Floats, Ints, Progress, ignore_progress

MAX_FEATURES = 20  # a search has at most 2**MAX_FEATURES subsets
MAX_LOOP_FEATURES = 16  # the same limit for `LoopEngine`, which fits each subset separately
MAX_STORED_PREDICTIONS = 2**23  # subsets × halos: 67 MB. A larger search stores no predictions
BLOCKS_PER_FOLD = 10  # standard errors come from the scatter between these random blocks of halos


class SearchSettings(Settings):
    """Which subsets to score: those that contain `always`, with at most `max_size` features.

    The defaults select all subsets.
    """

    max_size: Count | None = None
    always: tuple[str, ...] = ()
    engine: Literal["auto", "sklearn"] = "auto"
    resume: bool = True

    def count_subsets(self, feature_count: int) -> int:
        """Return the length of `enumerate_masks` for `feature_count` features."""
        fixed_count = len(set(self.always))
        sizes = range(max(fixed_count, 1), min(self.max_size or feature_count, feature_count) + 1)
        return sum(comb(feature_count - fixed_count, size - fixed_count) for size in sizes)

    def enumerate_masks(self, feature_names: Sequence[str]) -> Ints:
        """Return the subsets to score, as ascending masks. Bit i selects `feature_names[i]`."""
        masks = np.array([encode_mask(self.always, feature_names)])
        max_size = self.max_size or len(feature_names)
        for bit, name in enumerate(feature_names):
            if name not in self.always:
                extendable_masks = masks[count_features(masks) < max_size]
                masks = np.concatenate([masks, extendable_masks | 1 << bit])
        return masks[masks > 0]

    def resolve_engine(self, estimator: Any, column_count: int) -> EngineName:
        """Return the engine that searches `column_count` columns with `estimator`."""
        if self.engine == "sklearn":
            return "loop"
        return select_engine(estimator, column_count, is_search=True)


def validate_search_size(
    feature_names: Sequence[str], settings: SearchSettings, estimator: Any
) -> None:
    """Raise `InputError` if `settings` select no subsets, or too many for `estimator`."""
    always, max_size = Setting("efs.always"), Setting("efs.max_size")
    for name in settings.always:
        if name not in feature_names:
            raise InputError(
                t"{always} contains {name}, which is not among the features: "
                t"{', '.join(feature_names)}."
            )
    feature_count = len(feature_names)
    subset_count = settings.count_subsets(feature_count)
    if subset_count == 0:
        raise InputError(
            t"No subset of {feature_count} features contains all {len(set(settings.always))} of "
            t"{always} and satisfies {Setting('efs.max_size', settings.max_size)}. Increase "
            t"{max_size}, or add features."
        )
    if feature_count >= MAX_COLUMNS:
        raise InputError(
            t"A search accepts at most {MAX_COLUMNS - 1} features, even with {max_size} or "
            t"{always}, got {feature_count}. Select fewer features."
        )
    # The extra column is a possible context column.
    uses_loop = settings.resolve_engine(estimator, feature_count + 1) == "loop"
    max_features = MAX_LOOP_FEATURES if uses_loop else MAX_FEATURES
    if subset_count > 2**max_features:
        condition = " for a model that is fitted subset by subset" if uses_loop else ""
        raise InputError(
            t"{feature_count} features give {subset_count:,} subsets, but the limit{condition} is "
            t"{2**max_features:,} (all subsets of {max_features} features). Prune the search with "
            t"{Setting('efs.max_size', 3)}, or select fewer features."
        )


def search_subsets(
    x: pd.DataFrame,
    y: Floats,
    estimator: Any,
    *,
    target: Target = HALO_MASS,
    seed: int = 0,
    settings: SearchSettings = SearchSettings(),
    parallel: Parallel = Parallel(),
    context: Sequence[str] = (),
    checkpoint_directory: Path | None = None,
    progress: Progress = ignore_progress,
) -> SearchResult:
    """Score the unfitted scikit-learn `estimator` on every subset of the columns of `x`.

    `seed` determines the five folds, which all subsets share. The `context` columns are inputs of
    every model, and appear in no subset's label. With a `checkpoint_directory`, an interrupted
    search resumes from its finished batches.
    """
    feature_names = _get_feature_names(x, context)
    validate_search_size(feature_names, settings, estimator)
    features, y = convert_to_arrays(x[[*feature_names, *context]], y, target)
    validate_scales(x, estimator)
    splits = make_folds(len(y), seed)
    validate_target_variance(y, splits, target)

    masks = settings.enumerate_masks(feature_names)
    input_masks = masks | ((1 << len(context)) - 1) << len(feature_names)
    engine_name = settings.resolve_engine(estimator, features.shape[1])
    checkpoints = CheckpointStore.from_inputs(
        checkpoint_directory if settings.resume else None,
        estimator,
        (features, y, input_masks, seed, engine_name),
    )
    fold_targets = [y[validation_indices] for _, validation_indices in splits]
    block_count = min(BLOCKS_PER_FOLD, *map(len, fold_targets))
    fold_blocks = [_make_blocks(len(targets), block_count) for targets in fold_targets]
    block_sse = np.empty((len(masks), len(splits), block_count))
    stores_predictions = len(masks) * len(y) <= MAX_STORED_PREDICTIONS
    predicted = np.empty((len(masks), len(y))) if stores_predictions else None

    with start_workers(parallel) as run_jobs:
        engines = make_engines(engine_name, estimator, features, y, splits, parallel.thread_count)
        pending_batches, resumed_count = [], 0
        for batch in _plan_batches(engines, input_masks):
            if (saved_sse := checkpoints.load_array(batch.name)) is None:
                pending_batches.append(batch)
            else:
                block_sse[batch.subset_indices, batch.fold_index] = saved_sse
                resumed_count += 1

        report_progress = partial(progress, f"Searching {len(masks):,} subsets")
        results = run_tasks([batch.task for batch in pending_batches], run_jobs, report_progress)
        for predictions, batch in zip(results, pending_batches, strict=True):
            name, fold_index, subset_indices, _ = batch
            batch_sse = _sum_by_block(
                (predictions - fold_targets[fold_index][:, None]) ** 2, fold_blocks[fold_index]
            ).T
            block_sse[subset_indices, fold_index] = batch_sse
            checkpoints.save_array(name, batch_sse)
            if predicted is not None:
                predicted[np.ix_(subset_indices, splits[fold_index][1])] = predictions.T
    checkpoints.remove_directory()
    squared_deviations = [(targets - targets.mean()) ** 2 for targets in fold_targets]
    return SearchResult(
        features=feature_names,
        masks=masks,
        block_sse=block_sse,
        block_sst=np.array(list(map(_sum_by_block, squared_deviations, fold_blocks, strict=True))),
        block_sizes=np.array([list(map(len, blocks)) for blocks in fold_blocks]),
        target=target,
        variance_inflation=get_variance_inflation(estimator),
        predicted=None if resumed_count else predicted,
        resumed_batch_count=resumed_count,
    )


def get_variance_inflation(estimator: Any) -> float:
    """Return the ratio of the variance of a difference in R² to its estimate from the blocks.

    Each halo is in the training set of four folds, so the errors of neighbouring halos are
    correlated, and more strongly when a prediction depends on fewer halos. One cross-validation
    cannot measure that, so these values were set by simulation to give the nominal false positive
    rate. An `estimator` that is neither linear nor a forest has the value for `min_samples_leaf=1`.
    """
    from sklearn.ensemble import RandomForestRegressor

    if is_smooth(estimator) or type(estimator).__module__.startswith("sklearn.linear_model"):
        return 1.05
    leaf_size = estimator.min_samples_leaf if isinstance(estimator, RandomForestRegressor) else 1
    return float(1.05 + 0.4 / max(leaf_size, 1) ** 0.5)


class _Batch(NamedTuple):
    """A batch of subsets on one fold. Its result is saved as the checkpoint `name`."""

    name: str
    fold_index: int
    subset_indices: Ints  # into the search's masks
    task: Task


def _plan_batches(engines: Sequence[Engine], masks: Ints) -> list[_Batch]:
    """Return the batches of all folds, shuffled so that the estimated time left is unbiased."""
    batches = []
    for fold_index, engine in enumerate(engines):
        for batch_masks in engine.make_batches(masks):
            progress_weight = 100 * int(count_features(batch_masks).sum())
            task = engine.make_task(batch_masks)._replace(progress_weight=progress_weight)
            name = f"{fold_index}-{sha256(batch_masks.tobytes()).hexdigest()[:32]}"
            batches.append(_Batch(name, fold_index, np.searchsorted(masks, batch_masks), task))
    return [batches[index] for index in np.random.default_rng(0).permutation(len(batches))]


def _make_blocks(row_count: int, block_count: int) -> list[Ints]:
    """Partition a fold's row indices at random, since a catalogue is often sorted by mass."""
    return np.array_split(np.random.default_rng(0).permutation(row_count), block_count)


def _sum_by_block(values: Floats, blocks: Sequence[Ints]) -> Floats:
    return np.array([values[row_indices].sum(axis=0) for row_indices in blocks])


def _get_feature_names(x: pd.DataFrame, context: Sequence[str]) -> tuple[str, ...]:
    """Validate the column names of `x`, and return those that are not in `context`."""
    are_strings = all(isinstance(name, str) and name for name in x.columns)
    if not are_strings or not x.columns.is_unique or not set(context) <= set(x.columns):
        raise InputError(
            "Column names label the subsets, so they must be unique, non-empty strings that "
            f"include the context columns {list(context)}, got {list(x.columns)}."
        )
    return tuple(name for name in x.columns if name not in context)
