"""Sweeps under each launcher: results, failures and signals."""

import signal
import sys
from pathlib import Path

import pandas as pd
import psutil
import pytest
from joblib import cpu_count
from omegaconf import OmegaConf

from halo_rf.cli.commands import sample
from halo_rf.cli.sweep import compute_cores_per_job
from tests.cli_helpers import (
    HALO_RF,
    SMALL,
    list_runs,
    run_subprocess,
    start_background_process,
    wait_until,
)

SWEEP_WITH_FAILURE = ("train", "-m", *SMALL, "features.ranks=[1],[1,1],[1,2]", "out=s")
CUSTOM_MODEL_SOURCE = """
from sklearn.linear_model import Ridge
from my_constants import ALPHA

class CustomRidge(Ridge):
    def __init__(self, alpha=ALPHA):
        super().__init__(alpha=alpha)
"""
BLOCKING_FEATURE_SOURCE = """
import os, pathlib, time
import halo_rf

@halo_rf.feature()
def block_forever(members):
    pathlib.Path(f"started-{os.getpid()}-{time.time()}").touch()
    while True:
        time.sleep(0.1)
"""
BLOCKING_SWEEP = ("sample", "-m", "dataset.scale=0.01", "features.extra=[blocking.block_forever]")
# Runs an array of two tasks on this machine, and prints what sbatch prints.
FAKE_SBATCH_SOURCE = """#!{python}
import os, subprocess, sys
script = open(sys.argv[1]).read()
command = script.strip().splitlines()[-1].partition("{python}")[2]
env = os.environ | dict(SLURM_JOB_ID="7", SLURM_ARRAY_JOB_ID="7", SUBMITIT_EXECUTOR="slurm")
tasks = "; ".join(f"SLURM_ARRAY_TASK_ID={{task}} {python}{{command}}" for task in (0, 1))
subprocess.Popen(tasks, shell=True, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print("Submitted batch job 7")
"""
SLURM_SWEEP = ("train", "-m", *SMALL, "model=linear", "seed=0,1", "hydra/launcher=submitit_slurm")
SLURM_STORE_OVERRIDES = [
    "tracking.dir=mlruns-${hydra:job.num}",
    "hydra.launcher.array_parallelism=1",
]


def assert_only_second_job_failed(directory, status, stdout, stderr):
    table = pd.read_csv(directory / "s" / "sweep.csv")
    assert table["features.ranks"].tolist() == ["[1]", "[1,1]", "[1,2]"]
    assert table["status"].tolist() == ["finished", "failed", "finished"]
    assert (directory / "s" / "2" / "metrics.json").exists()
    runs = list_runs(directory / "mlruns")
    assert len(runs) == 2
    (sweep_id,) = {run.data.tags["sweep"] for run in runs}
    assert sweep_id in stdout
    assert status == 1
    assert "Traceback" not in stderr
    assert stderr.splitlines()[-1].startswith("Job 1 (")
    assert "sm1 is repeated" in stderr


def list_started_pids(directory):
    return [int(path.name.split("-")[1]) for path in directory.glob("started-*")]


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def read_submitit_logs(directory):
    return "".join(path.read_text() for path in directory.rglob("*_log.err"))


def test_sweep_continues_after_failed_job(cli):
    assert_only_second_job_failed(Path(), *cli.run(*SWEEP_WITH_FAILURE, "model.n_estimators=4"))


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_parallel_launcher_imports_user_module(cli, tmp_path, launcher):
    Path("my_models.py").write_text(CUSTOM_MODEL_SOURCE)
    Path("my_constants.py").write_text("ALPHA = 0.5")
    for name in ("random", "pandas", "joblib", "submitit"):
        Path(f"{name}.py").write_text("raise SystemExit('shadows the installed module')")
    model = ("model=custom", "model._target_=my_models.CustomRidge")
    process = run_subprocess(
        *SWEEP_WITH_FAILURE, *model, f"hydra/launcher={launcher}", cwd=tmp_path, check=False
    )
    assert_only_second_job_failed(tmp_path, process.returncode, process.stdout, process.stderr)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "batch_size"), [([], cpu_count()), (["hydra.sweeper.max_batch_size=1"], 1)]
)
def test_submitit_local_limits_concurrent_jobs(tmp_path, overrides, batch_size):
    sweep = ("+experiments=seeds", "seed=0,1", "hydra/launcher=submitit_local", *overrides)
    run_subprocess("sample", *sweep, "dataset.scale=0.01", "out=s", cwd=tmp_path)
    assert OmegaConf.load(tmp_path / "s/multirun.yaml").hydra.sweeper.max_batch_size == batch_size
    assert pd.read_csv(tmp_path / "s/sweep.csv")["status"].tolist() == ["finished"] * 2
    assert list(tmp_path.glob("s/.halo-rf/**/*_log.err"))


def test_compute_cores_per_job_divides_cores():
    launchers = [{}, {"n_jobs": -1}, {"n_jobs": 1}, {"cpus_per_task": None}, {"cpus_per_task": 4}]
    actual = [compute_cores_per_job(OmegaConf.create(launcher)) for launcher in launchers]
    assert actual == [None, 1, cpu_count(), 1, 4]


@pytest.mark.parametrize(
    ("override", "expected_paths"),
    [
        ("out=l'été (1)", ["l'été (1)/0", "l'été (1)/1"]),
        (r"out=\${x}", ["${x}/0", "${x}/1"]),
        ("out=${hydra:runtime.cwd}/t", ["t/0", "t/1"]),
        ("hydra.sweep.subdir=seed${seed}", ["s/seed3", "s/seed4"]),
    ],
)
def test_sweep_resolves_job_directories(cli, override, expected_paths):
    cli("sample", "-m", "dataset.scale=0.01", "seed=3,4", "out=s", override)
    assert sorted(str(path.parent) for path in Path().rglob("sample.csv")) == expected_paths


def test_sweep_over_unknown_key_prints_hint(cli):
    assert "Did you mean seed?" in cli.assert_input_error("sample", "-m", "sed=0,1")


def test_depth_recipe_writes_figure(cli):
    cli("efs", "+experiments=depth", "features.top=5,6", *SMALL, "model.n_estimators=4", "out=s")
    table = pd.read_csv("s/sweep.csv")
    assert table["depth"].tolist() == [5, 6]
    for job in table.itertuples():
        r2 = pd.read_csv(f"s/{job.job}/efs.csv", index_col="features")["r2"]
        assert job.lead_r2 == pytest.approx(r2[f"sm1+sm2+sm{job.depth}"] - r2[job.rival])
    assert Path("s/depth.png").exists()


def test_sweep_reports_traceback_of_unexpected_error(cli, monkeypatch):
    def divide_by_zero(values, context):
        return 1 / 0

    monkeypatch.setattr(sample, "run", divide_by_zero)
    status, _, stderr = cli.run("sample", "-m", "seed=0,1", "out=s")
    assert (status, stderr.count("in divide_by_zero")) == (1, 1)
    assert "in divide_by_zero" in Path("s/1/error.txt").read_text()


def test_job_preserves_existing_sigterm_handler(cli):
    """Submitit ignores SIGTERM, and requeues the job on the signal that follows it."""
    signal.signal(signal.SIGTERM, handler := lambda signal_number, frame: None)
    cli("sample", "-m", "dataset.scale=0.01", "seed=0")
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.slow
def test_joblib_workers_exit_when_sweep_is_killed(tmp_path):
    (tmp_path / "blocking.py").write_text(BLOCKING_FEATURE_SOURCE)
    overrides = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "seed=0,1,2,3")
    with start_background_process(*HALO_RF, *BLOCKING_SWEEP, *overrides, cwd=tmp_path) as sweep:
        wait_until(lambda: len(list_started_pids(tmp_path)) == 2)
        sweep.kill()
        wait_until(lambda: all(map(has_exited, list_started_pids(tmp_path))), timeout=30)
    assert len(list_started_pids(tmp_path)) == 2


@pytest.mark.slow
def test_submitit_requeues_preempted_job(tmp_path):
    (tmp_path / "blocking.py").write_text(BLOCKING_FEATURE_SOURCE)
    with start_background_process(
        *HALO_RF, *BLOCKING_SWEEP, "hydra/launcher=submitit_local", cwd=tmp_path
    ) as sweep:
        wait_until(lambda: list_started_pids(tmp_path))
        job = psutil.Process(list_started_pids(tmp_path)[0])
        job.terminate()
        wait_until(lambda: "Bypassing signal SIGTERM" in read_submitit_logs(tmp_path), timeout=30)
        job.send_signal(signal.SIGUSR2)
        wait_until(lambda: len(list_started_pids(tmp_path)) == 2, timeout=90)
        sweep.terminate()
        assert sweep.wait(timeout=60) == 143


def test_slurm_sweep_rejects_shared_sqlite_store(cli):
    message = cli.assert_input_error(*SLURM_SWEEP)
    assert all(override in message for override in SLURM_STORE_OVERRIDES)
    assert not Path("outputs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("override", SLURM_STORE_OVERRIDES)
def test_slurm_sweep_runs_with_suggested_override(cli, tmp_path, monkeypatch, override):
    (tmp_path / "bin").mkdir()
    sbatch_source = FAKE_SBATCH_SOURCE.format(python=sys.executable)
    for name in ("sbatch", "srun", "sacct"):
        (tmp_path / "bin" / name).write_text(sbatch_source if name == "sbatch" else "#!/bin/sh\n")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    run_subprocess(*SLURM_SWEEP, override, "out=s", cwd=tmp_path)
    stores = ["mlruns-0", "mlruns-1"] if "tracking" in override else ["mlruns"]
    run_ids = {run.info.run_id for store in stores for run in list_runs(store)}
    assert run_ids == set(pd.read_csv("s/sweep.csv")["run_id"])
