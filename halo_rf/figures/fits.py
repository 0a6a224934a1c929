"""Figures of model performance: Figures 2, 3, 4 and 8, intervals, tuning and comparisons."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from halo_rf.figures.naming import Subset, format_bracketed, format_value, sort_values
from halo_rf.figures.style import (
    BLUE,
    COLORS,
    COLUMN_WIDTH,
    GREY,
    MARKERS,
    NO_MEDIAN_MESSAGE,
    PAGE_WIDTH,
    R2,
    RED,
    annotate_empty_axes,
    apply_style,
    create_figure,
    draw_band,
    escape_mathtext,
    format_error_label,
    format_mass_label,
    format_residual_label,
    format_target_label,
    get_colors,
)
from halo_rf.targets import HALO_MASS, Target
from halo_rf.types import Floats

Residuals = Mapping[Subset, Floats]

_MAX_POINTS = 1000
_MAX_LEGEND_LABEL_LENGTH = 20


@apply_style
def plot_predicted_against_true(
    true_values: Floats, predicted: Floats, label: str, target: Target = HALO_MASS
) -> Figure:
    """Plot Figure 2: `predicted` against `true_values`, with the running median and y = x."""
    figure, axes = create_figure(label, height=COLUMN_WIDTH)
    area = np.clip(4000 / len(true_values), 2, 10)
    axes.scatter(
        true_values, predicted, s=area, color=BLUE, alpha=0.4, linewidths=0, rasterized=True
    )
    if not draw_band(axes, true_values, predicted, RED, "Median and 1σ range"):
        annotate_empty_axes(axes, NO_MEDIAN_MESSAGE)
    low, high = min(true_values.min(), predicted.min()), max(true_values.max(), predicted.max())
    padding = 0.05 * (high - low) or 1
    limits, quantity = (low - padding, high + padding), format_target_label(target)
    axes.plot(limits, limits, "k--", linewidth=0.8, label="$y = x$", zorder=4)
    axes.set(xlim=limits, ylim=limits, xlabel=f"True {quantity}", ylabel=f"Predicted {quantity}")
    axes.legend(loc="upper left")

    mse = np.mean((predicted - true_values) ** 2)
    lines = [f"{R2} = {1 - mse / true_values.var():.3f}"] if np.ptp(true_values) else []
    lines.append(f"RMSE = {escape_mathtext(target.format_error(np.sqrt(mse)))}")
    lines.append(f"{len(true_values):,} halos")
    axes.text(0.96, 0.04, "\n".join(lines), transform=axes.transAxes, ha="right", va="bottom")
    return figure


def plot_importances(frame: pd.DataFrame, label: str) -> Figure:
    """Plot Figure 4, from the columns `feature`, `mdi` and `mdi_std` (the scatter over trees)."""
    return plot_feature_bars(frame, "mdi", "mdi_std", "MDI importance", label)


@apply_style
def plot_feature_bars(
    frame: pd.DataFrame, value_column: str, error_column: str, y_label: str, label: str
) -> Figure:
    """Plot one bar per value in the column `feature` of `frame`, with an error bar."""
    max_name_length = frame["feature"].str.len().max()
    is_rotated = len(frame) > 8 or max_name_length > 4
    rotation = 90 if is_rotated else 0
    width = max(COLUMN_WIDTH, 0.2 * len(frame))
    height = 2.6 + (0.05 * max_name_length if is_rotated else 0)
    figure, axes = create_figure(label, width=width, height=height)
    bars = axes.bar(
        frame["feature"].map(escape_mathtext),
        frame[value_column],
        yerr=frame[error_column],
        color=BLUE,
        error_kw={"linewidth": 0.8},
    )
    axes.bar_label(bars, fmt="%.3f", fontsize=7, padding=2, rotation=rotation)
    axes.tick_params(axis="x", length=0, labelrotation=rotation)
    axes.axhline(0, color="black", linewidth=0.6)
    axes.margins(y=0.2 if is_rotated else 0.1)
    axes.set(xlabel="Feature", ylabel=y_label)
    return figure


@apply_style
def plot_residual_densities(residuals: Residuals, label: str) -> Figure:
    """Plot Figure 3: one kernel density per model. The first model, the baseline, is dashed."""
    legend_row_count = (len(residuals) + 1) // 2
    figure, axes = create_figure(label, height=2.7 + 0.15 * legend_row_count)
    half_range = 4 * max(float(np.sqrt(np.mean(values**2))) for values in residuals.values())
    styles = [("black", "--"), *((color, "-") for color in get_colors(len(residuals) - 1))]
    for (subset, values), (color, linestyle) in zip(residuals.items(), styles, strict=True):
        sigma = HALO_MASS.format_error(values.std())
        legend_label = f"{escape_mathtext(format_bracketed(subset))} σ = {sigma}"
        x, density = _estimate_density(values, half_range)
        axes.plot(x, density, color=color, linestyle=linestyle, label=legend_label)
    axes.set(xlabel=format_residual_label(HALO_MASS), ylabel="Probability density [dex$^{-1}$]")
    axes.set_ylim(0, None)
    axes.margins(x=0)
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def _estimate_density(values: Floats, half_range: float) -> tuple[Floats, Floats]:
    """Return a grid within ±`half_range`, and the Gaussian kernel density of `values` on it.

    The bandwidth follows Scott's rule. Binning first keeps large samples fast.
    """
    from scipy.ndimage import gaussian_filter1d

    counts, edges = np.histogram(values, 400, (-half_range, half_range))
    bin_width = edges[1] - edges[0]
    bandwidth = max(values.std() * len(values) ** -0.2, bin_width)
    density = gaussian_filter1d(counts / (len(values) * bin_width), bandwidth / bin_width)
    return edges[1:] - bin_width / 2, density


@apply_style
def plot_residuals_against_central(
    central: Floats, panels: Sequence[Residuals], magnitudes: bool, label: str
) -> Figure:
    """Plot Figure 8: the median residual and its 1σ band against the `central` galaxy's value.

    A model has the same color and line style in all `panels`.
    """
    figure, grid = create_figure(label, 1, len(panels), width=PAGE_WIDTH, sharex=True, sharey=True)
    subsets = list(dict.fromkeys(subset for panel in panels for subset in panel))
    colors = dict(zip(subsets, get_colors(len(subsets)), strict=True))
    linestyles = dict(zip(subsets, cycle(("-", "-", "--", "--", "-."))))
    labels = {subset: _format_legend_label(subset) for subset in subsets}
    for axes, panel in zip(grid, panels, strict=True):
        is_visible = [
            draw_band(axes, central, y, colors[subset], labels[subset], outline=linestyles[subset])
            for subset, y in panel.items()
        ]
        if not any(is_visible):
            annotate_empty_axes(axes, NO_MEDIAN_MESSAGE)
        axes.axhline(0, color="black", linestyle="--", linewidth=0.8)
        axes.set_xlabel(format_mass_label(magnitudes, "sm1"))
        axes.legend(loc="upper left", ncols=3)
    grid[0].margins(y=0.2)
    grid[0].xaxis.set_inverted(magnitudes)
    grid[0].set_ylabel(format_residual_label(HALO_MASS))
    return figure


def _format_legend_label(subset: Subset) -> str:
    label = escape_mathtext(format_bracketed(subset))
    return label if len(label) <= _MAX_LEGEND_LABEL_LENGTH else f"{len(subset)} features"


@apply_style
def plot_interval_coverage(table: pd.DataFrame, label: str) -> Figure:
    """Plot interval coverage with binomial errors, against the nominal 68% and 95% levels.

    `table` has the columns `halos` (a subsample's name), `n`, `coverage68` and `coverage95`.
    """
    figure, axes = create_figure(label)
    y = np.arange(len(table))
    for level, color, marker in ((68, BLUE, "o"), (95, RED, "s")):
        percentage = 100 * table[f"coverage{level}"]
        error = np.sqrt(level * (100 - level) / table["n"])
        axes.axvline(level, color=color, linestyle="--", linewidth=0.7)
        axes.errorbar(percentage, y, xerr=error, fmt=marker, color=color, label=f"{level}%")
    axes.set_yticks(y, [escape_mathtext(f"{row.halos} ({row.n:,})") for row in table.itertuples()])
    axes.set(xlabel="Halos inside their interval [%]", ylim=(len(table) - 0.5, -0.5))
    figure.legend(loc="outside lower center", ncols=2, title="Nominal level")
    return figure


@apply_style
def plot_against_reference(
    reference: Floats,
    masses: pd.DataFrame,
    definitions: tuple[str, str],
    label: str,
    target: Target = HALO_MASS,
) -> Figure:
    """Plot the column `log_mhalo` of `masses` against `reference`, with `lo68` and `hi68`.

    `definitions` are the halo mass definitions of the reference and of the model.
    """
    figure, axes = create_figure(label, height=3.4)
    row_indices = np.random.default_rng(0).permutation(len(reference))[:_MAX_POINTS]
    low, estimate, high = masses[["lo68", "log_mhalo", "hi68"]].to_numpy()[row_indices].T
    errors = [estimate - low, high - estimate]
    style = {"color": BLUE, "alpha": 0.5, "elinewidth": 0.4, "capsize": 0, "markersize": 2}
    axes.errorbar(reference[row_indices], estimate, yerr=errors, fmt="o", **style)
    axes.axline((estimate[0], estimate[0]), slope=1, color=GREY, linestyle="--")
    x_suffix, y_suffix = (
        f" ({escape_mathtext(definition)})" if target.is_halo_mass else ""
        for definition in definitions
    )
    axes.set_xlabel(f"Reference {format_target_label(target)}{x_suffix}")
    axes.set_ylabel(f"Estimated {format_target_label(target)}{y_suffix}")
    if len(row_indices) < len(reference):
        axes.set_title(f"Random subsample: {len(row_indices):,} of {len(reference):,} groups")
    return figure


@apply_style
def plot_comparison(
    table: pd.DataFrame, bias: pd.DataFrame, label: str, target: Target = HALO_MASS
) -> Figure:
    """Plot the RMSE per model, and its bias against the true and the predicted value.

    `table` and `bias` are the frames of a `Comparison`, whose column names depend on `target`.
    """
    rmse_column, x_column, y_column = map(target.rename, ("rmse_dex", "log_mhalo", "bias_dex"))
    figure, (rmse_axes, *bias_axes) = create_figure(label, 1, 3, width=PAGE_WIDTH, height=3.0)
    scores = table[["model", rmse_column, "rmse_err"]].to_numpy()
    for index, (model_name, rmse, error) in enumerate(scores):
        style = {"color": COLORS[index % len(COLORS)], "marker": MARKERS[index // len(COLORS)]}
        rmse_axes.errorbar(rmse, index, xerr=error, **style)
        for axes, variable in zip(bias_axes, ("true", "predicted"), strict=True):
            bins = bias[(bias["model"] == model_name) & (bias["against"] == variable)]
            axes.plot(bins[x_column], bins[y_column], linewidth=0.8, markersize=2.5, **style)
    rmse_axes.set_yticks(np.arange(len(table)), table["model"].map(escape_mathtext))
    rmse_axes.set(xlabel=format_error_label("RMSE", target), ylim=(len(table) - 0.5, -0.5))
    for axes, variable in zip(bias_axes, ("True", "Predicted"), strict=True):
        axes.axhline(0, color=GREY, linestyle="--", linewidth=0.7)
        axes.set_xlabel(f"{variable} {format_target_label(target)}")
        if bias.empty:
            annotate_empty_axes(axes, "Too few halos in any bin")
    bias_axes[0].set_ylabel(format_residual_label(target))
    bias_axes[1].sharey(bias_axes[0])
    bias_axes[1].tick_params(labelleft=False)
    bias_axes[1].autoscale()
    return figure


@apply_style
def plot_tuning_curves(trials: pd.DataFrame, label: str) -> Figure:
    """Plot R² per hyperparameter (section 3.4), and for a joint search also per trial.

    The hyperparameters are the columns of `trials` between `stage` and `r2`.
    """
    hyperparameters = list(trials.loc[:, "stage":"r2"].columns[1:-1])
    is_joint = bool((trials["stage"] == "joint").all())
    panel_count = len(hyperparameters) + is_joint
    row_count, column_count = (panel_count + 1) // 2, min(panel_count, 2)
    width = PAGE_WIDTH if column_count > 1 else COLUMN_WIDTH
    figure, grid = create_figure(
        label, row_count, column_count, width=width, height=2.2 * row_count + 0.3, squeeze=False
    )
    for axes, hyperparameter in zip(grid.flat, hyperparameters, strict=False):
        stage_trials = trials if is_joint else trials[trials["stage"] == hyperparameter]
        x = _set_categorical_ticks(axes, stage_trials[hyperparameter])
        _draw_trials(axes, x, stage_trials, "o" if is_joint else "o-")
        axes.set_xlabel(escape_mathtext(hyperparameter))
    if is_joint:
        axes = grid.flat[len(hyperparameters)]
        _draw_trials(axes, trials["trial"].to_numpy(), trials, "o")
        axes.step(trials["trial"], trials["r2"].cummax(), where="post", color=GREY)
        axes.set_xlabel("Trial (line: cumulative maximum)")
    for axes in grid.flat[panel_count:]:
        axes.remove()
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center")
    return figure


def _set_categorical_ticks(axes: Axes, values: pd.Series[Any]) -> Floats:
    """Set one x tick per distinct value, and return the x coordinates of `values`.

    The ticks are equally spaced, since a grid may be non-uniform or contain strings.
    """
    categories = list(dict.fromkeys(map(format_value, sort_values(values))))
    rotation = 90 if sum(len(category) + 1 for category in categories) > 50 else 0
    axes.set_xticks(range(len(categories)), map(escape_mathtext, categories), rotation=rotation)
    return np.array([categories.index(format_value(value)) for value in values], float)


def _draw_trials(axes: Axes, x: Floats, trials: pd.DataFrame, fmt: str) -> None:
    order = np.argsort(x, kind="stable")
    x, (r2, error) = x[order], trials[["r2", "r2_err"]].to_numpy(float)[order].T
    axes.errorbar(x, r2, error, fmt=fmt, color=BLUE, elinewidth=0.8)
    is_best = r2 == r2.max()
    style: dict[str, Any] = {"color": RED, "markersize": 8, "markerfacecolor": "none"}
    axes.plot(x[is_best], r2[is_best], "o", label="Highest score in the panel", **style)
    axes.set_ylabel(f"Five-fold {R2}")
