"""Figures of member galaxies against halo mass: Figures 1, 6 and 9."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullLocator

from halo_rf.figures.naming import Subset, format_bracketed
from halo_rf.figures.style import (
    BLUE,
    GREEN,
    GREY,
    LOG_MHALO,
    MIN_BIN_COUNT,
    NO_MEDIAN_MESSAGE,
    ORANGE,
    PAGE_WIDTH,
    PINK,
    RED,
    SKY,
    annotate_empty_axes,
    apply_style,
    compute_bin_edges,
    create_figure,
    draw_band,
    format_mass_label,
    get_colors,
)
from halo_rf.samples.sample import Sample
from halo_rf.types import Floats

# Figure 1.
_MEMBER_COLOR = "#cdbbe8"
_MAX_POINTS = 150_000  # additional points would only overlap
_FRACTION_STYLE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1.0}
_MASS_CUT_STYLE: dict[str, Any] = {"color": GREY, "linestyle": ":", "linewidth": 1.0}

# Figure 6. Adjacent contour colors differ in both hue and lightness.
_SMOOTHING_SIGMA_BINS = 0.8
_MIN_SMOOTHED_COUNT = 0.7  # below this count, noise dominates a bin's mean
_SNR_COLORS = ("#f1f1f1", "#dedede", "#c8c8c8")
_CONTOUR_COLORS = (BLUE, SKY, GREEN, ORANGE, RED, PINK, "black")

# Figure 9, in log10 halo mass.
_PREDICTED_BIN_CENTERS = (12.5, 13.5, 14.0)
_PREDICTED_BIN_HALF_WIDTH = 0.25
_TRUE_BIN_OFFSETS = np.linspace(-0.45, 0.45, 7)  # bin edges, relative to the predicted center
_MIN_HALOS_PER_CURVE = 3


@apply_style
def plot_members_against_halo_mass(
    candidates: Sample, ranks: list[int], min_members: int, label: str
) -> Figure:
    """Plot Figure 1: one panel per box of `candidates`, the halos before the cuts.

    A panel shows the medians of `ranks`, and the fraction of halos with `min_members` or more.
    """
    provenance = candidates.about
    dataset_names = provenance.datasets
    legend_row_count = (len(ranks) + 3) // 4 + 1
    height = 2.5 * len(dataset_names) + 0.4 + 0.15 * legend_row_count
    figure, grid = create_figure(
        label, len(dataset_names), height=height, sharex=True, squeeze=False
    )
    has_mass_cut = provenance.selection == "paper" and bool(provenance.origin.boxes)
    for index, axes in enumerate(grid[:, 0]):
        halos = candidates.take((candidates.dataset == index) & np.isfinite(candidates.log_mhalo))
        axes.set_ylabel(format_mass_label(provenance.origin.magnitudes))
        if len(dataset_names) > 1:
            axes.set_title(dataset_names[index], parse_math=False)
        if not len(halos):
            annotate_empty_axes(axes, "No halos")
            continue
        _draw_members(axes, halos, ranks)
        _draw_richness_fraction(axes, halos, min_members)
        if has_mass_cut:
            axes.axvline(provenance.origin.boxes[index].min_log_mhalo, **_MASS_CUT_STYLE)
    grid[-1, 0].set_xlabel(LOG_MHALO)

    handles = [
        Line2D([], [], label=f"sm{rank}", color=color)
        for rank, color in zip(ranks, get_colors(len(ranks)), strict=True)
    ]
    handles.append(Line2D([], [], label="Members", color=_MEMBER_COLOR, marker=".", linestyle=""))
    handles.append(Line2D([], [], label="Fraction", **_FRACTION_STYLE))
    if has_mass_cut:
        handles.append(Line2D([], [], label="Mass cut", **_MASS_CUT_STYLE))
    figure.legend(handles=handles, loc="outside lower center", ncols=4)
    return figure


def _draw_members(axes: Axes, halos: Sample, ranks: list[int]) -> None:
    members, origin = halos.members, halos.about.origin
    stride = len(members.log_mstar) // _MAX_POINTS + 1
    x = halos.log_mhalo[members.group[::stride]]
    y = origin.to_user_units(members.log_mstar[::stride])
    marker_size = np.clip(200 / np.sqrt(len(x) + 1), 0.7, 3)
    axes.plot(x, y, ".", color=_MEMBER_COLOR, ms=marker_size, mew=0, rasterized=True, zorder=1)
    is_visible = []
    for rank, color in zip(ranks, get_colors(len(ranks)), strict=True):
        values = origin.to_user_units(members.rank(rank))
        is_visible.append(draw_band(axes, halos.log_mhalo, values, color, f"sm{rank}"))
    if not any(is_visible):
        annotate_empty_axes(axes, NO_MEDIAN_MESSAGE)
    axes.yaxis.set_inverted(origin.magnitudes)


def _draw_richness_fraction(axes: Axes, halos: Sample, min_members: int) -> None:
    """Draw the fraction of `halos` that have at least `min_members`, on a second y axis."""
    edges = compute_bin_edges(halos.log_mhalo, max_bins=40)
    total_counts = np.histogram(halos.log_mhalo, edges)[0]
    rich_counts = np.histogram(halos.log_mhalo[halos.members.counts >= min_members], edges)[0]
    mask = total_counts >= MIN_BIN_COUNT
    centers = (edges[1:] + edges[:-1]) / 2
    right_axes = axes.twinx()
    right_axes.plot(centers[mask], rich_counts[mask] / total_counts[mask], **_FRACTION_STYLE)
    right_axes.set(ylim=(0, 1.05), ylabel=f"Fraction with $\\geq {min_members}$ members")


@dataclass(frozen=True)
class Histogram2D:
    """Halos binned by the values of a satellite (`x`) and of the central (`y`)."""

    x: Floats
    y: Floats

    @property
    def bin_count(self) -> int:
        """The number of bins per axis."""
        return int(np.clip(np.sqrt(len(self.x)) / 1.5, 6, 24))

    @property
    def bin_centers(self) -> list[Floats]:
        """The bin centers along x and along y."""
        axis_edges = [np.histogram_bin_edges(values, self.bin_count) for values in (self.x, self.y)]
        return [(edges[1:] + edges[:-1]) / 2 for edges in axis_edges]

    def compute_counts(self, weights: Floats | None = None) -> Floats:
        """Return the count, or the sum of `weights`, per bin, with shape (y bins, x bins)."""
        return np.histogram2d(self.y, self.x, self.bin_count, weights=weights)[0]

    def compute_smoothed_mean(self, values: Floats) -> Floats:
        """Return the Gaussian-smoothed mean of `values` per bin; NaN where the count is too low."""
        from scipy.ndimage import gaussian_filter

        counts = gaussian_filter(self.compute_counts(), _SMOOTHING_SIGMA_BINS, mode="constant")
        sums = gaussian_filter(self.compute_counts(values), _SMOOTHING_SIGMA_BINS, mode="constant")
        return np.asarray(sums / np.where(counts >= _MIN_SMOOTHED_COUNT, counts, np.nan))


@apply_style
def plot_mass_contours(
    features: pd.DataFrame,
    true_values: Floats,
    predictions: Mapping[Subset, Floats],
    magnitudes: bool,
    label: str,
) -> Figure:
    """Plot Figure 6: contours of true and predicted mass, over the central and one satellite.

    The keys of `predictions` are (central, satellite). There is one row per model, and one column
    per satellite.
    """
    satellites = [satellite for _, satellite in predictions]
    model_count = len(satellites)
    figure, grid = create_figure(
        label,
        model_count,
        model_count,
        width=PAGE_WIDTH,
        height=2.0 * model_count + 1.0,
        sharex="col",
        sharey=True,
        squeeze=False,
    )
    central = features["sm1"].to_numpy()
    histograms = [Histogram2D(features[satellite].to_numpy(), central) for satellite in satellites]
    max_snr = np.sqrt(max(histogram.compute_counts().max() for histogram in histograms))
    snr_levels = np.unique(np.geomspace(1, max_snr + 1, len(_SNR_COLORS) + 1)[:-1].round())
    low, high = np.percentile(true_values, [0.5, 99.5])
    locator = MaxNLocator(len(_CONTOUR_COLORS), steps=[1, 2, 2.5, 3, 4, 5, 10])
    mass_levels = np.asarray(locator.tick_values(low, high))[1:-1][: len(_CONTOUR_COLORS)]

    for row, (subset, predicted) in zip(grid, predictions.items(), strict=True):
        for axes, histogram in zip(row, histograms, strict=True):
            snr = np.sqrt(histogram.compute_counts())
            axes.contourf(
                *histogram.bin_centers, snr, [*snr_levels, max_snr + 1], colors=_SNR_COLORS
            )
            is_visible = _draw_contours(
                axes, histogram, true_values, mass_levels, linewidths=1, zorder=3
            )
            _draw_contours(axes, histogram, predicted, mass_levels, linewidths=3.5, alpha=0.4)
            if not is_visible:
                annotate_empty_axes(axes, "Too few halos for contours")
            text = f"Model {format_bracketed(subset)}"
            axes.text(0.05, 0.94, text, transform=axes.transAxes, va="top")
            axes.xaxis.set_inverted(magnitudes)
        row[0].set_ylabel(format_mass_label(magnitudes, "sm1"))
    grid[0, 0].yaxis.set_inverted(magnitudes)
    for axes, satellite in zip(grid[-1], satellites, strict=True):
        axes.set_xlabel(format_mass_label(magnitudes, satellite))
    _add_contour_legends(figure, grid[0, 0], mass_levels, snr_levels)
    return figure


def _draw_contours(
    axes: Axes, histogram: Histogram2D, values: Floats, levels: Floats, **style: Any
) -> bool:
    """Draw contours of the smoothed mean of `values`. Return whether any is visible."""
    mean = histogram.compute_smoothed_mean(values)
    if np.isnan(mean).all():
        return False
    contours = axes.contour(
        *histogram.bin_centers, mean, levels=levels, colors=_CONTOUR_COLORS, **style
    )
    return any(len(path) for path in contours.get_paths())


def _add_contour_legends(
    figure: Figure, first_axes: Axes, mass_levels: Floats, snr_levels: Floats
) -> None:
    options = {"ncols": len(_CONTOUR_COLORS), "title_fontsize": 9}
    mass_handles = [
        Line2D([], [], color=color, linewidth=2, label=f"{level:g}")
        for level, color in zip(mass_levels, _CONTOUR_COLORS, strict=False)
    ]
    figure.legend(handles=mass_handles, title=LOG_MHALO, loc="outside lower left", **options)
    snr_handles = [
        Patch(color=color, label=f"$\\geq {level:g}$")
        for level, color in zip(snr_levels, _SNR_COLORS, strict=False)
    ]
    snr_title = "Signal-to-noise, $\\sqrt{N}$ in a bin"
    figure.legend(handles=snr_handles, title=snr_title, loc="outside lower right", **options)
    line_handles = [
        Line2D([], [], color=GREY, linewidth=1.0, label="True"),
        Line2D([], [], color=GREY, linewidth=3.5, alpha=0.4, label="Predicted"),
    ]
    first_axes.legend(handles=line_handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)


def compute_cumulative_counts(halos: Sample, thresholds: Floats) -> Floats:
    """Return the mean number of members above `thresholds` in log stellar mass.

    The mean is over the `halos` that are complete down to the threshold. It is NaN where fewer
    than half are, so that a curve ends at the limit of the data.
    """
    members = halos.members
    mass_limits = np.nan_to_num(halos.mass_limit, nan=-np.inf)
    halo_counts = np.searchsorted(np.sort(mass_limits), thresholds, side="right")
    # A member is counted for thresholds in the interval [its halo's limit, its stellar mass).
    interval_starts = np.minimum(mass_limits[members.group], members.log_mstar)
    start_counts = np.searchsorted(np.sort(interval_starts), thresholds, side="right")
    end_counts = np.searchsorted(np.sort(members.log_mstar), thresholds, side="right")
    denominator = np.where(2 * halo_counts >= len(halos), halo_counts, np.nan)
    return np.asarray((start_counts - end_counts) / denominator)


@apply_style
def plot_mass_functions(
    sample: Sample, predictions: Mapping[Subset, Floats], last_rank: int, label: str
) -> Figure:
    """Plot Figure 9: cumulative stellar mass functions, with a horizontal line at `last_rank`.

    There is one row per model, one column per bin of predicted mass, and one curve per bin of
    true mass.
    """
    origin = sample.about.origin
    shape = len(predictions), len(_PREDICTED_BIN_CENTERS)
    figure, grid = create_figure(
        label, *shape, width=PAGE_WIDTH, height=7.6, sharex=True, sharey=True
    )
    log_mstar = sample.members.log_mstar
    thresholds = np.linspace(log_mstar.min() - 0.01, log_mstar.max() + 0.01, 150)
    for column, center in zip(grid.T, _PREDICTED_BIN_CENTERS, strict=True):
        edges = center + _TRUE_BIN_OFFSETS
        mappable = ScalarMappable(BoundaryNorm(edges, 236), colormaps["viridis"])
        for axes, (subset, predicted) in zip(column, predictions.items(), strict=True):
            halos = sample.take(np.abs(predicted - center) <= _PREDICTED_BIN_HALF_WIDTH)
            halo_count = _draw_mass_functions(axes, halos, thresholds, edges, mappable)
            axes.axhline(last_rank, color=GREY, linestyle=":", linewidth=0.8)
            text = f"Model {format_bracketed(subset)}\n{halo_count:,} halos"
            axes.text(0.95, 0.94, text, transform=axes.transAxes, ha="right", va="top", fontsize=8)
        column[0].set_title(f"Predicted: {center:g} ± {_PREDICTED_BIN_HALF_WIDTH:g}")
        column[-1].set_xlabel(format_mass_label(origin.magnitudes))
        colorbar = figure.colorbar(
            mappable, ax=column, location="bottom", shrink=0.85, aspect=16, pad=0.01
        )
        colorbar.set_ticks(list(edges[::2]))
        colorbar.set_label(f"True {LOG_MHALO}")

    y_max = max(3 * last_rank, 1.3 * max(axes.dataLim.ymax for axes in grid.flat))
    grid[0, 0].set(yscale="log", ylim=(0.3, y_max), xlim=origin.to_user_units(thresholds[[0, -1]]))
    grid[0, 0].yaxis.set_minor_locator(NullLocator())  # hundreds of ticks take seconds to draw
    for axes in grid[:, 0]:
        axes.set_ylabel("$N$(brighter)" if origin.magnitudes else r"$N(>M_\star)$")
    return figure


def _draw_mass_functions(
    axes: Axes, halos: Sample, thresholds: Floats, edges: Floats, mappable: ScalarMappable
) -> int:
    """Draw one curve per populated bin of true mass. Return the number of halos in those bins."""
    bin_indices = np.digitize(halos.log_mhalo, edges) - 1
    populated_bins = [
        index
        for index in range(len(edges) - 1)
        if np.sum(bin_indices == index) >= _MIN_HALOS_PER_CURVE
    ]
    for index in populated_bins:
        counts = compute_cumulative_counts(halos.take(bin_indices == index), thresholds)
        color = mappable.to_rgba(np.asarray(edges[index : index + 2].mean()))
        axes.plot(halos.about.origin.to_user_units(thresholds), counts, color=color, linewidth=1.0)
    if not len(halos):
        annotate_empty_axes(axes, "No halos")
    elif not populated_bins:
        annotate_empty_axes(axes, f"No bin of true mass\nhas {_MIN_HALOS_PER_CURVE} halos")
    return int(np.isin(bin_indices, populated_bins).sum())
