"""Freeze a small store of the mock, with its results: `python tests/formats/freeze.py N`.

Run it once, with the release that first writes format N.
"""

import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

WORKING_DIRECTORY = Path("/tmp/frozen-store")  # the store records this path, so it must be generic
SMALL = "dataset.scale=0.02 features.ranks=[1,2]"
FOREST = f"{SMALL} model.n_estimators=4"
GRID = "n_estimators=[2,4] max_depth=[3] min_samples_leaf=[5] min_samples_split=[10]"
PREDICT = "predict dataset.scale=0.02 dataset.seed=1 model_uri=models:/mock-{}-200m-sm1_sm2/{}"
JOBS = {
    "forest": f"train {FOREST}",
    "smooth": f"train {SMALL} model=smooth tracking.experiment=Default",
    "survey": f"train {SMALL} model=smooth selection=survey selection.mass_limit=10.5",
    "efs": f"efs {FOREST}",
    "tune": f"tune {FOREST} " + " ".join(f"tune.grid.{override}" for override in GRID.split()),
    "forest_masses": PREDICT.format("paper", 1),
    "smooth_masses": PREDICT.format("paper", 2),
    "survey_masses": PREDICT.format("survey", 1),
}
RESULT_FILE_NAMES = ("metrics.json", "efs.csv", "trials.csv", "best.yaml", "predictions.csv")


def anonymize_entry(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def freeze_store(archive_path):
    """Run JOBS, and archive their store and result files."""
    WORKING_DIRECTORY.mkdir()
    for output_name, arguments in JOBS.items():
        command = [sys.executable, "-m", "halo_rf", *arguments.split(), f"out={output_name}"]
        subprocess.run(command, cwd=WORKING_DIRECTORY, check=True)
    store_paths = [path for path in WORKING_DIRECTORY.glob("mlruns/**/*") if path.is_file()]
    result_paths = [
        path for path in WORKING_DIRECTORY.glob("*/*") if path.name in RESULT_FILE_NAMES
    ]
    with tarfile.open(archive_path, "x:xz") as archive:
        for path in sorted(store_paths + result_paths):
            if path.suffix not in (".pdf", ".png", ".lock", ".whl"):  # to keep the archive small
                archive.add(path, path.relative_to(WORKING_DIRECTORY), filter=anonymize_entry)


def freeze_models(directory):
    """Save a sample of 12 groups, several models outside their store, and their predictions."""
    from sklearn.ensemble import ExtraTreesRegressor

    import halo_rf
    from halo_rf.samples.sample import save_sample

    sample = halo_rf.select_sample(halo_rf.load_catalog(scale=0.02, seed=1)).take(slice(12))
    save_sample(sample, directory / "sample.npz")
    training_sample = halo_rf.select_sample(halo_rf.load_catalog(scale=0.02))
    store_directory = WORKING_DIRECTORY / "mlruns"
    models = {
        name: halo_rf.load_model(f"models:/mock-paper-200m-sm1_sm2/{version}", store_directory)
        for version, name in enumerate(["forest", "smooth"], start=1)
    } | {
        "linear": halo_rf.fit(training_sample, [1, 2], "linear"),
        "boosting": halo_rf.fit(
            training_sample, [1, 2], "boosting", max_iter=25, learning_rate=0.2
        ),
        "extra_trees": halo_rf.fit(
            training_sample, [1, 2], ExtraTreesRegressor(4, min_samples_leaf=5)
        ),
    }
    for name, model in models.items():
        model.save(directory / name)
        model.predict(sample).table.to_csv(directory / name / "predictions.csv", index=False)


if __name__ == "__main__":
    format_directory = Path(__file__).parent / sys.argv[1]
    format_directory.mkdir()
    freeze_store(format_directory / "store.tar.xz")
    freeze_models(format_directory)
    shutil.rmtree(WORKING_DIRECTORY)
