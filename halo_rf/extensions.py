"""User-defined features and targets, each one decorated function (docs/extending.md)."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np

from halo_rf.config import validate_trusted
from halo_rf.errors import InputError
from halo_rf.types import Floats

type Kind = Literal["feature", "target"]

_registry: dict[str, UserFunction] = {}


@dataclass(frozen=True)
class UserFunction:
    """A function that returns one number for each halo, and the columns that it reads."""

    kind: Kind
    name: str  # `module.function`, which configs and stored models refer to
    function: Callable[[Any], Any]
    needs: tuple[str, ...]
    unit: str = ""

    def __call__(self, source: Any) -> Any:
        return self.function(source)

    def compute_values(self, source: Any, halo_count: int) -> Floats:
        """Return `function(source)`, of shape (halo_count,). A non-finite value is missing."""
        with np.errstate(divide="ignore", invalid="ignore"):
            values = np.asarray(self.function(source), dtype=float)
        if values.shape != (halo_count,):
            raise InputError(
                f"The {self.kind} {self.name} returned an array of shape {values.shape}. It must "
                f"return one number for each of the {halo_count:,} halos."
            )
        return values


def feature(function: Any = None, *, needs: Sequence[str] = (), name: str | None = None) -> Any:
    """Decorate a function of `Members` as a feature. `needs` lists the member columns it reads.

    Functions that share a `__name__`, such as those created in a loop, each need a unique `name`.
    """
    decorate = partial(_create_function, "feature", needs, name, "")
    return decorate(function) if function else decorate


def target(
    function: Any = None, *, needs: Sequence[str] = (), name: str | None = None, unit: str = ""
) -> Any:
    """Decorate a function of a mapping as a target.

    The mapping holds `log_mhalo` and the halo columns in `needs`. `unit` is that of the target's
    errors: "dex" for a logarithm.
    """
    decorate = partial(_create_function, "target", needs, name, unit)
    return decorate(function) if function else decorate


def _create_function(
    kind: Kind, needs: Sequence[str], name: str | None, unit: str, function: Callable[[Any], Any]
) -> UserFunction:
    name = name or f"{function.__module__}.{function.__name__}".removeprefix("__main__.")
    column_names = (needs,) if isinstance(needs, str) else tuple(needs)
    register_functions(user_function := UserFunction(kind, name, function, column_names, unit))
    return user_function


def register_functions(*functions: UserFunction) -> None:
    """Register each function under its name, replacing any earlier function of that name."""
    _registry.update({function.name: function for function in functions})


def is_dotted_name(name: str) -> bool:
    """Return whether `name` has the form `module.function`."""
    return "." in name and all(part.isidentifier() for part in name.split("."))


def find_user_function(name: str, kind: Kind) -> UserFunction | None:
    """Return the function `name`, importing it if necessary; None if `name` is not a function's.

    A name from a stored model or run must pass `validate_function_names` first.
    """
    if name not in _registry and is_dotted_name(name):
        module_name, _, attribute = name.rpartition(".")
        try:
            function = getattr(import_module(module_name), attribute, None)
        except ModuleNotFoundError as error:
            raise InputError(
                f"The {kind} {name} needs the module {error.name}, which Python cannot find. Put "
                "it in the current directory, or install it."
            ) from None
        if not isinstance(function, UserFunction):
            raise InputError(
                f"{module_name} has no {kind} {attribute}. Define it as a "
                f"function under @halo_rf.{kind}(needs=[...])."
            )
        _registry[name] = function
    if name in _registry and _registry[name].kind != kind:
        raise InputError(f"{name} is a {_registry[name].kind}, and cannot be used as a {kind}.")
    return _registry.get(name)


def find_user_target(name: str) -> UserFunction | None:
    """Return the target function `name`; None for a column, whose name may also hold dots."""
    is_function = name in _registry or (is_dotted_name(name) and find_spec(name.partition(".")[0]))
    return find_user_function(name, "target") if is_function else None


def validate_function_names(function_names: Iterable[str], trust: Sequence[str]) -> None:
    """Reject stored feature or target names that would import a package outside `trust`."""
    for name in function_names:
        if is_dotted_name(name) and name not in _registry:
            validate_trusted(name, trust)
