"""Scaling of `sample` and `predict` with a tenfold mock volume, under each selection."""

import tempfile
from pathlib import Path

from benchmarks.harness import measure_command, print_measurement, print_target

STARTUP_SCALE, SMALL_SCALE, LARGE_SCALE = 0.02, 0.5, 5.0
REPEAT_COUNT = 3  # suppresses the variation in startup time


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        cwd = Path(temporary_directory)
        for name in ("paper", "survey", "learnt"):
            selection = f"selection={name}"
            measure_command(
                "efs", selection, "model=smooth", "features=central", "dataset.scale=0.1", cwd=cwd
            )
            model_uri = f"model_uri=models:/mock-{name}-200m-sm1/1"
            for command in (("sample", selection), ("predict", model_uri)):
                startup_seconds, small_seconds, large_seconds = (
                    measure_command(
                        *command, f"dataset.scale={scale}", cwd=cwd, repeats=REPEAT_COUNT
                    ).seconds
                    for scale in (STARTUP_SCALE, SMALL_SCALE, LARGE_SCALE)
                )
                print_measurement(
                    f"{command[0]}, {name}: {startup_seconds:.2f}, {small_seconds:.2f} and "
                    f"{large_seconds:.2f} s"
                )
                # The startup run has a nonzero volume, so the net volume ratio exceeds 10.
                volume_ratio = (LARGE_SCALE - STARTUP_SCALE) / (SMALL_SCALE - STARTUP_SCALE)
                net_seconds = large_seconds - startup_seconds
                net_ratio = 10 * net_seconds / (small_seconds - startup_seconds) / volume_ratio
                print_target(
                    "  time for ten times the data", large_seconds / small_seconds, at_most=12
                )
                print_target("  the same, net of start-up", net_ratio, at_most=12)
