"""`halo-rf sample` on a table of 5 million galaxies, compared with `pandas.read_csv`."""

import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from benchmarks.harness import measure_command, measure_seconds, print_measurement, print_target

GROUP_COUNT = 1_000_000
REPEAT_COUNT = 2


def write_table(
    path: Path, group_count: int, *, text_ids: bool = False, shuffled: bool = False, seed: int = 0
) -> Path:
    """Write a synthetic survey as CSV: group, stellar_mass, halo_mass, mass_limit, in log Msun.

    Groups have five members on average. Most have few, and richness increases with halo mass.
    """
    rng = np.random.default_rng(seed)
    log_mhalo = np.minimum(12 + rng.exponential(0.45, group_count), 15.2)
    limit = rng.uniform(9, 10, group_count)
    expected_richness = 10 ** (0.9 * (log_mhalo - 12) - 0.4 * (limit - 9))
    counts = 1 + rng.multinomial(4 * group_count, expected_richness / expected_richness.sum())
    central_mass = 10.5 + 0.5 * (log_mhalo - 12) + rng.normal(0, 0.15, group_count)
    central_mass = np.maximum(central_mass, limit + 0.1)

    group = np.repeat(np.arange(group_count), counts)
    relative_mass = rng.beta(1, 2.5, len(group))  # between the limit (0) and the central (1)
    relative_mass[np.cumsum(counts) - counts] = 1
    ids = pa.array(group + 1)
    if text_ids:
        ids = pc.binary_join_element_wise("SDSS-J", pc.utf8_lpad(ids.cast("string"), 8, "0"), "")
    table = pa.table(
        {
            "group": ids,
            "stellar_mass": (limit[group] + relative_mass * (central_mass - limit)[group]).round(4),
            "halo_mass": log_mhalo.round(4)[group],
            "mass_limit": limit.round(2)[group],
        }
    )
    if shuffled:
        table = table.take(rng.permutation(len(group)))
    with path.open("wb") as file:
        file.write(f"{','.join(table.column_names)}\n".encode())
        csv.write_csv(table, file, csv.WriteOptions(include_header=False, quoting_style="none"))
    return path


def _measure_sample(path: Path) -> tuple[float, float]:
    """Return the minimum time of `halo-rf sample` on `path`, and its peak memory in GB."""
    overrides = ("dataset=table", f"dataset.path={path}", "dataset.columns.halo_mass=halo_mass")
    measurements = [
        measure_command("sample", *overrides, "out=out", cwd=path.parent)
        for _ in range(REPEAT_COUNT)
    ]
    return min(run.seconds for run in measurements), max(run.peak_gb for run in measurements)


def _compare_with_pandas(label: str, path: Path, startup_seconds: float) -> None:
    pandas_seconds = measure_seconds(lambda: pd.read_csv(path), REPEAT_COUNT)
    seconds, peak_gb = _measure_sample(path)
    print_measurement(
        f"{label}: sample {seconds - startup_seconds:.2f} s net in {peak_gb:.2f} GB, "
        f"read_csv {pandas_seconds:.2f} s, file {path.stat().st_size / 1e9:.2f} GB"
    )
    print_target(
        f"{label}: sample / pandas.read_csv",
        (seconds - startup_seconds) / pandas_seconds,
        at_most=4,
    )


def main() -> None:
    print("A table of 5 million galaxies in a million groups")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "members.csv"
        startup_seconds, _ = _measure_sample(write_table(path, 1000))
        print_measurement(f"start-up: {startup_seconds:.2f} s")
        for text_ids, shuffled in product([False, True], repeat=2):
            write_table(path, GROUP_COUNT, text_ids=text_ids, shuffled=shuffled)
            label = f"{'text' if text_ids else 'integer'} IDs{', rows shuffled' * shuffled}"
            _compare_with_pandas(label, path, startup_seconds)
