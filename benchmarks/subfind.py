"""`halo-rf sample` on a synthetic catalogue of TNG300's size, compared with illustris_python."""

import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.harness import (
    Cost,
    measure_command,
    measure_process,
    print_measurement,
    print_target,
)
from tests.subfind_files import generate_fields, write_catalog

BOX_SIZE = 205_000.0
REPEAT_COUNT = 3
BASELINE_SCRIPT = """
import sys
from illustris_python import groupcat
halos = groupcat.loadHalos(
    sys.argv[1], 99, ["Group_M_Mean200", "Group_R_Mean200", "GroupPos", "GroupFirstSub"]
)
subhalos = groupcat.loadSubhalos(sys.argv[1], 99, ["SubhaloMassType", "SubhaloPos", "SubhaloFlag"])
"""


def write_catalogs(directory: Path) -> None:
    """Write `full`, with TNG300's counts and 3 million galaxies, and `tiny`, to time start-up."""
    fields = generate_fields(
        17_600_000, 14_500_000, min_log_mhalo=9.27, simulation="TNG300-1", all_fields=False
    )
    write_catalog(directory / "full", fields, chunk_count=600, BoxSize=BOX_SIZE)
    fields = generate_fields(simulation="TNG300-1", all_fields=False)
    write_catalog(directory / "tiny", fields, BoxSize=BOX_SIZE)


def measure_costs(catalog_name: str, directory: Path) -> dict[str, Cost]:
    """Return the costs of illustris_python alone, and of `sample` with a cold and a warm cache."""
    shutil.rmtree(directory / "cache", ignore_errors=True)
    command = (
        "sample",
        "dataset=tng300",
        f"dataset.path={catalog_name}",
        f"out=out-{catalog_name}",
    )
    return {
        "baseline": measure_process(
            sys.executable, "-c", BASELINE_SCRIPT, catalog_name, cwd=directory
        ),
        "cold": measure_command(*command, cwd=directory),
        "warm": measure_command(*command, cwd=directory),
    }


def main() -> None:
    print("Subfind: a synthetic catalogue of 17.6M groups and 14.5M subhalos in 600 chunks")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        # In another process, because a child's peak memory starts at its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_catalogs, directory).result()
        measurements = [
            (measure_costs("full", directory), measure_costs("tiny", directory))
            for _ in range(REPEAT_COUNT)
        ]
        halo_count = len((directory / "out-full" / "sample.csv").read_text().splitlines()) - 1
    full_costs, tiny_costs = zip(*measurements, strict=True)
    seconds = {
        case: min(costs[case].seconds for costs in full_costs)
        - min(costs[case].seconds for costs in tiny_costs)
        for case in full_costs[0]
    }
    print_measurement(
        f"{halo_count:,} halos selected. Net of start-up, best of {REPEAT_COUNT}: illustris_python "
        f"{seconds['baseline']:.2f} s, sample {seconds['cold']:.2f} s, from the cache "
        f"{seconds['warm']:.2f} s"
    )
    time_ratio = seconds["cold"] / seconds["baseline"]
    print_target("time of sample over illustris_python's", time_ratio, at_most=1.5)
    print_target("peak memory, GB", max(costs["cold"].peak_gb for costs in full_costs), at_most=2)
    print_target("speed-up from the cache", seconds["cold"] / seconds["warm"], at_least=5)
