"""Models that earlier releases saved reproduce their masses. Never modify `tests/formats/N/`."""

import pandas as pd
import pytest
from sklearn.base import clone

from halo_rf.models.model import Model
from halo_rf.models.storage import FORMAT
from halo_rf.samples.sample import load_sample
from tests.cli_helpers import REPOSITORY

FORMATS_DIRECTORY = REPOSITORY / "tests" / "formats"
MODEL_DIRECTORIES = sorted(path.parent for path in FORMATS_DIRECTORY.glob("*/*/card.json"))


def test_frozen_models_cover_every_format():
    assert {int(path.parent.name) for path in MODEL_DIRECTORIES} == set(range(1, FORMAT + 1))


@pytest.mark.parametrize(
    "directory", MODEL_DIRECTORIES, ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_frozen_model_reproduces_stored_masses_after_load_and_resave(directory, tmp_path):
    sample = load_sample(directory.parent / "sample.npz")
    expected = pd.read_csv(directory / "predictions.csv").select_dtypes("number")
    assert expected["log_mhalo"].notna().any()
    migrated_model = Model.load(directory)
    assert type(clone(migrated_model.estimator)).__module__.startswith("sklearn.")
    for model in migrated_model, Model.load(migrated_model.save(tmp_path)):
        actual = model.predict(sample).table
        pd.testing.assert_frame_equal(actual[expected.columns], expected, rtol=0, atol=1e-9)
