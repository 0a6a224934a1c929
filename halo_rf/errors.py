"""The exception for invalid input, and messages that name settings.

A setting is written differently in each interface: `dataset.columns.group=id` on the command line
is `columns={'group': 'id'}` in Python. A message is therefore a template string whose `Setting`
values are kept until an interface formats them:

>>> error = InputError(t"No such column. Set {Setting('dataset.columns.group', 'ID')}.")
>>> error.message.format(format_keyword)
"No such column. Set columns={'group': 'ID'}."
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from string.templatelib import Template, convert
from typing import Any, Self

# The keys of these config groups are top-level keywords in Python.
_KEYWORD_GROUPS = ("dataset", "selection", "model", "efs", "tune", "parallel")


class Placeholder(str):
    """A value that the user must supply, such as COLUMN. No interface quotes it."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Setting:
    """A config key, such as `dataset.mass_limit`, with a value or without one."""

    key: str
    value: Any = ...


type SettingFormatter = Callable[[Setting], str]
type Text = str | Template | Message


def format_override(setting: Setting) -> str:
    """Return the setting as a Hydra override: `dataset.columns.group=id`."""
    return setting.key if setting.value is ... else f"{setting.key}={_format_yaml(setting.value)}"


def format_keyword(setting: Setting) -> str:
    """Return the setting as a Python keyword argument: `columns={'group': 'id'}`."""
    group, *keys = setting.key.lstrip("+").split(".")
    if group == "tracking" and keys:
        keys = [f"tracking_{keys[0]}"]
    elif group in ("features", "model_uri"):
        keys = [group.removesuffix("_uri")]
    elif group not in _KEYWORD_GROUPS or not keys:
        keys = [group, *keys]
    keyword, *nested_keys = keys
    if setting.value is ...:
        return keyword + "".join(f"[{key!r}]" for key in nested_keys)
    value = list(setting.value) if isinstance(setting.value, tuple) else setting.value
    text = repr(value) if isinstance(value, str) else str(value)
    for key in reversed(nested_keys):
        text = f"{{{key!r}: {text}}}"
    return f"{keyword}={text}"


def _format_yaml(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_format_yaml, value))}]"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


class Message:
    """Text whose settings are not yet formatted. `str()` gives them as overrides."""

    def __init__(self, text: Text = "") -> None:
        self.parts: tuple[str | Setting, ...] = tuple(_flatten(text))

    @classmethod
    def join(cls, separator: str, items: Iterable[Text | Setting]) -> Self:
        """Return the items that are not empty, with `separator` between them."""
        parts: list[str | Setting] = []
        for item in filter(None, items):
            parts += [separator, *_flatten(item)]
        message = cls()
        message.parts = tuple(parts[1:])
        return message

    @property
    def settings(self) -> list[Setting]:
        """The settings that the text names, in order."""
        return [part for part in self.parts if isinstance(part, Setting)]

    def format(self, formatter: SettingFormatter) -> str:
        """Return the text, with each setting formatted by `formatter`."""
        return "".join(part if isinstance(part, str) else formatter(part) for part in self.parts)

    def __str__(self) -> str:
        return self.format(format_override)

    def __repr__(self) -> str:
        return f"Message({str(self)!r})"

    def __bool__(self) -> bool:
        return any(self.parts)


def _flatten(text: Text | Setting) -> Iterator[str | Setting]:
    if isinstance(text, Message):
        yield from text.parts
    elif not isinstance(text, Template):
        yield text
    else:
        for part in text:
            if isinstance(part, str):
                yield part
            elif isinstance(part.value, Setting | Message | Template):
                yield from _flatten(part.value)
            elif isinstance(part.value, InputError):
                yield from part.value.message.parts
            else:
                yield format(convert(part.value, part.conversion), part.format_spec)


class InputError(ValueError):
    """Invalid input. The message names the value, the constraint, and the setting that fixes it."""

    def __init__(self, message: Text) -> None:
        self.message = Message(message)
        super().__init__(self.message)

    def __str__(self) -> str:
        return str(self.args[0])


@contextmanager
def rename_settings(prefixes: Mapping[str, str]) -> Iterator[None]:
    """Within the block, errors name settings under other keys, as in {"dataset": "reference"}."""

    def rename_setting(setting: Setting) -> Setting:
        for old_prefix, new_prefix in prefixes.items():
            if f"{setting.key}.".startswith(f"{old_prefix}."):
                return replace(setting, key=new_prefix + setting.key.removeprefix(old_prefix))
        return setting

    try:
        yield
    except InputError as error:
        error.message.parts = tuple(
            part if isinstance(part, str) else rename_setting(part) for part in error.message.parts
        )
        raise
