"""Loading models, and estimating masses for a catalogue of groups or for a survey."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from halo_rf.api.catalogs import load_catalog
from halo_rf.api.interface import (
    format_errors_as_keywords,
    is_table,
    require_instance,
    validate_seed,
    wrap_in_sequence,
)
from halo_rf.catalogs.catalog import Catalog, RequiredData
from halo_rf.catalogs.load import load_dataset, parse_dataset
from halo_rf.config import load_default, load_preset
from halo_rf.errors import InputError, Message, Setting, format_keyword
from halo_rf.models.intervals import tabulate_coverage
from halo_rf.models.prediction import Prediction, PredictOptions, Predictor, predict_catalog
from halo_rf.quantiles import QuantilePrediction
from halo_rf.results import Figures, Tables
from halo_rf.samples.selections import Selection
from halo_rf.types import Bools, HaloMass, Progress, ignore_progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from halo_rf.api.survey_groups import SurveyGroups
    from halo_rf.models.finder_model import FinderModel
    from halo_rf.models.model import Model


class PredictionResult(Prediction):
    """A `Prediction` that is a `Result`. Its reference scores precede any calibration."""

    def to_frame(self) -> pd.DataFrame:
        """Return the table, with the model's description, the notes and the hints in `attrs`."""
        frame = self.table.copy(deep=False)
        frame.attrs = {
            "model": self.model_description,
            "caveats": [Message(note).format(format_keyword) for note in self.notes],
            "remedies": {
                status.label: Message(hint).format(format_keyword)
                for status, hint in self.hints.items()
            },
        }
        return frame

    def get_tables(self) -> Tables:
        """Return `predictions` and, if any estimate has a reference value, `reference`."""
        tables = {"predictions": self.table}
        if self._reference_mask.any():
            tables["reference"] = self._score_references()
        return tables

    def get_figures(self) -> Figures:
        """Return `reference`, if any estimate has a reference value."""
        return {"reference": self._plot_references} if self._reference_mask.any() else {}

    @property
    def _reference_mask(self) -> Bools:
        """The groups that have both an estimate and a reference value."""
        return np.isfinite(self.reference.values + self.table[self.target.name].to_numpy())

    @property
    def _scored_table(self) -> pd.DataFrame:
        """The uncalibrated rows of `_reference_mask`."""
        table = self.table if self.uncalibrated_table is None else self.uncalibrated_table
        return table[self._reference_mask]

    @property
    def _label(self) -> str:
        """The dataset and the model, for a table's column or a figure's corner."""
        label = f"{self.provenance.label}, by a model of {self.training_label}"
        return f"{label}, in sample" if self.is_in_sample else label

    def _score_references(self) -> pd.DataFrame:
        table, reference = self._scored_table, self.reference
        scores = tabulate_coverage(
            reference.values[self._reference_mask],
            QuantilePrediction.from_frame(table, self.target.name),
            np.asarray(table.get("n_members", np.zeros(len(table), np.int64))),
        ).rename(columns=self.target.rename)
        if self.target.is_halo_mass:
            definitions = dict.fromkeys([reference.declared_definition, reference.definition])
            scores["reference"] = " converted to ".join(definitions)
            scores["estimate"] = reference.estimate_definition
        return scores.assign(dataset=self._label)

    def _plot_references(self) -> Figure:
        from halo_rf.figures.fits import plot_against_reference  # Matplotlib is slow to import

        return plot_against_reference(
            self.reference.values[self._reference_mask],
            self._scored_table.rename(columns={self.target.name: "log_mhalo"}),
            (self.reference.definition, self.reference.estimate_definition),
            self._label,
            self.target,
        )


@format_errors_as_keywords
def load_model(
    uri: str | Path | None = None, tracking_dir: str | Path = "mlruns", *, trust: Sequence[str] = ()
) -> Model | FinderModel:
    """Load `models:/NAME/VERSION`, a model's directory, or without `uri` the built-in model.

    A model that needs code outside scikit-learn loads only if `trust` names that code's package.
    """
    if uri is None:
        from halo_rf.models.finder_model import FinderModel

        return FinderModel.load_builtin()
    from halo_rf.tracking.registry import load_model_from_uri
    from halo_rf.tracking.store import Tracking

    tracking_values = load_default("common", "tracking") | {"dir": tracking_dir}
    tracking = Tracking.parse(tracking_values, "tracking")
    return load_model_from_uri(str(uri), tracking, wrap_in_sequence(trust))


@format_errors_as_keywords
def predict(
    model: Predictor | None,
    catalog: Any,
    *,
    halo_mass: str | None = None,
    seed: int = 0,
    progress: Progress = ignore_progress,
    **options: Any,
) -> pd.DataFrame:
    """Estimate a mass, two intervals and a status for each group, as in `predictions.csv`.

    With `model=None`, the built-in model gives masses of the definition `halo_mass`. `catalog` is
    a `Catalog`, or a table whose columns have the default names. A simulation is observed with the
    model's selection, with noise drawn from `seed`. `options` are the keys of `conf/predict.yaml`.
    The result's `attrs` hold the text that the command prints.
    """
    validate_seed(seed)
    settings = PredictOptions.from_defaults(**options)
    return compute_prediction(
        model, catalog, settings, halo_mass=halo_mass, seed=seed, progress=progress
    ).to_frame()


def compute_prediction(
    model: Predictor | None,
    catalog: Any,
    options: PredictOptions,
    *,
    halo_mass: str | None = None,
    selection: Selection | None = None,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> PredictionResult:
    """Return the full result, which `halo-rf predict` writes. `predict` returns only its table.

    `selection` replaces the model's selection in a simulation, and then sets the mass definition.
    """
    model = load_model() if model is None else model
    if not isinstance(model, Predictor):
        raise InputError(
            f"model must be a model from fit or load_model, or None, got a {type(model).__name__}."
        )
    input_index = catalog.index if isinstance(catalog, pd.DataFrame) else None
    if is_table(catalog):
        dataset = "table" if model.takes_members else "halos"
        catalog = load_catalog(dataset, path=catalog, progress=progress)
    require_instance(catalog, Catalog, "load_catalog")
    if selection is None:
        default_mass = catalog.origin.definitions.halo_mass if catalog.kind == "boxes" else "200m"
        selection = model.resolve_selection(halo_mass, default_mass)
    elif catalog.kind != "boxes":
        raise InputError(
            t"{Setting('selection', selection.name)} applies only to a simulation, since a table's "
            t"groups are already selected. Omit it, and describe the groups with "
            t"{Setting('dataset.mass_limit')} and {Setting('dataset.definitions.membership')}."
        )
    result = PredictionResult(**vars(predict_catalog(model, catalog, options, selection, seed)))
    if catalog.kind == "halos" and input_index is not None:
        # The result is aligned with the rows of the input DataFrame.
        row_labels = input_index[catalog.halos["id"].to_numpy()]
        result = replace(result, table=result.table.set_axis(row_labels))
    return result


@format_errors_as_keywords
def find_groups(
    galaxies: Any,
    model: Predictor | None = None,
    *,
    halo_mass: HaloMass = "200m",
    survey: Mapping[str, Any] | None = None,
    reference: Mapping[str, Any] | None = None,
    calibrate: bool = False,
    allow_mock: bool = False,
    progress: Progress = ignore_progress,
    **settings: Any,
) -> SurveyGroups:
    """Find the groups in a galaxy survey, and estimate their halo masses.

    `galaxies` is a DataFrame, an astropy Table or a file, and `settings` are the keys of
    `conf/dataset/table.yaml`. `survey` overrides `conf/survey/default.yaml`, and `reference` holds
    the settings of a table of reference masses (docs/groups.md).
    """
    # The finder imports Numba, which `predict` with a regressor does not need.
    from halo_rf.api.survey_groups import SurveyGroups
    from halo_rf.finder.model import SurveyModel
    from halo_rf.finder.survey import SurveySettings
    from halo_rf.models.group_catalog import build_group_catalog, load_reference_clusters

    finder = load_model() if model is None else model
    if not isinstance(finder, SurveyModel):
        raise InputError(
            t"{Setting('model_uri')} must be a group finder, got {finder!r:.200}. Set "
            t"{Setting('model_uri', None)} for the built-in finder, or train one with "
            t"selection=learnt."
        )
    survey_values = load_preset("survey", "default", **survey or {})
    survey_settings = SurveySettings.parse(survey_values, "survey")
    dataset = parse_dataset(load_preset("dataset", "table", path=galaxies, **settings))
    required_data = RequiredData(sky=True, columns=survey_settings.columns)
    group_catalog = build_group_catalog(
        load_dataset(dataset, required_data, progress),
        finder,
        survey_settings,
        halo_mass=halo_mass,
        clusters=load_reference_clusters(reference),
        calibrate=calibrate,
        allow_mock=allow_mock,
        progress=progress,
    )
    return SurveyGroups(**vars(group_catalog))
