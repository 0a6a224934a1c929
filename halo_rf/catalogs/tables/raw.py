"""A table as it was read, and the lookup of its columns by name."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from halo_rf.catalogs.tables.cells import parse_measurements, wrap_arrow
from halo_rf.errors import InputError, Message, Setting
from halo_rf.types import Bools, Floats, Ints

type Role = Literal["members", "hosts", "halos"]

_VECTOR_ELEMENT = re.compile(r"(.+)\[(-?\d+)\]")
_MAX_LISTED_COLUMNS = 200
_LEADING_COLUMN_COUNT = 4  # the first columns usually identify a galaxy


def normalize_name(name: str) -> str:
    """Return a column's `name` without letter case or padding, in one Unicode form."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


class ColumnRequest:
    """The columns that the settings name, so that a reader can skip the others."""

    def __init__(
        self, role: Role, numeric_names: list[str], id_names: list[str], *, include_all: bool
    ) -> None:
        """Request `numeric_names`, and `id_names` (IDs and flags), from the table in `role`."""
        self.role, self.include_all = role, include_all
        self.id_names, self.column_names = (
            {normalize_name(name.removeprefix(f"{role}.")) for name in names}
            for names in (id_names, id_names + numeric_names)
        )
        matches = filter(None, map(_VECTOR_ELEMENT.fullmatch, self.column_names))
        self.vector_elements = [(match[1], match[2]) for match in matches]
        self.column_names |= {name for name, _ in self.vector_elements}

    def find_requested(self, header: Sequence[str]) -> list[int]:
        """Return the indices in `header` of the requested columns."""
        return [
            index for index, name in enumerate(header) if normalize_name(name) in self.column_names
        ]

    def select_columns(self, header: Sequence[str]) -> list[int]:
        """Return the indices in `header` to read: the requested columns and the leading ones."""
        leading_count = len(header) if self.include_all else _LEADING_COLUMN_COUNT
        return sorted({*range(len(header))[:leading_count], *self.find_requested(header)})

    def is_numeric(self, name: str) -> bool:
        """Return whether the column `name` is requested only as numbers."""
        return normalize_name(name) in self.column_names - self.id_names


@dataclass(frozen=True, kw_only=True, eq=False)
class RawTable:
    """A DataFrame of unconverted cells, with the metadata of its file."""

    frame: pd.DataFrame  # may omit columns that were not requested; names may repeat
    header: Sequence[str]  # every column name in the file
    label: str = ""  # names the table in messages
    role: Role = "members"
    units: Mapping[str, str] = field(default_factory=dict)  # as the file states them
    vector_widths: Mapping[str, int] = field(default_factory=dict)  # `frame` has only elements
    decimal_comma: bool = False
    commented_row_count: int = 0

    def has_column(self, name: str | None) -> bool:
        """Return whether `name` refers to a column, or to a vector, in this table."""
        if not name:
            return False
        return bool(name in self.header or self._find_indices(name) or self._find_vector(name))

    def get_column(self, name: str, *keys: str) -> pd.Series:
        """Return the column `name` in the form that `cells` describes.

        `keys` are the settings that supplied `name`, for error messages.
        """
        setting = Message.join(" or ", map(Setting, keys))
        indices = self._find_indices(name)
        if not indices and (vector := self._find_vector(name)):
            width = self.vector_widths[vector]
            raise InputError(
                t"Column {vector} of {self.label} has {width} values in each row. Set {setting} "
                t"to one of them: {vector}[0] to {vector}[{width - 1}]."
            )
        if not indices and name not in self.header:
            raise build_missing_column_error([self], name, *keys)
        if re.fullmatch(r"-?\d*\.\d+([eE].*)?", name):
            raise InputError(
                t"The first row of {self.label} contains numbers, so it is not a header. Set "
                t"{Setting('dataset.format', 'ascii.no_header')}, and refer to the columns as "
                t"col1, col2, and so on."
            )
        if len(indices) > 1:
            raise InputError(
                t"{self.label} has the columns {' and '.join(self.frame.columns[indices])}, so "
                t"{name} is ambiguous. Set {setting} in the exact letter case, or rename a column."
            )
        column = self._convert_to_arrow(self.frame.iloc[:, indices[0]]) if indices else None
        if column is None:
            raise InputError(
                t"Column {name} of {self.label} must have one number or UTF-8 string in each row. "
                t"Set {setting} to another column."
            )
        return column

    def iter_columns(self, row_indices: Ints | None = None) -> Iterator[pd.Series]:
        """Yield each column of numbers or strings, restricted to any ascending `row_indices`."""
        row_mask = None
        if row_indices is not None:  # a mask, because Arrow's `take` copies a chunked column
            row_mask = np.bincount(row_indices).astype(bool)
        for _, cells in self.frame.items():
            if row_mask is not None:
                cells = cells.head(len(row_mask))[row_mask]
            if (column := self._convert_to_arrow(cells)) is not None:
                yield column

    def parse_numeric_columns(self, sentinels: Sequence[float]) -> dict[str, Floats]:
        """Return the values of every numeric column, by name."""
        columns = {}
        for column in self.iter_columns():
            with suppress(InputError):  # a text column
                columns[str(column.name)] = parse_measurements(column, sentinels)
        return columns

    def _find_indices(self, name: str) -> list[int]:
        """Return the indices in `frame` that match `name` exactly, or else in any letter case."""
        name = name.removeprefix(f"{self.role}.")
        for normalize in (str.strip, normalize_name):
            is_match = [normalize(candidate) == normalize(name) for candidate in self.frame.columns]
            if any(is_match):
                return np.flatnonzero(is_match).tolist()
        return []

    def _find_vector(self, name: str) -> str | None:
        """Return the vector column that `name` refers to, with or without an element index."""
        name = normalize_name(name.removeprefix(f"{self.role}."))
        name = match[1] if (match := _VECTOR_ELEMENT.fullmatch(name)) else name
        return next((key for key in self.vector_widths if normalize_name(key) == name), None)

    def _convert_to_arrow(self, cells: pd.Series) -> pd.Series | None:
        """Return `cells` as Arrow numbers, booleans or strings; None for any other type."""
        try:
            cells = cells.astype("str") if cells.dtype == object else cells
            is_numpy = isinstance(cells.dtype, np.dtype)
            array = convert_array(cells.to_numpy()) if is_numpy else pa.array(cells)
            if pa.types.is_temporal(array.type):
                return None
            if not pa.types.is_primitive(array.type) or array.type in (pa.null(), pa.float16()):
                array = array.cast(pa.string())
        except pa.ArrowException, ValueError, TypeError:
            return None
        column = wrap_arrow(array).rename(str(cells.name))
        column.attrs = {
            "table_label": self.label,
            "unit": self.units.get(str(cells.name)) or None,
            "decimal_comma": self.decimal_comma,
        }
        return column


def convert_array(values: NDArray[Any], mask: Bools | None = None) -> pa.Array:
    """Return NumPy `values` as an Arrow array that is null where `mask` is true."""
    # Arrow requires the native byte order, and would retain the padding of fixed-width strings.
    dtype = object if values.dtype.kind in "SU" else values.dtype.newbyteorder("=")
    return pa.array(values.astype(dtype, copy=False), mask=mask, from_pandas=True)


def find_table(tables: Sequence[RawTable], name: str, key: str) -> RawTable:
    """Return the first of `tables` with the column `name`, which the setting `key` supplied."""
    for table in tables:
        if table.has_column(name):
            return table
    raise build_missing_column_error(tables, name, key)


def build_missing_column_error(tables: Sequence[RawTable], name: str, *keys: str) -> InputError:
    """Return the error for a column `name` that is in none of `tables`, listing their columns."""
    listings = []
    for table in tables:
        column_names = [column_name[:60] for column_name in table.header if column_name]
        omitted_count = len(column_names) - _MAX_LISTED_COLUMNS
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        listing = ", ".join(column_names[:_MAX_LISTED_COLUMNS])
        listings.append(f"{table.label} has: {listing}{suffix}.")
        if column_names[:1] == ["col1"]:
            listings.append("It has no header, so its columns are named by position.")
    setting = Message.join(" or ", map(Setting, keys))
    return InputError(t"There is no column {name}. {' '.join(listings)} Name one in {setting}.")
