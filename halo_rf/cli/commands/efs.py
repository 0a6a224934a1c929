"""`halo-rf efs`: exhaustive feature selection, with a child run for each subset."""

from typing import Any, Literal

from pydantic import Field

from halo_rf.api.results import SubsetSearchResult
from halo_rf.api.workflows import search_subsets
from halo_rf.cli.commands import study
from halo_rf.cli.context import CommandResult, Context
from halo_rf.cli.text import format_table
from halo_rf.config import Count
from halo_rf.errors import InputError, Setting
from halo_rf.figures.naming import parse_rank
from halo_rf.results import write_result
from halo_rf.search.efs import SearchSettings, validate_search_size
from halo_rf.search.folds import SCORE_NAMES
from halo_rf.tracking.results import MAX_CHILD_RUNS, get_scores

_PRINTED_SUBSETS_PER_SIZE = 4


class TrackedSearchSettings(SearchSettings):
    """The search settings, and which subsets get a child run or a registered model."""

    register_: Literal["best", "all", "none"] = Field(alias="register")
    child_runs: Count


class Config(study.StudyConfig):
    """`conf/efs.yaml`."""

    efs: TrackedSearchSettings


def run(values: dict[str, Any], context: Context) -> CommandResult:
    """Write `efs.csv`, `shapley.csv` and `contenders.csv`, with a figure of each."""
    record = study.compose_record(values, context)
    config = Config.parse(record.config)
    if config.dataset:  # before the dataset is read, which may take minutes
        _validate_size(config, config.get_features(config.dataset.kind != "halos").names)
    problem = config.build_problem(study.load_sample(config, record, context.progress))
    run_manager = study.open_command_run(config, record, problem, context, optimizes="features")
    with run_manager as (run, progress):
        settings = config.efs.model_dump(include=set(SearchSettings.model_fields))
        search = study.call_workflow(search_subsets, problem, progress, **settings)
        tables = {"best": search.top(1), "all": search.table, "none": search.table[:0]}
        registered_subsets = set(tables[config.efs.register_]["features"])
        search.log_to(run, config.efs.child_runs, registered_subsets, progress)
        write_result(search, context.directory)
        text = _format_search(search)
        if model_uris := run.get_model_uris():
            text += (
                f"\n\nRegistered {len(model_uris)} models. The best is model_uri={model_uris[-1]}"
            )
    best_row = search.table.iloc[0]
    summary = {"best": best_row["features"], **get_scores(best_row, search.target)}
    summary |= _compute_triple_test_columns(search)
    return study.build_command_result(config, problem, run.id, text, summary)


def _validate_size(config: Config, feature_names: tuple[str, ...]) -> None:
    validate_search_size(feature_names, config.efs, config.model.build(config.seed))
    subset_count = config.efs.count_subsets(len(feature_names))
    if config.efs.register_ == "all" and subset_count > MAX_CHILD_RUNS:
        raise InputError(
            t"{Setting('efs.register', 'all')} takes at most {MAX_CHILD_RUNS} subsets. Set "
            t"{Setting('efs.register', 'best')}, or prune the search with "
            t"{Setting('efs.max_size')} or {Setting('efs.always')}."
        )


def _format_search(search: SubsetSearchResult) -> str:
    columns = ["features", "n_features", *map(search.target.rename, SCORE_NAMES)]
    ties = search.contenders[["features", "tied_with_best", "win_rate"]]
    table = search.top(_PRINTED_SUBSETS_PER_SIZE)[columns].merge(ties, how="left")
    sections = [f"The best of each size, of {len(search.masks):,} subsets:\n{format_table(table)}"]
    if search.resumed_batch_count:
        sections.insert(0, f"Resumed a search from {search.resumed_batch_count:,} checkpoints.")
    if smallest_subset := search.find_smallest_sufficient():
        sections.append(
            f"The smallest subset not significantly worse than all features: {smallest_subset}"
        )
    if search.shapley_skip_reason:
        sections.append(str(search.shapley_skip_reason))
    else:
        sections.append(f"Shapley values of R2:\n{format_table(search.shapley())}")
    return "\n\n".join(sections)


def _compute_triple_test_columns(search: SubsetSearchResult) -> dict[str, Any]:
    """Return the columns of `sweep.csv` that test the paper's triple: ranks 1, 2 and the last."""
    ranks = [name for name in search.features if parse_rank(name)]
    if ranks[:2] != ["sm1", "sm2"] or not (
        test := search.evaluate_triple_hypothesis(ranks, search.problem.seed)
    ):
        return {}
    return {
        "depth": parse_rank(ranks[-1]),
        "guess": test.outcome,
        "rival": test.alternative,
        "lead_r2": test.delta_r2,
        "lead_err": test.err,
    }
