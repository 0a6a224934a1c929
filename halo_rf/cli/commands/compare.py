"""`halo-rf compare`: the estimators and the literature's proxies, on the same folds."""

from typing import Annotated, Any

from pydantic import PlainValidator

from halo_rf.api.results import ComparisonResult
from halo_rf.api.workflows import compare
from halo_rf.catalogs.catalog import build_mass_mismatch_warning
from halo_rf.catalogs.load import Dataset, parse_dataset
from halo_rf.cli.commands import study
from halo_rf.cli.context import CommandResult, Context
from halo_rf.cli.text import format_table
from halo_rf.config import Count
from halo_rf.models.comparison import BASELINE_ESTIMATORS, remove_training_halos
from halo_rf.results import write_result

_TestDatasetGroup = Annotated[
    Dataset, PlainValidator(lambda values: parse_dataset(values, "test_dataset"))
]


class Config(study.StudyConfig):
    """`conf/compare.yaml`."""

    satellites: tuple[Count, ...]
    test_dataset: _TestDatasetGroup | None = None


def run(values: dict[str, Any], context: Context) -> CommandResult:
    """Write `compare.csv` and `bias.csv`, with a figure."""
    record = study.compose_record(values, context)
    config = Config.parse(record.config)
    problem = config.build_problem(study.load_sample(config, record, context.progress))
    title, test_sample = None, None
    if record.config.get("test_dataset"):
        test_sample = study.load_sample(
            config, record, context.progress, "test", config.test_dataset
        )
        test_sample = remove_training_halos(
            problem.sample, config.build_problem(test_sample).sample
        )
        title = f"on {test_sample.about.label}"
    with study.open_command_run(
        config,
        record,
        problem,
        context,
        title,
        scored_halo_count=len(test_sample or problem.sample),
    ) as (run, progress):
        comparison = study.call_workflow(
            compare, problem, progress, test=test_sample, satellites=config.satellites
        )
        comparison.log_to(run)
        write_result(comparison, context.directory)
    rmse = comparison.table.set_index("model")[comparison.target.rename("rmse_dex")]
    model_names = (*BASELINE_ESTIMATORS, config.model.name)
    summary = {f"rmse_{name}": rmse[name] for name in model_names if name in rmse}
    text = _format_comparison(comparison)
    return study.build_command_result(config, problem, run.id, text, summary)


def _format_comparison(comparison: ComparisonResult) -> str:
    test_sample, table = comparison.test_sample, comparison.table
    scope = (
        f"Scored on {len(test_sample):,} unseen halos of {test_sample.about.label}"
        if test_sample
        else "Out of fold"
    )
    lines: list[object] = [
        f"{scope}; delta_rmse is from {table['model'].iloc[0]}, on the same halos:",
        format_table(table.drop(columns="r2")),
        *(f"Left out {name}: {reason}" for name, reason in comparison.skip_reasons.items()),
    ]
    if test_sample:
        training_origin, test_origin = (
            comparison.problem.sample.about.origin,
            test_sample.about.origin,
        )
        if comparison.target.is_halo_mass:
            lines.append(
                build_mass_mismatch_warning(
                    training_origin.definitions.halo_mass, test_origin.definitions.halo_mass
                )
            )
        if test_origin.ranking_quantity != training_origin.ranking_quantity:
            lines.append(
                f"Warning: the models were trained on {training_origin.ranking_quantity}, and "
                f"the test dataset has {test_origin.ranking_quantity}."
            )
    return "\n".join(map(str, filter(None, lines)))
