"""Whole commands on the default mock, compared with a scikit-learn loop that logs nothing."""

import sys
import tempfile
from pathlib import Path

from benchmarks.engine import estimate_sklearn_search_seconds
from benchmarks.harness import (
    Cost,
    measure_command,
    measure_process,
    print_measurement,
    print_target,
)

SURVEY_TRAIN = ("train", "selection=survey", "features=all_members")
TRIVIAL_TRAIN = ("train", "dataset.scale=0.03", "features=central", "model.n_estimators=8")
IMPORT_MLFLOW = "import os; os.environ['MLFLOW_DISABLE_TELEMETRY'] = 'true'; import mlflow"


def main() -> None:
    loop_seconds = estimate_sklearn_search_seconds()
    print_measurement(
        f"mock; scikit-learn loop: {loop_seconds:.0f} s, from one subset of each size on one fold"
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)

        def report_cost(*arguments: str) -> Cost:
            cost = measure_command(*arguments, cwd=directory)
            print_measurement(
                f"halo-rf {' '.join(arguments)}: {cost.seconds:.1f} s, {cost.peak_gb:.2f} GB"
            )
            return cost

        # The first command also creates the store, and compiles the kernel if it is not cached.
        # The measurements are interleaved, so that a change in machine load affects both.
        train_seconds, import_seconds = [], []
        for _ in range(6):
            train_seconds.append(report_cost(*TRIVIAL_TRAIN).seconds)
            import_seconds.append(
                measure_process(sys.executable, "-c", IMPORT_MLFLOW, cwd=directory).seconds
            )
        label = f"trivial train / import mlflow ({min(import_seconds):.1f} s)"
        print_target(label, min(train_seconds) / min(import_seconds), at_most=2.5)

        efs_costs = [report_cost("efs", f"tracking.dir=new{index}") for index in (1, 2)]
        efs_cost = min(efs_costs, key=lambda cost: cost.seconds)
        speedup = loop_seconds / efs_cost.seconds
        print_target("speedup over the loop, efs with a new store (goal 80)", speedup, at_least=55)
        print_target("peak GB of efs", efs_cost.peak_gb, at_most=1.5)
        paper_seconds = min(report_cost("paper").seconds for _ in range(2))
        print_target(
            "speedup over the loop, all of paper", loop_seconds / paper_seconds, at_least=35
        )
        for model in ("smooth", "forest"):
            speedup = loop_seconds / report_cost(*SURVEY_TRAIN, f"model={model}").seconds
            print_target(f"speedup over the loop, survey training, {model}", speedup, at_least=20)
