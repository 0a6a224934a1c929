"""The contents, labels and rendering of figures."""

import logging
import re
import subprocess
import sys
from dataclasses import replace

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.text import Text

from halo_rf.catalogs.catalog import Origin
from halo_rf.figures.fits import (
    plot_comparison,
    plot_importances,
    plot_predicted_against_true,
    plot_residuals_against_central,
    plot_tuning_curves,
)
from halo_rf.figures.galaxies import Histogram2D, compute_cumulative_counts
from halo_rf.figures.style import compute_running_percentiles, render_figure
from halo_rf.figures.subsets import plot_contenders, plot_top_subsets
from halo_rf.paper.report import Report
from halo_rf.targets import Target

PLOT_SCRIPT = """
import sys, matplotlib, numpy
matplotlib.rcParams["font.size"] = 20
expected = dict(dict.items(matplotlib.rcParams))
from halo_rf.figures import fits, galaxies, style, subsets
style.render_figure(fits.plot_predicted_against_true(numpy.arange(9.0), numpy.arange(9.0), "x"))
assert dict(dict.items(matplotlib.rcParams)) == expected
assert "matplotlib.pyplot" not in sys.modules
"""


def get_text(figure):
    return "\n".join(text.get_text() for text in figure.findobj(Text))


@pytest.fixture(scope="module")
def study(make_sample, make_study):
    return make_study(make_sample(400))


def test_render_figure_returns_pdf_and_png_without_side_effects(caplog):
    expected_params = dict(matplotlib.rcParams)
    figure = plot_predicted_against_true(np.arange(9.0), np.arange(9.0), r"mock $\undf$")
    assert figure._repr_png_().startswith(b"\x89PNG")
    with caplog.at_level(logging.INFO):
        files = render_figure(figure)
    assert files["pdf"].startswith(b"%PDF")
    assert files["png"].startswith(b"\x89PNG")
    assert dict(matplotlib.rcParams) == expected_params
    assert not caplog.records


@pytest.mark.slow
def test_import_and_plot_preserve_rcparams():
    subprocess.run([sys.executable, "-c", PLOT_SCRIPT], check=True)


@pytest.mark.filterwarnings("error")
def test_labels_escape_user_supplied_names(study):
    name, values = r"$\undf$ log(M*)", np.linspace(0, 1e14, 50)
    target = Target(name=name, unit="$")
    importances = pd.DataFrame({"feature": [name], "mdi": 1.0, "mdi_std": 0.1})
    scores = pd.DataFrame({"model": [name], "rmse": 1.0, "rmse_err": 0.1})
    bias = scores[["model"]].assign(against="true", bias=0.1, **{name: 1.0})
    result = replace(study.search, features=tuple(f"{name} {suffix}" for suffix in "tuvwxyz"))
    for figure in (
        plot_predicted_against_true(values, values[::-1], "", target),
        plot_comparison(scores, bias, "", target),
        plot_importances(importances, ""),
        plot_top_subsets(result, ""),
        plot_contenders(result.ties().query("n_features == 3"), ""),
    ):
        figure.draw_without_rendering()
        assert r"\$\undf\$" in get_text(figure)
        assert not re.search("dex|halo mass", get_text(figure))
        assert max(figure.get_size_inches()) < 7.2


def test_fig8_abbreviates_long_legend_labels():
    x = np.linspace(0, 1, 100)
    panel = {("sm1",): x, ("sm1", "median_radius", "total_500kpc"): x}
    legend = plot_residuals_against_central(x, [panel] * 2, False, "").axes[0].get_legend()
    assert [text.get_text() for text in legend.texts] == ["[1]", "3 features"]


def test_contender_bar_includes_zero_iff_tied(study):
    for axes in plot_contenders(study.contenders, "").axes:
        tied_bars, worse_bars = (bars.lines[2][0].get_segments() for bars in axes.containers)
        assert tied_bars
        assert all(bar[:, 0].max() >= 0 for bar in tied_bars)
        assert all(bar[:, 0].max() < 0 for bar in worse_bars)


def test_fig9_counts_only_plotted_halos(study):
    true_values, predicted = study.sample.log_mhalo, study.predict_out_of_fold(("sm1",))
    panel_masses = true_values[np.abs(predicted - 14) <= 0.25]
    counts = np.histogram(panel_masses, np.linspace(13.55, 14.45, 7))[0]
    expected_count = counts[counts >= 3].sum()
    assert 0 < expected_count < len(panel_masses)
    text = Report(study).figure("fig9").axes[2].texts[0].get_text()
    assert text == f"Model [1]\n{expected_count} halos"


def test_stamp_is_optional_except_for_mock(make_sample, make_study):
    def get_stamp(origin, **options):
        report = Report(make_study(make_sample(30, origin=origin)), **options)
        return report.figure("fig1").get_suptitle()

    assert get_stamp(None) == "toy"
    assert get_stamp(None, stamp=False) == ""
    assert "not real data" in get_stamp(Origin(name="mock", is_mock=True), stamp=False)


def test_fig2_shows_scores():
    true_values = np.linspace(12, 15, 200)
    text = get_text(plot_predicted_against_true(true_values, true_values + 0.1, "x"))
    assert "RMSE = 0.100 dex" in text
    assert f"= {1 - 0.01 / true_values.var():.3f}" in text


def test_fig3_densities_integrate_to_one(study):
    lines = Report(study).figure("fig3").axes[0].lines
    areas = [np.trapezoid(line.get_ydata(), line.get_xdata()) for line in lines]
    np.testing.assert_allclose(areas, np.ones(7), atol=0.01)


def test_fig4_has_one_bar_per_feature():
    frame = pd.DataFrame({"feature": ["sm1", "total"], "mdi": [0.7, 0.3], "mdi_std": [0.1, 0.1]})
    assert [bar.get_height() for bar in plot_importances(frame, "x").axes[0].patches] == [0.7, 0.3]


def test_fig5_labels_top_four_and_omits_single_features(study):
    labels = [text.get_text() for text in plot_top_subsets(study.search, "x").axes[0].texts]
    assert len(labels) == 4 * 5 + 1
    assert "[1234567]" in labels
    assert "[1]" not in labels


def test_fig5_labels_custom_target(study):
    result = replace(study.search, target=Target(name="spin"))
    assert plot_top_subsets(result, "").axes[0].get_ylabel().endswith("of spin")


def test_fig5_shows_single_features_if_max_size_is_one(make_sample, make_study):
    result = make_study(make_sample(100), search={"max_size": 1}).search
    assert len(plot_top_subsets(result, "x").axes[0].texts) == 4


def test_empty_panels_are_annotated(make_sample, make_study):
    sample = make_sample(20)
    report = Report(make_study(replace(sample, log_mhalo=sample.log_mhalo - 3)))
    assert get_text(report.figure("fig9")).count("No halos") == 12
    assert "Too few halos" in get_text(report.figure("fig2"))


def test_magnitude_axes_are_labelled_and_inverted(make_sample, make_study):
    study = make_study(make_sample(100, origin=Origin(name="toy", magnitudes=True)))
    for figure_name in ("fig6", "fig8", "fig9"):
        figure = Report(study).figure(figure_name)
        faint_limit, bright_limit = figure.axes[0].get_xlim()
        assert bright_limit < faint_limit < 0
        assert "Magnitude" in get_text(figure)


@pytest.mark.parametrize(("strategy", "panel_count"), [("sequential", 4), ("joint", 5)])
def test_tuning_curves_have_one_panel_per_stage(study, strategy, panel_count):
    settings = study.tune.model_copy(update={"strategy": strategy, "n_trials": 8})
    figure = plot_tuning_curves(replace(study, tune=settings).tuning.trials, "x")
    assert len(figure.axes) == panel_count
    assert "none" in get_text(figure)


def test_tuning_curves_accept_non_numeric_hyperparameters():
    values = {"loss": ["$a", "huber", "$a"], "layers": [(8,), (8, 8), None], "rate": [1, 0.1, 0.01]}
    trials = pd.DataFrame({"trial": range(3), "stage": "joint", **values, "r2": 0.5, "r2_err": 0.1})
    figure = plot_tuning_curves(trials, "")
    ticks = [[tick.get_text() for tick in axes.get_xticklabels()] for axes in figure.axes[:3]]
    assert ticks == [[r"\$a", "huber"], ["(8,)", "(8, 8)", "none"], ["0.01", "0.1", "1.0"]]
    assert not any(axes.get_legend() for axes in figure.axes)


@given(st.integers(0, 1000))
def test_cumulative_counts_match_brute_force(make_sample, seed):
    rng = np.random.default_rng(seed)
    halos = replace(make_sample(9), mass_limit=rng.choice([np.nan, 7.0, 9.5], 9))
    groups = np.split(halos.members.log_mstar, halos.members.offsets[1:-1])
    thresholds = np.r_[rng.uniform(5, 13, 5), 7.0]
    mean_counts = compute_cumulative_counts(halos, thresholds)
    for threshold, actual in zip(thresholds, mean_counts, strict=True):
        pairs = zip(groups, halos.mass_limit, strict=True)
        counts = [np.sum(group > threshold) for group, limit in pairs if not limit > threshold]
        np.testing.assert_allclose(actual, np.mean(counts) if len(counts) >= 4.5 else np.nan)


def test_smoothed_mean_recovers_linear_gradient():
    x, y = np.random.default_rng(0).random((2, 20_000))
    histogram = Histogram2D(x, y)
    actual = histogram.compute_smoothed_mean(x)[5, 3:-3]
    np.testing.assert_allclose(actual, histogram.bin_centers[0][3:-3], atol=0.01)


def test_running_percentiles_are_nan_in_sparse_bins():
    x, edges = np.r_[np.zeros(101), 2.0], np.array([0.0, 1, 2])
    dense_bin, sparse_bin = compute_running_percentiles(x, np.arange(102.0), edges)
    assert dense_bin.tolist() == [0, 16, 50, 84]
    assert np.isnan(sparse_bin).all()
