import json
import zipfile

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.preprocessing import FunctionTransformer

import halo_rf
from halo_rf.models.model import Model

BUILTIN_ESTIMATORS = [
    ("forest", {"n_estimators": 5}),
    ("smooth", {}),
    ("linear", {}),
    ("boosting", {"max_iter": 8}),
]


@pytest.fixture(scope="module")
def sample(small_mock):
    return halo_rf.select_sample(small_mock)


@pytest.fixture(scope="module")
def custom_model(sample):
    return halo_rf.fit(sample, [1, 2], ExtraTreesRegressor(4, min_samples_leaf=5), seed=3)


def edit_arrays(directory, name, function):
    with np.load(directory / "arrays.npz") as archive:
        arrays = dict(archive)
    np.savez(directory / "arrays.npz", **arrays | {name: function(arrays[name])})


@pytest.mark.parametrize(("name", "hyperparameters"), BUILTIN_ESTIMATORS)
def test_builtin_estimator_round_trips_as_plain_arrays(small_mock, tmp_path, name, hyperparameters):
    sample = halo_rf.select_sample(small_mock, "survey")
    model = halo_rf.fit(sample, [1, "total"], name, seed=2, **hyperparameters)
    loaded_model = Model.load(model.save(tmp_path))
    assert {path.name for path in tmp_path.iterdir()} == {"card.json", "arrays.npz"}
    assert "training_inputs" not in np.load(tmp_path / "arrays.npz")
    assert loaded_model.card == model.card
    assert repr(loaded_model.estimator) == repr(model.estimator)
    inputs = sample.compute_inputs(model.card.features).to_numpy()
    np.testing.assert_array_equal(
        loaded_model.estimator.predict(inputs), model.estimator.predict(inputs)
    )
    pd.testing.assert_frame_equal(
        halo_rf.predict(loaded_model, small_mock),
        halo_rf.predict(model, small_mock),
        check_exact=True,
    )


def test_loaded_forest_preserves_importances_and_bootstraps(sample, tmp_path):
    model = halo_rf.fit(sample, [1, 2], "forest", n_estimators=3)
    expected, actual = model.estimator, Model.load(model.save(tmp_path)).estimator
    np.testing.assert_array_equal(actual.feature_importances_, expected.feature_importances_)
    np.testing.assert_array_equal(actual.estimators_samples_, expected.estimators_samples_)


def test_smooth_round_trips_with_constant_feature(sample, tmp_path):
    halos = sample.to_frame().assign(constant=2.0)
    model = halo_rf.fit(halos, ["sm1", "constant"], "smooth")
    inputs = np.array([[10.5, 2.0], [11.0, 3.0]])
    actual = Model.load(model.save(tmp_path)).estimator.predict(inputs)
    np.testing.assert_array_equal(actual, model.estimator.predict(inputs))


def test_tree_with_invalid_child_index_is_rejected(sample, tmp_path):
    halo_rf.fit(sample, [1, 2], "forest", n_estimators=2).save(tmp_path)
    edit_arrays(tmp_path, "right_child", lambda indices: indices * 10**6)
    with pytest.raises(halo_rf.InputError, match="node or a feature that does not exist"):
        Model.load(tmp_path)


def test_changed_coefficients_fail_verification(sample, tmp_path):
    halo_rf.fit(sample, [1, 2], "linear").save(tmp_path)
    edit_arrays(tmp_path, "intercept_", lambda value: value + 0.001)
    with pytest.raises(halo_rf.InputError, match=r"differ from the stored ones by 0\.001"):
        Model.load(tmp_path)


def test_unloadable_custom_estimator_is_refitted(custom_model, small_mock, tmp_path):
    custom_model.save(tmp_path)
    with zipfile.ZipFile(tmp_path / "estimator.skops", "w") as archive:
        archive.writestr("schema.json", "{}")
    loaded_model = Model.load(tmp_path)
    assert isinstance(loaded_model.estimator, ExtraTreesRegressor)
    pd.testing.assert_frame_equal(
        halo_rf.predict(loaded_model, small_mock), halo_rf.predict(custom_model, small_mock)
    )

    edit_arrays(tmp_path, "training_targets", lambda targets: targets + 0.1)
    with pytest.raises(halo_rf.InputError, match=r"differ from the stored ones.*rerun="):
        Model.load(tmp_path)


def test_later_format_is_rejected(custom_model, tmp_path):
    card_path = custom_model.save(tmp_path) / "card.json"
    card_path.write_text(json.dumps(json.loads(card_path.read_text()) | {"format": 99}))
    with pytest.raises(halo_rf.InputError, match="Upgrade"):
        Model.load(tmp_path)


def test_untrusted_type_in_skops_file_is_rejected(custom_model, tmp_path):
    custom_model.save(tmp_path)
    skops.io.dump(FunctionTransformer(json.dumps), tmp_path / "estimator.skops")
    with pytest.raises(halo_rf.InputError, match=r"json\.dumps.*trust=\[json\]"):
        Model.load(tmp_path)


def test_untrusted_class_in_card_is_rejected(sample, tmp_path):
    card_path = halo_rf.fit(sample, [1, 2], "linear").save(tmp_path) / "card.json"
    text = card_path.read_text().replace("sklearn.linear_model.LinearRegression", "json.dumps")
    card_path.write_text(text)
    with pytest.raises(halo_rf.InputError, match=r"trust=\[json\]"):
        Model.load(tmp_path)


def test_save_accepts_documented_directory_keyword(custom_model, tmp_path):
    assert custom_model.save(folder=tmp_path) == tmp_path


def test_save_replaces_only_an_unmodified_model(sample, custom_model, tmp_path):
    model = halo_rf.fit(sample, [1, 2], "linear")
    directory = model.save(custom_model.save(tmp_path / "model"))
    assert halo_rf.load_model(directory).card == model.card
    assert not (directory / "estimator.skops").exists()
    (tmp_path / "card.json").write_text("user data")
    with pytest.raises(halo_rf.InputError, match="exists already"):
        model.save(tmp_path)
    assert (tmp_path / "card.json").read_text() == "user data"
