"""The params, metrics, child runs and registered models that each kind of result logs."""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any, Literal

from halo_rf.figures.naming import format_bracketed
from halo_rf.models.estimators import Estimator
from halo_rf.models.fitting import Problem
from halo_rf.models.model import Model
from halo_rf.samples.sample import compute_sample_hash
from halo_rf.search.compare import Comparison
from halo_rf.search.folds import SCORE_NAMES
from halo_rf.search.result import SearchResult, format_subset, parse_subset
from halo_rf.search.tune import Tuning
from halo_rf.targets import Target
from halo_rf.tracking.bulk_insert import ChildRun
from halo_rf.tracking.record import NOT_REPEATABLE, Record, log_record
from halo_rf.tracking.registry import (
    DATA_DIRECTORY,
    find_finder_uri,
    register_finder,
    register_model,
)
from halo_rf.tracking.runs import BackgroundRun, Run, RunMetadata, open_run
from halo_rf.tracking.store import RUNNER_UP_TAG, Tracking

if TYPE_CHECKING:
    from halo_rf.finder.model import SurveyModel
    from halo_rf.models.finder_model import FinderModel

type OptimizedParam = Literal["model", "features"] | None

MAX_CHILD_RUNS = 255
_RUNNER_UP_TAGS = {RUNNER_UP_TAG: "true"}


@contextmanager
def open_recorded_run(
    tracking: Tracking,
    record: Record,
    problem: Problem,
    *,
    name: str,
    tags: Mapping[str, str],
    optimizes: OptimizedParam = None,
    scored_halo_count: int | None = None,
) -> Iterator[BackgroundRun]:
    """Yield a run in which the config and `record` have been logged.

    A run's params must describe what was scored, and MLflow cannot change them. So the param that
    a workflow `optimizes` is left for it to log. `scored_halo_count` defaults to the whole sample.
    """
    provenance, sample_hash = problem.sample.about, compute_sample_hash(problem.sample)
    origin = provenance.origin
    tags = {
        "command": record.config["command"],
        "dataset": origin.name,
        "mock": str(origin.is_mock),
        **tags,
    }
    metadata = RunMetadata(name, tags, provenance.label, sample_hash, provenance.target)
    with open_run(tracking, metadata) as run:
        params = {key: value for key, value in record.config.items() if key != "model"}
        params["untuned" if optimizes == "model" else "model"] = problem.estimator.config
        run.log(params | {"sample_hash": sample_hash}, {})
        if optimizes != "features":
            run.log({"features": format_subset(problem.feature_names)}, {})
        log_record(run, record)
        yield run
        # Logged last, since the UI's Compare page plots the metric that was logged first.
        run.log({}, {"n_halos": scored_halo_count or len(problem.sample)})


def get_scores(row: Any, target: Target) -> dict[str, float]:
    """Return the `SCORE_NAMES` in a row of a result's table, under their names for `target`."""
    return {name: float(row[name]) for name in map(target.rename, SCORE_NAMES) if name in row}


def log_model(run: BackgroundRun, model: Model, scores: Mapping[str, float]) -> None:
    """Register `model` as the model of `run`."""
    run.submit(register_model, _save_temporary_model(run, model), scores)


def log_child_with_model(run: BackgroundRun, child: ChildRun, model: Model) -> None:
    """Log `child`, and register `model` as the model of that child run."""
    model_directory = _save_temporary_model(run, model)

    def log_child(parent: Run) -> None:
        with parent.start_child(child) as child_run:
            register_model(child_run, model_directory, get_scores(child.metrics, model.card.target))

    run.submit(log_child)


def log_search(
    run: BackgroundRun,
    search: SearchResult,
    params: Mapping[str, Any],
    runs_per_size: int,
    deferred_subsets: Collection[str] = (),
) -> dict[str, ChildRun]:
    """Log the best subset's scores to `run`, and each subset as a child run with `params`.

    Above `MAX_CHILD_RUNS` subsets, only the best `runs_per_size` of each size get a child run.
    Those of `deferred_subsets` are returned instead of logged, for `log_child_with_model`.
    """
    table, best_of_each_size = search.table, set(search.top(1)["features"])
    best_row = table.iloc[0]
    run.log({"features": best_row["features"]}, get_scores(best_row, search.target))
    if len(table) > MAX_CHILD_RUNS:
        table = table.groupby("n_features").head(runs_per_size)
    children, halo_count = {}, search.block_sizes.sum()
    # The UI lists the newest run first, so the best is logged last.
    for row in table[::-1].to_dict("records"):
        subset, size = row.pop("features"), row["n_features"]
        is_best = subset in best_of_each_size
        children[subset] = ChildRun(
            format_bracketed(parse_subset(subset)) + (f" best of size {size}" if is_best else ""),
            {"features": subset, "n_features": size, **params},
            {str(key): value for key, value in row.items()} | {"n_halos": halo_count},
            {} if is_best else _RUNNER_UP_TAGS,
        )
    run.add_children([children[subset] for subset in children if subset not in deferred_subsets])
    return {subset: child for subset, child in children.items() if subset in deferred_subsets}


def log_trials(run: BackgroundRun, tuning: Tuning[Estimator], feature_names: Sequence[str]) -> None:
    """Log the best hyperparameters as the model of `run`, and each trial as a child run."""
    run.log({"model": tuning.best.config, "best": tuning.best.params}, {})
    best_indices = set(tuning.trials.groupby("stage")["r2"].idxmax())
    features, children = format_subset(feature_names), []
    for index, trial in enumerate(tuning.trials.to_dict("records")):
        stage, values = trial["stage"], {name: trial[name] for name in tuning.hyperparameters}
        children.append(
            ChildRun(
                f"{stage}={values[stage]}" if stage in values else f"trial {trial['trial']}",
                {"stage": stage, "model": tuning.best.config | values, "features": features},
                get_scores(trial, tuning.target) | {"n_halos": len(tuning.row_indices)},
                {} if index in best_indices else _RUNNER_UP_TAGS,
            )
        )
    run.add_children(children)


def log_comparison(run: BackgroundRun, comparison: Comparison, model_name: str) -> None:
    """Log the scores of `model_name` and of the best model, and each model as a child run."""
    children = []
    for row in comparison.table[::-1].to_dict("records"):
        name, features = row.pop("model"), row.pop("features")
        if name == model_name:
            run.log({}, get_scores(row, comparison.target))
        children.append(
            ChildRun(
                f"{name} {format_bracketed(parse_subset(features))}",
                {"model": name, "model.name": name, "features": features},
                {str(key): value for key, value in row.items()},
            )
        )
    best_scores = get_scores(comparison.best, comparison.target)
    best_metrics = {f"best_{key}": value for key, value in best_scores.items()}
    run.log({"best_model": comparison.best["model"]}, best_metrics)
    run.add_children(children)


def log_finder(
    model: SurveyModel,
    dataset: str,
    tracking: Tracking,
    config: Mapping[str, Any],
    tags: Mapping[str, str],
) -> tuple[str, str]:
    """Register a group finder in a new run. Return its URI and the run's ID."""
    card = model.card
    tags = {"command": "train", "dataset": dataset, "mock": str(card.is_mock), **tags}
    name, digest = f"train finder {dataset}", _compute_digest(model)
    with open_run(tracking, RunMetadata(name, tags | NOT_REPEATABLE, card.label, digest)) as run:
        run.log({**config, "model": {"name": "finder"}}, card.scores)
        log_record(run, Record(dict(config), {}))
        model.save(model_directory := run.temporary_directory / "finder")
        run.submit(register_finder, model_directory, card, f"{dataset}-finder-{card.halo_mass}")
        return run.get_model_uris()[-1], run.id


def register_builtin_model(tracking: Tracking) -> FinderModel:
    """Return the built-in model with its URI in the store, where it is registered once."""
    from halo_rf.models.finder_model import FinderModel

    model = FinderModel.load_builtin()
    uri = find_finder_uri(_compute_digest(model), tracking)
    return replace(model, uri=uri or log_finder(model, "builtin", tracking, {}, {})[0])


def _compute_digest(model: SurveyModel) -> str:
    """Return a hash of the card, whose full-precision scores identify the weights."""
    return hashlib.sha256(model.card.model_dump_json().encode()).hexdigest()


def _save_temporary_model(run: BackgroundRun, model: Model) -> Path:
    return model.save(Path(mkdtemp(dir=run.temporary_directory), DATA_DIRECTORY.name))
