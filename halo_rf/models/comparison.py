"""Scoring the estimators and the literature's mass proxies on the same halos."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from halo_rf.catalogs.catalog import UNSPECIFIED
from halo_rf.errors import InputError, Message, Setting
from halo_rf.identity import is_close
from halo_rf.models.estimators import Estimator, resolve_estimator
from halo_rf.models.fitting import Problem
from halo_rf.samples.features import get_max_rank
from halo_rf.samples.sample import Sample
from halo_rf.samples.select import MIN_HALOS
from halo_rf.search.compare import Comparison, Estimates, compare_estimates
from halo_rf.search.engines import describe_scale_problem
from halo_rf.search.folds import Split, make_folds
from halo_rf.types import Floats, Progress, ignore_progress

BASELINE_ESTIMATORS = ("forest", "smooth", "linear")


class _Candidate(NamedTuple):
    """A method to compare. Without an estimator, it is abundance matching on one feature."""

    feature_names: Sequence[str]
    estimator: Estimator | None


def compare_estimators(
    problem: Problem,
    satellite_counts: Sequence[int],
    test: Sample | None = None,
    progress: Progress = ignore_progress,
) -> Comparison:
    """Score the problem's estimator, `BASELINE_ESTIMATORS` and the proxies.

    Scores are out of fold, or else on `test` after training on the problem's sample.
    `satellite_counts` gives each N of the proxies "central plus N satellites".
    """
    sample, seed = problem.sample, problem.seed
    estimators = {name: resolve_estimator(name) for name in BASELINE_ESTIMATORS}
    estimators[problem.estimator.name] = problem.estimator
    candidates = {
        name: _Candidate(problem.feature_names, estimator) for name, estimator in estimators.items()
    } | _build_proxies(sample, satellite_counts)
    exclusions: dict[str, str | Message] = {
        name: reason
        for name, candidate in candidates.items()
        if (reason := _find_exclusion_reason(candidate.feature_names, sample, test))
    }
    candidates = {name: candidates[name] for name in candidates if name not in exclusions}
    if not candidates:
        raise InputError(t"Nothing can be compared. {exclusions[problem.estimator.name]}")

    samples, splits = [sample], make_folds(len(sample), seed)
    if test is not None:
        samples.append(_apply_training_depth(sample, test))
        splits = [(np.arange(len(sample)), len(sample) + np.arange(len(test)))]
    y, estimates = np.concatenate([dataset.y for dataset in samples]), []
    for index, (name, (feature_names, estimator)) in enumerate(candidates.items()):
        progress("Comparing", index, len(candidates))
        input_names = [*feature_names, *sample.get_context_names(feature_names)]
        x = pd.concat([dataset.features(input_names) for dataset in samples], ignore_index=True)
        if estimator is None:
            proxy = sample.about.origin.from_user_units(x.to_numpy()[:, 0])
            predicted = _match_abundance(proxy, y, splits)
        elif scale_warning := describe_scale_problem(x, estimator.build(seed)):
            exclusions[name] = scale_warning
            continue
        else:
            predicted = replace(problem, estimator=estimator).predict_splits(x, y, splits)
        estimates.append(Estimates(name, feature_names, predicted))
    progress("Comparing", len(candidates), len(candidates))
    return compare_estimates(y, estimates, splits, sample.about.target, exclusions)


def remove_training_halos(sample: Sample, test: Sample) -> Sample:
    """Return `test` without the halos that are also in `sample`, which would inflate its scores."""
    training_halos, test_halos = (
        pd.DataFrame({"id": dataset.halo_id.astype(str), "y": dataset.y})
        for dataset in (sample, test)
    )
    id_matches = test_halos.reset_index().merge(training_halos, on="id", suffixes=("", "_training"))
    is_same_halo = is_close(id_matches["y"], id_matches["y_training"])
    test_only = test.take(~test_halos.index.isin(id_matches["index"][is_same_halo]))
    if len(test_only) < MIN_HALOS:
        raise InputError(
            t"{len(test) - len(test_only):,} of the test dataset's {len(test):,} halos are "
            t"training halos. Choose another dataset, or another mock with "
            t"{Setting('test_dataset.seed', 1)}."
        )
    return test_only


def _build_proxies(sample: Sample, satellite_counts: Sequence[int]) -> dict[str, _Candidate]:
    """Return the literature's proxies. All use `smooth`, so that only their inputs differ."""
    if not sample.about.has_members:
        return {}
    proxy_features = {
        "central": ["sm1"],
        "central_gap1_2": ["sm1", "gap1_2"],
        "central_gap1_4": ["sm1", "gap1_4"],
        **{f"central_plus_{count}": [f"sum{count + 1}"] for count in satellite_counts},
        "total": ["total"],
        "richness": ["richness"],
    }
    smooth = resolve_estimator("smooth")
    proxies = {name: _Candidate(features, smooth) for name, features in proxy_features.items()}
    if sample.about.target.is_halo_mass:  # another target need not increase with stellar mass
        proxies["abundance_matching"] = _Candidate(["total"], None)
    return proxies


def _apply_training_depth(sample: Sample, test: Sample) -> Sample:
    """Return `test` with its mass limits raised to the lowest limit in `sample`."""
    if sample.about.origin.magnitudes != test.about.origin.magnitudes:
        raise InputError(
            t"One dataset has magnitudes and the other stellar masses. Give both the same "
            t"quantity, with {Setting('dataset.band')} or {Setting('dataset.columns')}."
        )
    return replace(test, mass_limit=np.maximum(test.mass_limit, sample.mass_limit.min()))


def _find_exclusion_reason(
    feature_names: Sequence[str], sample: Sample, test: Sample | None
) -> str | Message | None:
    """Return why `feature_names` cannot be scored without bias, or None if they can."""
    provenance = sample.about
    max_rank = get_max_rank(list(sample.get_member_features(feature_names)))
    if provenance.target.name in feature_names:
        return "Its features include the target."
    if provenance.has_members and not provenance.observed and max_rank > provenance.min_members:
        return Message(t"It requires {Setting('selection.min_members', max_rank)}.")
    if test is not None and sample.counts_members(feature_names):
        membership = provenance.origin.definitions.membership
        if membership == UNSPECIFIED or membership != test.about.origin.definitions.membership:
            return "It counts members, and the datasets' membership rules differ or are undeclared."
        if not test.mass_limit.max() <= sample.mass_limit.max() + 0.01:
            return "It counts members, and the test dataset's mass limit is higher or undeclared."
    return None


def _match_abundance(proxy: Floats, y: Floats, splits: Sequence[Split]) -> Floats:
    """Assign the n-th largest training target to the group with the n-th largest `proxy`."""
    predicted = np.full(len(y), np.nan)
    for train_indices, test_indices in splits:
        predicted[test_indices] = np.interp(
            proxy[test_indices], np.sort(proxy[train_indices]), np.sort(y[train_indices])
        )
    return predicted
