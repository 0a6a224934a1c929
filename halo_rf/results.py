"""The `Result` protocol, and functions that write its tables and figures to a directory."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import pandas as pd

from halo_rf.delimited import write_csv
from halo_rf.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Tables = Mapping[str, pd.DataFrame]
type Figures = Mapping[str, Callable[[], Figure]]


class Result(Protocol):
    """The return value of a workflow. Keys are the names of the files that its command writes."""

    def get_tables(self) -> Tables:
        """Return each table, by its file name without the suffix."""

    def get_figures(self) -> Figures:
        """Return a function that draws each figure, by its file name without the suffix."""


def write_tables(tables: Tables, directory: Path) -> None:
    """Write each table as `NAME.csv`."""
    for name, table in tables.items():
        write_csv(table, directory / f"{name}.csv")


def write_figures(figures: Figures, directory: Path) -> None:
    """Draw each figure, and write it as `NAME.pdf` and `NAME.png`."""
    for name, draw in figures.items():
        from halo_rf.figures.style import render_figure  # Matplotlib is slow to import

        for suffix, content in render_figure(draw()).items():
            with write_atomically(directory / f"{name}.{suffix}") as temporary_path:
                temporary_path.write_bytes(content)


def write_result(result: Result, directory: Path) -> None:
    """Write all the tables and figures of `result`."""
    write_tables(result.get_tables(), directory)
    write_figures(result.get_figures(), directory)
