"""The code that a stored model or config may import, with and without the `trust` setting."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from halo_rf.config import validate_trusted
from halo_rf.errors import InputError, Setting
from halo_rf.models.instantiate import import_callable

# Besides scikit-learn's classes, only these import paths are allowed without `trust`.
_ALLOWLIST = re.compile(
    r"halo_rf\.models\.smooth\.smooth"
    r"|sklearn\.(pipeline\.make_(pipeline|union)|compose\.make_column_transformer)"
    r"|sklearn\.feature_selection\.(_\w+\.)?(f_classif|(f|r|mutual_info)_regression)"
    r"|numpy\.(dtype|mean)"
    r"|scipy\.interpolate\._bsplines\._?BSpline"
)


def validate_stored_config(config: Any, trust: Sequence[str]) -> None:
    """Raise `InputError` if `config` names untrusted code at any depth, without importing it."""
    if isinstance(config, Mapping):
        if config.get("_target_"):
            validate_trusted_types([str(config["_target_"])], trust)
        # A pipeline's `memory` is a directory from which it loads pickles, which can execute code.
        for name, value in config.items():
            if str(name).rpartition("__")[2] == "memory" and value:
                raise InputError(
                    f"The stored model has {name}={value}, but a pipeline's memory must be unset, "
                    "because loading it can execute arbitrary code."
                )
        config = list(config.values())
    if isinstance(config, list | tuple):
        for item in config:
            validate_stored_config(item, trust)


def validate_trusted_types(import_paths: Sequence[str], trust: Sequence[str]) -> list[str]:
    """Return `import_paths` as skops's `trusted` list. Raise `InputError` if one is untrusted."""
    for path in import_paths:
        if _ALLOWLIST.fullmatch(path):
            continue
        validate_trusted(path, trust)
        if path.startswith("sklearn.") and path not in trust and not _is_sklearn_class(path):
            raise InputError(
                t"The stored model requires {path}, which is not a class defined by scikit-learn. "
                t"If you trust it, set {Setting('trust', [*trust, path])}."
            )
    return list(import_paths)


def _is_sklearn_class(import_path: str) -> bool:
    # A path under `sklearn.` can also resolve to functions and third-party code that run programs.
    if re.search(r"test|\.externals\.", import_path):
        return False
    factory = import_callable(import_path, "model")
    return inspect.isclass(factory) and factory.__module__.startswith("sklearn.")
