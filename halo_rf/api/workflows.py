"""The workflows on a sample: fitting, subset search, tuning, comparison and the paper's report.

Names and keywords are those of `conf/`: `model=forest model.max_depth=5` on the command line is
`model="forest", max_depth=5` here. `sample` is a Sample, or a table with one row for each halo.
`model` is a name in `conf/model/` or an unfitted scikit-learn regressor, and further keywords are
its hyperparameters.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from halo_rf.api.catalogs import (
    FeatureChoice,
    load_catalog,
    resolve_feature_names,
    resolve_selection,
    select_sample,
)
from halo_rf.api.interface import (
    format_errors_as_keywords,
    is_table,
    require_instance,
    validate_seed,
)
from halo_rf.api.results import (
    ComparisonResult,
    FitResult,
    SampleResult,
    SubsetSearchResult,
    TuningResult,
)
from halo_rf.catalogs.catalog import Catalog, RequiredData
from halo_rf.config import load_default, load_preset
from halo_rf.errors import InputError
from halo_rf.extensions import UserFunction, register_functions
from halo_rf.files import get_cache_directory
from halo_rf.models.comparison import compare_estimators, remove_training_halos
from halo_rf.models.estimators import resolve_estimator
from halo_rf.models.fitting import Problem, build_tuning_grid
from halo_rf.samples.features import get_max_rank
from halo_rf.samples.sample import Sample
from halo_rf.samples.select import assign_target, build_sample, select_trainable
from halo_rf.samples.selections import Selection
from halo_rf.search.efs import SearchSettings
from halo_rf.search.tune import TuneSettings
from halo_rf.search.workers import Parallel
from halo_rf.types import Progress, ignore_progress

if TYPE_CHECKING:
    from halo_rf.paper.report import Report

type TargetChoice = str | UserFunction | None
type Workers = int | Parallel | None


@format_errors_as_keywords
def fit(
    sample: Any,
    features: FeatureChoice = "top7",
    model: Any = "forest",
    *,
    target: TargetChoice = None,
    seed: int = 0,
    workers: Workers = None,
    progress: Progress = ignore_progress,
    **hyperparameters: Any,
) -> FitResult:
    """Fit a model with intervals. Its `card` has the out-of-fold error and its valid ranges."""
    problem = _build_problem(sample, features, model, hyperparameters, target, seed, workers)
    fitted_model, validation = problem.fit_model(progress)
    return _convert_result(fitted_model, FitResult, problem=problem, validation=validation)


@format_errors_as_keywords
def search_subsets(
    sample: Any,
    features: FeatureChoice = "top7",
    model: Any = "forest",
    *,
    target: TargetChoice = None,
    max_size: int | None = None,
    always: Sequence[int | str] = (),
    engine: str = "auto",
    resume: bool = False,
    seed: int = 0,
    workers: Workers = None,
    progress: Progress = ignore_progress,
    **hyperparameters: Any,
) -> SubsetSearchResult:
    """Score every subset of `features` by five-fold cross-validation. See the result's `table`."""
    problem = _build_problem(sample, features, model, hyperparameters, target, seed, workers)
    values = {"max_size": max_size, "always": resolve_feature_names(list(always))}
    settings = SearchSettings.parse(values | {"engine": engine, "resume": resume}, "efs")
    search = problem.search_subsets(settings, _get_checkpoint_directory(), progress)
    config = {"efs": settings.model_dump(mode="json")}
    return _convert_result(search, SubsetSearchResult, problem=problem, config=config)


@format_errors_as_keywords
def tune(
    sample: Any,
    features: FeatureChoice = "top7",
    model: Any = "forest",
    *,
    target: TargetChoice = None,
    holdout: float | None = None,
    seed: int = 0,
    workers: Workers = None,
    progress: Progress = ignore_progress,
    **keywords: Any,
) -> TuningResult:
    """Choose hyperparameters. The result's `best` can be the `model` of any other function.

    `keywords` are `grid`, `strategy` and `n_trials`, or else hyperparameters.
    """
    overrides = {name: keywords.pop(name) for name in TuneSettings.model_fields if name in keywords}
    settings = TuneSettings.parse(load_preset("tuning", "default", **overrides), "tune")
    holdout = load_default("study", "holdout") if holdout is None else holdout
    problem = _build_problem(sample, features, model, keywords, target, seed, workers)
    grid = build_tuning_grid(problem.estimator, settings)
    config = {"tune": settings.model_dump() | {"grid": grid}, "holdout": holdout}
    tuning = problem.tune(settings, holdout, progress)
    return _convert_result(tuning, TuningResult, problem=problem, config=config)


@format_errors_as_keywords
def compare(
    sample: Any,
    features: FeatureChoice = "top7",
    model: Any = "forest",
    *,
    target: TargetChoice = None,
    test: Any = None,
    satellites: Sequence[int] | None = None,
    seed: int = 0,
    workers: Workers = None,
    progress: Progress = ignore_progress,
    **hyperparameters: Any,
) -> ComparisonResult:
    """Score `model`, the built-in estimators and the literature's proxies on the same halos.

    The scores are out of fold, or else on the halos of `test` after training on `sample`.
    """
    problem = _build_problem(sample, features, model, hyperparameters, target, seed, workers)
    if test is not None:
        test = _prepare_sample(test, problem.feature_names, target)
        test = remove_training_halos(problem.sample, test)
    satellites = load_default("compare", "satellites") if satellites is None else satellites
    comparison = compare_estimators(problem, satellites, test, progress)
    return _convert_result(comparison, ComparisonResult, problem=problem, test_sample=test)


@format_errors_as_keywords
def report(
    catalog: Catalog | Sample,
    features: FeatureChoice = "top7",
    model: Any = "forest",
    *,
    selection: str | Selection = "paper",
    target: str | None = None,
    efs: SearchSettings | None = None,
    tune: TuneSettings | None = None,
    holdout: float | None = None,
    seed: int = 0,
    stamp: bool = True,
    workers: Workers = None,
    progress: Progress = ignore_progress,
    **settings: Any,
) -> Report:
    """Return the paper's analysis, with `figure("fig5")`, `table("table3")` and `verdicts()`.

    Each part is computed on first use. `settings` are the selection's. To repeat a run, `catalog`
    is the Sample that it stored, which holds the halos before the cuts.
    """
    from halo_rf.paper.report import Report
    from halo_rf.paper.study import Study

    validate_seed(seed)
    feature_names = resolve_feature_names(features)
    if isinstance(catalog, Sample) and isinstance(selection, Selection):
        candidates = catalog
    else:
        catalog = cast(Catalog, catalog)  # which resolve_selection checks
        selection = resolve_selection(catalog, selection, settings)
        candidates = build_sample(catalog, selection, seed, target=target, below_cut=True)
    study = Study(
        candidates,
        feature_names=feature_names,
        min_members=selection.get_min_members(get_max_rank(feature_names)),
        estimator=resolve_estimator(model),
        tune=tune or TuneSettings.parse(load_preset("tuning", "default")),
        efs=efs or SearchSettings(resume=False),
        seed=seed,
        holdout=load_default("study", "holdout") if holdout is None else holdout,
        checkpoint_directory=_get_checkpoint_directory(),
        parallel=_parse_workers(workers),
        progress=progress,
    )
    return Report(study, stamp)


def _build_problem(
    data: Any,
    features: FeatureChoice,
    model: Any,
    hyperparameters: Mapping[str, Any],
    target: TargetChoice,
    seed: int,
    workers: Workers,
) -> Problem:
    """Validate the arguments that the workflows share, and return their problem."""
    validate_seed(seed)
    if not isinstance(target, str | UserFunction | None):
        raise InputError(
            f"target must be a column's name or a function, got a {type(target).__name__}."
        )
    # Samples and cards refer to functions by name, so the registry must hold these objects.
    functions = tuple(item for item in (*features, target) if isinstance(item, UserFunction))
    register_functions(*functions)
    if is_table(data) and isinstance(features, str):
        raise InputError("features must list the table's columns, as in features=['a', 'b'].")
    feature_names = tuple(map(str, features)) if is_table(data) else resolve_feature_names(features)
    estimator = resolve_estimator(model, **hyperparameters)
    sample = _prepare_sample(data, feature_names, target)
    return Problem(sample, feature_names, estimator, seed, _parse_workers(workers), functions)


def _prepare_sample(data: Any, feature_names: Sequence[str], target: TargetChoice) -> Sample:
    """Return the halos of a Sample or a table that have the target and every feature."""
    target_name = target.name if isinstance(target, UserFunction) else target
    if is_table(data):
        inputs = target.needs if isinstance(target, UserFunction) else [target_name or "log_mhalo"]
        requirements = RequiredData(halo_columns=(*feature_names, *inputs))
        catalog = load_catalog("halos", path=data, requirements=requirements)
        data = select_sample(catalog, target=target_name)
    require_instance(data, Sample, "select_sample")
    return select_trainable(assign_target(data, target_name), feature_names)


def _parse_workers(workers: Workers) -> Parallel:
    return workers if isinstance(workers, Parallel) else Parallel.parse({"workers": workers})


def _get_checkpoint_directory() -> Path:
    return get_cache_directory() / "searches"


def _convert_result[Result: SampleResult](
    base: Any, result_class: type[Result], **extra: Any
) -> Result:
    """Return the dataclass instance `base` as its subclass `result_class`."""
    values = {field.name: getattr(base, field.name) for field in fields(base)}
    return result_class(**values, **extra)
