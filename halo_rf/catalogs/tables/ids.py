"""Exact IDs: `40.0` equals `40`, `007` differs from `7`, and a long ID retains every digit.

Distinct IDs are an Arrow-backed Series of int64, uint64 or strings.
"""

from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halo_rf.catalogs.tables.cells import (
    cast_cells,
    describe_column,
    is_text,
    match_pattern,
    strip_text,
    wrap_arrow,
)
from halo_rf.errors import InputError
from halo_rf.types import Bools, Ints

_NULL_IDS = tuple(f"{sign}{value}" for sign in "-\N{MINUS SIGN}" for value in (1, 99, 999, 9999))
_SAMPLE_ROW_COUNT = 1000
_MAX_EXACT_DOUBLE = 2**53
_MIN_ROUNDED_BY_SPREADSHEETS = 10**11  # they save 123456789012 as 1.23457E+11
_FLOAT_PATTERN = r"^-?(0|[1-9]\d*)(\.\d*|(\.\d*)?[eE][+-]\d\d?)$"


def factorize_ids(column: pd.Series, null_ids: tuple[str, ...] = ()) -> tuple[Ints, pd.Series]:
    """Return each row's index into the distinct IDs, and those IDs in order of first appearance.

    The index is -1 for a blank cell, or one of `null_ids`, -1, -99, -999 and -9999.
    """
    cells, run_lengths = _encode_runs(column)
    if cells.dtype.kind == "f":
        cells = _convert_floats(cells)
    codes, raw_ids = _factorize_cells(_cast_to_integers(cells))
    ids = _normalize_text_ids(raw_ids, column) if is_text(raw_ids) else raw_ids
    is_null = ids.isin(_cast_null_ids(_NULL_IDS + null_ids, ids))
    ids = _cast_to_integers(ids.mask(is_null) if is_null.any() else ids)
    if not ids.equals(raw_ids):
        merged_codes, ids = _factorize_cells(ids)
        codes = take_rows(merged_codes, codes, -1)
    return (codes if run_lengths is None else codes.repeat(run_lengths)), ids


def parse_ids(column: pd.Series) -> NDArray[Any]:
    """Return the ID in each row of `column`. A missing ID is -1, or "" among strings."""
    codes, ids = factorize_ids(column)
    if np.all(codes >= 0):
        return ids.to_numpy()[codes]
    return take_rows(ids.to_numpy().astype(object), codes, "" if is_text(ids) else -1)


def take_rows(values: Any, row_indices: Ints, fill_value: Any = np.nan) -> NDArray[Any]:
    """Return `values[row_indices]`, with `fill_value` where an index is -1."""
    return np.append(values, np.array([fill_value], values.dtype)).take(row_indices)


def unify_id_types(ids: pd.Series, other_ids: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return two Series of IDs in one type that represents both exactly."""
    if ids.dtype == other_ids.dtype:
        return ids, other_ids
    return cast_cells(ids, pa.string()), cast_cells(other_ids, pa.string())


def match_ids(ids: pd.Series, target_ids: pd.Series) -> Ints:
    """Return the index of each of `ids` in the distinct `target_ids`; -1 if it is absent."""
    ids, target_ids = unify_id_types(ids, target_ids)
    return np.asarray(pd.Index(target_ids).get_indexer(pd.Index(ids)))


def _factorize_cells(cells: pd.Series) -> tuple[Ints, pd.Series]:
    """Return `factorize` of `cells`, without hashing if they are strictly increasing."""
    array = pa.array(cells)
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    if not array.null_count and pc.all(pc.less(array[:-1], array[1:])).as_py():
        return np.arange(len(array)), wrap_arrow(array)
    # pandas hashes NumPy integers faster than Arrow integers.
    is_numpy = pa.types.is_integer(array.type) and not array.null_count
    codes, distinct_cells = pd.factorize(np.asarray(array) if is_numpy else wrap_arrow(array).array)
    return codes, wrap_arrow(pa.array(distinct_cells))


def _encode_runs(column: pd.Series) -> tuple[pd.Series, Ints | None]:
    """Return one cell per run of equal cells, and the run lengths; None if runs are rare.

    Most files list the members of a group consecutively, so this avoids most of the hashing.
    """

    def find_run_starts(cells: pd.Series) -> Bools:
        is_new = (cells.array[1:] != cells.array[:-1]).to_numpy(bool, na_value=True)
        return np.append(True, is_new)

    if find_run_starts(column.head(_SAMPLE_ROW_COUNT)).mean() > 0.99:
        return column, None
    is_start = find_run_starts(column)
    return column[is_start], np.diff(np.flatnonzero(is_start), append=len(column))


def _cast_to_integers(cells: pd.Series) -> pd.Series:
    """Return `cells` as integers, unless that fails or would change an ID such as `007`."""
    for arrow_type in (pa.int64(), pa.uint64()):
        with suppress(pa.ArrowInvalid):
            cast_cells(cells.head(_SAMPLE_ROW_COUNT), arrow_type)  # a failing cast is slow
            is_padded = is_text(cells) and _has_leading_zeros(cells)
            return cells if is_padded else cast_cells(cells, arrow_type)
    return cells


def _has_leading_zeros(text: pd.Series) -> bool:
    starts_with_zero = text.str.startswith(("0", "-0")).to_numpy(bool, na_value=False)
    return bool((text[starts_with_zero] != "0").any())


def _cast_null_ids(null_ids: tuple[str, ...], ids: pd.Series) -> list[Any]:
    """Return those of `null_ids` that the type of `ids` can represent, as Arrow scalars."""
    scalars = []
    for text in null_ids:
        with suppress(pa.ArrowInvalid):
            scalars.append(pa.scalar(text).cast(pa.array(ids).type))
    return scalars


def _convert_floats(column: pd.Series) -> pd.Series:
    """Return floating-point IDs as integers, or as strings if any has a fractional part."""
    values = np.asarray(pa.array(column))
    is_blank = ~np.isfinite(values)
    is_inexact = ~is_blank & (np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1))
    if is_inexact.any():
        raise _build_rounding_error(column, str(values[is_inexact][0]))
    is_integral = np.all(is_blank | (values == np.round(values)))
    arrow_type = pa.int64() if is_integral else pa.string()
    return wrap_arrow(pa.array(values, mask=is_blank).cast(arrow_type))


def _normalize_text_ids(ids: pd.Series, column: pd.Series) -> pd.Series:
    """Return `ids` without padding, and with integers such as `40.0` and `4e+01` as `40`."""
    if not pc.all(pc.ascii_is_printable(pa.array(ids))).as_py():
        # Unify kinds of space, invisible characters and forms of accents.
        ids = ids.str.replace(r"[\pZ\s]+", " ", regex=True)
        ids = ids.str.replace(r"[\p{Cf}\p{Cc}\x{FE00}-\x{FE0F}]", "", regex=True)
        ids = ids.str.normalize("NFC")
    ids = strip_text(ids)
    numeric_text = ids.str.replace(",", ".") if column.attrs["decimal_comma"] else ids
    is_float = match_pattern(numeric_text, _FLOAT_PATTERN)
    numbers = [Decimal(text) for text in numeric_text[is_float].tolist()]
    if not numbers or any(number != int(number) for number in numbers):
        return ids  # among IDs such as 1.1 and 1.10, the decimals are significant
    for number in numbers:
        if abs(number) >= _MIN_ROUNDED_BY_SPREADSHEETS and _is_rounded(number):
            raise _build_rounding_error(column, str(number))
    ids[is_float] = [str(int(number)) for number in numbers]
    return ids


def _is_rounded(number: Decimal) -> bool:
    """Return whether `number` omits its last digits, or is a double too large to be exact."""
    omits_digits = int(number.as_tuple().exponent) > 0
    return omits_digits or (abs(number) >= _MAX_EXACT_DOUBLE and float(number) == number)


def _build_rounding_error(column: pd.Series, example: str) -> InputError:
    return InputError(
        f"{describe_column(column)} contains IDs such as {example}, which were stored as "
        "floating-point numbers and have lost their last digits, so distinct IDs may have merged. "
        "Export the file again, with the IDs as integers or text."
    )
