"""Converting between configs (plain data) and the objects that they describe.

As in Hydra, a config names a class under `_target_`, and its other keys are keyword arguments. An
argument may itself be such a config. `_args_` holds positional arguments, and `_partial_: true`
passes the callable itself instead of calling it.
"""

import inspect
import sys
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from halo_rf.errors import InputError, Setting


def instantiate_config(config: Any, key: str) -> Any:
    """Return `config` with each mapping that has a `_target_` replaced by its object.

    `key` is the config key of `config`, for error messages.
    """
    if isinstance(config, list):
        return [instantiate_config(item, key) for item in config]
    if not isinstance(config, Mapping):
        return config
    kwargs = {name: instantiate_config(value, f"{key}.{name}") for name, value in config.items()}
    if "_target_" not in kwargs:
        return kwargs
    factory, args = import_callable(str(kwargs.pop("_target_")), key), kwargs.pop("_args_", [])
    if kwargs.pop("_partial_", False):
        return partial(factory, *args, **kwargs) if args or kwargs else factory
    try:
        parameters = inspect.signature(factory).parameters
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
            validate_parameter_names(kwargs, parameters, key)
        for name in kwargs.keys() & parameters.keys():
            if isinstance(parameters[name].default, tuple) and isinstance(kwargs[name], list):
                kwargs[name] = tuple(kwargs[name])  # YAML has no tuples
        return factory(*args, **kwargs)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        setting = Setting(f"{key}._target_", config["_target_"])
        raise InputError(t"{setting} cannot be instantiated: {error}.") from error


def convert_to_config(value: Any) -> Any:
    """Return `value` as data that YAML and JSON can hold: the inverse of `instantiate_config`."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(name): convert_to_config(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [convert_to_config(item) for item in value]
    if hasattr(value, "__name__") and hasattr(value, "__module__"):
        return {"_target_": get_import_path(value), "_partial_": True}
    if hasattr(value, "get_params"):
        params = convert_to_config(value.get_params(deep=False))
        return {"_target_": get_import_path(type(value)), **params}
    return repr(value)


def import_callable(import_path: str, key: str) -> Any:
    """Import the class or function at `import_path`, the `_target_` of the config `key`."""
    module_name, _, attribute = import_path.rpartition(".")
    prefix = t"{Setting(f'{key}._target_', import_path)} cannot be imported"
    if not module_name or not all(part.isidentifier() for part in import_path.split(".")):
        raise InputError(t"{prefix}: it must be MODULE.CLASS, such as sklearn.svm.SVR.")
    try:
        module = import_module(module_name)
    except ImportError as error:
        raise InputError(
            t"{prefix}: {error}. Install it, or put it in the current directory."
        ) from error
    if not callable(getattr(module, attribute, None)):
        suggestion = _suggest_name(attribute, dir(module))
        raise InputError(t"{prefix}: {module_name} has no such class.{suggestion}")
    return getattr(module, attribute)


def get_import_path(factory: Any) -> str:
    """Return the public path of `factory`: `sklearn.svm.SVR`, not `sklearn.svm._classes.SVR`."""
    public_module = factory.__module__.partition("._")[0]
    is_exported = getattr(sys.modules.get(public_module), factory.__name__, None) is factory
    return f"{public_module if is_exported else factory.__module__}.{factory.__name__}"


def validate_parameter_names(
    parameter_names: Iterable[str], valid_names: Collection[str], key: str
) -> None:
    """Raise `InputError`, naming a setting under `key`, for a name that is not in `valid_names`."""
    for name in parameter_names:
        if name not in valid_names:
            suggestion = _suggest_name(name, valid_names)
            raise InputError(t"There is no setting {Setting(f'{key}.{name}')}.{suggestion}")


def _suggest_name(name: str, valid_names: Iterable[str]) -> str:
    matches = get_close_matches(name, list(valid_names), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
