"""Every command, a make target and every Python function, on a small and a large mock."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import halo_rf
from benchmarks import harness
from benchmarks.harness import print_measurement

SCALES = (0.05, 3)  # about 500 and 30,000 halos
MODEL_URI = "models:/mock-paper-200m-sm1_sm2_sm3_sm4_sm5_sm6_sm7/2"
COMMANDS = (
    ("sample",),
    ("train", "model=smooth"),
    ("train",),
    ("train", "model=boosting"),
    ("predict", f"model_uri={MODEL_URI}"),
    ("efs",),
    ("efs", "model=smooth"),
    ("tune",),
    ("compare",),
    ("paper",),
)
REPOSITORY = Path(__file__).resolve().parents[1]


def _measure_commands(scale: float, directory: Path) -> None:
    overrides = (f"dataset.scale={scale}", "dataset.seed=7")
    for command in COMMANDS:
        cost = harness.measure_command(*command, *overrides, cwd=directory)
        print_measurement(
            f"halo-rf {' '.join(command)[:24]}: {cost.seconds:.1f} s, {cost.peak_gb:.2f} GB"
        )
    arguments = f"ARGS={' '.join(overrides)} out={directory}/make tracking.dir={directory}/mlruns"
    cost = harness.measure_process("make", "-C", REPOSITORY, "table3", arguments, cwd=directory)
    print_measurement(f"make table3: {cost.seconds:.1f} s")


def _measure_call(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Print the wall time of one call of `function`, and return its result."""
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    print_measurement(f"{function.__name__}: {time.perf_counter() - start:.2f} s")
    return result


def _measure_functions(scale: float, directory: Path) -> None:
    catalog = _measure_call(halo_rf.load_catalog, scale=scale, seed=7)
    sample = _measure_call(halo_rf.select_sample, catalog)
    _measure_call(halo_rf.search_subsets, sample)
    model = _measure_call(halo_rf.fit, sample, model="smooth")
    _measure_call(halo_rf.predict, model, catalog)
    _measure_call(halo_rf.tune, sample, model="smooth")
    _measure_call(halo_rf.compare, sample)
    _measure_call(halo_rf.draw, model)
    _measure_call(halo_rf.log, model, tracking_dir=directory / "mlruns")
    _measure_call(halo_rf.load_model, MODEL_URI, directory / "mlruns")


def main() -> None:
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        print_measurement(
            f"halo-rf --help: {harness.measure_command('--help', cwd=directory).seconds:.2f} s"
        )
        for scale in SCALES:
            print(f"The mock at scale {scale}; a function's first call includes its imports")
            _measure_commands(scale, directory)
            _measure_functions(scale, directory)
