"""`halo-rf paper`: the paper's tables and figures, and a report that tests its conclusions."""

from typing import Any

import pandas as pd

from halo_rf.api.workflows import report
from halo_rf.catalogs.catalog import Catalog
from halo_rf.cli.commands import study
from halo_rf.cli.context import CommandResult, Context
from halo_rf.cli.text import format_table
from halo_rf.files import write_atomically, write_text
from halo_rf.models.fitting import Problem
from halo_rf.paper.report import Report, expand_parts
from halo_rf.results import write_tables
from halo_rf.samples.sample import Sample
from halo_rf.samples.select import validate_sample_size
from halo_rf.search.efs import SearchSettings
from halo_rf.search.tune import TuneSettings
from halo_rf.tracking.record import Record

_PARTS_WITHOUT_FITTING = {"table1", "fig1"}


class Config(study.StudyConfig):
    """`conf/paper.yaml`."""

    efs: SearchSettings
    tune: TuneSettings
    parts: tuple[str, ...]
    stamp: bool


def run(values: dict[str, Any], context: Context) -> CommandResult:
    """Write `tables/`, `figures/` and `report.html`, or the requested `parts` of them."""
    record = study.compose_record(values, context)
    config = Config.parse(record.config)
    parts = expand_parts(config.parts)
    paper = _create_report(config, record, context)
    analysis = paper.study
    record.samples["sample"] = analysis.candidates
    sample = (
        analysis.selected_sample if _PARTS_WITHOUT_FITTING.issuperset(parts) else analysis.sample
    )
    validate_sample_size(sample, min_count=1)
    analysis.is_holdout_unseen = config.is_holdout_unseen(sample)
    problem = Problem(sample, analysis.feature_names, config.model)
    title = " ".join(config.parts)
    with study.open_command_run(config, record, problem, context, title) as (run, progress):
        analysis.progress = progress
        paper.build_parts(parts)
        sections = _format_parts(paper)
        if "report" in parts:
            provenance = {"Run": run.id, "To repeat it": f"halo-rf paper rerun={run.id}"}
            if tuning_note := study.describe_tuning(config, sample):
                provenance["Tuning"] = tuning_note
            write_text(context.directory / "report.html", paper.html(provenance))
            sections += [_format_verdicts(paper), f"Report: {config.out / 'report.html'}"]
        write_tables(paper.get_tables(), context.directory)
        for name, content in paper.get_rendered_files().items():
            with write_atomically(context.directory / name) as temporary_path:
                temporary_path.write_bytes(content)
        run.log({}, metrics := paper.get_metrics())
    summary = {key: value for key, value in metrics.items() if key in ("r2", "rmse_dex")}
    return study.build_command_result(config, problem, run.id, "\n\n".join(sections), summary)


def _create_report(config: Config, record: Record, context: Context) -> Report:
    source: Catalog | Sample
    if config.dataset is None:
        source = study.get_stored_sample(record, "sample")
        selection, target = config.selection, None
    else:
        source, selection, target = study.load_required_catalog(
            config, config.dataset, context.progress, velocities=True
        )
    return report(
        source,
        config.features.names,
        config.model,
        selection=selection,
        target=target,
        efs=config.efs,
        tune=config.tune,
        holdout=config.holdout,
        seed=config.seed,
        stamp=config.stamp,
        workers=config.parallel,
    )


def _format_parts(paper: Report) -> list[str]:
    sections = []
    for name, table in sorted(paper.tables.items()):
        cells = format_table(pd.DataFrame(table.rows, columns=list(table.header)))
        sections.append(f"{name.replace('table', 'Table ')}\n{cells}\n{table.legend}".strip())
    if paper.rendered_figures:
        sections.append(f"Figures: {', '.join(paper.rendered_figures)}")
    skip_reasons = sorted(paper.skip_reasons.items())
    return sections + [f"Left out {name}: {reason}" for name, reason in skip_reasons]


def _format_verdicts(paper: Report) -> str:
    lines = [f"The paper's conclusions, judged on {paper.study.sample.about.label}:"]
    for verdict in paper.evaluated_verdicts:
        lines.append(f"{verdict.outcome:<18} {verdict.claim}")
        lines += [f"    {line}" for line in [*verdict.evidence, verdict.skip_reason] if line]
    return "\n".join(lines)
