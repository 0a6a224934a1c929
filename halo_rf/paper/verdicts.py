"""Hypothesis tests of the paper's conclusions (section 6) on the results of a study.

A conclusion is tested by one or more `Evidence` items: a statistic, its standard error, and the
margin with which it is compared.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from enum import StrEnum
from math import comb

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from halo_rf.errors import Setting
from halo_rf.figures.naming import Subset, format_bracketed, parse_rank
from halo_rf.paper.study import CENTRAL, Study, UnsupportedError
from halo_rf.search.result import SIGNIFICANCE_LEVEL, SearchResult, parse_subset
from halo_rf.types import Floats

# Thresholds for the paper's qualitative terms "barely" and "much more".
_NEGLIGIBLE_ERROR_FRACTION = 0.05  # of the squared error
_SIMILAR_GAIN_FRACTION = 0.25  # of the best satellite's R² gain over the central alone
_APERTURE_DESCRIPTIONS = {  # by column name, in order of preference
    "cylinder_richness": "galaxies in a fixed cylinder (1 Mpc, ±1000 km/s)",
    "sphere_richness": "galaxies in a fixed sphere of 1 Mpc",
}


class Outcome(StrEnum):
    """The result of a test, in ascending order of support for the conclusion."""

    NOT_JUDGED = "not judged"
    FAILS = "fails"
    INCONCLUSIVE = "too close to call"
    HOLDS = "holds"


@dataclass(frozen=True)
class Evidence:
    """A statistic that must be above, or below, a margin. The fields are `verdicts.csv` columns."""

    quantity: str
    value: float
    error: float
    margin: float
    tolerance: float  # the critical value of |value - margin| at the 5% level
    must_exceed: bool = True
    decides: bool = True  # false if the statistic is reported only for comparison

    @property
    def outcome(self) -> Outcome:
        """The outcome of this statistic alone."""
        if abs(self.value - self.margin) <= self.tolerance:
            return Outcome.INCONCLUSIVE
        return Outcome.HOLDS if (self.value > self.margin) == self.must_exceed else Outcome.FAILS

    def format_estimate(self) -> str:
        """Return the value with its standard error."""
        return f"{self._format_number(self.value)} ± {self._format_number(self.error)}"

    def format_decision_rule(self) -> str:
        """Return the margin, and the thresholds beyond which the conclusion holds or fails."""
        if not self.decides:
            return "For comparison only."
        above_text = f"above {self._format_number(self.margin + self.tolerance)}"
        below_text = f"below {self._format_number(self.margin - self.tolerance)}"
        accept_region, reject_region = (
            (above_text, below_text) if self.must_exceed else (below_text, above_text)
        )
        margin = self._format_number(self.margin) if self.margin else "0"
        return f"Margin {margin}: holds {accept_region}, fails {reject_region}."

    def __str__(self) -> str:
        return f"{self.quantity}: {self.format_estimate()}. {self.format_decision_rule()}"

    def _format_number(self, number: float) -> str:
        """Format `number` with the decimals needed for two significant digits of the error."""
        decimals = int(np.clip(1 - np.floor(np.log10(self.error or 1e-3)), 2, 8))
        return f"{number:.{decimals}f}".replace("-", "−")


@dataclass(frozen=True)
class Verdict:
    """A conclusion with its evidence, or with the reason that its test was skipped."""

    key: str
    claim: str
    evidence: Sequence[Evidence] = ()
    skip_reason: str = ""

    @property
    def outcome(self) -> Outcome:
        """The least supportive outcome among the evidence that decides."""
        outcomes = [evidence.outcome for evidence in self.evidence if evidence.decides]
        return min(outcomes, key=list(Outcome).index, default=Outcome.NOT_JUDGED)


def evaluate_claims(study: Study) -> list[Verdict]:
    """Return the verdicts of `study` on all conclusions, in the paper's order."""
    verdicts = []
    for key, (claim, compute_evidence) in _CLAIMS.items():
        try:
            _validate_predictive_power(study)
            verdicts.append(Verdict(key, claim, compute_evidence(study)))
        except UnsupportedError as error:
            verdicts.append(Verdict(key, claim, skip_reason=str(error)))
    return verdicts


def build_verdict_table(verdicts: Sequence[Verdict]) -> pd.DataFrame:
    """Return `verdicts.csv`: one row per evidence item, and one per skipped conclusion."""
    evidence_columns = [field.name for field in fields(Evidence)]
    return pd.DataFrame(
        {"key": verdict.key, "claim": verdict.claim, "verdict": str(verdict.outcome)}
        | evidence_values
        | {"why_not": verdict.skip_reason}
        for verdict in verdicts
        for evidence_values in [asdict(evidence) for evidence in verdict.evidence] or [{}]
    ).reindex(columns=["key", "claim", "verdict", *evidence_columns, "why_not"])


def _test_best_single_galaxy(study: Study) -> list[Evidence]:
    study.require_satellites(1)
    return [_compare_with_alternatives(study, study.search, 1, (CENTRAL,), "a satellite alone")]


def _test_satellite_gain(study: Study) -> list[Evidence]:
    study.require_satellites(1)
    margin = _NEGLIGIBLE_ERROR_FRACTION * (1 - _get_scores_with_central(study, 1)[(CENTRAL,)])
    return [_compare_subsets(study, _get_all_ranks(study), (CENTRAL,), margin, must_exceed=True)]


def _test_best_pair(study: Study) -> list[Evidence]:
    study.require_satellites(2)
    description = "a pair without the central"
    return [_compare_with_alternatives(study, study.search, 2, (CENTRAL,), description)]


def _test_satellite_equivalence(study: Study) -> list[Evidence]:
    study.require_satellites(2)
    scores = _get_scores_with_central(study, 2)
    best_pair, *_, worst_pair = scores
    best_r2 = scores[best_pair]
    gain = best_r2 - _get_scores_with_central(study, 1)[(CENTRAL,)]
    margin = max(_SIMILAR_GAIN_FRACTION * gain, _NEGLIGIBLE_ERROR_FRACTION * (1 - best_r2))
    comparison_count = comb(len(scores), 2)
    evidence = _compare_subsets(
        study, best_pair, worst_pair, margin, must_exceed=False, comparison_count=comparison_count
    )
    quantity = f"{evidence.quantity}, the best and worst pairs with the central"
    return [replace(evidence, quantity=quantity)]


def _test_best_triple(study: Study) -> list[Evidence]:
    study.require_satellites(3)
    shallower_results = list(study.shallower_searches.values()) if len(study.ranks) > 4 else []
    evidence = []
    for result in (study.search, *reversed(shallower_results)):
        ranks = [name for name in study.ranks if name in result.features]
        triple = (*ranks[:2], ranks[-1])
        description = f"another triple of the top {parse_rank(ranks[-1])}"
        evidence.append(_compare_with_alternatives(study, result, 3, triple, description))
    return evidence


def _test_small_subset_sufficiency(study: Study) -> list[Evidence]:
    study.require_satellites(4)
    scores = _get_scores_with_central(study, 3) | _get_scores_with_central(study, 4)
    best_subset = max(scores, key=scores.__getitem__)
    margin = _NEGLIGIBLE_ERROR_FRACTION * (1 - scores[best_subset])
    return [_compare_subsets(study, _get_all_ranks(study), best_subset, margin, must_exceed=False)]


def _test_mass_function_independence(study: Study) -> list[Evidence]:
    study.require_satellites(3)
    ranks = study.sample.features(study.ranks).add_suffix(", the most correlated rank,")
    return [
        replace(_test_partial_correlation(study, study.triple, ranks), must_exceed=False),
        replace(_test_partial_correlation(study, (CENTRAL,), ranks), decides=False),
    ]


def _test_faint_member_information(study: Study) -> list[Evidence]:
    """Test the richness in a fixed aperture, since that within the true radius leaks the mass."""
    sample = study.sample
    if sample.members.counts.max() <= (last_rank := parse_rank(study.triple[-1]) or 1):
        raise UnsupportedError(f"No halo has members beyond rank {last_rank}.")

    def test_richness(description: str, log_counts: Floats) -> Evidence:
        frame = pd.DataFrame({f"the number of {description}": log_counts})
        return _test_partial_correlation(study, study.triple, frame, is_richness=True)

    log_richness = sample.features(["richness"])["richness"].to_numpy()
    if sample.about.origin.definitions.membership.startswith("cylinder"):
        return [test_richness("members in a fixed cylinder", log_richness)]
    member_evidence = test_richness("members within the mass-dependent boundary", log_richness)
    for column, description in _APERTURE_DESCRIPTIONS.items():
        if column in sample.columns:
            aperture_evidence = test_richness(description, np.log10(sample.columns[column].clip(1)))
            return [aperture_evidence, replace(member_evidence, decides=False)]
    raise UnsupportedError(
        "The test requires galaxy counts in a fixed aperture, but the sample has only halo "
        f"members. Their number has a correlation of {member_evidence.format_estimate()} with "
        "true mass at fixed prediction, but the halo boundary depends on mass, which leaks the "
        "target."
    )


# The keys are stored in `verdicts.csv`, and are the anchors in the report.
_CLAIMS: dict[str, tuple[str, Callable[[Study], list[Evidence]]]] = {
    "central_is_best": (
        "The central is the most informative single galaxy.",
        _test_best_single_galaxy,
    ),
    "satellites_help": ("Satellites improve on the central alone.", _test_satellite_gain),
    "best_pair_has_central": ("The best pair is the central with a satellite.", _test_best_pair),
    "no_outstanding_satellite": (
        "Paired with the central, all satellites give a similar improvement.",
        _test_satellite_equivalence,
    ),
    "best_triple": (
        "The best triple is the central, the second and the last rank, at every depth.",
        _test_best_triple,
    ),
    "few_are_enough": (
        "The central with two or three satellites is nearly as accurate as all ranks.",
        _test_small_subset_sufficiency,
    ),
    "triple_fixes_mass_function": (
        "The best triple largely determines the mass function of the top ranks.",
        _test_mass_function_independence,
    ),
    "faint_members_add_more": (
        "Fainter members provide additional information about halo mass.",
        _test_faint_member_information,
    ),
}


def _validate_predictive_power(study: Study) -> None:
    r2, error = study.search.table[["r2", "r2_err"]].iloc[0]
    if r2 <= 2 * error:
        raise UnsupportedError(
            f"No subset predicts halo mass: the best R² is {r2:.3f} ± {error:.3f}."
        )


def _build_missing_subsets_error(size: int) -> UnsupportedError:
    return UnsupportedError(
        t"{Setting('efs.max_size')} or {Setting('efs.always')} excluded subsets of size {size}."
    )


def _get_scores_with_central(study: Study, size: int) -> dict[Subset, float]:
    """Return R², in descending order, of all subsets of `size` ranks that contain the central."""
    table = study.search.table
    scores = {}
    for features, r2 in table.loc[table["n_features"] == size, ["features", "r2"]].to_numpy():
        subset = tuple(parse_subset(features))
        if CENTRAL in subset and set(subset) <= set(study.ranks):
            scores[subset] = r2
    if len(scores) < comb(len(study.ranks) - 1, size - 1):
        raise _build_missing_subsets_error(size)
    return scores


def _get_all_ranks(study: Study) -> Subset:
    """Return the subset of all ranks. Raise UnsupportedError if the search excluded it."""
    return next(iter(_get_scores_with_central(study, len(study.ranks))))


def _compare_with_alternatives(
    study: Study, result: SearchResult, size: int, required_ranks: Subset, description: str
) -> Evidence:
    """Compare the best subset of `size` ranks that contains `required_ranks` with the others.

    `description` describes those other subsets in the report.
    """
    ranks = [name for name in study.ranks if name in result.features]
    if (test := result.evaluate_hypothesis(size, required_ranks, ranks, seed=study.seed)) is None:
        raise _build_missing_subsets_error(size)
    quantity = f"{_describe_difference(test.subset, test.alternative)}, {description}"
    return Evidence(quantity, test.delta_r2, test.err, 0.0, test.margin)


def _compare_subsets(
    study: Study,
    subset: Subset,
    baseline: Subset,
    margin: float,
    *,
    must_exceed: bool,
    comparison_count: int = 1,
) -> Evidence:
    """Compare the paired difference in R² between `subset` and `baseline` with `margin`."""
    value, error = study.search.difference(subset, baseline)
    tolerance = _compute_critical_value(study.search.dof, comparison_count) * error
    quantity = _describe_difference(subset, baseline)
    return Evidence(quantity, value, error, margin, tolerance, must_exceed)


def _describe_difference(subset: str | Subset, baseline: str | Subset) -> str:
    return f"R² of {format_bracketed(subset)} minus that of {format_bracketed(baseline)}"


def _test_partial_correlation(
    study: Study, subset: Subset, variables: pd.DataFrame, is_richness: bool = False
) -> Evidence:
    """Test the column of `variables` that correlates most with true mass at fixed prediction.

    The prediction is that of `subset`. The mass limit is also controlled for, if it is an input of
    that model or, with `is_richness`, of the richness.
    """
    sample = study.sample
    controls = [study.predict_out_of_fold(subset)]
    if sample.get_context_names(["richness"] if is_richness else subset):
        controls.append(sample.mass_limit)
    correlations = np.abs(
        compute_partial_correlations(
            sample.log_mhalo, variables.to_numpy(), np.column_stack(controls)
        )
    )
    dof = len(sample) - 3 - 3 * len(controls)  # Fisher's n - 3, minus the fitted cubic terms
    # The standard error under the null hypothesis, in which the correlation equals the margin.
    error = (1 - _NEGLIGIBLE_ERROR_FRACTION) / np.sqrt(dof)
    margin = np.sqrt(_NEGLIGIBLE_ERROR_FRACTION)
    quantity = (
        f"Correlation of {variables.columns[int(correlations.argmax())]} with true mass, at a "
        f"fixed prediction from {format_bracketed(subset)}"
    )
    tolerance = _compute_critical_value(dof, len(correlations)) * error
    return Evidence(quantity, correlations.max(), error, margin, tolerance)


def _compute_critical_value(dof: int, comparison_count: int) -> float:
    """Return the two-sided critical value of Student's t, with the Bonferroni correction."""
    return float(stdtrit(dof, 1 - SIGNIFICANCE_LEVEL / 2 / comparison_count))


def compute_partial_correlations(y: Floats, x: Floats, controls: Floats) -> Floats:
    """Return the correlations of `y` with the columns of `x`, after regressing out `controls`.

    The shapes are (n,), (n, k) and (n, m), and the result is (k,). The regression is cubic.
    """
    centered_controls = controls - controls.mean(axis=0)
    design = np.column_stack(
        [np.ones(len(y)), centered_controls, centered_controls**2, centered_controls**3]
    )
    responses = np.column_stack([y, x])
    residuals = responses - design @ np.linalg.lstsq(design, responses)[0]
    norms = np.linalg.norm(residuals, axis=0)
    norms[norms < 1e-8] = np.inf  # a constant residual has zero correlation
    return np.asarray(residuals[:, 0] @ residuals[:, 1:] / (norms[0] * norms[1:]))
