"""The lazily computed, cached inputs of the paper's tables, figures and verdicts."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from halo_rf.errors import InputError, Setting
from halo_rf.figures.naming import Subset, parse_rank
from halo_rf.models.estimators import Estimator
from halo_rf.models.fitting import Problem, compute_importances
from halo_rf.samples.sample import Sample
from halo_rf.samples.select import apply_cuts, select_trainable
from halo_rf.search.efs import SearchSettings
from halo_rf.search.result import SearchResult
from halo_rf.search.tune import TuneSettings, Tuning
from halo_rf.search.workers import Parallel
from halo_rf.types import Floats, Progress, ignore_progress

CENTRAL = "sm1"


class UnsupportedError(InputError):
    """A table, figure or verdict cannot be computed from the study's data or settings."""


@dataclass(eq=False, repr=False)
class Study:
    """The paper's analysis of one dataset. `candidates` are its halos before the cuts."""

    candidates: Sample
    _: KW_ONLY
    feature_names: Sequence[str]
    min_members: int
    estimator: Estimator
    tune: TuneSettings
    efs: SearchSettings
    seed: int
    holdout: float
    is_holdout_unseen: bool = True  # false if the hyperparameters may have been tuned on it
    checkpoint_directory: Path | None = None
    parallel: Parallel = field(default_factory=Parallel)
    progress: Progress = ignore_progress
    _predictions: dict[Subset, Floats] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        provenance = self.candidates.about
        if not provenance.has_members:
            raise InputError(
                "The paper's analysis requires member galaxies, and a table with one row for each "
                "halo has none. Search its columns with efs instead."
            )
        if not provenance.target.is_halo_mass:
            raise InputError(
                f"The paper's tables and conclusions are about halo mass, got the target "
                f"{provenance.target.name}. Leave the target unset, or study it with efs."
            )

    @cached_property
    def selected_sample(self) -> Sample:
        """The halos that pass the cuts of section 2.2."""
        return apply_cuts(self.candidates, self.min_members)

    @cached_property
    def sample(self) -> Sample:
        """The training sample: the selected halos that have every feature."""
        return select_trainable(self.selected_sample, self.feature_names)

    @cached_property
    def problem(self) -> Problem:
        """The regression of halo mass on all the features of `sample`."""
        return Problem(self.sample, self.feature_names, self.estimator, self.seed, self.parallel)

    def is_computed(self, name: str) -> bool:
        """Return whether the cached property `name`, such as `"search"`, has been evaluated."""
        return name in vars(self)

    @cached_property
    def ranks(self) -> Subset:
        """The features that are ranks, in ascending order."""
        rank_names = filter(parse_rank, self.feature_names)
        return tuple(sorted(rank_names, key=lambda name: parse_rank(name) or 0))

    def require_satellites(self, min_count: int) -> Subset:
        """Return the satellite ranks. The features must include the central and `min_count`."""
        if CENTRAL not in self.ranks or len(self.ranks) <= min_count:
            raise UnsupportedError(
                f"It requires {CENTRAL} and {min_count} or more satellite ranks, got the features "
                f"{', '.join(self.feature_names)}."
            )
        return self.ranks[1:]

    @property
    def triple(self) -> Subset:
        """The paper's [127]: the central, with the first and the last satellite in use."""
        satellites = self.require_satellites(2)
        return CENTRAL, satellites[0], satellites[-1]

    @cached_property
    def search(self) -> SearchResult:
        """Exhaustive feature selection on the sample (section 4.2)."""
        return self.problem.search_subsets(self.efs, self.checkpoint_directory, self.progress)

    @cached_property
    def contenders(self) -> pd.DataFrame:
        """The top subsets of each size, and which of them are tied with the best."""
        return self.search.ties(self.seed)

    @cached_property
    def shapley(self) -> pd.DataFrame:
        """The Shapley value of each feature's contribution to R²."""
        if reason := self.search.shapley_skip_reason:
            raise UnsupportedError(reason)
        return self.search.shapley()

    @cached_property
    def shallower_searches(self) -> dict[int, SearchResult]:
        """The searches without the last two ranks and without the last one, by deepest rank.

        Each uses every halo with that many members (section 4.3).
        """
        self.require_satellites(4)  # so that a shallower search still has triples to compare
        searches = {}
        for ranks in (self.ranks[:-2], self.ranks[:-1]):
            if len(ranks) > 3 and (depth := parse_rank(ranks[-1])):
                always = tuple(name for name in self.efs.always if name in ranks)
                settings = self.efs.model_copy(update={"always": always})
                sample = apply_cuts(self.candidates, min(depth, self.min_members))
                problem = replace(self.problem, sample=sample, feature_names=ranks)
                searches[depth] = problem.search_subsets(
                    settings, self.checkpoint_directory, self.progress
                )
        return searches

    @cached_property
    def tuning(self) -> Tuning[Estimator]:
        """The hyperparameter search of section 3.4, on the halos outside the holdout."""
        if all(values is None for values in (self.estimator.grid | self.tune.grid).values()):
            raise UnsupportedError(
                f"The {self.estimator.name} model has no hyperparameters to tune."
            )
        return self.problem.tune(self.tune, self.holdout, self.progress)

    @cached_property
    def holdout_predictions(self) -> tuple[Floats, Floats]:
        """The true and the predicted masses of the halos held out of the fit (section 4.1)."""
        if not self.is_holdout_unseen:
            raise UnsupportedError(
                t"The tuning in {Setting('tuned')} may have used the held-out halos."
            )
        return self.problem.predict_holdout(self.holdout)

    @cached_property
    def importances(self) -> pd.DataFrame:
        """The MDI of each feature in a forest fitted to the whole sample (section 4.2)."""
        regressor, _ = self.problem.fit_estimator()
        if (importances := compute_importances(regressor, self.feature_names)) is None:
            raise UnsupportedError(
                f"MDI requires a forest, and the model is {self.estimator.name}."
            )
        return importances

    def predict_out_of_fold(self, subset: Subset) -> Floats:
        """Return each halo's out-of-fold mass from a model of the features in `subset`."""
        if subset not in self._predictions:
            search = self.search if self.is_computed("search") else None
            validation = self.problem.with_features(subset).cross_validate(search=search)
            self._predictions[subset] = validation.predicted
        return self._predictions[subset]
