"""A fitted regressor with its intervals and its card."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from halo_rf.catalogs.catalog import RequiredData
from halo_rf.config import load_preset
from halo_rf.errors import InputError, Setting
from halo_rf.extensions import UserFunction, register_functions
from halo_rf.models import applicability, storage
from halo_rf.models.card import Card
from halo_rf.models.estimators import get_predict_function
from halo_rf.models.intervals import (
    Conditions,
    Intervals,
    cross_validate_intervals,
    tabulate_coverage,
)
from halo_rf.models.prediction import Prediction, PredictOptions, build_prediction_table
from halo_rf.models.reference import Reference
from halo_rf.models.transfer import describe_transfer, estimate_transfer_scatter
from halo_rf.models.validation import BUILTIN_MODEL_HINT, validate_sample
from halo_rf.quantiles import BOUND_LEVELS, EXACT_Z_SCORES, QuantilePrediction
from halo_rf.samples.sample import Provenance, Sample
from halo_rf.samples.select import compute_requirements
from halo_rf.samples.selections import Selection, parse_selection
from halo_rf.search.folds import make_folds
from halo_rf.statuses import Status, build_estimate_table
from halo_rf.threads import map_in_threads, split_rows
from halo_rf.types import Bools, Floats, HaloMass, Ints


@dataclass(frozen=True, repr=False)
class Model:
    """A fitted regressor, as `fit` returns and a registered version stores. It is a `Predictor`."""

    card: Card
    estimator: Any  # fitted; its inputs are `card.features`, then `card.context`
    intervals: Intervals
    fit_record: storage.FitRecord
    uri: str | None = None  # the registered version or directory from which it was loaded
    functions: tuple[UserFunction, ...] = ()  # the user-defined features and target that it uses

    def __repr__(self) -> str:
        card = self.card
        return (
            f"<Model {card.estimator['name']} of {card.target.name} from {len(card.features)} "
            f"feature(s) of {card.trained_on.label}: "
            f"RMSE {card.target.format_error(card.rmse_dex)}>"
        )

    def save(self, folder: str | Path) -> Path:
        """Write the directory `folder`, which `load_model` and `model_uri=` accept, and return it.

        It may overwrite an earlier model, but no other file, and no file that was edited since.
        """
        directory = Path(folder).expanduser()
        storage.write_model(directory, self.card, self.estimator, self.intervals, self.fit_record)
        return directory

    @classmethod
    def load(cls, directory: Path, trust: Sequence[str] = ()) -> Self:
        """Read a saved model. Code outside scikit-learn is imported only if `trust` names it."""
        return cls(*storage.read_model(directory, trust))

    @property
    def takes_members(self) -> bool:
        return self.card.trained_on.has_members

    @property
    def ranks_by_mass(self) -> bool:
        return self.card.trained_on.ranks_by_mass

    @property
    def required_columns(self) -> RequiredData:
        register_functions(*self.functions)
        card = self.card
        # Any column of a table may hold the target, against which the estimates are then scored.
        all_columns = not (card.target.is_halo_mass and self.takes_members)
        required_data = RequiredData(all_columns=all_columns)
        return compute_requirements(required_data, card.features, card.columns)

    def resolve_selection(self, halo_mass: str | None = None, default: str = "200m") -> Selection:
        """Return the training selection. `halo_mass` must be None or the training definition."""
        provenance = self.card.trained_on
        training_definition = provenance.origin.definitions.halo_mass
        if halo_mass not in (None, training_definition):
            raise InputError(
                t"{Setting('selection.halo_mass', halo_mass)} is invalid for this model, which "
                t"estimates only {training_definition} masses. Omit that setting, or use a model "
                t"that was trained with it. {BUILTIN_MODEL_HINT}"
            )
        return parse_selection(provenance.selection_settings or load_preset("selection", "paper"))

    def predict(
        self,
        sample: Sample,
        options: PredictOptions | None = None,
        *,
        halo_mass: HaloMass = "200m",
        has_central: Bools | None = None,
    ) -> Prediction:
        """Estimate the target for every group of `sample` for which the model is valid.

        `halo_mass` is ignored: masses have the training definition. `has_central` (groups,) is
        false where a group's marked central is missing.
        """
        register_functions(*self.functions)  # their names may have been rebound since the fit
        card, options = self.card, options or PredictOptions.from_defaults()
        sample, shift_dex = validate_sample(card, sample, options)
        transfer_dex = estimate_transfer_scatter(card, sample, options)
        sigma_sys = float(np.hypot(transfer_dex or 0, options.extra_scatter_dex))
        is_sigma_sys_known = transfer_dex is not None or options.extra_scatter_dex > 0
        central_mask = np.ones(len(sample), dtype=bool) if has_central is None else has_central

        def predict_block(block: slice) -> tuple[Ints, pd.DataFrame]:
            groups = applicability.match_training_depth(card, sample.take(block), shift_dex)
            member_counts = applicability.count_members(groups)
            status_codes = applicability.classify_inputs(
                card, groups, member_counts, central_mask[block], options.max_redshift_offset
            )
            estimates, status_codes = self._estimate_valid_groups(groups, status_codes)
            return member_counts, build_estimate_table(
                estimates.add_variance(sigma_sys**2, EXACT_Z_SCORES),
                estimates.half_width,
                sigma_sys if is_sigma_sys_known else np.nan,
                status_codes,
                card.target.name,
            )

        block_results = map_in_threads(predict_block, split_rows(len(sample)))
        member_counts = np.concatenate([counts for counts, _ in block_results])
        estimate_table = pd.concat([table for _, table in block_results], ignore_index=True)
        return Prediction(
            table=build_prediction_table(
                sample, member_counts, estimate_table, card.labels, self.uri
            ),
            provenance=sample.about,
            target=card.target,
            reference=self._build_reference(sample),
            model_description=card.describe(),
            training_label=card.trained_on.label,
            is_in_sample=card.overlaps_training_data(sample),
            hints=applicability.build_hints(card, sample, estimate_table, shift_dex),
            notes=describe_transfer(card, sample, transfer_dex, options.extra_scatter_dex),
        )

    @cached_property
    def _predict_function(self) -> Callable[[Floats], Floats]:
        """The fastest equivalent of `estimator.predict`."""
        return get_predict_function(self.estimator)

    def _estimate_valid_groups(
        self, sample: Sample, status_codes: Ints
    ) -> tuple[QuantilePrediction, Ints]:
        """Estimate the groups whose status is OK, and return all estimates and updated statuses."""
        card, status_codes = self.card, status_codes.copy()
        median = np.full(len(sample), np.nan)
        offsets = np.full((len(sample), len(BOUND_LEVELS)), np.nan)
        if (is_valid := status_codes == Status.OK).any():
            groups = sample.take(is_valid)
            inputs = groups.compute_features((*card.features, *card.context)).to_numpy()
            is_finite = np.isfinite(inputs).all(axis=1, keepdims=True)
            predicted = self._predict_function(np.where(is_finite, inputs, 0))
            conditions = build_conditions(groups, predicted, card.trained_on)
            median[is_valid] = predicted
            offsets[is_valid] = self.intervals.predict(conditions).offsets
            status_codes[is_valid] = applicability.classify_estimates(
                card, groups, inputs, predicted
            )
        return QuantilePrediction(median, offsets), status_codes

    def _build_reference(self, sample: Sample) -> Reference:
        """Return the target values in `sample`, converted to the training mass definition."""
        values = self.card.get_target_values(sample)
        if not self.card.target.is_halo_mass:
            return Reference(values=values)
        return Reference.from_masses(
            values,
            sample.redshift,
            sample.about.origin.definitions.halo_mass,
            self.card.trained_on.origin.definitions.halo_mass,
        )


def build_conditions(
    sample: Sample, predicted: Floats, trained_on: Provenance | None = None
) -> Conditions:
    """Return the conditions of `sample`'s intervals, for a model of `trained_on` or of `sample`.

    A selection inside the true halo radius counts members far deeper than any observed catalogue
    does, so the intervals of such a model do not depend on the member count.
    """
    provenance = trained_on or sample.about
    if provenance.observed:
        return Conditions(predicted, sample.members.counts, sample.mass_limit)
    is_member_table = provenance.has_members and not provenance.origin.boxes
    return Conditions(predicted, sample.members.counts if is_member_table else None)


def compute_coverage(sample: Sample, out_of_fold: Floats, seed: int) -> pd.DataFrame:
    """Return the coverage table of `out_of_fold` (halos,), with cross-validated intervals."""
    folds = make_folds(len(sample), seed)
    estimates = cross_validate_intervals(build_conditions(sample, out_of_fold), sample.y, folds)
    return tabulate_coverage(sample.y, estimates, sample.members.counts)
