"""`halo-rf predict` on 5 million galaxies in a million groups, compared with `pandas.read_csv`."""

import json
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.harness import (
    Cost,
    measure_command,
    measure_seconds,
    print_measurement,
    print_target,
)
from benchmarks.tables import GROUP_COUNT, write_table

MODEL_OVERRIDES = (
    "selection=survey",
    "selection.mass_limit=[9,10]",
    "model=smooth",
    "features=all_members",
)
TABLE_OVERRIDES = (
    "dataset=table",
    "dataset.path=members.csv",
    "dataset.columns.mass_limit=mass_limit",
    "dataset.definitions.membership=cylinder_1000kpc_1000kms",
    "allow_mock=true",
)


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        table_path = directory / "members.csv"
        measure_command("train", *MODEL_OVERRIDES, "out=model", cwd=directory)
        uri = json.loads((directory / "model" / "metrics.json").read_text())["model_uri"]

        def measure_predict(group_count: int) -> Cost:
            write_table(table_path, group_count)
            command = ("predict", f"model_uri={uri}", *TABLE_OVERRIDES, "out=out")
            return measure_command(*command, cwd=directory, repeats=3)

        baseline, half_run, full_run = map(measure_predict, (100, GROUP_COUNT // 2, GROUP_COUNT))
        read_seconds = measure_seconds(lambda: pd.read_csv(table_path), 3)
        ok_fraction = (pd.read_csv(directory / "out" / "predictions.csv")["status"] == "ok").mean()
    net_seconds = full_run.seconds - baseline.seconds
    print_measurement(f"smooth, trained on the mock; {ok_fraction:.1%} of the groups get a mass")
    print_measurement(
        f"predict {net_seconds:.2f} s net of {baseline.seconds:.1f} s start-up, "
        f"read_csv {read_seconds:.2f} s"
    )
    print_target("predict / pandas.read_csv", net_seconds / read_seconds, at_most=8)
    print_measurement(
        f"peak GB: {baseline.peak_gb:.2f} base, {half_run.peak_gb:.2f} half, "
        f"{full_run.peak_gb:.2f} full"
    )
    memory_ratio = (full_run.peak_gb - baseline.peak_gb) / (half_run.peak_gb - baseline.peak_gb)
    print_target("memory for twice the file", memory_ratio, at_most=2)
