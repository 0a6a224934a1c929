"""The files in `conf/` as plain mappings, and the frozen classes that validate them."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from deepmerge import Merger
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from halo_rf.errors import InputError, Message, Placeholder, Setting, Text

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent
# A wheel holds conf/ inside the package. A checkout holds it beside the package, with
# conf/experiments as a symbolic link to experiments/.
_IS_INSTALLED = (_PACKAGE_DIRECTORY / "conf").is_dir()
CONF_DIRECTORY = (_PACKAGE_DIRECTORY if _IS_INSTALLED else _PACKAGE_DIRECTORY.parent) / "conf"


def load_preset(group: str, name: str, /, **overrides: Any) -> dict[str, Any]:
    """Return the values in `conf/<group>/<name>.yaml`, with `overrides` merged in at any depth."""
    paths = {path.stem: path for path in sorted((CONF_DIRECTORY / group).glob("*.yaml"))}
    if name not in paths:
        raise InputError(f"There is no {group} {name!r}. Choose from {', '.join(paths)}.")
    values: dict[str, Any] = yaml.safe_load(paths[name].read_text(encoding="utf-8"))
    return Merger([(dict, "merge")], ["override"], ["override"]).merge(values, overrides)


def load_default(config_name: str, key: str) -> Any:
    """Return the value of `key` in `conf/<config_name>.yaml`."""
    return load_preset(".", config_name)[key]


def _expand_home(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(
            f"no home directory is known for {path.parts[0]}. Write the path in full"
        ) from None


UserPath = Annotated[Path, BeforeValidator(str), AfterValidator(_expand_home)]
Seed = Annotated[int, Field(ge=0, lt=2**32, strict=True)]
Count = Annotated[int, Field(ge=1, strict=True)]


class Settings(BaseModel):
    """Base class of all settings. It rejects unknown keys and values out of range."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], key: str = "") -> Self:
        """Validate `values`. An InputError names the invalid setting under the prefix `key`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(cls._describe_error(error.errors()[0], key)) from None

    @classmethod
    def _describe_error(cls, error: ErrorDetails, prefix: str) -> Text:
        # The location also holds list indices and the member types of unions.
        path = [part for part in error["loc"] if isinstance(part, str) and part.isidentifier()]
        key = ".".join(filter(None, [prefix, *path]))
        if error["type"] == "extra_forbidden":
            matches = get_close_matches(str(error["loc"][-1]), cls.model_fields, n=1)
            hint = f" Did you mean {matches[0]}?" if matches else ""
            return t"There is no setting {Setting(key)}.{hint}"
        if error["type"] == "missing":
            return t"{Setting(key)} is required: set {Setting(key, Placeholder('...'))}"
        cause = error.get("ctx", {}).get("error")
        if isinstance(cause, InputError):
            constraint = cause.message
        elif error["type"] == "tuple_type":
            constraint = Message("it should be a list, as in [a] or [a,b]")
        else:
            constraint = Message(str(cause or error["msg"].replace("Input should", "it should")))
        if isinstance(error["input"], Mapping):
            return constraint
        period = "" if str(constraint).endswith((".", "?")) else "."
        return t"{Setting(key, error['input'])} cannot be used: {constraint}{period}"


def parse_one_of[Choice: Settings](
    choices: Mapping[str, type[Choice]], values: Mapping[str, Any], key: str, tag: str
) -> Choice:
    """Validate the config group `key` as the class in `choices` that `values[tag]` names."""
    if not isinstance(values, Mapping) or values.get(tag) not in list(choices):
        raise InputError(
            t"{Setting(f'{key}.{tag}')} must be one of {', '.join(choices)}. Choose with "
            t"{Setting(key, Placeholder('NAME'))}."
        )
    return choices[values[tag]].parse(values, key)


def validate_trusted(name: str, trust: Sequence[str]) -> None:
    """Reject the dotted `name` from a stored model or run, unless `trust` covers its package.

    Importing a module executes its code, and a store may come from anyone.
    """
    if not any(f"{name}.".startswith(f"{prefix}.") for prefix in ("sklearn", *trust)):
        package = name.partition(".")[0]
        raise InputError(
            t"This needs {name}, which is code outside scikit-learn. If you trust that code, "
            t"set {Setting('trust', [*trust, package])}."
        )
