"""The config (`conf/study.yaml`), sample loading and MLflow run of the commands on a sample."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import Field, PlainValidator, model_validator

from halo_rf.api.catalogs import load_catalog, select_sample
from halo_rf.catalogs.catalog import Catalog, RequiredData
from halo_rf.catalogs.load import Dataset
from halo_rf.cli.commands.common import CommonConfig, DatasetGroup, SelectionGroup
from halo_rf.cli.commands.tuned import TuningRecord, apply_tuned_file
from halo_rf.cli.context import CommandResult, Context
from halo_rf.config import UserPath
from halo_rf.errors import InputError, Setting
from halo_rf.figures.naming import format_bracketed
from halo_rf.identity import Fingerprint
from halo_rf.migrations.records import migrate_tuning_record
from halo_rf.models.estimators import Estimator, parse_estimator
from halo_rf.models.fitting import Problem
from halo_rf.results import write_tables
from halo_rf.samples.features import FeatureSettings, find_builtin_feature, get_max_rank
from halo_rf.samples.sample import Sample
from halo_rf.samples.select import apply_cuts, compute_requirements, select_trainable
from halo_rf.samples.selections import Selection
from halo_rf.targets import HALO_MASS
from halo_rf.tracking.record import Record, read_record
from halo_rf.tracking.results import OptimizedParam, open_recorded_run
from halo_rf.tracking.runs import SWEEP_TAG, BackgroundRun
from halo_rf.tracking.store import open_store
from halo_rf.types import Progress

# The keys that a rerun takes from the current config, and never from the stored one.
_LOCAL_KEYS = ("out", "tracking", "parallel", "trust", "rerun", "stamp")
_DATASET_KEYS = {"dataset", "test_dataset"}


class SampleConfig(CommonConfig):
    """`conf/study.yaml`. `model` is not validated, since that imports scikit-learn."""

    dataset: DatasetGroup | None  # None when a run is repeated
    selection: SelectionGroup
    features: FeatureSettings
    target: str | None
    model: Any
    holdout: float = Field(gt=0, lt=1)
    tuned: UserPath | None
    tuned_on: dict[str, Any] | None = None
    rerun: str | None

    @model_validator(mode="before")
    @classmethod
    def _drop_datasets_of_rerun(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Unset the datasets of a rerun: it has samples, and must not access stored paths."""
        dataset_keys = _DATASET_KEYS & values.keys() if values.get("rerun") else ()
        return values | dict.fromkeys(dataset_keys)

    def get_features(self, has_members: bool) -> FeatureSettings:
        """Return `features`, which for a table with one row for each halo are only its columns."""
        return self.features if has_members else self.features.restrict_to_columns()

    def read_tuning_record(self, sample: Sample) -> TuningRecord | None:
        """Return the record of the tuning in the file `tuned`, or None if that is unset."""
        if self.tuned_on is None or self.tuned is None:
            return None
        halos = sample.halo_id, sample.y, sample.about.holdout_seed
        store_directory = self.tracking.database.parent
        values = migrate_tuning_record(
            self.tuned_on, halos, self.tuned, store_directory, Fingerprint.compute
        )
        return TuningRecord.parse(values, "tuned")

    def is_holdout_unseen(self, sample: Sample) -> bool:
        """Return whether `tuned` is unset, or its tuning excluded the holdout of `sample`."""
        tuning_record = self.read_tuning_record(sample)
        return tuning_record is None or tuning_record.excludes_holdout(sample, self.holdout)


class StudyConfig(SampleConfig):
    """The config of the commands that fit an estimator and log a run."""

    model: Annotated[Estimator, PlainValidator(parse_estimator)]

    def build_problem(self, sample: Sample) -> Problem:
        """Return the problem on those halos of `sample` that have every feature."""
        feature_names = self.get_features(sample.about.has_members).names
        trainable_sample = select_trainable(sample, feature_names)
        return Problem(trainable_sample, feature_names, self.model, self.seed, self.parallel)


def compose_record(values: dict[str, Any], context: Context) -> Record:
    """Return the config `values` with `rerun` or `tuned` applied, and any stored samples."""
    if {"features.top", "features.ranks"} <= set(context.overridden_keys):
        raise InputError(
            t"{Setting('features.top')} and {Setting('features.ranks')} both choose the ranks. "
            t"Set only one."
        )
    common_config = CommonConfig.parse({key: values.get(key) for key in CommonConfig.model_fields})
    if not values.get("rerun"):
        if values.get("tuned"):
            values = apply_tuned_file(values, context.overridden_keys, common_config.trust)
        return Record(values, {})
    for key in context.overridden_keys:
        if key.partition(".")[0] not in _LOCAL_KEYS:
            raise InputError(
                t"{Setting('rerun')} repeats a run unchanged, so {Setting(key)} cannot be set "
                t"with it."
            )
    with open_store(common_config.tracking, create=False) as store:
        record = read_record(store, run_id := str(values["rerun"]), common_config.trust)
    if (command := record.config.get("command")) != values["command"]:
        raise InputError(f"Run {run_id} is not a {values['command']}: use halo-rf {command}.")
    local_values = {key: values[key] for key in _LOCAL_KEYS if key in values}
    return Record(values | record.config | local_values, record.samples)


def load_required_catalog(
    config: SampleConfig, dataset: Dataset, progress: Progress, velocities: bool = False
) -> tuple[Catalog, Selection, str | None]:
    """Return the catalogue of `dataset`, with the columns that the features and target require.

    Also return the selection and the target, with the defaults that depend on the dataset.
    """
    features, target = config.get_features(dataset.kind != "halos"), config.target
    if dataset.kind == "halos":
        target = target or HALO_MASS.name
    elif conflicts := [name for name in features.columns if find_builtin_feature(name)]:
        raise InputError(
            t"{Setting('features.columns')} names {conflicts[0]}, which is also a built-in "
            t"feature. Move it to {Setting('features.extra')} for that feature, or rename the "
            t"column."
        )
    selection = config.selection
    requirements = compute_requirements(
        selection.required_data, features.names, features.columns, target
    )
    if velocities:
        requirements = requirements.model_copy(update={"velocities": True})
    catalog = load_catalog(dataset, requirements=requirements, progress=progress)
    is_box_in_table = catalog.kind == "boxes" and dataset.kind == "table"
    if is_box_in_table and selection.halo_mass == RequiredData().halo_mass:
        # A table has one mass definition, which replaces the default.
        halo_mass = catalog.origin.definitions.halo_mass
        selection = selection.model_copy(update={"halo_mass": halo_mass})
    return catalog, selection, target


def get_stored_sample(record: Record, name: str) -> Sample:
    """Return the sample `name` of a repeated run."""
    if name not in record.samples:
        raise InputError(f"The run lacks its file {name}.npz, so it cannot be repeated.")
    return record.samples[name]


def load_sample(
    config: SampleConfig,
    record: Record,
    progress: Progress,
    name: str = "sample",
    dataset: Dataset | None = None,
) -> Sample:
    """Return the sample of `dataset` (default `config.dataset`), and add it to `record`."""
    if config.dataset is None:
        # A stored sample may hold the halos before the cuts. Applying them twice removes nothing.
        min_members = config.selection.get_min_members(get_max_rank(config.features.names))
        return apply_cuts(get_stored_sample(record, name), min_members)
    dataset = dataset or config.dataset
    catalog, selection, target = load_required_catalog(config, dataset, progress)
    record.samples[name] = select_sample(
        catalog,
        selection,
        seed=config.seed + len(record.samples),  # a second dataset gets independent noise
        features=config.get_features(dataset.kind != "halos"),
        target=target,
    )
    return record.samples[name]


def get_run_tags(context: Context) -> dict[str, str]:
    """Return the tags that identify the job's sweep, if any."""
    return {SWEEP_TAG: context.sweep_id} if context.sweep_id else {}


@contextmanager
def open_command_run(
    config: StudyConfig,
    record: Record,
    problem: Problem,
    context: Context,
    title: str | None = None,
    *,
    optimizes: OptimizedParam = None,
    scored_halo_count: int | None = None,
) -> Iterator[tuple[BackgroundRun, Progress]]:
    """Yield the job's run, and a progress callback that raises if logging has failed.

    `title` follows the command in the run's name, and defaults to the estimator and the features.
    On exit, this writes `sample.csv` and copies every file in `context.directory` to the run.
    """
    title = title or f"{problem.estimator.name} {format_bracketed(problem.feature_names)}"
    swept_label = _abbreviate_overrides(context.swept_overrides)
    with open_recorded_run(
        config.tracking,
        record,
        problem,
        name=f"{swept_label} ({config.command})" if swept_label else f"{config.command} {title}",
        tags=get_run_tags(context),
        optimizes=optimizes,
        scored_halo_count=scored_halo_count,
    ) as run:

        def report_progress(task: str, done: int, total: int) -> None:
            run.raise_if_failed()
            context.progress(task, done, total)

        yield run, report_progress
        directory = context.directory
        write_tables({"sample": problem.sample.to_frame(problem.feature_names)}, directory)
        paths = sorted(path for path in directory.rglob("*") if path.is_file())
        run.log_files({path.relative_to(directory).as_posix(): path for path in paths})


def call_workflow[R](
    workflow: Callable[..., R], problem: Problem, progress: Progress, **keywords: Any
) -> R:
    """Return the result of a function of `api.workflows` on the inputs in `problem`."""
    keywords |= {"seed": problem.seed, "workers": problem.parallel, "progress": progress}
    return workflow(problem.sample, problem.feature_names, problem.estimator, **keywords)


def build_command_result(
    config: StudyConfig, problem: Problem, run_id: str, text: str, summary: dict[str, Any]
) -> CommandResult:
    """Return `text` and `summary`, with the size of the sample and any note on tuning."""
    sample, provenance = problem.sample, problem.sample.about
    missing_feature_reasons = {f"no {name}" for name in problem.feature_names}
    lines = [f"{len(sample):,} halos of {provenance.label}"]
    lines += [
        f"Left out {cut.removed:,} with {cut.reason}"
        for cut in provenance.cuts
        if cut.removed and cut.reason in missing_feature_reasons
    ]
    sections = ["\n".join(lines), text, describe_tuning(config, sample)]
    summary = provenance.target.rename_keys(summary)
    summary = {"dataset": provenance.label, "n_halos": len(sample), **summary}
    return CommandResult("\n\n".join(filter(None, sections)), summary, config.out, run_id)


def describe_tuning(config: StudyConfig, sample: Sample) -> str:
    """Return a note on which scores are independent of the tuning; empty without tuning."""
    tuning_record, target_name = config.read_tuning_record(sample), sample.about.target.name
    if tuning_record and not tuning_record.excludes_holdout(sample, config.holdout):
        mismatch = "on other halos, with a smaller holdout, or with no record of its halos"
        if tuning_record.target != target_name:
            mismatch = f"for the target {tuning_record.target}, not {target_name}"
        return (
            f"{config.tuned} was tuned on {tuning_record.dataset}: {mismatch}. That tuning may "
            "have used any of these halos, so no score here is known to be independent of it, and "
            "the holdout is not scored. To score it, tune again on this sample."
        )
    if tuning_record or getattr(config, "tune", None) is True:
        return (
            "The hyperparameters were tuned on the halos outside the holdout. That biases "
            "five-fold scores slightly high; only a holdout score is independent of it."
        )
    return ""


def _abbreviate_overrides(overrides: tuple[str, ...]) -> str:
    """Return `max_depth=5 path=z0/a.csv` for `model.max_depth=5 dataset.path=/data/z0/a.csv`."""
    pairs = [override.lstrip("+~").partition("=")[::2] for override in overrides]
    keys = [key.rpartition(".")[2] for key, _ in pairs]
    if len(set(keys)) < len(keys):
        keys = [key for key, _ in pairs]
    values = ["/".join(value.strip("'\"").split("/")[-2:]) for _, value in pairs]
    return " ".join(f"{key}={value}" for key, value in zip(keys, values, strict=True))
