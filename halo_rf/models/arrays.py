"""The estimators of `conf/model/` as plain arrays, which do not depend on a library's version.

To restore one, the installed scikit-learn fits it to placeholder data, which sets every attribute
that this version expects. The fitted attributes are then replaced.
"""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from halo_rf.config import load_preset

type Arrays = Mapping[str, NDArray[Any]]

_FOREST_FIELDS = (
    "left_child",
    "right_child",
    "feature",
    "threshold",
    "impurity",
    "n_node_samples",
    "weighted_n_node_samples",
    "missing_go_to_left",
)
_BOOSTING_FIELDS = (
    "value",
    "count",
    "feature_idx",
    "num_threshold",
    "missing_go_to_left",
    "left",
    "right",
    "gain",
    "depth",
    "is_leaf",
    "bin_threshold",
)
_LINEAR_ATTRIBUTES = ("coef_", "intercept_", "rank_", "singular_")
_SCALER_ATTRIBUTES = ("mean_", "var_", "scale_", "n_samples_seen_")
_RIDGE_ATTRIBUTES = ("coef_", "intercept_", "alpha_", "best_score_")


class Codec(NamedTuple):
    """`encode` returns a fitted estimator's arrays. `decode` loads them into an unfitted one."""

    encode: Callable[[Any], Arrays]
    decode: Callable[[Any, Arrays, int], Any]


def find_encoding(config: Mapping[str, Any]) -> str | None:
    """Return the key in `CODECS` for an estimator's config, or None if no codec covers it.

    A codec covers the hyperparameters of its file in `conf/model/`. Others, such as `oob_score`,
    can add fitted attributes.
    """
    for name in CODECS:
        defaults = load_preset("model", name)
        if config["_target_"] == defaults["_target_"] and config.keys() <= defaults.keys():
            return name
    return None


def _encode_forest(forest: Any) -> Arrays:
    trees = [tree_estimator.tree_ for tree_estimator in forest.estimators_]
    return {
        **_join_nodes([tree.__getstate__()["nodes"] for tree in trees], _FOREST_FIELDS),
        "values": np.concatenate([tree.value.ravel() for tree in trees]),
        "depths": np.array([tree.max_depth for tree in trees]),
        "seeds": np.array([tree_estimator.random_state for tree_estimator in forest.estimators_]),
    }


def _decode_forest(estimator: Any, arrays: Arrays, input_count: int) -> Any:
    from halo_rf.search.trees import build_forest, build_tree

    is_split = arrays["left_child"] != -1
    _validate_trees(arrays, ("left_child", "right_child", "feature"), is_split, input_count)
    trees = [
        build_tree(fields, fields.pop("values"), depth, input_count)
        for fields, depth in zip(
            _split_nodes(arrays, (*_FOREST_FIELDS, "values")), arrays["depths"], strict=True
        )
    ]
    row_count = int(arrays["weighted_n_node_samples"][0])  # the size of a bootstrap
    return build_forest(estimator, (row_count, input_count), arrays["seeds"].tolist(), trees)


def _encode_boosting(boosting: Any) -> Arrays:
    nodes = [predictor.nodes for (predictor,) in boosting._predictors]
    return {**_join_nodes(nodes, _BOOSTING_FIELDS), "baseline": boosting._baseline_prediction}


def _decode_boosting(estimator: Any, arrays: Arrays, input_count: int) -> Any:
    is_split = arrays["is_leaf"] == 0
    _validate_trees(arrays, ("left", "right", "feature_idx"), is_split, input_count)
    overridden_params = {name: getattr(estimator, name) for name in ("max_iter", "early_stopping")}
    estimator.set_params(max_iter=1, early_stopping=False)
    boosting = _fit_placeholder(estimator, input_count).set_params(**overridden_params)
    (template,) = boosting._predictors.pop()
    for fields in _split_nodes(arrays, _BOOSTING_FIELDS):
        predictor = copy(template)
        predictor.nodes = np.zeros(len(fields["value"]), template.nodes.dtype)
        for name, field in fields.items():
            predictor.nodes[name] = field
        boosting._predictors.append([predictor])
    boosting._baseline_prediction = arrays["baseline"]
    return boosting


def _encode_linear(estimator: Any) -> Arrays:
    return _get_attributes(estimator, _LINEAR_ATTRIBUTES)


def _decode_linear(estimator: Any, arrays: Arrays, input_count: int) -> Any:
    return _set_attributes(_fit_placeholder(estimator, input_count), _LINEAR_ATTRIBUTES, arrays)


def _encode_smooth(pipeline: Any) -> Arrays:
    scaler, terms, ridge = pipeline
    return {
        **_get_attributes(scaler, _SCALER_ATTRIBUTES),
        **_get_attributes(ridge, _RIDGE_ATTRIBUTES),
        "knots": np.array([basis.t for basis in terms.named_transformers["splines"].bsplines_]),
    }


def _decode_smooth(estimator: Any, arrays: Arrays, input_count: int) -> Any:
    from scipy.interpolate import BSpline

    scaler, terms, ridge = pipeline = _fit_placeholder(estimator, input_count)
    _set_attributes(scaler, _SCALER_ATTRIBUTES, arrays)
    _set_attributes(ridge, _RIDGE_ATTRIBUTES, arrays)
    splines = terms.named_transformers["splines"]
    splines.bsplines_ = [
        BSpline.construct_fast(knots, basis.c, basis.k, basis.extrapolate)
        for knots, basis in zip(arrays["knots"], splines.bsplines_, strict=True)
    ]
    splines._unique_knot_mask = np.ptp(arrays["knots"], axis=1) == 0  # constant features
    return pipeline


CODECS = {
    "forest": Codec(_encode_forest, _decode_forest),
    "smooth": Codec(_encode_smooth, _decode_smooth),
    "linear": Codec(_encode_linear, _decode_linear),
    "boosting": Codec(_encode_boosting, _decode_boosting),
}


def _fit_placeholder(estimator: Any, input_count: int) -> Any:
    inputs = np.random.default_rng(0).normal(size=(16, input_count))
    return estimator.fit(inputs, inputs[:, 0])


def _get_attributes(estimator: Any, names: tuple[str, ...]) -> Arrays:
    return {name: np.asarray(getattr(estimator, name)) for name in names}


def _set_attributes(estimator: Any, names: tuple[str, ...], arrays: Arrays) -> Any:
    for name in names:
        setattr(estimator, name, arrays[name][()])
    return estimator


def _join_nodes(trees: list[NDArray[Any]], fields: tuple[str, ...]) -> Arrays:
    """Return each field of all the trees' nodes as one array, and the trees' `node_counts`."""
    nodes = np.concatenate(trees)
    node_counts = np.array([len(tree) for tree in trees])
    return {name: nodes[name] for name in fields} | {"node_counts": node_counts}


def _split_nodes(arrays: Arrays, fields: tuple[str, ...]) -> Iterator[dict[str, NDArray[Any]]]:
    """Yield each tree's fields: the inverse of `_join_nodes`."""
    stops = np.cumsum(arrays["node_counts"])
    for start, stop in zip(stops - arrays["node_counts"], stops, strict=True):
        yield {name: arrays[name][start:stop] for name in fields}


def _validate_trees(
    arrays: Arrays, index_fields: tuple[str, str, str], is_split: Any, input_count: int
) -> None:
    """Raise ValueError for an index out of bounds, since scikit-learn has no bounds check."""
    left_children, right_children, features = (arrays[name] for name in index_fields)
    node_counts = arrays["node_counts"]
    tree_sizes = np.repeat(node_counts, node_counts)
    tree_starts = np.repeat(node_counts.cumsum() - node_counts, node_counts)
    node_indices = np.arange(len(tree_sizes)) - tree_starts
    is_valid = (features >= 0) & (features < input_count)
    for children in left_children, right_children:
        is_valid &= (node_indices < children) & (children < tree_sizes)
    if node_counts.min() < 1 or not is_valid[is_split].all():
        raise ValueError("a tree refers to a node or a feature that does not exist")
