"""Normalization of cells: missing values, numbers, flags and sexagesimal angles.

A column is an Arrow-backed Series from `RawTable.get_column`. Its `attrs` hold `table_label`,
`unit` (as the file states it, or None) and `decimal_comma`.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from halo_rf.errors import InputError, Setting
from halo_rf.types import Bools, Floats

# How astropy, pandas, R, databases and spreadsheets write a missing value.
NULL_STRINGS = (
    *("", "-", "--", "---", "...", "?", "\N{EN DASH}", "\N{EM DASH}", "\\N"),
    *("nan", "NaN", "NA", "<NA>", "N/A", "null", "NULL", "None"),
    *("#N/A", "#NUM!", "#VALUE!", "#DIV/0!", "#REF!"),
)
_TRUE_STRINGS, _FALSE_STRINGS = ("true", "t", "yes", "y"), ("false", "f", "no", "n")
_NUMBER_PATTERN = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
_FRACTION_PATTERN = r"^\s*-?(\d*[.,]0*[1-9]\d*|[\d.,]+[eE][+-]?\d+)\s*$"
_SEXAGESIMAL_PATTERN = r"\d[:hd° ]+\d"
_NUMBER_CHARACTERS = set("0123456789+-.,eE' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}")


def describe_column(column: pd.Series) -> str:
    """Return the name of `column` and of its table, as the subject of an error message."""
    return f"Column {column.name} of {column.attrs['table_label']}"


def wrap_arrow(array: Any) -> pd.Series:
    """Return an Arrow `array` as a Series, without copying."""
    return pd.Series(pd.arrays.ArrowExtensionArray(array), copy=False)


def cast_cells(cells: pd.Series, arrow_type: pa.DataType) -> pd.Series:
    """Cast `cells` exactly, or raise ArrowInvalid. `Series.astype` would fall back to rounding."""
    return wrap_arrow(pa.array(cells).cast(arrow_type))


def is_text(cells: pd.Series) -> bool:
    """Return whether `cells` are strings."""
    return cells.dtype.type is str


def match_pattern(text: pd.Series, pattern: str) -> Bools:
    """Return a mask of the cells of `text` that contain a match of the RE2 `pattern`."""
    return np.asarray(pc.match_substring_regex(pa.array(text), pattern).fill_null(False), bool)


def strip_text(cells: pd.Series) -> pd.Series:
    """Return `cells` as text without padding, and null for any of `NULL_STRINGS`."""
    text = cast_cells(cells, pa.string()).str.strip()
    null_strings = pa.array([string.lower() for string in NULL_STRINGS])
    is_null = np.asarray(pc.is_in(pc.ascii_lower(pa.array(text)), null_strings))
    return text.mask(is_null) if is_null.any() else text


def normalize_numeric_text(cells: pd.Series) -> pd.Series:
    """Return `cells` as lowercase text, with booleans as 1 and 0 and an ASCII minus sign."""
    text = strip_text(cells).str.lower().str.replace("\N{MINUS SIGN}", "-")
    return text.mask(text.isin(_TRUE_STRINGS), "1").mask(text.isin(_FALSE_STRINGS), "0")


def has_fractions(column: pd.Series) -> bool:
    """Return whether the first rows of `column` include a number that is not an integer."""
    return bool(match_pattern(cast_cells(column.head(100), pa.string()), _FRACTION_PATTERN).any())


def parse_numbers(column: pd.Series) -> Floats:
    """Return `column` as a writable float array, NaN where blank. Other text raises InputError."""
    cells = column
    if is_text(cells) and column.attrs["decimal_comma"]:
        _validate_numeric_cells(column, match_pattern(cells, r"\."))
        cells = cells.str.replace(",", ".")
    try:
        values = pa.array(cells).cast(pa.float64(), safe=False)
    except pa.ArrowInvalid:
        text = normalize_numeric_text(cells).str.replace("d", "e")  # Fortran writes 1.0D+10
        _validate_numeric_cells(column, ~match_pattern(text, _NUMBER_PATTERN))
        values = pa.array(text).cast(pa.float64())
    return np.require(np.asarray(values, dtype=np.float64), requirements="W")


def _validate_numeric_cells(column: pd.Series, is_invalid: Bools) -> None:
    """Raise InputError for the first cell of `column` in `is_invalid` that is not blank."""
    row_indices = np.flatnonzero(is_invalid)
    row_indices = row_indices[strip_text(column.iloc[row_indices]).notna().to_numpy()]
    if not len(row_indices):
        return
    cell = column.iloc[row_indices[0]]
    hint = t"Correct or clear that cell, or name another column."
    if set(cell) <= _NUMBER_CHARACTERS:
        hint = (
            t"Save the numbers with one kind of decimal mark and no thousands separator. Set "
            t"{Setting('dataset.decimal_comma', True)} if the mark is a comma, or "
            t"{Setting('dataset.decimal_comma', False)} if it is a point."
        )
    raise InputError(
        t"{describe_column(column)} contains {cell[:60]!r} in data row {row_indices[0] + 1}, "
        t"which cannot be read as a number. {hint}"
    )


def parse_measurements(column: pd.Series, sentinels: Sequence[float]) -> Floats:
    """Return the numbers in a `column` that has no fixed range, such as an angle or a velocity.

    In such a column -99 or 99.9 can be a valid value, so `sentinels` become NaN only if they are
    far outside the range of the other values.
    """
    values = mask_sentinels(parse_numbers(column), ())
    low, high = compute_range(mask_sentinels(values, sentinels))
    outliers = [value for value in sentinels if not 2 * min(low, 0) <= value <= 2 * max(high, 0)]
    if max(outliers, default=0) > 0 and np.array_equal(values, values.round(), equal_nan=True):
        outliers = [value for value in outliers if value < 0]  # 99 is a valid count
    return mask_sentinels(values, outliers)


def compute_range(values: Floats) -> tuple[float, float]:
    """Return the minimum and maximum of `values`, ignoring NaN; NaN if all are NaN."""
    return float(np.fmin.reduce(values)), float(np.fmax.reduce(values))


def mask_sentinels(values: Floats, sentinels: Sequence[float]) -> Floats:
    """Return `values` with NaN for `sentinels` and infinities."""
    low, high = compute_range(values)
    in_range = [value for value in (*sentinels, -np.inf, np.inf) if low - 1 <= value <= high + 1]
    if not in_range:
        return values
    with np.errstate(over="ignore"):  # 99.99 in a FITS file matches only in single precision
        is_sentinel = np.isin(values.astype(np.float32), np.array(in_range, np.float32))
    return np.where(is_sentinel, np.nan, values)


def is_sexagesimal(column: pd.Series) -> bool:
    """Return whether the first rows of `column` include a sexagesimal angle."""
    return is_text(column) and bool(match_pattern(column.head(1000), _SEXAGESIMAL_PATTERN).any())


def parse_sexagesimal(column: pd.Series, *, in_hours: bool) -> Floats:
    """Return the sexagesimal angles in `column` in degrees, NaN where blank."""
    from astropy.coordinates import Angle

    degrees = np.full(len(column), np.nan)
    text = strip_text(column).str.replace("\N{MINUS SIGN}", "-").dropna()
    for row_index, cell in zip(text.index, text.tolist(), strict=True):
        try:
            if not re.search(_SEXAGESIMAL_PATTERN, cell):
                raise ValueError(cell)  # a decimal number could be in degrees or in hours
            degrees[row_index] = Angle(cell, unit="hourangle" if in_hours else "deg").degree
        except ValueError:
            hint = t", or set {Setting('dataset.units.ra', 'deg')} if the angles are in degrees"
            raise InputError(
                t"{describe_column(column)} contains {cell[:60]!r} in data row {row_index + 1}, "
                t"which cannot be read as {'hours' if in_hours else 'degrees'}, minutes and "
                t"seconds. Correct that cell{hint if in_hours else ''}."
            ) from None
    return degrees
