"""`halo-rf sample`: select halos, and report what each cut removed."""

from typing import Any

from halo_rf.cli.commands.study import SampleConfig, compose_record, load_sample
from halo_rf.cli.context import CommandResult, Context
from halo_rf.cli.text import format_cuts
from halo_rf.results import write_tables


class Config(SampleConfig):
    """`conf/sample.yaml`."""


def run(values: dict[str, Any], context: Context) -> CommandResult:
    """Write `sample.csv`."""
    record = compose_record(values, context)
    config = Config.parse(record.config)
    sample = load_sample(config, record, context.progress)
    provenance = sample.about
    feature_names = config.get_features(provenance.has_members).names
    write_tables({"sample": sample.to_frame(feature_names)}, context.directory)
    cuts = format_cuts(provenance.cuts, provenance.datasets)
    text = f"{cuts}\n\n{len(sample):,} halos of {provenance.label}"
    return CommandResult(text, {"dataset": provenance.label, "n_halos": len(sample)}, config.out)
