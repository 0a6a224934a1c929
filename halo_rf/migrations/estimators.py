"""Conversion of skops files that scikit-learn 1.9 and SciPy 1.17 wrote.

A skops file is a zip of `schema.json` and `.npy` arrays. It is edited as such, so none of the
classes that it names is imported before the trust check.
"""

import io
import json
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

type Node = dict[str, Any]

_SCHEMA = "schema.json"
_NUMERIC_FEATURES = dict.fromkeys(
    [
        "categorical_features",
        "is_categorical_",
        "_categorical_encoder",
        "_categorical_counts",
        "_preprocessor",
    ]
)
# By module: the attributes that scikit-learn 1.10 added, with values that preserve behaviour.
_ADDED_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "sklearn.tree._classes": _NUMERIC_FEATURES,
    "sklearn.ensemble._forest": _NUMERIC_FEATURES,
    "sklearn.linear_model._glm.glm": {"l1_ratio": 0.0},
    "sklearn.gaussian_process._gpr": {"n_jobs": None},
}
# scikit-learn 1.10 removed this class. It was a special case of the other, with the same state.
_REMOVED_CLASS = "sklearn.linear_model._passive_aggressive", "PassiveAggressiveRegressor"
_REPLACEMENT_CLASS = "sklearn.linear_model._stochastic_gradient", "SGDRegressor"


def migrate_skops(content: bytes) -> bytes:
    """Return a skops file that the installed libraries can load. A current one is unchanged."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    schema = json.loads(files[_SCHEMA])
    for node in list(_iterate_nodes(schema)):
        module, name, loader = node["__module__"], node["__class__"], node["__loader__"]
        if loader == "TreeNode" and len(node["__reduce__"]["args"]["content"]) == 3:
            _migrate_tree(node, files)
        elif loader != "ObjectNode":
            continue
        elif module in _ADDED_ATTRIBUTES:
            for attribute, value in _ADDED_ATTRIBUTES[module].items():
                value_node = _build_node("builtins", "str", "JsonNode", content=json.dumps(value))
                _add_attribute(node, attribute, value_node)
        elif name == "SplineTransformer":
            _migrate_spline_transformer(node, files)
        elif name == "BSpline" and node["content"]["__loader__"] == "DictNode":
            _migrate_spline(node, files)
        elif (module, name) == _REMOVED_CLASS:
            node["__module__"], node["__class__"] = _REPLACEMENT_CLASS
    files[_SCHEMA] = json.dumps(schema).encode()
    with zipfile.ZipFile(output := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return output.getvalue()


def _iterate_nodes(value: Any) -> Iterator[Node]:
    if isinstance(value, dict):
        if "__loader__" in value:
            yield value
        value = list(value.values())
    for child in value if isinstance(value, list) else ():
        yield from _iterate_nodes(child)


def _migrate_tree(node: Node, files: dict[str, bytes]) -> None:
    """Add the argument `n_categories` and the node fields of categorical splits."""
    from sklearn.tree._tree import NODE_DTYPE

    arguments, state = node["__reduce__"]["args"]["content"], node["content"]["content"]
    feature_count = _read_scalar(arguments[0], files)
    arguments.append(_add_array(np.full(feature_count, -1, np.intp), files))
    stored_nodes = _read_array(state["nodes"], files)
    nodes = np.zeros(len(stored_nodes), NODE_DTYPE)
    for field in stored_nodes.dtype.names:
        nodes[field] = stored_nodes[field]
    nodes["split_kind"] = np.where(nodes["left_child"] < 0, -1, 0)  # a leaf, or a numeric split
    state["nodes"] = _add_array(nodes, files)


def _migrate_spline(node: Node, files: dict[str, bytes]) -> None:
    """Serialize the spline in `node` again, with the installed SciPy and skops."""
    from scipy.interpolate import BSpline
    from skops.io import dumps

    state = node["content"]["content"]
    knots, coefficients = (_read_array(state[name], files) for name in ("_t", "_c"))
    degree, extrapolate = (_read_scalar(state[name], files) for name in ("k", "extrapolate"))
    content = dumps(BSpline.construct_fast(knots, coefficients, degree, extrapolate))
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        replacement = json.loads(archive.read(_SCHEMA))
        for child in list(_iterate_nodes(replacement)):
            child.pop("__id__", None)  # it could equal the ID of another object in the file
            if "file" in child:
                child["file"] = _add_file(archive.read(child["file"]), files)
    node["content"] = replacement["content"]


def _migrate_spline_transformer(node: Node, files: dict[str, bytes]) -> None:
    """Add the mask of the features that were constant in training."""
    state = node["content"]["content"]
    if "bsplines_" in state and "_unique_knot_mask" not in state:
        splines = [spline["content"]["content"] for spline in state["bsplines_"]["content"]]
        is_constant = [np.ptp(_read_array(spline["_t"], files)) == 0 for spline in splines]
        _add_attribute(node, "_unique_knot_mask", _add_array(np.array(is_constant), files))


def _add_attribute(node: Node, name: str, value: Node) -> None:
    """Set the attribute `name` of the object `node` to `value`, unless it is already set."""
    state = node["content"]
    if name not in state["content"]:
        state["content"][name] = value
        state["key_types"]["content"].append(_build_node("builtins", "str", "TypeNode"))
        state["key_types"].pop("__id__", None)


def _build_node(module: str, name: str, loader: str, **fields: Any) -> Node:
    return {"__class__": name, "__module__": module, "__loader__": loader, **fields}


def _read_array(node: Node, files: dict[str, bytes]) -> Any:
    return np.load(io.BytesIO(files[node["file"]]), allow_pickle=False)


def _read_scalar(node: Node, files: dict[str, bytes]) -> Any:
    return _read_array(node, files).item() if "file" in node else json.loads(node["content"])


def _add_array(array: Any, files: dict[str, bytes]) -> Node:
    np.save(buffer := io.BytesIO(), array, allow_pickle=False)
    name = _add_file(buffer.getvalue(), files)
    return _build_node("numpy", "ndarray", "NdArrayNode", type="numpy", file=name)


def _add_file(content: bytes, files: dict[str, bytes]) -> str:
    name = f"migrated-{len(files)}.npy"
    files[name] = content
    return name
