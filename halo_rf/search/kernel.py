"""The forest kernel: grows one regression tree for many feature subsets at once.

With the same bootstrap sample, two subsets grow the same tree until their best splits use
different features. A node therefore holds a list of subsets, and computes each feature's best
split once. The subsets that contain the feature of highest gain move to one pair of children. Of
the remaining subsets, those that contain the next feature move to another pair, and so on.
A search stores no tree: the validation rows are partitioned together with the training rows.

Targets are integers, so every sum is exact, and no result depends on the order of evaluation.
All functions are in one file because Numba's cache detects changes only to a function's own file.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from halo_rf.compiled import compile_cached
from halo_rf.search.lanes import (
    bitcast_to_int,
    count_leading_zeros,
    count_trailing_zeros,
    extract_lane,
    load_two_rows,
    make_vector,
    select_maximum,
    unpack_columns,
)
from halo_rf.types import Floats, Ints

type Node = Any  # a record of `NODE_DTYPE`
type BestSplit = Any  # a record of `SPLIT_DTYPE`
type Indices = NDArray[np.uint32]

# `array[uint(i)]` is `array[i]`, without Numba's slow check for a negative index.
uint: Any = np.uint64

FEATURE_THRESHOLD = np.float32(1e-7)  # scikit-learn does not split values closer than this
SMALL_CHILD_SHIFT = 32  # the `row_shifts` entry of a row in the smaller child
STRIDE = 8  # row lists are copied in multiples of this length, so each is followed by padding

NODE_DTYPE = np.dtype(
    [
        ("depth", np.int64),
        ("row_count", np.int64),  # distinct training rows
        ("weight", np.int64),  # the sum of their bootstrap weights
        ("target_sum", np.int64),  # the weighted sum of their targets
        ("validation_start", np.int64),  # offset of the validation rows in `Workspace.row_lists`
        ("validation_count", np.int64),
        ("free_offset", np.int64),  # offset at which the children's row lists may start
        ("subset_start", np.int64),  # the node's slice of `Workspace.subset_indices`
        ("subset_stop", np.int64),
        ("feature_mask", np.int64),  # the features that the node may still split on
        ("is_scanned", np.int64),  # whether the best splits have been computed
        ("stored_index", np.int64),  # index of the node in a stored tree
    ]
)
# The best split of one node on one feature.
SPLIT_DTYPE = np.dtype(
    [
        ("start", np.int64),  # offset in `Workspace.row_lists` of the rows, sorted by the feature
        ("left_count", np.int64),  # rows in the left child
        ("gain", np.int64),  # monotonic in the decrease of squared error; 0 if there is no split
    ]
)
STORED_NODE_DTYPE = np.dtype(
    [
        ("left_child", np.int64),  # 0 for a leaf; the right child has the next index
        ("feature", np.int64),
        ("threshold", np.float64),
        ("depth", np.int64),
        ("row_count", np.int64),
        ("weight", np.int64),
        ("target_sum", np.int64),
        ("squared_target_sum", np.float64),  # weighted, like `target_sum`
    ]
)


class Fold(NamedTuple):
    """The data of one cross-validation fold. Training rows precede validation rows."""

    x: NDArray[np.float32]  # (features, training rows + validation rows)
    y: Ints  # (training rows,)
    sorted_rows: Indices  # (features, training rows): the argsort of each feature
    bootstrap_rows: Indices  # maps an index that the bootstrap draws to a row of `x`


class Limits(NamedTuple):
    """The conditions for splitting a node. Counts are of distinct rows, as in scikit-learn."""

    max_depth: int
    min_samples_leaf: int
    min_samples_split: int
    min_validation_rows: int = 1  # 0 also grows the branches that no validation row reaches


class Workspace(NamedTuple):
    """Buffers that are reused from one tree to the next."""

    nodes: NDArray[Any]  # the stack of unfinished nodes
    splits: NDArray[Any]  # (nodes, features)
    row_lists: Indices  # the row lists of all nodes on the stack
    subset_indices: Indices  # indices into `masks`, permuted so that each node's are contiguous
    bootstrap_weights: Floats  # (training rows, 2): the weight, and the weight times the target
    row_shifts: NDArray[np.uint8]  # (rows,): see `_partition_row_list`


def allocate_workspace(fold: Fold, subset_count: int, capacity_factor: int) -> Workspace:
    """Allocate buffers for a stack of nodes with about `capacity_factor` times the root's rows."""
    feature_count, row_count = fold.x.shape
    root_length = (feature_count + 1) * (row_count + 2 * STRIDE)
    return Workspace(
        nodes=np.empty(8 * capacity_factor, NODE_DTYPE),
        splits=np.empty((8 * capacity_factor, feature_count), SPLIT_DTYPE),
        row_lists=np.zeros(capacity_factor * root_length, np.uint32),
        subset_indices=np.arange(subset_count, dtype=np.uint32),
        bootstrap_weights=np.empty((len(fold.y), 2)),
        row_shifts=np.zeros(row_count, np.uint8),
    )


# The kernel allocates nothing, and reference counting (`_nrt`) would cost more than a small node.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def _compile_inline[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` for inlining into the kernel. It cannot be called from Python."""
    options: dict[str, Any] = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
    decorator: Callable[[F], F] = njit(**options)
    return decorator(function)


@compile_cached(nogil=True, **_OPTIONS)
def grow_trees(
    fold: Fold,
    limits: Limits,
    masks: Ints,
    seeds: Ints,
    workspace: Workspace,
    prediction_sums: Ints,
    stored_trees: Any,
) -> bool:
    """Grow a tree per seed, and add its predictions to `prediction_sums` (validation rows, masks).

    With one mask, the trees can also be written to `stored_trees`, an array (seeds, nodes) of
    `STORED_NODE_DTYPE`. An array with no columns disables that.
    Return False if `workspace` is too small; the outputs are then incomplete.
    """
    should_store = stored_trees.shape[1] > 0
    for tree_index, seed in enumerate(seeds):
        _draw_bootstrap(fold, seed, workspace)
        _initialize_root(fold, limits, masks, workspace)
        if should_store:
            _store_node(fold, workspace, 0, 0, stored_trees[tree_index], 0)
        top, stored_count = 0, 1  # `top` is the index of the top of the stack
        while top >= 0:
            node, splits = workspace.nodes[uint(top)], workspace.splits[uint(top)]
            if not node.is_scanned:
                _scan_features(fold, limits, workspace, node, splits)
            feature = _find_best_feature(node, splits)
            if feature < 0:
                _add_leaf_predictions(fold, workspace, node, prediction_sums)
                top -= 1
                continue
            values, split = fold.x[uint(feature)], splits[uint(feature)]
            if not _can_split_at(values, workspace, split.start + split.left_count):
                _scan_distinct_values(values, limits, workspace, node, split)
            elif _has_capacity(fold, workspace, top):
                _split_node(values, limits, masks, workspace, top, feature)
                if should_store:
                    tree = stored_trees[tree_index]
                    _store_split(fold, workspace, top, feature, tree, stored_count)
                top, stored_count = top + 2, stored_count + 2
            else:
                return False
    return True


@_compile_inline
def _draw_bootstrap(fold: Fold, seed: int, workspace: Workspace) -> None:
    """Draw scikit-learn's bootstrap sample for `seed`. Numba's generator is thread-local."""
    weights, row_count = workspace.bootstrap_weights, len(fold.y)
    for row in range(row_count):
        weights[row, 0] = 0
    np.random.seed(seed)  # noqa: NPY002
    for _ in range(row_count):
        weights[fold.bootstrap_rows[uint(np.random.randint(0, row_count))], 0] += 1  # noqa: NPY002
    for row in range(row_count):
        weights[row, 1] = weights[row, 0] * fold.y[row]


@_compile_inline
def _initialize_root(fold: Fold, limits: Limits, masks: Ints, workspace: Workspace) -> None:
    """Give the root the bootstrap sample, all validation rows and all subsets."""
    root, training_count, offset = workspace.nodes[0], len(fold.y), 0
    for feature in range(len(fold.x)):
        workspace.splits[0, feature].start = offset
        for row in fold.sorted_rows[feature]:
            workspace.row_lists[uint(offset)] = row
            offset += workspace.bootstrap_weights[row, 0] > 0
    root.depth, root.row_count = 0, offset // len(fold.x)
    root.weight, root.target_sum = _mark_and_sum_rows(workspace, 0, root.row_count, 0)
    root.validation_start, root.validation_count = offset, fold.x.shape[1] - training_count
    for i in range(root.validation_count):
        workspace.row_lists[offset + i] = training_count + i
    root.free_offset = offset + root.validation_count
    root.subset_start, root.subset_stop = 0, len(masks)
    feature_mask = 0
    for mask in masks:
        feature_mask |= mask
    _set_candidate_features(limits, root, feature_mask)


@_compile_inline
def _set_candidate_features(limits: Limits, node: Node, feature_mask: int) -> None:
    """Allow a new `node` to split on `feature_mask`, unless `limits` make it a leaf."""
    can_split = (node.depth < limits.max_depth) & (node.row_count >= limits.min_samples_split)
    can_split &= node.validation_count >= limits.min_validation_rows
    node.feature_mask, node.is_scanned = feature_mask * can_split, False


@_compile_inline
def _has_capacity(fold: Fold, workspace: Workspace, top: int) -> bool:
    """Return whether `workspace` can hold two children of the node at `top`."""
    node = workspace.nodes[uint(top)]
    length = node.validation_count + len(fold.x) * (node.row_count + 2 * STRIDE) + STRIDE
    return bool(
        top + 2 < len(workspace.nodes) and node.free_offset + length <= len(workspace.row_lists)
    )


@_compile_inline
def _pop_feature(feature_mask: int) -> tuple[int, int]:
    """Return the index of the lowest set bit, and `feature_mask` with that bit cleared."""
    return count_trailing_zeros(feature_mask), feature_mask & (feature_mask - 1)


# Finding splits


@_compile_inline
def _scan_features(
    fold: Fold, limits: Limits, workspace: Workspace, node: Node, splits: Any
) -> None:
    """Write the best split of `node` on each of its candidate features to `splits`."""
    node.is_scanned, feature_mask = True, node.feature_mask
    while feature_mask:
        feature, feature_mask = _pop_feature(feature_mask)
        split = splits[uint(feature)]
        if node.row_count > 2 * limits.min_samples_leaf:  # at least two candidate splits
            _scan_vectorized(limits, workspace, node, split)
        else:
            _scan_distinct_values(fold.x[uint(feature)], limits, workspace, node, split)


@_compile_inline
def _scan_distinct_values(
    values: Any, limits: Limits, workspace: Workspace, node: Node, split: BestSplit
) -> None:
    """Set `split` to the split between distinct `values` that most reduces the squared error."""
    weights = workspace.bootstrap_weights
    node_mean, count_mask, best_key = node.target_sum / node.weight, _get_count_mask(node), 0
    weight = target_sum = 0.0
    for left_count in range(1, node.row_count - limits.min_samples_leaf + 1):
        offset = split.start + left_count
        row = workspace.row_lists[uint(offset - 1)]
        weight, target_sum = weight + weights[row, 0], target_sum + weights[row, 1]
        if left_count >= limits.min_samples_leaf and _can_split_at(values, workspace, offset):
            key = _encode_split_gain(
                weight, target_sum, left_count, float(node.weight), node_mean, count_mask
            )
            best_key = max(best_key, key)
    split.gain, split.left_count = best_key & ~count_mask, ~best_key & count_mask


@_compile_inline
def _scan_vectorized(limits: Limits, workspace: Workspace, node: Node, split: BestSplit) -> None:
    """Set `split` to the best split, evaluating two candidates from each end per iteration.

    Feature values are not read, so the result may separate equal values. Such a split seldom has
    the highest gain; when it does, `grow_trees` replaces it with `_scan_distinct_values`.
    """
    row_count, min_leaf = node.row_count, limits.min_samples_leaf
    node_mean = node.target_sum / node.weight
    sums = make_vector(0.0, 0.0, 0.0, 0.0)  # weight and target sum of the prefix, then the suffix
    for k in range(1, min_leaf):
        sums = sums + _load_from_both_ends(workspace, node, split, k)
    count_mask = _get_count_mask(node)
    node_weights, node_means = _broadcast_scalar(float(node.weight)), _broadcast_scalar(node_mean)
    count_masks, best_keys = _broadcast_scalar(count_mask), _broadcast_scalar(0)
    max_count = row_count - min_leaf
    left_counts = make_vector(min_leaf, min_leaf + 1, max_count, max_count - 1)
    for k in range(min_leaf, (row_count >> 1) + 1, 2):
        outer = _load_from_both_ends(workspace, node, split, k)
        inner = _load_from_both_ends(workspace, node, split, k + 1)
        outer_sums, sums = sums + outer, sums + (outer + inner)
        weights, target_sums = unpack_columns(outer_sums, sums)
        keys = _encode_split_gain(
            weights, target_sums, left_counts, node_weights, node_means, count_masks
        )
        best_keys = select_maximum(best_keys, keys)
        left_counts = left_counts + make_vector(2, 2, -2, -2)
    best_key = max(
        max(extract_lane(best_keys, 0), extract_lane(best_keys, 1)),
        max(extract_lane(best_keys, 2), extract_lane(best_keys, 3)),
    )
    split.gain, split.left_count = best_key & ~count_mask, ~best_key & count_mask


@_compile_inline
def _encode_split_gain(
    weight: Any, target_sum: Any, left_count: Any, node_weight: Any, node_mean: Any, count_mask: Any
) -> Any:
    """Return an integer sort key for a split. `weight` and `target_sum` are those of either child.

    The high bits are those of the gain, since positive floats sort like their bit patterns. The
    bits in `count_mask` hold the complement of `left_count`. The maximum key therefore identifies
    the first split that has the highest gain. Arguments are all scalars or all vectors.
    """
    residual_sum = target_sum - node_mean * weight
    gain = residual_sum * residual_sum / (weight * (node_weight - weight))
    return (bitcast_to_int(gain) | count_mask) - left_count


@_compile_inline
def _get_count_mask(node: Node) -> int:
    """Return a mask of the low bits that can hold any `left_count` of `node`."""
    return int((1 << (64 - count_leading_zeros(node.row_count))) - 1)


@_compile_inline
def _broadcast_scalar(value: Any) -> Any:
    return make_vector(value, value, value, value)


@_compile_inline
def _load_from_both_ends(workspace: Workspace, node: Node, split: BestSplit, k: int) -> Any:
    """Return the `bootstrap_weights` of the `k`-th row from the front and from the back."""
    front_row = workspace.row_lists[uint(split.start + k - 1)]
    back_row = workspace.row_lists[uint(split.start + node.row_count - k)]
    return load_two_rows(workspace.bootstrap_weights, front_row, back_row)


@_compile_inline
def _can_split_at(values: Any, workspace: Workspace, offset: int) -> bool:
    """Return whether the rows at `offset - 1` and `offset` have distinct `values`."""
    lower_row, upper_row = workspace.row_lists[uint(offset - 1)], workspace.row_lists[uint(offset)]
    return bool(values[upper_row] > values[lower_row] + FEATURE_THRESHOLD)


@_compile_inline
def _find_best_feature(node: Node, splits: Any) -> int:
    """Return the first feature with the highest gain, or -1 if no gain is positive."""
    best_feature, best_gain, feature_mask = -1, 0, node.feature_mask
    while feature_mask:
        feature, feature_mask = _pop_feature(feature_mask)
        if splits[uint(feature)].gain > best_gain:
            best_feature, best_gain = feature, splits[uint(feature)].gain
    return best_feature


# Finishing or splitting a node


@_compile_inline
def _add_leaf_predictions(
    fold: Fold, workspace: Workspace, node: Node, prediction_sums: Ints
) -> None:
    """Add the mean target of `node` to `prediction_sums`, for its validation rows and subsets."""
    if node.subset_start < node.subset_stop:
        mean, start = np.int64(node.target_sum / node.weight), node.validation_start
        for offset in range(uint(start), uint(start + node.validation_count)):
            row = uint(workspace.row_lists[offset] - len(fold.y))
            for i in range(uint(node.subset_start), uint(node.subset_stop)):
                prediction_sums[row, workspace.subset_indices[i]] += mean


@_compile_inline
def _split_node(
    values: Any, limits: Limits, masks: Ints, workspace: Workspace, top: int, feature: int
) -> None:
    """Split the node at `top` on `feature`, for the subsets that contain that feature.

    The larger child is pushed first, then the smaller. The node keeps its other subsets.
    """
    nodes, splits = workspace.nodes, workspace.splits
    node, large, small = nodes[uint(top)], nodes[uint(top + 1)], nodes[uint(top + 2)]
    split = splits[uint(top), uint(feature)]
    # The row list of `feature` is already partitioned, so the children use it without a copy.
    boundary = split.start + split.left_count
    small_is_left = 2 * split.left_count <= node.row_count
    small_start, large_start = (split.start, boundary) if small_is_left else (boundary, split.start)
    splits[uint(top + 1), uint(feature)].start = large_start
    splits[uint(top + 2), uint(feature)].start = small_start

    small.row_count = min(split.left_count, node.row_count - split.left_count)
    small.weight, small.target_sum = _mark_and_sum_rows(
        workspace, small_start, small.row_count, SMALL_CHILD_SHIFT
    )
    large.row_count, large.weight = node.row_count - small.row_count, node.weight - small.weight
    large.target_sum = node.target_sum - small.target_sum
    small.depth = large.depth = node.depth + 1

    left, right = nodes[uint(top + 1 + small_is_left)], nodes[uint(top + 2 - small_is_left)]
    threshold = _compute_threshold(values, workspace, split)
    _partition_validation_rows(values, threshold, workspace, node, left, right)

    small.subset_stop = large.subset_stop = node.subset_stop
    child_feature_mask = _partition_subsets(masks, workspace, node, feature)
    small.subset_start = large.subset_start = node.subset_stop
    _set_candidate_features(limits, small, child_feature_mask)
    _set_candidate_features(limits, large, child_feature_mask)

    other_feature_mask = (small.feature_mask | large.feature_mask) & ~(1 << feature)
    _partition_training_rows(workspace, top, other_feature_mask)
    for offset in range(uint(small_start), uint(small_start + small.row_count)):
        workspace.row_shifts[workspace.row_lists[offset]] = 0


@_compile_inline
def _compute_threshold(values: Any, workspace: Workspace, split: BestSplit) -> float:
    """Return the midpoint of the two `values` that `split` separates."""
    offset = split.start + split.left_count
    lower_row, upper_row = workspace.row_lists[uint(offset - 1)], workspace.row_lists[uint(offset)]
    return float(values[lower_row] / 2.0 + values[upper_row] / 2.0)


@_compile_inline
def _partition_training_rows(workspace: Workspace, top: int, feature_mask: int) -> None:
    """Build both children's sorted row lists for each feature in `feature_mask`."""
    nodes, splits = workspace.nodes, workspace.splits
    node, large, small = nodes[uint(top)], nodes[uint(top + 1)], nodes[uint(top + 2)]
    offset = node.free_offset + node.validation_count
    while feature_mask:
        feature, feature_mask = _pop_feature(feature_mask)
        splits[uint(top + 1), uint(feature)].start = offset
        splits[uint(top + 2), uint(feature)].start = offset + large.row_count + STRIDE
        source = splits[uint(top), uint(feature)].start
        _partition_row_list(workspace, source, node.row_count, offset, large.row_count + STRIDE)
        offset += node.row_count + 2 * STRIDE
    small.free_offset = large.free_offset = offset


@_compile_inline
def _mark_and_sum_rows(
    workspace: Workspace, start: int, row_count: int, shift: int
) -> tuple[float, float]:
    """Set `row_shifts` to `shift` for the list at `start`. Return its weight and target sum."""
    weights = workspace.bootstrap_weights
    weight = target_sum = 0.0
    for offset in range(uint(start), uint(start + row_count)):
        row = workspace.row_lists[offset]
        workspace.row_shifts[row] = shift
        weight, target_sum = weight + weights[row, 0], target_sum + weights[row, 1]
    return weight, target_sum


@_compile_inline
def _partition_row_list(
    workspace: Workspace, source: int, row_count: int, destination: int, small_offset: int
) -> None:
    """Copy the row list at `source` as a stable partition into the two children's lists.

    The larger child's starts at `destination`, and the smaller's `small_offset` entries later.
    The 32-bit halves of `cursors` are the two write positions, and a row's entry in `row_shifts`
    selects its half. The loop therefore has no branch to mispredict.
    """
    cursors = uint(small_offset << SMALL_CHILD_SHIFT)
    for i in range(uint((row_count + STRIDE - 1) & -STRIDE)):
        row = workspace.row_lists[uint(source) + i]
        shift = uint(workspace.row_shifts[row] & 63)
        workspace.row_lists[uint(destination) + np.uint32(cursors >> shift)] = row
        cursors += uint(1) << shift


@_compile_inline
def _partition_validation_rows(
    values: Any, threshold: float, workspace: Workspace, node: Node, left: Node, right: Node
) -> None:
    """Divide the validation rows of `node` between `left` and `right`, at `threshold`.

    One list is filled from both ends. Each row is written to both, and only one cursor advances.
    """
    start, count = node.validation_start, node.validation_count
    front, back = node.free_offset, node.free_offset + count - 1
    for offset in range(uint(start), uint(start + count)):
        row = workspace.row_lists[offset]
        workspace.row_lists[uint(front)] = workspace.row_lists[uint(back)] = row
        is_left = np.int64(values[row] <= threshold)
        front, back = front + is_left, back + is_left - 1
    left.validation_start, left.validation_count = node.free_offset, front - node.free_offset
    right.validation_start, right.validation_count = front, count - left.validation_count


@_compile_inline
def _partition_subsets(masks: Ints, workspace: Workspace, node: Node, feature: int) -> int:
    """Move the subsets that contain `feature` to the end of the slice of `node`, and shorten it.

    Return the union of the moved subsets' masks.
    """
    indices = workspace.subset_indices
    stop, remaining_mask, moved_mask = node.subset_start, 0, 0
    for i in range(uint(node.subset_start), uint(node.subset_stop)):
        subset_index = indices[i]
        mask = masks[subset_index]
        has_feature = mask >> feature & 1
        indices[i], indices[uint(stop)] = indices[uint(stop)], subset_index
        stop += 1 - has_feature
        moved_mask |= mask if has_feature else 0
        remaining_mask |= 0 if has_feature else mask
    node.subset_stop, node.feature_mask = stop, remaining_mask
    return moved_mask


# Stored trees


@_compile_inline
def _store_split(
    fold: Fold, workspace: Workspace, top: int, feature: int, tree: Any, left_index: int
) -> None:
    """Write the split of the node at `top` to `tree`, with its children from `left_index` on."""
    node, split = workspace.nodes[uint(top)], workspace.splits[uint(top), uint(feature)]
    parent = tree[node.stored_index]
    parent.left_child, parent.feature = left_index, feature
    parent.threshold = _compute_threshold(fold.x[uint(feature)], workspace, split)
    small_is_left = 2 * split.left_count <= node.row_count
    _store_node(fold, workspace, top + 1 + small_is_left, feature, tree, left_index)
    _store_node(fold, workspace, top + 2 - small_is_left, feature, tree, left_index + 1)


@_compile_inline
def _store_node(
    fold: Fold, workspace: Workspace, stack_index: int, feature: int, tree: Any, stored_index: int
) -> None:
    """Write the node at `stack_index` to `tree[stored_index]`, using its list for `feature`."""
    node, stored_node = workspace.nodes[uint(stack_index)], tree[stored_index]
    node.stored_index = stored_index
    stored_node.depth, stored_node.row_count = node.depth, node.row_count
    stored_node.weight, stored_node.target_sum = node.weight, node.target_sum
    start, squared_sum = workspace.splits[uint(stack_index), uint(feature)].start, 0.0
    for row in workspace.row_lists[start : start + node.row_count]:
        squared_sum += workspace.bootstrap_weights[row, 1] * fold.y[row]
    stored_node.squared_target_sum = squared_sum


@compile_cached(nogil=True, **_OPTIONS)
def add_truncated_predictions(
    fold: Fold, stored_trees: Any, limits: Ints, prediction_sums: Ints
) -> None:
    """Add the predictions of `stored_trees`, truncated to each of `limits`, to `prediction_sums`.

    `prediction_sums` is (validation rows, limits). Each row of `limits` is a `Limits`, the most
    restrictive first. A tree grown under more restrictive limits is a truncation of the stored
    tree, so one traversal gives the predictions for all of them.
    """
    for tree in stored_trees:
        for row in range(len(prediction_sums)):
            node = tree[0]
            for i in range(len(limits)):
                max_depth, min_split = limits[i, 0], limits[i, 2]
                while node.left_child and node.depth < max_depth and node.row_count >= min_split:
                    is_right = fold.x[uint(node.feature), len(fold.y) + row] > node.threshold
                    node = tree[uint(node.left_child + is_right)]
                prediction_sums[row, i] += np.int64(node.target_sum / node.weight)
