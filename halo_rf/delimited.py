"""Atomic CSV output, escaped against formula injection in spreadsheets."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from halo_rf.files import write_atomically

_FORMULA_PATTERN = r"^[=+\-@\t\r]"
_NUMBER_PATTERN = r"^[+-]?\d+(\.\d*)?([eE][+-]?\d+)?$"
_STRUCTURAL_PATTERN = r'[",\r\n]'


def write_csv(frame: pd.DataFrame, path: Path) -> Path:
    """Write `frame` at full precision, and return `path`.

    Text that a spreadsheet would evaluate as a formula is prefixed with `'`.
    """
    header = _escape_formulas(pa.array([str(name) for name in frame.columns], pa.string()))
    columns, text_arrays = [], []
    for _, series in frame.items():
        column = pa.array(series)
        if pa.types.is_dictionary(column.type):  # escape the categories, not every row
            text_arrays.append(_escape_formulas(column.dictionary.cast(pa.string())))
            column = pa.DictionaryArray.from_arrays(column.indices, text_arrays[-1])
        elif column.type in (pa.string(), pa.large_string()):
            column = _escape_formulas(column.cast(pa.string()))
            text_arrays.append(column)
        columns.append(column)
    options = csv.WriteOptions(
        quoting_header=_select_quoting_style([header]),
        quoting_style=_select_quoting_style(text_arrays),
    )
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        csv.write_csv(pa.table(columns, names=header.to_pylist()), file, options)
    return path


def _select_quoting_style(text_arrays: list[pa.Array]) -> str:
    """Return "none" if no value requires quotes, since Arrow's "needed" quotes every string."""
    masks = (pc.match_substring_regex(text, _STRUCTURAL_PATTERN) for text in text_arrays)
    return "needed" if any(pc.any(mask).as_py() for mask in masks) else "none"


def _escape_formulas(text: pa.Array) -> pa.Array:
    formula_mask = pc.match_substring_regex(text, _FORMULA_PATTERN)
    if not pc.any(formula_mask).as_py():
        return text
    formula_mask = pc.and_not(formula_mask, pc.match_substring_regex(text, _NUMBER_PATTERN))
    return pc.if_else(formula_mask, pc.binary_join_element_wise("'", text, ""), text)
