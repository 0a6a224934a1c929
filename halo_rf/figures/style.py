"""Shared figure code: the style, axis labels, running percentiles and rendering.

A plotting function is decorated with `@apply_style`, and starts with `create_figure(label)`. The
`label` names the dataset in the top right corner, and may be empty. pyplot is never imported.
"""

from collections.abc import Callable
from functools import wraps
from io import BytesIO
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from halo_rf.logs import suppress_logger
from halo_rf.targets import Target
from halo_rf.types import Floats

COLUMN_WIDTH, PAGE_WIDTH = 3.4, 7.1  # of a two-column journal, in inches
DPI = 200
# The Okabe-Ito palette, which is distinguishable with color vision deficiency.
BLUE, RED, GREEN, ORANGE = "#0072B2", "#D55E00", "#009E73", "#E69F00"
PINK, SKY, GREY = "#CC79A7", "#56B4E9", "#666666"
COLORS = (BLUE, RED, GREEN, ORANGE, PINK, SKY, GREY)
MARKERS = "osD^vPX"
LOG_MHALO = r"$\log_{10}(M_\mathrm{halo}\,/\,\mathrm{M}_\odot)$"
R2 = "$R^2$"
MIN_BIN_COUNT = 5
NO_MEDIAN_MESSAGE = f"Too few halos for a median:\ntwo bins of {MIN_BIN_COUNT} are required"

_STYLE: dict[Any, Any] = {
    "font.family": "STIXGeneral",
    "font.size": 9,
    "mathtext.fontset": "stix",
    "axes.prop_cycle": f"cycler(color={COLORS})",
    "axes.linewidth": 0.6,
    "axes.titlesize": 9,
    "axes.titley": 1.0,  # avoids measuring the ticks to position a title
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "errorbar.capsize": 1.5,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.handlelength": 1.6,
    "legend.labelspacing": 0.3,
    "legend.columnspacing": 1.0,
    "xtick.direction": "in",
    "ytick.direction": "in",
    "xtick.top": True,
    "ytick.right": True,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "savefig.dpi": DPI,
    "text.hinting": "no_hinting",  # keeps text in the PNG as wide as in the PDF layout
    "pdf.fonttype": 42,  # some journals reject the default, Type 3
}


def apply_style[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` to run with halo-rf's rcParams, and to restore the user's afterwards."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        with matplotlib.style.context(["default", _STYLE]):
            return function(*args, **kwargs)

    return wrapper


class StyledFigure(Figure):
    """A figure that is saved with halo-rf's style, and displayed in a notebook without pyplot."""

    savefig = apply_style(Figure.savefig)

    def _repr_png_(self) -> bytes:
        buffer = BytesIO()
        self.savefig(buffer, format="png", dpi=130)
        return buffer.getvalue()


@apply_style
def create_figure(
    label: str,
    row_count: int = 1,
    column_count: int = 1,
    *,
    width: float = COLUMN_WIDTH,
    height: float = 2.9,
    **subplot_options: Any,
) -> tuple[Figure, Any]:
    """Return a figure that shows the dataset's `label`, and the axes from `Figure.subplots`."""
    figure = StyledFigure(figsize=(width, height), layout="constrained")
    if label:
        figure.suptitle(label, x=0.99, ha="right", fontsize=7, color=GREY, parse_math=False)
    return figure, figure.subplots(row_count, column_count, **subplot_options)


@apply_style
def render_figure(figure: Figure) -> dict[str, bytes]:
    """Freeze the layout of `figure`, and return its file contents by suffix: `pdf` and `png`."""
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        figure.set_layout_engine(None)  # avoids an extra layout pass for every file
    buffers = {"pdf": BytesIO(), "png": BytesIO()}
    with suppress_logger("fontTools"):
        figure.savefig(buffers["pdf"], format="pdf", metadata={"CreationDate": None})
    figure.savefig(buffers["png"], format="png")
    return {suffix: buffer.getvalue() for suffix, buffer in buffers.items()}


def get_colors(count: int) -> list[str]:
    """Return `count` colors from the palette, or from viridis if the palette has too few."""
    if count <= len(COLORS):
        return list(COLORS[:count])
    return [to_hex(rgba) for rgba in matplotlib.colormaps["viridis"](np.linspace(0, 0.92, count))]


def annotate_empty_axes(axes: Axes, reason: str) -> None:
    """Write the `reason` for missing data in the center of `axes`."""
    box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8}
    axes.text(
        0.5, 0.5, reason, transform=axes.transAxes, ha="center", va="center", color=GREY, bbox=box
    )


def escape_mathtext(text: str) -> str:
    """Escape the dollar signs in user-supplied `text`, so that it is not parsed as mathtext."""
    return text.replace("$", r"\$")


def format_mass_label(magnitudes: bool, feature_name: str = "") -> str:
    """Return the axis label for stellar masses or `magnitudes`, prefixed with `feature_name`."""
    quantity = "Magnitude" if magnitudes else r"$\log_{10}(M_\star\,/\,\mathrm{M}_\odot)$"
    return f"{feature_name}: {quantity}" if feature_name else quantity


def format_target_label(target: Target) -> str:
    """Return the axis label for values of `target`."""
    return target.label or (LOG_MHALO if target.is_halo_mass else escape_mathtext(target.name))


def format_error_label(quantity: str, target: Target) -> str:
    """Return `quantity` with the unit of `target`, such as `RMSE [dex]`."""
    return f"{quantity} [{escape_mathtext(target.unit)}]" if target.unit else quantity


def format_residual_label(target: Target) -> str:
    """Return the axis label for residuals of `target`."""
    target_name = "halo mass" if target.is_halo_mass else escape_mathtext(target.name)
    return format_error_label(f"Predicted − true {target_name}", target)


def compute_bin_edges(x: Floats, max_bins: int = 20) -> Floats:
    """Return the edges of up to `max_bins` equal bins over `x`; fewer for a small sample."""
    return np.histogram_bin_edges(x, int(np.clip(np.sqrt(len(x)) / 2, 2, max_bins))).astype(float)


def compute_running_percentiles(x: Floats, y: Floats, edges: Floats) -> Floats:
    """Return, per bin of `x`, the median of `x` and the 16th, 50th and 84th percentiles of `y`.

    The shape is (bins, 4). A bin with fewer than MIN_BIN_COUNT finite values of `y` is NaN.
    """
    bin_indices = np.digitize(x, edges[1:-1])
    statistics = np.full((len(edges) - 1, 4), np.nan)
    for index in range(len(statistics)):
        mask = (bin_indices == index) & np.isfinite(y)
        if mask.sum() >= MIN_BIN_COUNT:
            statistics[index] = np.median(x[mask]), *np.percentile(y[mask], [16, 50, 84])
    return statistics


def draw_band(
    axes: Axes, x: Floats, y: Floats, color: str, label: str, *, outline: str | None = None
) -> bool:
    """Draw the running median of `y` and its 1σ band. Return whether any segment is visible.

    `outline` is a line style for the band's edges, which distinguishes overlapping bands.
    """
    center, low, median, high = compute_running_percentiles(x, y, compute_bin_edges(x)).T
    alpha = 0.1 if outline else 0.25
    axes.fill_between(center, low, high, color=color, alpha=alpha, linewidth=0, zorder=2)
    axes.plot(center, median, color=color, label=label, linestyle=outline or "-", zorder=3)
    if outline:
        axes.plot(center, np.column_stack([low, high]), color=color, linestyle=outline, lw=0.6)
    return bool(np.isfinite(median[1:] + median[:-1]).any())
