"""`halo-rf predict`: masses with intervals for a catalogue of groups."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pandas as pd

from halo_rf.api.prediction import compute_prediction
from halo_rf.catalogs.catalog import Catalog, RequiredData
from halo_rf.catalogs.load import load_dataset
from halo_rf.cli.commands.common import CommonConfig, DatasetGroup
from halo_rf.cli.context import CommandResult, Context
from halo_rf.cli.text import format_cuts, format_table
from halo_rf.config import Settings
from halo_rf.errors import Message
from halo_rf.files import write_atomically
from halo_rf.models.prediction import Prediction, PredictOptions, Predictor, compute_required_data
from halo_rf.results import write_figures, write_tables
from halo_rf.samples.selections import Selection, parse_selection
from halo_rf.statuses import count_statuses
from halo_rf.threads import limit_workers
from halo_rf.tracking.registry import load_model_from_uri
from halo_rf.tracking.results import register_builtin_model
from halo_rf.types import HaloMass, Progress


class _MassDefinition(Settings):
    """The config group `selection`, if no selection is named."""

    halo_mass: HaloMass | None


class Config(CommonConfig, PredictOptions):
    """`conf/predict.yaml`."""

    dataset: DatasetGroup
    selection: dict[str, Any]
    model_uri: str | None


def run(values: dict[str, Any], context: Context) -> CommandResult:
    """Write `predictions.csv`, `summary.txt`, and the scores against any reference values."""
    config = Config.parse(values)
    with limit_workers(config.parallel.workers):
        model, selection, catalog = _load_inputs(config, context.progress)
        result = compute_prediction(
            model,
            catalog,
            config,
            halo_mass=config.selection["halo_mass"],
            selection=selection if "name" in config.selection else None,
            seed=config.seed,
        )
    tables = result.get_tables()
    write_tables(tables, context.directory)
    write_figures(result.get_figures(), context.directory)
    text = f"model_uri={model.uri}\n{_format_summary(result, tables.get('reference'))}"
    with write_atomically(context.directory / "summary.txt") as temporary_path:
        temporary_path.write_bytes(f"{text}\n".encode(errors="backslashreplace"))
    status_counts = {status.label: count for status, count in count_statuses(result.table).items()}
    summary = {"dataset": result.provenance.label, **status_counts, "model_uri": model.uri}
    return CommandResult(text, summary, config.out)


def _load_inputs(config: Config, progress: Progress) -> tuple[Predictor, Selection, Catalog]:
    """Load the model, its selection, and the columns of the dataset that they require."""
    with ThreadPoolExecutor(1) as pool:
        prefetch = None
        if not config.model_uri:
            model: Predictor = register_builtin_model(config.tracking)
        else:
            # Most regressors require no extra column, so a table can be read while MLflow imports.
            if config.dataset.kind == "table" and not config.dataset.box_size:
                prefetch = pool.submit(load_dataset, config.dataset, RequiredData(), progress)
            model = load_model_from_uri(config.model_uri, config.tracking, config.trust)
    selection = _resolve_selection(config.selection, model)
    requirements = compute_required_data(model, selection)
    extra_columns = requirements.columns or requirements.halo_columns or requirements.all_columns
    if prefetch and not extra_columns:
        return model, selection, prefetch.result()
    return model, selection, load_dataset(config.dataset, requirements, progress)


def _resolve_selection(values: dict[str, Any], model: Predictor) -> Selection:
    """Return the selection that `values` names, or else that of `model`."""
    if "name" not in values:
        return model.resolve_selection(_MassDefinition.parse(values, "selection").halo_mass)
    halo_mass = values["halo_mass"] or model.resolve_selection().halo_mass
    return parse_selection(values | {"halo_mass": halo_mass})


def _format_summary(prediction: Prediction, reference_scores: pd.DataFrame | None) -> Message:
    """Return paragraphs on the model, the cuts, the statuses, the references and the notes."""
    provenance = prediction.provenance
    status_lines = [
        f"{count:>9,}  {status.label:<22} {Message(prediction.hints.get(status, ''))}".rstrip()
        for status, count in count_statuses(prediction.table).items()
    ]
    cuts = [cut for cut in provenance.cuts if cut.removed]
    paragraphs = [
        prediction.model_description,
        format_cuts(cuts, provenance.datasets) if cuts else "",
        "\n".join([f"{len(prediction.table):,} groups of {provenance.label}:", *status_lines]),
        "" if reference_scores is None else _format_scores(prediction, reference_scores),
        Message.join("\n", prediction.notes),
    ]
    return Message.join("\n\n", paragraphs)


def _format_scores(prediction: Prediction, scores: pd.DataFrame) -> Message:
    """Return the numbers of `reference.csv`, with a heading and the mass definitions."""
    target = prediction.target
    heading = f"Against the catalogue's {'masses' if target.is_halo_mass else target.name}:"
    if prediction.is_in_sample:
        heading = "In sample, so these scores are optimistic: the model was trained on these halos."
    numbers = scores.drop(columns=["reference", "estimate", "dataset"], errors="ignore")
    definition_note = prediction.reference.describe_definition() if target.is_halo_mass else ""
    return Message.join("\n", [heading, format_table(numbers, 3), definition_note])
