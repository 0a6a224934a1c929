"""Drawing a workflow's result, and logging it to MLflow."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from halo_rf.api.interface import format_errors_as_keywords
from halo_rf.api.results import FitResult, SampleResult
from halo_rf.config import load_default
from halo_rf.errors import InputError
from halo_rf.extensions import register_functions
from halo_rf.figures.naming import format_bracketed
from halo_rf.results import write_tables
from halo_rf.tracking.record import NOT_REPEATABLE, Record
from halo_rf.tracking.results import open_recorded_run
from halo_rf.tracking.store import Tracking

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@format_errors_as_keywords
def draw(result: Any, name: str | None = None) -> Figure:
    """Return the figure `name` of `result`, by default the first."""
    figures = _require_result(result).get_figures()
    if name is not None and name not in figures:
        raise InputError(f"This result has no figure {name!r}. Choose from {', '.join(figures)}.")
    return figures[name or next(iter(figures))]()


@format_errors_as_keywords
def log(
    result: Any,
    name: str | None = None,
    *,
    tracking_dir: str | Path = "mlruns",
    experiment: str | None = None,
) -> str:
    """Log `result` to MLflow. Return the model URI for a result of `fit`, or else the run ID."""
    problem = _require_result(result).problem
    overrides = {"dir": tracking_dir} | ({"experiment": experiment} if experiment else {})
    tracking = Tracking.parse(load_default("common", "tracking") | overrides, "tracking")
    provenance, estimator = problem.sample.about, problem.estimator
    config = {
        "command": result.command,
        "selection": {"name": provenance.selection, **provenance.selection_settings},
        "target": provenance.target.name,
        "model": estimator.config,
        "seed": problem.seed,
        **result.config,
    }
    with open_recorded_run(
        tracking,
        Record(config, {"sample": problem.sample}),
        problem,
        name=name or f"{result.command} {estimator.name} {format_bracketed(problem.feature_names)}",
        tags=NOT_REPEATABLE,
        optimizes=result.optimizes,
        scored_halo_count=result.scored_halo_count,
    ) as run:
        result.log_to(run)
        write_tables(result.get_tables(), directory := run.temporary_directory / "tables")
        run.log_files({path.name: path for path in directory.iterdir()})
        return run.get_model_uris()[-1] if isinstance(result, FitResult) else run.id


def _require_result(result: Any) -> SampleResult:
    """Validate `result`, register its user-defined functions, and return it."""
    if not isinstance(result, SampleResult):
        raise InputError(
            "Expected the result of fit, search_subsets, tune or compare, got a "
            f"{type(result).__name__}. A loaded model has no training sample. Its figures are "
            "artifacts of its training run."
        )
    register_functions(*result.problem.functions)
    return result
