"""The inputs and caption of every figure in the report, computed from a study."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from halo_rf.figures import fits, galaxies, subsets
from halo_rf.figures.naming import Subset, format_bracketed, parse_rank
from halo_rf.paper.study import CENTRAL, Study, UnsupportedError
from halo_rf.samples.features import get_required_ranks
from halo_rf.types import Floats

_MAX_PLOTTED_RANKS = 20


@dataclass(frozen=True)
class FigureSpec:
    """A plotting function with its data bound, and a caption. `draw` takes the dataset's label."""

    draw: Callable[[str], Figure]
    caption: str


def _prepare_members(study: Study) -> FigureSpec:
    if np.isnan(study.candidates.log_mhalo).all():
        raise UnsupportedError("Figure 1 requires halo masses, but the dataset has none.")
    ranks = get_required_ranks(study.feature_names)[:_MAX_PLOTTED_RANKS] or [1]
    min_members = max(study.min_members, ranks[-1])
    return FigureSpec(
        partial(galaxies.plot_members_against_halo_mass, study.candidates, ranks, min_members),
        "Member galaxies against halo mass, before the mass and richness cuts. A curve is the "
        "median of one rank over the halos that have that rank, and its band spans the 16th to "
        "84th percentiles. Purple points are members; the dashed line is the fraction of halos "
        f"with at least {min_members} members.",
    )


def _prepare_holdout(study: Study) -> FigureSpec:
    return FigureSpec(
        partial(fits.plot_predicted_against_true, *study.holdout_predictions),
        f"Predicted against true mass for the holdout set ({study.holdout:.0%} of the halos), with "
        f"the features {format_bracketed(study.feature_names)}. The red line is the median, "
        "with the 16th to 84th percentiles; the dashed line is y = x.",
    )


def _prepare_residual_densities(study: Study) -> FigureSpec:
    pairs = [(CENTRAL, satellite) for satellite in study.require_satellites(1)]
    return FigureSpec(
        partial(fits.plot_residual_densities, _compute_residuals(study, (CENTRAL,), *pairs)),
        "Distributions of the out-of-fold residual for the central alone, and for the central "
        "paired with one satellite. σ is the standard deviation.",
    )


def _prepare_importances(study: Study) -> FigureSpec:
    return FigureSpec(
        partial(fits.plot_importances, study.importances),
        "Mean decrease in impurity (MDI) per feature, in a forest fitted to the whole sample. "
        "Error bars are the standard deviation over its trees.",
    )


def _prepare_top_subsets(study: Study) -> FigureSpec:
    if len(study.feature_names) < 2:
        raise UnsupportedError(
            f"Figure 5 requires at least 2 features, got only {study.feature_names[0]}."
        )
    return FigureSpec(
        partial(subsets.plot_top_subsets, study.search),
        "The four best subsets per size, for two or more features, offset horizontally. Points are "
        "the mean R² of five folds, and error bars are its standard error.",
    )


def _prepare_mass_contours(study: Study) -> FigureSpec:
    _, first_satellite, last_satellite = study.triple
    satellites = dict.fromkeys(
        [first_satellite, study.ranks[len(study.ranks) // 2], last_satellite]
    )
    predictions = _compute_predictions(study, *((CENTRAL, satellite) for satellite in satellites))
    sample = study.sample
    caption = (
        "Mean halo mass over the plane of the central and one satellite: true (thin lines), and "
        "predicted out of fold by the row's model (thick, light lines). Darker grey bins contain "
        "more halos. Where two lines of one colour diverge, that satellite provides information "
        "that the model lacks."
    )
    if sample.about.observed:
        caption += " Ranks below the detection limit accumulate at the left edge."
    return FigureSpec(
        partial(
            galaxies.plot_mass_contours,
            sample.features(study.ranks),
            sample.log_mhalo,
            predictions,
            sample.about.origin.magnitudes,
        ),
        caption,
    )


def _prepare_shallower_searches(study: Study) -> FigureSpec:
    results = {
        f"Down to rank {depth}: {result.block_sizes.sum():,} halos": result
        for depth, result in study.shallower_searches.items()
    }
    return FigureSpec(
        partial(subsets.plot_top_subset_panels, results),
        f"As Figure 5, down to rank {' and rank '.join(map(str, study.shallower_searches))} "
        "only. Halos are reselected with the same mass cuts, and the minimum richness for those "
        "ranks.",
    )


def _prepare_residuals_against_central(study: Study) -> FigureSpec:
    _, first_satellite, last_satellite = study.triple
    panels = [
        _compute_residuals(study, (CENTRAL,), study.triple, tuple(study.feature_names)),
        _compute_residuals(
            study, (CENTRAL, first_satellite), (CENTRAL, last_satellite), study.triple
        ),
    ]
    central = study.sample.features([CENTRAL])[CENTRAL].to_numpy()
    magnitudes = study.sample.about.origin.magnitudes
    return FigureSpec(
        partial(fits.plot_residuals_against_central, central, panels, magnitudes),
        "Out-of-fold residuals against the central galaxy. A line is one model's median, and its "
        "band spans the 16th to 84th percentiles. The dashed line is zero.",
    )


def _prepare_mass_functions(study: Study) -> FigureSpec:
    _, first_satellite, last_satellite = study.triple
    predictions = _compute_predictions(
        study, (CENTRAL,), (CENTRAL, first_satellite), (CENTRAL, last_satellite), study.triple
    )
    sample, last_rank = study.sample, parse_rank(last_satellite) or 1
    if not sample.about.observed and (boxes := sample.about.origin.boxes):
        # Use the resolution limit per box, instead of that of the coarsest box.
        mass_limits = np.array([box.resolved_above for box in boxes])
        sample = replace(sample, mass_limit=mass_limits[sample.dataset])
    return FigureSpec(
        partial(galaxies.plot_mass_functions, sample, predictions, last_rank),
        "Mean cumulative member counts, by predicted mass (columns), model (rows) and true mass "
        "(colours). Separated curves indicate information that the model lacks. The dotted line is "
        f"N = {last_rank}. A panel states the number of halos in its curves; bins of true mass "
        "with fewer than three halos are omitted.",
    )


def _prepare_shapley(study: Study) -> FigureSpec:
    return FigureSpec(
        partial(subsets.plot_shapley, study.shapley),
        "Shapley values: a feature's marginal contribution to R², averaged over all orderings of "
        "the features. They sum to the R² of the full feature set and, unlike MDI, are divided "
        "symmetrically between correlated features.",
    )


def _prepare_contenders(study: Study) -> FigureSpec:
    return FigureSpec(
        partial(subsets.plot_contenders, study.contenders),
        "The top subsets per size, in paired comparisons with the best. A subset is tied if its "
        "bar includes zero. The bar is the critical difference at the 5% level, corrected for the "
        "selection of the best among many. It is longer for a subset whose predictions differ more "
        "from those of the best, so a tied subset can have a lower R² than a significantly worse "
        "one.",
    )


def _prepare_tuning(study: Study) -> FigureSpec:
    return FigureSpec(
        partial(fits.plot_tuning_curves, study.tuning.trials),
        "The tuning trials of Table 2: the mean R² of five folds, with its standard error.",
    )


def _compute_predictions(study: Study, *feature_subsets: Subset) -> dict[Subset, Floats]:
    return {subset: study.predict_out_of_fold(subset) for subset in feature_subsets}


def _compute_residuals(study: Study, *feature_subsets: Subset) -> dict[Subset, Floats]:
    true_values = study.sample.log_mhalo
    return {subset: study.predict_out_of_fold(subset) - true_values for subset in feature_subsets}


# The keys are public: they name the output files.
FIGURE_BUILDERS: dict[str, Callable[[Study], FigureSpec]] = {
    "fig1": _prepare_members,
    "fig2": _prepare_holdout,
    "fig3": _prepare_residual_densities,
    "fig4": _prepare_importances,
    "fig5": _prepare_top_subsets,
    "fig6": _prepare_mass_contours,
    "fig7": _prepare_shallower_searches,
    "fig8": _prepare_residuals_against_central,
    "fig9": _prepare_mass_functions,
    "shapley": _prepare_shapley,
    "contenders": _prepare_contenders,
    "tuning": _prepare_tuning,
}
