"""The reader for delimited text, including the titles and comments that spreadsheets save.

Arrow parses the rows, as it does for astropy's format `pyarrow.csv`. It is called directly because
astropy's copy of text IDs into NumPy would double the time.
"""

import csv
import io
import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from halo_rf.catalogs.tables.cells import NULL_STRINGS, is_text, match_pattern
from halo_rf.catalogs.tables.raw import ColumnRequest, RawTable
from halo_rf.catalogs.tables.settings import TableFile
from halo_rf.errors import InputError, Setting

_HEAD_BYTES = 2**20  # enough for any comments
_BLOCK_LENGTH = 2**16
_HEAD_ROW_COUNT = 101  # allows 100 lines of title
_WHITESPACE = " "  # as a delimiter, any run of whitespace
_DELIMITERS = ("\t", ";", ",", "|", _WHITESPACE)
_TOKEN = re.compile(r'(?:"[^"]*")+|\S+')
_NUMBER = re.compile(r"[-+]?[.,]?\d[.,\d]*([eE][-+]?\d+)?")
_SEPARATOR_LINE = re.compile(r"[\s,;|+:]*---[-\s,;|+:]*")
_DECIMAL_NUMBER = re.compile(r"[-+]?\d*([.,])\d+([eE][-+]?\d+)?")
_THOUSANDS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def read_delimited(path: Path, settings: TableFile, request: ColumnRequest) -> RawTable | None:
    """Read the table in the text file `path`; return None if no header identifies the delimiter."""
    content = _read_as_utf8(path, settings.encoding)
    encoding_error = InputError(
        t"is not {settings.encoding} text. Save it as UTF-8, or name its encoding, as in "
        t"{Setting('dataset.encoding', 'utf-16')}."
    )
    if b"#Table\t" in content[:_HEAD_BYTES]:
        content = _select_vizier_table(content, settings)
    head = content[:_HEAD_BYTES].decode("utf-8-sig", errors="replace")
    if not head.strip():
        raise InputError("is empty.")
    if "\0" in head:
        raise encoding_error
    lines = head.removesuffix("\n").split("\n")
    row_indices = (index for index, line in enumerate(lines) if _is_row(line))
    head_rows = {index: lines[index] for index in islice(row_indices, _HEAD_ROW_COUNT)}
    if (layout := _find_header(lines, head_rows, request)) is None:
        return None
    header_index, delimiter, header = layout
    units, skip_count = _parse_unit_line(lines, header_index, delimiter)
    if skip_count >= len(lines):
        return RawTable(frame=pd.DataFrame(columns=header), header=header)

    sample = [_split_cells(row, delimiter) for i, row in head_rows.items() if i >= skip_count]
    if sample and not any(sample[0][len(header) :]) and not any(header[len(sample[0]) :]):
        # Either the header or the rows may end with a delimiter.
        header = (header + [""] * len(sample[0]))[: len(sample[0])]
    decimal_comma = settings.decimal_comma
    if decimal_comma is None:
        decimal_comma = _has_decimal_commas(sample, delimiter)
    if delimiter == _WHITESPACE:  # Arrow requires exactly one character between cells
        rows = (_split_tokens(line.decode()) for line in io.BytesIO(content))
        content = b"".join(f"{' '.join(tokens)}\n".encode() for tokens in rows)

    text_types = dict.fromkeys(request.select_columns(header), pa.string())
    numeric_indices = [i for i in text_types if request.is_numeric(header[i]) and not decimal_comma]
    try:
        column_types = text_types | dict.fromkeys(numeric_indices, pa.float64())
        frame = _parse_rows(content, skip_count, delimiter, len(header), column_types)
    except pa.ArrowInvalid:  # a numeric column needs the normalization in `cells`
        frame = _parse_rows(content, skip_count, delimiter, len(header), text_types)
    if not content.isascii():  # an undecodable byte is an error only in a requested column
        for _, cells in frame[request.find_requested(header)].items():
            if is_text(cells) and match_pattern(cells, "\N{REPLACEMENT CHARACTER}").any():
                raise encoding_error
    data_rows = _drop_commented_rows(frame)
    return RawTable(
        frame=data_rows.rename(columns=header.__getitem__),
        header=header,
        units=dict(zip(header, units, strict=False)),
        decimal_comma=decimal_comma,
        commented_row_count=len(frame) - len(data_rows),
    )


def _read_as_utf8(path: Path, encoding: str) -> bytes:
    """Return the text in `path` as UTF-8. Reading in blocks avoids two copies of a large file."""
    buffer = io.BytesIO()
    with path.open(encoding=encoding, errors="replace") as file:
        while block := file.read(_BLOCK_LENGTH):
            buffer.write(block.encode())
    return buffer.getvalue()


def _select_vizier_table(content: bytes, settings: TableFile) -> bytes:
    """Return the table that `settings.part` selects in a VizieR export, without its comments."""
    _, *sections = re.split(rb"#Table\t(.*):", content)
    part_names = dict(enumerate(name.decode() for name in sections[::2]))
    return re.sub(rb"(?m)^#.*", b"", sections[1::2][settings.select_part(part_names)])


def _find_header(
    lines: list[str], head_rows: Mapping[int, str], request: ColumnRequest
) -> tuple[int, str, list[str]] | None:
    """Return the line index, delimiter and names that match the most columns in `request`.

    Titles and comments can also mention columns, so a tie is resolved in favour of the line that
    has as many cells as the next of `head_rows`.
    """
    candidates = []
    for index, line in enumerate(lines[: max(head_rows, default=len(lines)) + 1]):
        next_row = next((row for row_index, row in head_rows.items() if row_index > index), None)
        for delimiter in _DELIMITERS:
            cells = _split_cells(line.lstrip(" ").lstrip("#"), delimiter)
            header = [cell.strip('"') for cell in cells]
            row_width = len(_split_cells(next_row, delimiter) if next_row else header)
            match_count = len(request.find_requested(header))
            score = (match_count, len(header) == row_width > 1, index in head_rows)
            candidates.append((score, (index, delimiter, header)))
    (match_count, has_row_width, _), layout = max(candidates, key=lambda candidate: candidate[0])
    # Numbers indicate a data row, or a line that describes one column. astropy reads such files.
    is_number = [bool(_NUMBER.fullmatch(name)) for name in layout[2]]
    if all(is_number) or (any(is_number) and match_count < 2):
        return None
    return layout if match_count or has_row_width else None


def _parse_unit_line(lines: list[str], header_index: int, delimiter: str) -> tuple[list[str], int]:
    """Return the units below the header, if any, and the number of `lines` before the data.

    VizieR writes a line of units and a line of dashes below the header.
    """
    first_line, second_line = [*lines[header_index + 1 : header_index + 3], "", ""][:2]
    units = _split_cells(first_line, delimiter)
    if units and _SEPARATOR_LINE.fullmatch(second_line) and not any(map(_NUMBER.fullmatch, units)):
        return units, header_index + 3
    return [], header_index + (2 if _SEPARATOR_LINE.fullmatch(first_line) else 1)


def _is_row(line: str) -> bool:
    """Return whether `line` contains cells: it is not empty, a comment or a line of dashes."""
    is_empty = not line.lstrip(' \t\n,;|"\x1a')
    return not (is_empty or line.lstrip().startswith("#") or _SEPARATOR_LINE.fullmatch(line))


def _split_tokens(line: str) -> list[str]:
    """Split `line` at whitespace outside double quotes, retaining the quotes."""
    return _TOKEN.findall(line) if '"' in line else line.split()


def _split_cells(line: str, delimiter: str) -> list[str]:
    if delimiter == _WHITESPACE:
        return [token.strip('"') for token in _split_tokens(line)]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]


def _has_decimal_commas(sample: list[list[str]], delimiter: str) -> bool:
    """Return whether most decimal numbers in the rows of `sample` have a decimal comma.

    `1,234` may have a thousands separator, so it is sufficient evidence only between semicolons.
    """
    matches = [match for row in sample for match in map(_DECIMAL_NUMBER.fullmatch, row) if match]
    comma_numbers = [match[0] for match in matches if match[1] == ","]
    is_ambiguous = delimiter != ";" and all(map(_THOUSANDS_NUMBER.fullmatch, comma_numbers))
    return not is_ambiguous and 2 * len(comma_numbers) > len(matches)


def _parse_rows(
    content: bytes,
    skip_count: int,
    delimiter: str,
    width: int,
    column_types: Mapping[int, pa.DataType],
) -> pd.DataFrame:
    """Return the columns in `column_types`, labelled by index.

    Raises InputError for a row that does not have `width` cells, and for an unclosed quote.
    """
    ragged_rows: list[arrow_csv.InvalidRow] = []
    has_quotes = b'"' in content  # only a quoted cell can contain a newline, which slows parsing

    def skip_invalid_row(row: arrow_csv.InvalidRow) -> str:
        if not ragged_rows and _is_row(row.text):
            ragged_rows.append(row)
        return "skip"

    def read_columns(types: Mapping[int, pa.DataType]) -> pd.DataFrame:
        types_by_name = {str(index): arrow_type for index, arrow_type in types.items()}
        table = arrow_csv.read_csv(
            pa.BufferReader(content),
            arrow_csv.ReadOptions(column_names=list(map(str, range(width))), skip_rows=skip_count),
            arrow_csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=has_quotes,
                invalid_row_handler=skip_invalid_row,
            ),
            arrow_csv.ConvertOptions(
                include_columns=list(types_by_name),
                column_types=types_by_name,
                null_values=NULL_STRINGS,
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
        frame: pd.DataFrame = table.to_pandas(types_mapper=pd.ArrowDtype)
        return frame.rename(columns=int)

    frame = read_columns(column_types)
    if ragged_rows:
        raise InputError(
            t"has {width} columns, but this row has {ragged_rows[0].actual_columns}: "
            t"{ragged_rows[0].text[:120]!r}. Complete the row (nan marks a missing value), quote "
            t"any cell that contains the delimiter, or set {Setting('dataset.format')} to another "
            t"text format."
        )
    # An unclosed quote merges the rows up to the next quote, and the result can be valid CSV.
    if has_quotes and len(frame) + skip_count < content.count(b"\n") + (content[-1:] != b"\n"):
        for _, cells in read_columns(dict.fromkeys(range(width), pa.string())).items():
            for cell in cells[match_pattern(cells, "\n")]:
                if cell.count(delimiter) >= width - 1:
                    raise InputError(
                        f"has a quote before {cell.splitlines()[0][:60]!r} that is not closed on "
                        "its line, and would merge the following rows. Close or remove it."
                    )
    return frame


def _drop_commented_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows that start with #, unless all do: then it is part of the first column."""
    if not is_text(frame[0]):
        return frame
    is_comment = frame[0].str.startswith("#").to_numpy(bool, na_value=False)
    return frame if is_comment.all() else frame[~is_comment].reset_index(drop=True)
