"""Plain-text tables, for a terminal or a log."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
from tabulate import tabulate

from halo_rf.catalogs.catalog import Cut


def format_table(frame: pd.DataFrame, decimals: int = 4) -> str:
    """Return `frame` with text columns left-aligned and numeric columns right-aligned."""
    float_formats = [_select_float_format(column, decimals) for _, column in frame.items()]
    cells = [
        list(map(_format_cell, row, float_formats, strict=True))
        for row in frame.itertuples(index=False)
    ]
    alignments = [
        "right" if pd.api.types.is_numeric_dtype(dtype) else "left" for dtype in frame.dtypes
    ]
    # The header is passed as a row, since tabulate pads a header by two spaces.
    header = [str(name) for name in frame.columns]
    return tabulate([header, *cells], tablefmt="plain", disable_numparse=True, colalign=alignments)


def format_cuts(cuts: Sequence[Cut], datasets: Sequence[str]) -> str:
    """Return a table of the counts that `cuts` removed, in the order of `datasets`."""
    frame = pd.DataFrame([cut.model_dump() for cut in cuts], columns=list(Cut.model_fields))
    dataset_order = {name: index for index, name in enumerate(datasets)}
    frame = frame.sort_values("dataset", key=lambda key: key.map(dataset_order), kind="stable")
    return format_table(frame.rename(columns={"reason": "removed because"}))


def _select_float_format(column: pd.Series[Any], decimals: int) -> str:
    """Return fixed-point format if the largest magnitude is in [1e-3, 1e6), else scientific."""
    magnitudes = (abs(cell) for cell in column if isinstance(cell, float) and math.isfinite(cell))
    max_magnitude = max(magnitudes, default=0)
    return ".2e" if 0 < max_magnitude < 1e-3 or max_magnitude >= 1e6 else f".{decimals}f"


def _format_cell(value: object, float_format: str) -> str:
    if value is None or value is pd.NA or value != value:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return format(value, float_format)
    return f"{value:,}" if isinstance(value, int) else str(value)
