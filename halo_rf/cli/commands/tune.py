"""`halo-rf tune`: the hyperparameter search of section 3.4."""

import shlex
from pathlib import Path
from typing import Any

from halo_rf.api.results import TuningResult
from halo_rf.api.workflows import tune
from halo_rf.cli.commands import study
from halo_rf.cli.commands.tuned import FILE_NAME, TunedEstimator, TuningRecord, write_tuned_file
from halo_rf.cli.context import CommandResult, Context
from halo_rf.cli.text import format_table
from halo_rf.models.fitting import Problem, build_tuning_grid
from halo_rf.results import write_result
from halo_rf.search.tune import TuneSettings
from halo_rf.types import Progress


class Config(study.StudyConfig):
    """`conf/tune.yaml`."""

    tune: TuneSettings


def run(values: dict[str, Any], context: Context) -> CommandResult:
    """Write `trials.csv` and `best.yaml`."""
    record = study.compose_record(values, context)
    config = Config.parse(record.config)
    build_tuning_grid(config.model, config.tune)  # validates it before the dataset is read
    problem = config.build_problem(study.load_sample(config, record, context.progress))
    halo_count = len(problem.split_holdout(config.holdout)[0])
    with study.open_command_run(
        config, record, problem, context, optimizes="model", scored_halo_count=halo_count
    ) as (run, progress):
        tuning = run_tuning(config, config.tune, problem, context.directory, progress)
        tuning.log_to(run)
    trials = tuning.trials
    best_trials = trials.loc[trials.groupby("stage", sort=False)["r2"].idxmax()]
    model_overrides = shlex.join(
        override
        for override in context.overrides
        if override.startswith(("model=", "model._target_="))
    )
    text = (
        f"The best of each stage, in {len(trials)} trials on the {halo_count:,} halos outside the "
        f"holdout:\n{format_table(best_trials.drop(columns='trial'))}\n\n"
        f"Use it with {model_overrides or TunedEstimator.from_estimator(tuning.best).overrides} "
        f"{shlex.quote(f'tuned={config.out / FILE_NAME}')}"
    )
    summary = tuning.best_params | tuning.scores | {"n_halos": halo_count}
    return study.build_command_result(config, problem, run.id, text, summary)


def run_tuning(
    config: study.StudyConfig,
    settings: TuneSettings,
    problem: Problem,
    directory: Path,
    progress: Progress,
) -> TuningResult:
    """Return the tuning of `problem`, and write its trials and `best.yaml` into `directory`."""
    keywords = settings.model_dump()
    tuning = study.call_workflow(tune, problem, progress, holdout=config.holdout, **keywords)
    write_result(tuning, directory)
    # Tuning that starts from `tuned` inherits every halo that the earlier tuning used.
    holdout = config.holdout if config.is_holdout_unseen(problem.sample) else 0
    write_tuned_file(directory, tuning.best, TuningRecord.from_sample(problem.sample, holdout))
    return tuning
