"""Errors and warnings as single lines for stderr."""

import os
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from halo_rf.cli.overrides import decode_columns
from halo_rf.config import CONF_DIRECTORY
from halo_rf.errors import InputError

# Any other exception is a bug, and is printed with its traceback.
USER_ERRORS = (
    InputError,
    OSError,
    MemoryError,
    HydraException,
    OmegaConfBaseException,
    yaml.YAMLError,
)
# Warnings that affect a result: these categories, and a UserWarning from these packages.
_RELEVANT_CATEGORIES = ("ConvergenceWarning", "LinAlgWarning")
_RELEVANT_PACKAGES = ("halo_rf", "sklearn")


def print_error(error: BaseException) -> None:
    """Print `error` to stderr, without a traceback."""
    print(f"Error: {format_error(error)}", file=sys.stderr)


def format_error(error: BaseException) -> str:
    """Return the message for `error`."""
    match error:
        case InputError():
            return str(error.message)
        case MissingConfigException(missing_cfg_file=str(config_name)):
            if not error.options:
                return f"There is no config {config_name}. Set its directory with --config-dir DIR."
            group, _, option = config_name.rpartition("/")
            return f"There is no {group} {option!r}. Choose from {', '.join(error.options)}."
        case OverrideParseException():
            override = decode_columns(error.override)
            return f"Cannot parse {override!r}. An override is KEY=VALUE, and a list is [a,b]."
        case HydraException(__cause__=ConfigAttributeError() | ConfigKeyError() as cause):
            return _format_unknown_key(cause)
        case HydraException() | OmegaConfBaseException():
            return " ".join(str(error).strip().splitlines()[:2]) or repr(error.__cause__)
        case yaml.YAMLError():
            return f"A config file is not valid YAML: {' '.join(str(error).split())}"
        case OSError(errno=int(errno)):
            path = error.filename2 or error.filename  # filename2 is the destination of a copy
            return os.strerror(errno) + (f": {path}" if path else "")
    return f"{type(error).__name__}: {error}"


def _format_unknown_key(error: OmegaConfBaseException) -> str:
    key = str(error.full_key)
    if options := _find_options_with_key(key):
        return f"{key} is a setting of {' or '.join(options)}. Select that option, or omit {key}."
    if key.startswith("tune.") and not error.parent_node:  # train's `tune` is a Boolean
        return f"`train tune=true` takes {key} as tuning.{key.removeprefix('tune.')}."
    group, dot, name = key.rpartition(".")
    siblings = error.parent_node if isinstance(error.parent_node, DictConfig) else ()
    hints = [
        f" Did you mean {group}{dot}{match}?"
        for match in get_close_matches(name, list(map(str, siblings)), n=1)
    ]
    if group == "model":
        hints.append(f" To pass it to the estimator, write +{key}=VALUE.")
    return f"There is no setting {key} here.{''.join(hints)} List the settings with --cfg job."


def _find_options_with_key(key: str) -> list[str]:
    """Return `GROUP=NAME` for the config files that define `key`; nothing if all of them do."""
    group, _, nested_key = key.partition(".")
    if not (group.isidentifier() and nested_key):
        return []
    paths = sorted(CONF_DIRECTORY.glob(f"{group}/*.yaml"))
    options = [
        f"{group}={path.stem}"
        for path in paths
        if OmegaConf.select(OmegaConf.load(path), nested_key, default=...) is not ...
    ]
    return options if len(options) < len(paths) else []


def print_warning(text: str) -> None:
    """Print `text` to stderr as a warning."""
    print(f"Warning: {text}", file=sys.stderr)


@contextmanager
def capture_warnings(handler: Callable[[str], object]) -> Iterator[None]:
    """Call `handler` once with each relevant warning, as one line. Python's `-W` disables this."""
    reported_keys: set[tuple[str, ...]] = set()

    def show_warning(message: Warning | str, category: type[Warning], file: str, *_: Any) -> None:
        key = compute_warning_key(str(message))
        if key not in reported_keys and _is_relevant(category, Path(file)):
            reported_keys.add(key)
            handler(" ".join(str(message).split()))

    with warnings.catch_warnings():
        if not sys.warnoptions:
            warnings.simplefilter("default")
            for category in (DeprecationWarning, PendingDeprecationWarning, ResourceWarning):
                warnings.simplefilter("ignore", category)
            warnings.filterwarnings("ignore", "Glyph ")  # Matplotlib attributes this to its caller
            warnings.showwarning = show_warning  # type: ignore[assignment]
        yield


def compute_warning_key(text: str) -> tuple[str, ...]:
    """Return the words of `text` that have no digit, which are equal when each fit repeats it."""
    return tuple(word for word in text.split() if not any(map(str.isdigit, word)))


def _is_relevant(category: type[Warning], source_path: Path) -> bool:
    """Return whether a warning affects the result, or is attributed to the user's code."""
    if category.__name__ in _RELEVANT_CATEGORIES:
        return True
    packages = filter(None, map(sys.modules.get, _RELEVANT_PACKAGES))
    if any(source_path.is_relative_to(package.__path__[0]) for package in packages):
        return issubclass(category, UserWarning)
    return not (
        {"site-packages", "dist-packages"}.intersection(source_path.parts)
        or source_path.is_relative_to(sysconfig.get_path("stdlib"))
        or source_path.name.startswith("<")  # generated code
    )
