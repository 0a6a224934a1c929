"""Assembling scikit-learn's trees and forests from plain arrays."""

from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.tree._tree import NODE_DTYPE, TREE_LEAF, Tree

from halo_rf.types import Floats

_NUMERIC_FEATURE = -1  # as an entry of `n_categories`
_LEAF, _NUMERIC_SPLIT = -1, 0  # as `split_kind`


def build_tree(
    node_fields: Mapping[str, NDArray[Any]], values: Floats, depth: int, feature_count: int
) -> Any:
    """Return a regression `Tree` with numeric splits. `node_fields` are those of `NODE_DTYPE`."""
    nodes = np.zeros(len(values), NODE_DTYPE)
    for name, field in node_fields.items():
        nodes[name] = field
    nodes["split_kind"] = np.where(nodes["left_child"] == TREE_LEAF, _LEAF, _NUMERIC_SPLIT)
    category_counts = np.full(feature_count, _NUMERIC_FEATURE, np.intp)
    tree = Tree(feature_count, np.ones(1, np.intp), 1, category_counts)
    state = {"max_depth": depth, "node_count": len(nodes), "nodes": nodes}
    tree.__setstate__(state | {"values": values.reshape(-1, 1, 1)})
    return tree


def build_forest(
    unfitted_forest: Any, shape: tuple[int, int], seeds: Iterable[int], trees: Iterable[Any]
) -> Any:
    """Return a clone of `unfitted_forest` that holds `trees`, as if fitted to data of `shape`."""
    # Fitting one stump to constants sets every attribute of a fitted forest and of its trees.
    forest = clone(unfitted_forest).set_params(n_estimators=1, max_depth=1)
    forest.fit(np.zeros(shape), np.zeros(shape[0]))
    forest.set_params(
        n_estimators=unfitted_forest.n_estimators, max_depth=unfitted_forest.max_depth
    )
    template = forest.estimators_.pop().set_params(max_depth=unfitted_forest.max_depth)
    for seed, tree in zip(seeds, trees, strict=True):
        regressor = copy(template)
        regressor.random_state, regressor.tree_ = seed, tree
        forest.estimators_.append(regressor)
    return forest
