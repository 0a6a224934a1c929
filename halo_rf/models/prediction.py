"""The prediction path that all models share: its options, the models' interface, and the result."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import pandas as pd
from pydantic import Field

from halo_rf.catalogs.catalog import Catalog, RequiredData
from halo_rf.config import Settings, load_preset
from halo_rf.errors import InputError, Setting, Text
from halo_rf.models.reference import (
    Reference,
    ReferenceComparison,
    compare_with_references,
    require_calibration,
)
from halo_rf.quantiles import BOUND_LEVELS, QuantilePrediction
from halo_rf.samples.sample import Provenance, Sample
from halo_rf.samples.select import collect_groups
from halo_rf.samples.selections import Selection
from halo_rf.statuses import Status
from halo_rf.targets import HALO_MASS, Target
from halo_rf.types import Bools, HaloMass, Ints


class PredictOptions(Settings):
    """The settings in `conf/predict.yaml` that change a prediction."""

    allow_mock: bool
    shift_dex: float = Field(ge=-1, le=1)
    transfer_scatter_dex: float | None = Field(ge=0, le=1)
    extra_scatter_dex: float = Field(ge=0, le=1)
    max_redshift_offset: float = Field(ge=0)
    calibrate: bool

    @classmethod
    def from_defaults(cls, **overrides: Any) -> Self:
        """Return the values in `conf/predict.yaml`, updated by `overrides`."""
        defaults = load_preset(".", "predict")
        return cls.parse({name: defaults[name] for name in cls.model_fields} | overrides)


@dataclass(frozen=True, kw_only=True, repr=False)
class Prediction:
    """A table with an estimate, its intervals and a status for each group, and its metadata."""

    table: pd.DataFrame
    provenance: Provenance  # of the groups
    target: Target = HALO_MASS
    reference: Reference
    model_description: str
    training_label: str
    is_in_sample: bool = False  # the groups include training halos
    hints: Mapping[Status, Text] = field(default_factory=dict)  # for the groups with no estimate
    notes: tuple[Text, ...] = ()  # what the intervals include, and what was not validated
    comparison: ReferenceComparison | None = None  # set by `compare_with_reference`
    uncalibrated_table: pd.DataFrame | None = None  # set if `table` is calibrated

    def compare_with_reference(self, *, calibrate: bool) -> Self:
        """Return a copy with `comparison` set and, with `calibrate`, corrected estimates."""
        if not self.target.is_halo_mass:
            raise InputError(
                t"Only halo masses can be calibrated, and this model estimates {self.target.name}. "
                t"Set {Setting('calibrate', False)}."
            )
        estimates = QuantilePrediction.from_frame(self.table)
        comparison = compare_with_references(estimates, self.reference.values)
        notes = list(self.notes)
        if comparison:
            notes.append(comparison.describe(is_applied=calibrate))
        if not calibrate:
            return replace(self, comparison=comparison, notes=tuple(notes))

        calibrated_estimates = require_calibration(comparison, self.reference).apply(estimates)
        table = self.table.assign(
            **calibrated_estimates.to_columns(), log_mhalo_uncalibrated=estimates.median
        )
        if "sigma_sys" in table:
            variance = calibrated_estimates.half_width**2 - table["sigma_stat"].to_numpy() ** 2
            table["sigma_sys"] = np.sqrt(np.maximum(variance, 0))
            notes.append(
                "The calibration changed the intervals, and sigma_sys includes that change."
            )
        return replace(
            self,
            table=table,
            uncalibrated_table=self.table,
            comparison=comparison,
            notes=tuple(notes),
        )


@runtime_checkable
class Predictor(Protocol):
    """The interface of `Model`, which is a fitted regressor, and of `FinderModel`."""

    @property
    def uri(self) -> str | None:
        """The registered version or the directory from which the model was loaded."""

    @property
    def required_columns(self) -> RequiredData:
        """The columns to read from a dataset, besides those that its selection requires."""

    @property
    def takes_members(self) -> bool:
        """Whether an input table has one row per galaxy. If not, it has one row per halo."""

    @property
    def ranks_by_mass(self) -> bool:
        """Whether rank 1 is the most massive member, even if another is marked as the central."""

    def resolve_selection(self, halo_mass: str | None = None, default: str = "200m") -> Selection:
        """Return the selection that forms this model's groups in a simulation.

        `halo_mass` is the requested mass definition. Without one, a model that can convert between
        definitions uses `default`.
        """

    def predict(
        self,
        sample: Sample,
        options: PredictOptions | None = None,
        *,
        halo_mass: HaloMass = "200m",
        has_central: Bools | None = None,
    ) -> Prediction:
        """Estimate the target for every group of `sample`, without calibration.

        `halo_mass` applies to a model that can convert between mass definitions. `has_central`
        (groups,) is false where the marked central is missing, and applies to a regressor.
        """


def compute_required_data(model: Predictor, selection: Selection) -> RequiredData:
    """Return the union of the data required by `model` and `selection`."""
    selection_data, model_data = selection.required_data, model.required_columns
    return selection_data.model_copy(
        update={
            "velocities": selection_data.velocities or model_data.velocities,
            "columns": tuple(dict.fromkeys(selection_data.columns + model_data.columns)),
            "halo_columns": selection_data.halo_columns + model_data.halo_columns,
            "all_columns": model_data.all_columns,
        }
    )


def predict_catalog(
    model: Predictor, catalog: Catalog, options: PredictOptions, selection: Selection, seed: int = 0
) -> Prediction:
    """Predict every group of a table, or the groups that `selection` forms in a simulation."""
    requires_geometry = compute_required_data(model, selection).geometry
    sample, has_central = collect_groups(
        catalog, selection, seed, requires_geometry, model.ranks_by_mass
    )
    prediction = model.predict(
        sample, options, halo_mass=selection.halo_mass, has_central=has_central
    )
    return prediction.compare_with_reference(calibrate=True) if options.calibrate else prediction


def build_prediction_table(
    sample: Sample,
    member_counts: Ints,
    estimate_table: pd.DataFrame,
    labels: Mapping[str, str],
    model_uri: str | None,
) -> pd.DataFrame:
    """Return the table of `predictions.csv`, given that of `build_estimate_table`.

    `labels` and `model_uri` become constant columns, so that the file is self-describing.
    """

    def build_constant_column(text: str) -> pd.Categorical[str]:
        return pd.Categorical.from_codes(np.zeros(len(sample), np.int8), pd.Index([text]))

    target_name = estimate_table.columns[0]
    columns: dict[str, Any] = {"halo_id": sample.halo_id}
    if sample.about.has_members:
        columns["n_members"] = member_counts
    columns |= {name: estimate_table[name] for name in (target_name, *BOUND_LEVELS, "status")}
    columns["dataset"] = pd.Categorical.from_codes(sample.dataset, pd.Index(sample.about.datasets))
    columns |= {name: build_constant_column(text) for name, text in labels.items()}
    columns |= {name: estimate_table[name] for name in ("sigma_stat", "sigma_sys")}
    if model_uri:
        columns["model_uri"] = build_constant_column(model_uri)
    return pd.DataFrame(columns, copy=False)
