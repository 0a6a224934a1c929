"""Argument validation and error formatting for the public functions."""

from collections.abc import Callable, Sequence
from functools import wraps
from numbers import Integral

import pandas as pd

from halo_rf.errors import InputError, Setting, format_keyword

# The functions that accept a config group's keys as keyword arguments.
_FUNCTION_BY_GROUP = {"dataset": "load_catalog", "selection": "select_sample"}
_FUNCTIONS_WITH_ALL_GROUPS = ("find_groups", "report")


def format_errors_as_keywords[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function, so that `str()` of its errors names keyword arguments.

    `InputError.message` is unchanged, so a command can still format it as overrides.
    """

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except InputError as error:
            text = error.message.format(format_keyword)
            keys = {setting.key for setting in error.message.settings if setting.value is not ...}
            groups = {key.split(".")[0] for key in keys - {"selection.halo_mass"} if "." in key}
            for group, name in _FUNCTION_BY_GROUP.items():
                if group in groups and function.__name__ not in (name, *_FUNCTIONS_WITH_ALL_GROUPS):
                    text += f" (Pass the {group}'s keywords to {name}.)"
            error.args = (text,)
            raise

    return wrapper


def is_table(value: object) -> bool:
    """Return whether `value` is a DataFrame or an astropy Table."""
    return isinstance(value, pd.DataFrame) or hasattr(value, "colnames")


def wrap_in_sequence(names: str | Sequence[str]) -> Sequence[str]:
    """Return `names`, with a single string taken as one name."""
    return [names] if isinstance(names, str) else names


def validate_seed(seed: object) -> None:
    """Raise InputError unless both NumPy and scikit-learn accept `seed`."""
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**32:
        raise InputError(
            t"{Setting('seed', seed)} cannot be used: it must be an integer from 0 to 2**32 - 1."
        )


def require_instance(value: object, expected: type, producer: str) -> None:
    """Raise InputError unless `value` is of the type that the function `producer` returns."""
    if not isinstance(value, expected):
        raise InputError(
            f"Expected a {expected.__name__}, from {producer}, got a {type(value).__name__}."
        )
