import json
import sys

import numpy as np
import pytest
import skops.io
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.svm import SVR

from halo_rf.errors import InputError, Setting
from halo_rf.models.estimators import parse_estimator, resolve_estimator
from halo_rf.models.trust import validate_stored_config, validate_trusted_types

X = np.random.default_rng(0).uniform(1, 2, (60, 3))
Y = X.sum(axis=1)
MODELS = [
    resolve_estimator("forest", n_estimators=3),
    resolve_estimator("boosting", max_iter=3),
    "smooth",
    "linear",
    KNeighborsRegressor(),
    GradientBoostingRegressor(n_estimators=3, subsample=0.5),
    GaussianProcessRegressor(RBF() + WhiteKernel(), optimizer=None),
    make_pipeline(MinMaxScaler((-1, 1)), SelectKBest(f_regression, k=2), SVR(C=3)),
]


def make_custom_estimator(import_path, **params):
    return resolve_estimator("custom", _target_=import_path, **params)


def compute_predictions(estimator):
    return estimator.build(1).fit(X, Y).predict(X)


@pytest.mark.parametrize("model", MODELS)
def test_config_round_trips_through_json_without_trust(model):
    expected = resolve_estimator(model)
    config = json.loads(json.dumps(expected.config))
    validate_stored_config(config, trust=())
    actual = parse_estimator(config)
    assert actual == expected
    np.testing.assert_array_equal(compute_predictions(actual), compute_predictions(expected))


@pytest.mark.parametrize("model", MODELS)
def test_fitted_sklearn_estimator_loads_without_trust(model):
    regressor = resolve_estimator(model).build(0).fit(X, Y)
    data = skops.io.dumps(regressor)
    type_names = validate_trusted_types(skops.io.get_untrusted_types(data=data), trust=())
    np.testing.assert_array_equal(skops.io.loads(data, type_names).predict(X), regressor.predict(X))


def test_custom_estimator_name_defaults_to_class_name():
    estimator = make_custom_estimator("sklearn.svm.SVR", C=10)
    assert estimator.name == "SVR" and estimator.build(0).get_params() == SVR(C=10).get_params()


def test_build_instantiates_seeds_and_overrides_nested_estimators():
    steps = [
        {"_target_": "sklearn.preprocessing.StandardScaler"},
        {"_target_": "sklearn.linear_model.Ridge", "alpha": 2},
    ]
    estimator = make_custom_estimator("sklearn.pipeline.make_pipeline", _args_=steps, name="scaled")
    assert estimator.name == "scaled" and estimator.get_param("ridge__alpha") == 2
    ridge = estimator.with_params(ridge__alpha=5).build(7)[-1]
    assert (ridge.alpha, ridge.random_state) == (5, 7)


def test_resolve_estimator_preserves_instance_params_without_mutation():
    instance = RandomForestRegressor(max_features=1, random_state=3)
    estimator = resolve_estimator(instance, n_estimators=np.int64(2))
    regressor = estimator.build(0).fit(X, Y)
    assert estimator.config["_target_"] == "sklearn.ensemble.RandomForestRegressor"
    assert (regressor.n_estimators, regressor.random_state, repr(regressor.max_features)) == (
        2,
        3,
        "1",
    )
    assert instance.n_estimators == 100 and not hasattr(instance, "estimators_")


def test_forest_reads_max_features_1_as_fraction():
    assert repr(resolve_estimator("forest", max_features=1).build(0).max_features) == "1.0"


@pytest.mark.parametrize(
    ("model", "params", "message"),
    [
        ("forest", {"max_depth": 10**30}, r"model.max_depth=10+ .* at most 2,147,483,647"),
        ("forest", {"max_depth": 0}, r"model.max_depth=0 cannot be used: it must be an int"),
        ("forest", {"max_depth": True}, "model.max_depth=true cannot be used"),
        ("forest", {"n_estimators": 10**6}, "at most 100,000"),
        ("forest", {"max_features": 3}, "a fraction of the features"),
        ("forest", {"max_dept": 3}, r"no setting model.max_dept. Did you mean max_depth\?"),
        ("boosting", {"learning_rate": "fast"}, "model.learning_rate=fast cannot be used"),
        ("boosting", {"learning_rate": float("nan")}, "model.learning_rate=nan cannot be used"),
        ("smooth", {"n_knots": 1}, "model.n_knots=1 cannot be used"),
        ("smooth", {"knots": 3}, "no setting model.knots"),
        ("custom", {}, "set model._target_=sklearn.svm.SVR"),
        ("custom", {"_target_": "SVR"}, "it must be MODULE.CLASS"),
        ("custom", {"_target_": "sklearn.svm.SVRR"}, r"Did you mean SVR\?"),
        ("custom", {"_target_": "no_such_package.Model"}, "Install it"),
        ("custom", {"_target_": "sklearn.pipeline.Pipeline"}, "cannot be instantiated"),
        ("custom", {"_target_": "sklearn.pipeline.Pipeline", "steps": [1, 2]}, "steps are pairs"),
        ("custom", {"_target_": "sklearn.preprocessing.StandardScaler"}, "not a scikit-learn reg"),
        ("custom", {"_target_": "sklearn.svm.SVR", "name": "a/b"}, "model.name=a/b"),
        (make_pipeline(SVR()), {"svr__C": -1}, "model.svr__C=-1 cannot be used"),
        (LogisticRegression(), {}, "not a scikit-learn regressor"),
        (SVR, {}, r"instance of it: SVR\(\)"),
        (None, {}, "not a scikit-learn regressor"),
    ],
)
def test_resolve_estimator_rejects_invalid_settings_before_fitting(model, params, message):
    with pytest.raises(InputError, match=message):
        resolve_estimator(model, **params)


@pytest.mark.parametrize(
    ("model", "name", "value"),
    [
        ("forest", "max_depth", 0),
        ("forest", "n_estimators", 10**6),
        ("forest", "max_features", 3),
        ("smooth", "n_knots", 1),
        (make_pipeline(SVR()), "svr__C", -1),
    ],
)
def test_hyperparameter_error_includes_setting(model, name, value):
    with pytest.raises(InputError) as error:
        resolve_estimator(model, **{name: value})
    assert error.value.message.settings == [Setting(f"model.{name}", value)]


@pytest.mark.parametrize(
    "model", [*MODELS[:6], TransformedTargetRegressor(RandomForestRegressor(3)), Ridge(1e-6)]
)
def test_estimator_reports_whether_predictions_are_bounded(model):
    estimator = resolve_estimator(model)
    [extrapolated_value] = estimator.build(0).fit(X, Y).predict([[5, 5, 5]])
    assert estimator.has_bounded_predictions == (extrapolated_value <= Y.max())


def test_validate_stored_config_requires_trust_and_imports_nothing(tmp_path, monkeypatch):
    source = "from sklearn.svm import SVR\nclass Custom(SVR): pass\n"
    (tmp_path / "lab_models.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    steps = [["custom", {"_target_": "lab_models.Custom"}]]
    config = {"_target_": "sklearn.pipeline.Pipeline", "steps": steps}
    with pytest.raises(InputError, match=r"trust=\[lab_models\]"):
        validate_stored_config(config, trust=())
    validate_stored_config(config, trust=["lab_models"])
    assert "lab_models" not in sys.modules
    assert type(parse_estimator(config).build(0)[0]).__name__ == "Custom"


@pytest.mark.parametrize(
    "import_path",
    ["sklearn.datasets.load_iris", "sklearn.base.defaultdict", "sklearn.utils._testing.raises"],
)
def test_validate_stored_config_requires_trust_for_other_sklearn_names(import_path):
    with pytest.raises(InputError, match=rf"trust=\[{import_path}\]"):
        validate_stored_config({"_target_": import_path}, trust=())
    assert validate_trusted_types([import_path], trust=[import_path]) == [import_path]


def test_validate_stored_config_rejects_pipeline_memory():
    config = {"_target_": "sklearn.pipeline.Pipeline", "memory": "cache"}
    with pytest.raises(InputError, match="memory"):
        validate_stored_config(config, trust=())
