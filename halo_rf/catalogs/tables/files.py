"""Reading a DataFrame, an astropy Table or a file into a RawTable.

astropy reads every format except those that it would reject or alter: delimited text (see `text`),
NumPy files, HDF5 groups of columns, and Parquet files that astropy did not write.
"""

import os
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from halo_rf.catalogs.tables.cells import wrap_arrow
from halo_rf.catalogs.tables.raw import ColumnRequest, RawTable, convert_array, normalize_name
from halo_rf.catalogs.tables.settings import TableFile
from halo_rf.catalogs.tables.text import read_delimited
from halo_rf.errors import InputError, Setting

_BLOCK_BYTES = 2**20
_MAX_BYTES = 4 * 10**9
_MAX_COMPRESSION_RATIO = 200  # a real table's is about 10
_RATIO_EXEMPT_BYTES = 2**28  # up to this decompressed size, any ratio is allowed
_SIMPLE_CSV_HEADER = re.compile(rb"\w*(,\w+)+\r?\n")
_NUMPY_OR_WORKBOOK_SIGNATURES = (b"\x93NUMPY", b"PK\x03\x04", b"\xd0\xcf")
# Without these signatures, such files would be parsed as delimited text with a title.
_TEXT_SIGNATURES = {
    "ascii.mrt": rb"(?ims).*^Byte-by-byte Description",
    "ecsv": rb"# %ECSV",
    "ascii.ipac": rb"(?:\\.*\n|[ \r]*\n)*+(?:\|.*\n){1,4}+[^|\r\n]",
}
_PATH = Setting("dataset.path")


def read_raw_table(settings: TableFile, request: ColumnRequest) -> RawTable:
    """Read at least the columns in `request` from `settings.path`.

    The readers raise errors without a subject, and this function prefixes the table's label.
    """
    source = settings.path
    is_file = isinstance(source, Path)
    label = str(source) if is_file else f"the table of {request.role}"
    try:
        table = _read_file(settings, request) if is_file else _convert_table(source, request)
    except InputError as error:
        raise InputError(t"{label} {error}") from None
    except Exception as error:  # each library raises its own types for a corrupt file
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise InputError(
            t"{label} cannot be read as a table ({reason}). If astropy's Table.read needs a format "
            t"or options for it, set {Setting('dataset.format')} and "
            t"{Setting('dataset.read_options')}."
        ) from None
    if len(table.frame.columns) and not len(table.frame):
        raise InputError(t"{label} has a header but no rows. Set {_PATH} to a table with rows.")
    return replace(table, label=label, role=request.role)


def _convert_table(source: Any, request: ColumnRequest) -> RawTable:
    """Return a DataFrame or an astropy Table as a RawTable. A named index becomes a column."""
    if isinstance(source, pd.DataFrame):
        levels = [name for name in source.index.names if name and name not in source.columns]
        frame = source.reset_index(levels) if levels else source
        header = [str(name) for name in frame.columns]
        frame = frame.set_axis(header, axis="columns").reset_index(drop=True)
        return RawTable(frame=frame, header=header)
    units = {name: str(column.info.unit or "") for name, column in source.columns.items()}
    return _convert_arrays(source.columns, source.colnames, units, request)


def _convert_arrays(
    arrays: Mapping[str, Any], header: list[str], units: Mapping[str, str], request: ColumnRequest
) -> RawTable:
    """Return `arrays` as a RawTable. Each requested element of a vector becomes a column."""
    columns, column_units, vector_widths = {}, dict(units), {}
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):  # an astropy object, such as Time or SkyCoord
            continue
        if array.size == len(array):
            columns[name] = array
        if array.ndim == 2:
            width = vector_widths[name] = array.shape[1]
            for vector_name, index in request.vector_elements:
                if vector_name == normalize_name(name) and -width <= int(index) < width:
                    columns[f"{name}[{index}]"] = array[:, int(index)]
                    column_units[f"{name}[{index}]"] = units.get(name, "")
    arrays_by_name = {}
    for name, array in columns.items():
        with suppress(ValueError, TypeError, NotImplementedError):  # no Arrow type
            values = np.asarray(getattr(array, "unmasked", array)).reshape(len(array))
            mask = np.broadcast_to(getattr(array, "mask", False), array.shape).ravel()
            # An unmasked column stays a view, so an unused column of a FITS file is never read.
            is_view = values.dtype.kind != "U" and not mask.any()
            arrays_by_name[name] = values if is_view else wrap_arrow(convert_array(values, mask))
    frame = pd.DataFrame(arrays_by_name, copy=False)
    return RawTable(frame=frame, header=header, units=column_units, vector_widths=vector_widths)


def _read_file(settings: TableFile, request: ColumnRequest) -> RawTable:
    path = settings.path.absolute()
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise InputError(t"{problem}. Set {_PATH} to the table's file.")
    # A simple CSV file is read without the cost of importing astropy.
    if not (settings.format or settings.read_options) and _SIMPLE_CSV_HEADER.match(
        _read_head(path)
    ):
        return _read_text(path, settings, request, None)
    from astropy.io import registry
    from astropy.table import Table

    # astropy warns of each deviation from a standard, none of which changes a value.
    with warnings.catch_warnings(action="ignore"), _decompress_file(path) as path:
        with path.open("rb") as file:
            formats = set(registry.identify_format("read", Table, str(path), file, [], {}))
        # Content identifies binary formats, and only a suffix the others; .csv is not specific.
        formats = formats & _BINARY_READERS.keys() or formats - {"ascii.csv", "ascii.ecsv"}
        format_name = settings.format or min(formats, default=None)
        if not format_name and _read_head(path).startswith(_NUMPY_OR_WORKBOOK_SIGNATURES):
            return _read_numpy(path, request)
        if format_name in _BINARY_READERS:
            return _BINARY_READERS[format_name](path, settings, request)
        return _read_text(path, settings, request, format_name)


def _read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_BLOCK_BYTES)


def _validate_size(byte_count: int, max_bytes: int = _MAX_BYTES) -> None:
    if byte_count > min(max_bytes, _MAX_BYTES):
        raise InputError(
            f"exceeds the size limit for text and compressed files: {_MAX_BYTES / 1e9:g} GB, and a "
            f"compression ratio of {_MAX_COMPRESSION_RATIO}. Save the required rows and columns as "
            "FITS or Parquet."
        )


@contextmanager
def _decompress_file(path: Path) -> Iterator[Path]:
    """Yield `path` or, if the file is compressed, the path of a temporary decompressed copy."""
    from astropy.utils.data import get_readable_fileobj

    with path.open("rb") as raw_file, get_readable_fileobj(raw_file, encoding="binary") as stream:
        if stream is raw_file:
            yield path
            return
        with TemporaryDirectory() as directory:
            temporary_path = Path(directory, re.sub(r"(?<=.)\.(gz|bz2|xz)$", "", path.name))
            with temporary_path.open("wb") as output:
                while output.write(stream.read(_BLOCK_BYTES)):
                    max_bytes = max(_RATIO_EXEMPT_BYTES, _MAX_COMPRESSION_RATIO * raw_file.tell())
                    _validate_size(output.tell(), max_bytes)
            yield temporary_path


def _read_with_astropy(
    source: Any, settings: TableFile, request: ColumnRequest, **options: Any
) -> RawTable:
    from astropy.table import Table

    return _convert_table(Table.read(source, **options | settings.read_options), request)


def _read_text(
    path: Path, settings: TableFile, request: ColumnRequest, format_name: str | None
) -> RawTable:
    _validate_size(path.stat().st_size)
    head = _read_head(path)
    matches = (name for name, signature in _TEXT_SIGNATURES.items() if re.match(signature, head))
    format_name = format_name or next(matches, None)
    options: dict[str, Any] = {"engine": "pyarrow"} if format_name == "ecsv" else {}
    readme = settings.path.absolute().with_name("ReadMe")  # describes a catalogue from the CDS
    readme_entry = b"file: " + os.fsencode(path.name)
    if not format_name and readme.is_file() and readme_entry in readme.read_bytes():
        format_name, options = "ascii.cds", {"readme": str(readme)}
    is_delimited = not (format_name or settings.read_options)
    if is_delimited and (table := read_delimited(path, settings, request)):
        return table
    format_name = format_name or "ascii"
    if re.match(r"ascii(?!\.fast|\.ecsv)", format_name):
        from astropy.io.ascii import AllType

        # Every cell is read as text, because the ID 007 would become 7 as an integer.
        options |= {"converters": {"*": [(np.array, AllType)]}, "encoding": settings.encoding}
    return _read_with_astropy(path, settings, request, format=format_name, **options)


def _read_fits(path: Path, settings: TableFile, request: ColumnRequest) -> RawTable:
    from astropy.io import fits

    with fits.open(path) as hdus:
        part_names = {
            index: hdu.name or str(index)
            for index, hdu in enumerate(hdus)
            if isinstance(hdu, fits.BinTableHDU | fits.TableHDU)
        }
    hdu_index = settings.select_part(part_names, "hdu")
    return _read_with_astropy(path, settings, request, format="fits", hdu=hdu_index, memmap=True)


def _read_votable(path: Path, settings: TableFile, request: ColumnRequest) -> RawTable:
    from astropy.io import votable

    _validate_size(path.stat().st_size)
    parts = list(votable.parse(str(path)).iter_tables())
    part_names = {index: part.name or part.ID or str(index) for index, part in enumerate(parts)}
    part = parts[settings.select_part(part_names, "table_id")]
    return _read_with_astropy(part, settings, request, format="votable", use_names_over_ids=True)


def _read_parquet(path: Path, settings: TableFile, request: ColumnRequest) -> RawTable:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        if settings.read_options or b"table_meta_yaml" in (file.schema_arrow.metadata or {}):
            return _read_with_astropy(path, settings, request, format="parquet")
        # astropy fails on categorical columns and null strings, and rounds nullable integer IDs.
        header = file.schema_arrow.names
        columns = file.read([header[index] for index in request.select_columns(header)])
    frame = columns.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
    return RawTable(frame=frame, header=header)


def _read_hdf5(path: Path, settings: TableFile, request: ColumnRequest) -> RawTable:
    """Read a dataset of records, or a group whose datasets are the columns."""
    import h5py

    part_names: dict[str, str] = {}

    def collect_part(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and node.ndim and "__table_column_meta__" not in name:
            part_name = node.name if node.dtype.names else node.parent.name
            part_names[part_name] = part_name

    with h5py.File(path, "r") as file:
        file.visititems(collect_part)
        part = file[settings.select_part(part_names, "path")]
        if isinstance(part, h5py.Dataset):
            return _read_with_astropy(file, settings, request, format="hdf5", path=part.name)
        return _read_separate_arrays(part, request)


def _read_numpy(path: Path, request: ColumnRequest) -> RawTable:
    """Read a structured array, or an archive with one array per column."""
    with suppress(ValueError, zipfile.BadZipFile):
        content = np.load(path)
        column_names = getattr(content, "files", None) or content.dtype.names or ()
        table = _read_separate_arrays({name: content[name] for name in column_names}, request)
        if table.header:
            return table
    raise InputError(
        t"is a workbook, a zip archive, or a NumPy array whose columns have no names. Save the "
        t"table as CSV, and set {_PATH} to that file."
    )


def _read_separate_arrays(arrays: Mapping[str, Any], request: ColumnRequest) -> RawTable:
    """Read columns stored as separate `arrays`. Unrequested ones of another length are skipped."""
    header = [name for name in arrays if getattr(arrays[name], "ndim", 0)]
    requested_names = [header[index] for index in request.find_requested(header)] or header[:1]
    lengths = {len(arrays[name]) for name in requested_names}
    if len(lengths) > 1:
        raise InputError(
            t"has columns of unequal length: {', '.join(requested_names)}. Store the columns that "
            t"describe groups in another table, and name it in {Setting('dataset.hosts')}."
        )
    selected_names = [header[index] for index in request.select_columns(header)]
    columns = {name: arrays[name][...] for name in selected_names if len(arrays[name]) in lengths}
    return _convert_arrays(columns, header, {}, request)


_BINARY_READERS = {
    "fits": _read_fits,
    "votable": _read_votable,
    "parquet": _read_parquet,
    "hdf5": _read_hdf5,
}
