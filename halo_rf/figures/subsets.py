"""Figures of a subset search: Figures 5 and 7, Shapley values, and ties with the best subset."""

from collections.abc import Mapping
from math import ceil
from textwrap import wrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from halo_rf.figures.fits import plot_feature_bars
from halo_rf.figures.naming import ORDINAL_LABELS, abbreviate_features, format_bracketed
from halo_rf.figures.style import (
    BLUE,
    COLORS,
    COLUMN_WIDTH,
    GREEN,
    GREY,
    MARKERS,
    PAGE_WIDTH,
    R2,
    RED,
    apply_style,
    create_figure,
    escape_mathtext,
    format_target_label,
)
from halo_rf.search.result import SearchResult

# Lengths in inches.
_WIDTH_PER_SUBSET_SIZE = 0.47
_CHARACTER_WIDTH = 0.05
_LINE_HEIGHT = 0.13
_MARGIN_HEIGHT = 1.1

_MAX_CONTENDERS = 8
_MAX_PANELS_PER_ROW = 3
_LEGEND_OPTIONS: dict[str, Any] = {"loc": "outside lower center", "title_fontsize": 8}
_OUTCOME_STYLES = {  # legend label, color, marker
    "best": ("[1 2 $K$] is significantly best", GREEN, "D"),
    "tied": ("[1 2 $K$] is tied for best", BLUE, "o"),
    "beaten": ("[1 2 $K$] is significantly worse", RED, "s"),
}


def plot_top_subsets(result: SearchResult, label: str) -> Figure:
    """Plot Figure 5: the four best subsets per size in `result`, with the errors of Eq. 4."""
    return plot_top_subset_panels({"": result}, label)


@apply_style
def plot_top_subset_panels(results: Mapping[str, SearchResult], label: str) -> Figure:
    """Plot Figure 7: one panel like Figure 5 per search. The keys of `results` are the titles."""
    tables = [_select_top_subsets(result) for result in results.values()]
    subset_labels, abbreviations = abbreviate_features(pd.concat(tables)["features"])
    tables = [
        table.assign(label=table["features"].map(subset_labels).map(escape_mathtext))
        for table in tables
    ]
    panel_widths = [
        max(COLUMN_WIDTH, 0.6 + _WIDTH_PER_SUBSET_SIZE * table["n_features"].nunique())
        for table in tables
    ]
    max_label_length = max(table["label"].str.len().max() for table in tables)
    # The labels are vertical, so their length sets the height.
    panel_height = max(3.1, _MARGIN_HEIGHT + 2.5 * _CHARACTER_WIDTH * (max_label_length + 2))
    if len(tables) == 1 or sum(panel_widths) <= PAGE_WIDTH:
        shape, width, height = (1, len(tables)), sum(panel_widths), panel_height
    else:
        shape, width, height = (len(tables), 1), max(panel_widths), panel_height * len(tables)
    legend_lines = _wrap_text(abbreviations, width)
    height += _LINE_HEIGHT * len(legend_lines)
    figure, grid = create_figure(label, *shape, width=width, height=height, squeeze=False)
    for axes, (title, result), table in zip(grid.flat, results.items(), tables, strict=True):
        _draw_top_subsets(axes, table, panel_height - _MARGIN_HEIGHT)
        suffix = "" if result.target.is_halo_mass else f" of {format_target_label(result.target)}"
        axes.set(title=title, xlabel="Number of features", ylabel=f"Five-fold {R2}{suffix}")
    handles, labels = grid[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, title="\n".join(legend_lines), ncols=4, **_LEGEND_OPTIONS)
    return figure


def _select_top_subsets(result: SearchResult) -> pd.DataFrame:
    table = result.top(len(ORDINAL_LABELS))
    if table["n_features"].max() > 1:
        table = table[table["n_features"] > 1]  # single features would dominate the y range
    return table


def _wrap_text(text: str, width: float) -> list[str]:
    """Split `text` into lines that fit in `width` inches."""
    line_length = int(width / _CHARACTER_WIDTH * 0.9)
    return wrap(escape_mathtext(text), line_length, break_long_words=False)


def _draw_top_subsets(axes: Axes, table: pd.DataFrame, axes_height: float) -> None:
    max_rank = table.groupby("n_features")["rank"].transform("max")
    mid_r2 = (table["r2"].min() + table["r2"].max()) / 2
    table = table.assign(
        x=table["n_features"] + 0.22 * (table["rank"] - (max_rank + 1) / 2),
        direction=np.where(table["r2"] > mid_r2, -1, 1),  # labels extend towards `mid_r2`
    )
    for index, (_, group) in enumerate(table.groupby("rank")):
        color = COLORS[index]
        axes.errorbar(
            group["x"],
            group["r2"],
            group["r2_err"],
            fmt=MARKERS[index],
            color=color,
            elinewidth=0.8,
            label=ORDINAL_LABELS[index],
        )
        points = group[["x", "r2", "r2_err", "label", "direction"]].to_numpy()
        for x, r2, error, subset_label, direction in points:
            axes.annotate(
                subset_label,
                (x, r2 + direction * error),
                (0.5, 3 * direction),
                textcoords="offset points",
                rotation=90,
                ha="center",
                va="top" if direction < 0 else "bottom",
                fontsize=7,
                color=color,
                in_layout=False,
            )
    axes.set_ylim(_compute_r2_limits(table, axes_height))
    sizes = table["n_features"].unique()
    axes.set(xticks=sizes, xlim=(sizes.min() - 0.55, sizes.max() + 0.55))


def _compute_r2_limits(table: pd.DataFrame, axes_height: float) -> tuple[float, float]:
    """Return y limits that contain all error bars and labels, for axes of `axes_height` inches."""
    bar_ends = np.r_[table["r2"] - table["r2_err"], table["r2"] + table["r2_err"]]
    label_starts = table["r2"] + table["direction"] * table["r2_err"]
    label_lengths = table["direction"] * (table["label"].str.len() + 2) * _CHARACTER_WIDTH
    low, high = bar_ends.min() - 1e-5, bar_ends.max() + 1e-5
    for _ in range(20):  # fixed-point iteration: wider limits lengthen the labels in data units
        label_ends = label_starts + label_lengths / axes_height * (high - low)
        low, high = min(low, label_ends.min()), max(high, label_ends.max())
    return low - 0.04 * (high - low), high + 0.04 * (high - low)


def plot_shapley(frame: pd.DataFrame, label: str) -> Figure:
    """Plot the Shapley values of R², from the columns `feature`, `shapley` and `shapley_err`."""
    return plot_feature_bars(frame, "shapley", "shapley_err", f"Shapley value of {R2}", label)


@apply_style
def plot_contenders(frame: pd.DataFrame, label: str) -> Figure:
    """Plot one panel per subset size: R² minus the best R², and the win rate under resampling.

    `frame` is the table of `SearchResult.ties`.
    """
    tables = [group.head(_MAX_CONTENDERS) for _, group in frame.groupby("n_features")]
    tables = [table for table in tables if len(table) > 1] or tables
    subset_labels, abbreviations = abbreviate_features(pd.concat(tables)["features"])
    has_short_labels = max(map(len, subset_labels.values())) < 16
    column_count = min(len(tables), _MAX_PANELS_PER_ROW if has_short_labels else 2)
    row_count = ceil(len(tables) / column_count)
    width = COLUMN_WIDTH if column_count == 1 else PAGE_WIDTH
    legend_lines = [
        "Bars: the critical difference at the 5% level",
        "Percentages: the fraction of resamples in which it is best",
        *_wrap_text(abbreviations, width),
    ]
    height = 1.9 * row_count + 0.4 + _LINE_HEIGHT * len(legend_lines)
    figure, grid = create_figure(
        label, row_count, column_count, width=width, height=height, squeeze=False
    )
    for axes, table in zip(grid.flat, tables, strict=False):
        _draw_contenders(axes, table)
        tick_labels = table["features"].map(subset_labels).map(escape_mathtext)
        axes.set_yticks(range(len(table)), tick_labels)
    for axes in grid.flat[len(tables) :]:
        axes.remove()
    handles = [
        Line2D([], [], color=BLUE, marker="o", linestyle="", label="Tied: the bar includes 0"),
        Line2D([], [], color=RED, marker="x", linestyle="", label="Worse"),
    ]
    figure.legend(handles=handles, ncols=2, title="\n".join(legend_lines), **_LEGEND_OPTIONS)
    return figure


def _draw_contenders(axes: Axes, table: pd.DataFrame) -> None:
    y, is_tied = np.arange(len(table)), table["tied_with_best"].to_numpy()
    delta_r2, margin = table["delta_r2"].to_numpy(), table["tie_margin"].to_numpy()
    for mask, color, marker in ((is_tied, BLUE, "o"), (~is_tied, RED, "x")):
        axes.errorbar(delta_r2[mask], y[mask], xerr=margin[mask], fmt=marker, color=color, lw=0.8)
    transform = axes.get_yaxis_transform()
    for index, win_rate in enumerate(table["win_rate"]):
        text = f"{win_rate:.0%}"
        axes.text(1.02, index, text, transform=transform, va="center", fontsize=7, color=GREY)
    axes.axvline(0, color=GREY, linewidth=0.6)
    axes.locator_params(axis="x", nbins=3)
    feature_count = table["n_features"].iloc[0]
    axes.set_title("1 feature" if feature_count == 1 else f"{feature_count} features")
    axes.set(ylim=(len(table) - 0.5, -0.5), xlabel=f"{R2} minus the best")


@apply_style
def plot_triple_test_by_depth(jobs: pd.DataFrame, label: str) -> Figure:
    """Plot R² of [1 2 K] minus that of the decisive alternative triple, against the depth K.

    `jobs` has a sweep's columns `depth`, `guess`, `rival`, `lead_r2` and `lead_err`.
    """
    figure, axes = create_figure(label, width=PAGE_WIDTH)
    for outcome, group in jobs.groupby("guess"):
        legend_label, color, marker = _OUTCOME_STYLES[str(outcome)]
        depth, delta_r2, error = group["depth"], group["lead_r2"], group["lead_err"]
        axes.errorbar(depth, delta_r2, error, fmt=marker, color=color, label=legend_label)
    axes.axhline(0, color=GREY, linestyle="--", linewidth=0.7)
    axes.set_xticks(jobs["depth"])
    axes.set(xlabel="Members searched, $K$", ylabel=f"{R2} of [1 2 $K$] − the alternative's")
    top_axis = axes.secondary_xaxis("top")
    tick_labels = jobs["rival"].map(format_bracketed).map(escape_mathtext)
    top_axis.set_xticks(jobs["depth"], tick_labels, fontsize=7)
    top_axis.set_xlabel("The alternative triple that determines the outcome")
    figure.legend(ncols=len(_OUTCOME_STYLES), title="Bars: one standard error", **_LEGEND_OPTIONS)
    return figure
