"""Quoting of overrides, so that any file name or column name passes through Hydra's grammar."""

import json
import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from halo_rf.cli.output import find_input_files
from halo_rf.config import CONF_DIRECTORY
from halo_rf.errors import InputError

# Keys whose value is always a string: `out=2024.10` is not a float.
_STRING_KEY = re.compile(
    r"(^|[.+])(out|path|root|hosts|dir|tuned|rerun|model_uri|target|experiment|readme"
    r"|(hosts_)?part|(columns|units)\.\w+)$"
)
_STRING_LIST_KEY = re.compile(r"\.(columns|always)$")
# Mappings with user-defined keys, for which Hydra requires the prefix `+`.
_OPEN_MAPPING_KEY = re.compile(
    r"\+*((tune|tuning|model)\.grid|(dataset|test_dataset|reference)\.(hosts_)?read_options)\."
)
_CUT_KEY = re.compile(
    r"(?P<prefix>[+~]*)(?P<key>(dataset|test_dataset|reference)\.(min|max))\.(?P<column>.+)", re.S
)
# Hydra's grammar cannot quote a key, so the column name of a cut is encoded in hexadecimal.
_ENCODED_COLUMN = re.compile(r"\$hex([0-9a-f]+)")
_SWEEP_FUNCTION = re.compile(r"(range|glob|sort|shuffle|tag|interval)\(.*\)")
# A quoted list item, or any single character.
_TOKEN = re.compile(r"""(?<![^,\[(]) *(?:'[^']*'|"[^"]*")|.""", re.S)


def quote_override(argument: str, is_sweep: bool) -> str:
    """Return `argument`, quoted where Hydra would reject or misparse a name in it.

    If `is_sweep`, commas separate values, unless the whole value is the path of an existing file.
    """
    key, separator, value = argument.partition("=")
    if separator and _CUT_KEY.match(key):  # the column name may contain "="
        key, _, value = argument.rpartition("=")
    key = _encode_key(key)
    if value.startswith(("[", "{")) and key in {path.name for path in CONF_DIRECTORY.iterdir()}:
        example = "features.ranks=[1,2,7]" if key == "features" else f"{key}.KEY=VALUE"
        raise InputError(
            f"{key}= takes the name of one option, got {value}. To set a value, write {example}."
        )
    is_string_key = _STRING_KEY.search(key) or _STRING_LIST_KEY.search(key)
    if not separator or key.startswith("~") or (not is_string_key and _is_parsable(value)):
        return f"{key}{separator}{value}"
    quote = _quote_name if _STRING_KEY.search(key) else _quote_list  # [Fe/H] is one name
    if not any(find_input_files(value)):
        if choice := re.fullmatch(r"choice\((.*)\)", value):
            # Hydra's choice() drops the quotes, and its jobs then misparse the names.
            return f"{key}={','.join(quote(item.strip()) for item in _split_items(choice[1]))}"
        if _SWEEP_FUNCTION.fullmatch(value) and _is_parsable(value):
            return f"{key}={value}"
        if is_sweep:
            return f"{key}={','.join(map(quote, _split_items(value)))}"
    return f"{key}={quote(value)}"


def unquote_override(override: str) -> tuple[str, str]:
    """Return the key and the value of `override`, as they were before `quote_override`."""
    key, _, value = override.partition("=")
    parsed_value = _parse_value(value) if _is_parsable(value) else value
    return decode_columns(key.lstrip("+")), parsed_value if isinstance(parsed_value, str) else value


def quote_string(text: str) -> str:
    """Return `text` as a quoted string in Hydra's grammar. Interpolations remain active."""
    return QuotedString(text, Quote.single).with_quotes()


def escape_interpolation(text: str) -> str:
    """Return `text`, escaped so that OmegaConf finds no interpolation in it."""
    return text.replace("${", r"\${")


def decode_columns(values: Any) -> Any:
    """Return a config mapping or a string, with the column names of its cuts decoded."""
    if isinstance(values, dict):
        return {decode_columns(key): decode_columns(value) for key, value in values.items()}
    if isinstance(values, str):
        return _ENCODED_COLUMN.sub(_decode_match, values)
    return values


def decode_yaml_columns(text: str) -> str:
    """Return the YAML `text` that Hydra printed, with the column names of its cuts decoded."""
    return _ENCODED_COLUMN.sub(lambda match: json.dumps(_decode_match(match)), text)


def _decode_match(match: re.Match[str]) -> str:
    return bytes.fromhex(match[1]).decode(errors="surrogateescape")


def _encode_key(key: str) -> str:
    if match := _CUT_KEY.match(key):
        column = match["column"]
        if not (column.isascii() and column.isidentifier()):
            column = "$hex" + column.encode(errors="surrogateescape").hex()
        return f"{'~' if '~' in match['prefix'] else '++'}{match['key']}.{column}"
    return f"++{key.lstrip('+')}" if _OPEN_MAPPING_KEY.match(key) else key


def _quote_name(name: str) -> str:
    """Return `name` in quotes, unless it is empty, null, a mapping or already quoted."""
    if any(find_input_files(name)):
        return quote_string(escape_interpolation(name))
    if name in ("", "null") or (name[0] in "'\"{" and _is_parsable(name)):
        return name
    return quote_string(name)


def _quote_list(value: str) -> str:
    if value.startswith("[") and value.endswith("]"):
        return f"[{','.join(_quote_name(item.strip()) for item in _split_items(value[1:-1]))}]"
    return _quote_name(value)


def _split_items(text: str) -> list[str]:
    """Split `text` at the commas outside brackets and outside quoted items."""
    items, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += token
    return items


def _parse_value(value: str) -> Any:
    return OverridesParser.create().parse_override(f"key={value}").value()


def _is_parsable(value: str) -> bool:
    try:
        _parse_value(value)
    except HydraException:
        return False
    return True
