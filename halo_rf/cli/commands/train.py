"""`halo-rf train`: one model, with its scores, its intervals and a registered version."""

import json
from dataclasses import replace
from typing import Any

from halo_rf.api.catalogs import load_catalog
from halo_rf.api.results import FitResult
from halo_rf.api.workflows import fit
from halo_rf.catalogs.load import Dataset
from halo_rf.cli.commands import study
from halo_rf.cli.commands.tune import run_tuning
from halo_rf.cli.context import CommandResult, Context
from halo_rf.cli.text import format_table
from halo_rf.errors import InputError, rename_settings
from halo_rf.files import write_text
from halo_rf.models.fitting import build_tuning_grid
from halo_rf.results import write_result
from halo_rf.search.folds import compute_holdout_metrics
from halo_rf.search.tune import TuneSettings
from halo_rf.threads import limit_workers
from halo_rf.tracking.record import Record
from halo_rf.tracking.results import log_finder, log_trials


class Config(study.StudyConfig):
    """`conf/train.yaml`."""

    tune: bool
    tuning: TuneSettings


def run(values: dict[str, Any], context: Context) -> CommandResult:
    """Write `metrics.json`, with tables and figures. `selection=learnt` also trains a finder."""
    record = study.compose_record(values, context)
    config = Config.parse(record.config)
    if config.tune:  # validate the grid before the dataset is read
        with rename_settings({"tune": "tuning"}):
            build_tuning_grid(config.model, config.tuning)
    if config.selection.name != "learnt" or config.dataset is None:
        return _train_model(config, record, context)
    if config.dataset.kind == "table" and not record.config["dataset"].get("box_size"):
        return _train_finder(config, record, context, config.dataset, is_light_cone=True)
    result = _train_model(config, record, context)
    try:
        finder_result = _train_finder(config, record, context, config.dataset, is_light_cone=False)
    except InputError as error:  # a box can be large enough for a model, and too small for a finder
        finder_result = CommandResult(f"No finder was trained. {error.message}")
    text = f"{result.text}\n\n{finder_result.text}"
    return replace(result, text=text, summary=finder_result.summary | result.summary)


def _train_model(config: Config, record: Record, context: Context) -> CommandResult:
    problem = config.build_problem(study.load_sample(config, record, context.progress))
    sample = problem.sample
    with study.open_command_run(
        config, record, problem, context, optimizes="model" if config.tune else None
    ) as (run, progress):
        if config.tune:
            tuning = run_tuning(config, config.tuning, problem, context.directory, progress)
            log_trials(run, tuning, problem.feature_names)
            problem = replace(problem, estimator=tuning.best)
        model = study.call_workflow(fit, problem, progress)
        model = replace(model, holdout=config.holdout if config.is_holdout_unseen(sample) else None)
        model.log_to(run)
        holdout_metrics = (
            compute_holdout_metrics(*model.holdout_predictions) if model.holdout else {}
        )
        run.log({}, holdout_metrics)
        write_result(model, context.directory)  # while the background thread registers the model
        model_uri = run.get_model_uris()[-1]
        metrics = model.card.target.rename_keys(model.scores | model.diagnostics | holdout_metrics)
        identifiers = {"model_uri": model_uri, "run_id": run.id, "dataset": model.label}
        content = json.dumps(identifiers | {"n_halos": len(sample)} | metrics, indent=1)
        write_text(context.directory / "metrics.json", content)
    text = f"{_format_model(model, holdout_metrics)}\n\nmodel_uri={model_uri}"
    summary = model.scores | {"model_uri": model_uri}
    return study.build_command_result(config, problem, run.id, text, summary)


def _format_model(model: FitResult, holdout_metrics: dict[str, float]) -> str:
    scores, target = model.scores, model.card.target
    rmse = target.format_error(scores["rmse_dex"], 4)
    lines = [f"Five-fold: R2 {scores['r2']:.4f} +/- {scores['r2_err']:.4f}, RMSE {rmse}"]
    if holdout_metrics:
        rmse = target.format_error(holdout_metrics["holdout_rmse_dex"], 4)
        lines.append(f"Holdout:   R2 {holdout_metrics['holdout_r2']:.4f}, RMSE {rmse}")
    coverage = format_table(model.coverage.rename(columns=target.rename), 3)
    intervals = f"Intervals, on halos that did not calibrate them:\n{coverage}"
    return "\n\n".join([model.card.describe(), "\n".join(lines), intervals])


def _train_finder(
    config: Config, record: Record, context: Context, dataset: Dataset, is_light_cone: bool
) -> CommandResult:
    """Train a group finder on the galaxies of `dataset` and their true halos."""
    from halo_rf.finder.training import train_survey_model

    requirements = config.selection.required_data.model_copy(update={"sky": is_light_cone})
    catalog = load_catalog(dataset, requirements=requirements, progress=context.progress)
    with limit_workers(config.parallel.workers):
        model = train_survey_model(catalog, context.progress, config.seed)
    params = {key: record.config[key] for key in ("dataset", "seed")}
    tags = study.get_run_tags(context)
    model_uri, run_id = log_finder(model, catalog.origin.name, config.tracking, params, tags)
    scores = ", ".join(f"{name} {value:.3f}" for name, value in model.card.scores.items())
    text = (
        f"{model.card.describe()}\nOn held-out galaxies: {scores}\n\n"
        f"To find a survey's groups with it, give `halo-rf groups` model_uri={model_uri}"
    )
    return CommandResult(
        text, {"dataset": model.card.label, "finder_uri": model_uri}, run_id=run_id
    )
