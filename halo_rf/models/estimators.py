"""Any scikit-learn regressor, from a config or an instance, with validated hyperparameters."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from textwrap import shorten
from typing import Any, Self

import numpy as np

from halo_rf.config import load_preset
from halo_rf.errors import InputError, Placeholder, Setting
from halo_rf.models.instantiate import (
    convert_to_config,
    get_import_path,
    instantiate_config,
    validate_parameter_names,
)
from halo_rf.models.smooth import ArrayFunction, build_smooth_predictor
from halo_rf.search.engines import MAX_TREES, is_smooth
from halo_rf.search.tune import Tuning

_MAX_INTEGER = 2**31 - 1  # the largest that scikit-learn's C code accepts on every platform
# Estimators from these modules predict within the range of the training targets, or close to it.
_BOUNDED_MODULES = re.compile(
    r"sklearn\.(tree|ensemble|neighbors|gaussian_process|isotonic|dummy)|xgboost|lightgbm|catboost"
)


@dataclass(frozen=True, repr=False)
class Estimator:
    """A regressor and its hyperparameters, from `resolve_estimator` or `parse_estimator`."""

    name: str
    import_path: str  # of the regressor's class, or of a factory function
    params: dict[str, Any]  # plain data; a key such as `svr__C` addresses a nested estimator
    grid: dict[str, Any] = field(default_factory=dict, compare=False)
    instance: Any = field(default=None, compare=False)  # set if the user passed an instance

    def __repr__(self) -> str:
        params = ", ".join(f"{name}={value}" for name, value in self.params.items())
        return f"<Estimator {shorten(f'{self.name} {params}', 110, placeholder=' ...')}>"

    @property
    def config(self) -> dict[str, Any]:
        """The config that cards and runs store, and that `parse_estimator` reads."""
        return {"name": self.name, "_target_": self.import_path, **self.params}

    @property
    def has_bounded_predictions(self) -> bool:
        """Whether predictions saturate outside the range of the training features."""
        components = [component for _, component in _iterate_components(self.build(0))]
        modules = [cls.__module__ for component in components for cls in type(component).__mro__]
        has_rbf = any(getattr(component, "kernel", None) == "rbf" for component in components)
        return has_rbf or any(map(_BOUNDED_MODULES.match, modules))

    def build(self, seed: int) -> Any:
        """Return an unfitted scikit-learn estimator, with `seed` as every unset `random_state`."""
        from sklearn.base import clone

        regressor = self._instantiate_regressor() if self.instance is None else clone(self.instance)
        for _, component in _iterate_components(regressor):
            if component.get_params(deep=False).get("random_state", 0) is None:
                component.set_params(random_state=seed)
        return regressor

    def get_param(self, name: str) -> Any:
        """Return the value of the hyperparameter `name`, or its default if it is not set."""
        if name in self.params:
            return self.params[name]
        return convert_to_config(self.build(0).get_params()[name])

    def with_params(self, /, **overrides: Any) -> Self:
        """Return a copy with the hyperparameters in `overrides` replaced and validated."""
        if self.instance is not None:
            from sklearn.base import clone

            instance = _set_params(clone(self.instance), overrides)
            params = convert_to_config(instance.get_params(deep=False))
            estimator = replace(self, instance=instance, params=params)
        else:
            params = self.params | convert_to_config(overrides)
            if self.name == "forest" and type(params.get("max_features")) is int:
                params["max_features"] = _convert_max_features(params["max_features"])
            estimator = replace(self, params=params)
        _validate_hyperparameters(estimator.build(0))
        return estimator

    def _instantiate_regressor(self) -> Any:
        nested_params = {name: value for name, value in self.params.items() if "__" in name}
        direct_params = {name: value for name, value in self.params.items() if "__" not in name}
        regressor = instantiate_config({"_target_": self.import_path, **direct_params}, "model")
        _validate_regressor(regressor)
        return _set_params(regressor, instantiate_config(nested_params, "model"))


def parse_estimator(config: Mapping[str, Any]) -> Estimator:
    """Return the estimator of a `config` like those in `conf/model/`. Imports its `_target_`."""
    if not isinstance(config, Mapping):
        raise InputError(
            t"{Setting('model', config)} cannot be used: it must be a model config. Select one "
            t"with {Setting('model', Placeholder('NAME'))}."
        )
    params = {str(key): value for key, value in config.items()}
    name, import_path, grid = (params.pop(key, None) for key in ("name", "_target_", "grid"))
    if not import_path:
        setting = Setting("model._target_", "sklearn.svm.SVR")
        raise InputError(t"The model requires a regressor class: set {setting}, for example.")
    name = str(name or str(import_path).rpartition(".")[2])
    if not re.fullmatch(r"[\w-]{1,50}", name):
        raise InputError(
            t"{Setting('model.name', name)} cannot be used: it must consist of at most 50 letters, "
            t"digits, _ or -."
        )
    if not isinstance(grid or {}, Mapping):
        raise InputError(
            t"{Setting('model.grid', grid)} cannot be used: it must map each hyperparameter's "
            t"name to a list of values."
        )
    return Estimator(name, import_path, {}, dict(grid or {})).with_params(**params)


def resolve_estimator(model: Any, **hyperparameters: Any) -> Estimator:
    """Return the estimator of `model`, with `hyperparameters` replaced.

    `model` is a name in `conf/model/`, an unfitted regressor, or an `Estimator`.
    """
    if isinstance(model, str):
        return parse_estimator(load_preset("model", model, **hyperparameters))
    if isinstance(model, Tuning):
        raise InputError("model must be an estimator, got a tuning result. Pass tuning.best.")
    if not isinstance(model, Estimator):
        _validate_regressor(model)
        model = Estimator(type(model).__name__, get_import_path(type(model)), {}, instance=model)
    estimator: Estimator = model.with_params(**hyperparameters)
    return estimator


def get_predict_function(regressor: Any) -> ArrayFunction:
    """Return the fastest function that computes `regressor.predict(x)` for an array `x`."""
    if is_smooth(regressor):
        return build_smooth_predictor(regressor)
    return lambda x: np.ravel(regressor.predict(x))


def _iterate_components(regressor: Any) -> Iterator[tuple[str, Any]]:
    """Yield `regressor` and each nested estimator, with the prefix of its parameter names."""
    yield "", regressor
    for name, value in regressor.get_params().items():
        if hasattr(value, "get_params") and not inspect.isclass(value):
            yield f"{name}__", value


def _set_params(regressor: Any, params: Mapping[str, Any]) -> Any:
    validate_parameter_names(params, regressor.get_params(), "model")
    return regressor.set_params(**params)


def _validate_regressor(model: Any) -> None:
    from sklearn.utils import get_tags

    if inspect.isclass(model):
        raise InputError(
            t"{Setting('model')} is a class. Pass an instance of it: {model.__name__}()."
        )
    with suppress(AttributeError):  # `model` or a nested estimator has no tags
        has_methods = all(hasattr(model, name) for name in ("fit", "predict", "get_params"))
        if has_methods and get_tags(model).estimator_type in ("regressor", None):
            return
    raise InputError(
        t"{Setting('model')} has the type {type(model).__name__}, which is not a scikit-learn "
        t"regressor. Use one such as sklearn.svm.SVR, or a subclass of BaseEstimator. A pipeline's "
        t"steps are pairs of a name and an estimator, and the last must be a regressor."
    )


def _validate_hyperparameters(regressor: Any) -> None:
    """Apply the parameter constraints that scikit-learn would not check until `fit`."""
    from sklearn.utils._param_validation import (
        Interval,
        InvalidParameterError,
        validate_parameter_constraints,
    )

    for prefix, component in _iterate_components(regressor):
        constraints = getattr(component, "_parameter_constraints", {})
        for name, value in component.get_params(deep=False).items():
            setting = Setting(f"model.{prefix}{name}", value)
            max_value = MAX_TREES if name == "n_estimators" else _MAX_INTEGER
            if isinstance(value, int) and value > max_value and name != "random_state":
                raise InputError(t"{setting} cannot be used: it must be at most {max_value:,}.")
            if isinstance(value, bool) and Interval in map(type, constraints.get(name, ())):
                value = str(value)  # an `Interval` would accept True as 1
            try:
                validate_parameter_constraints(constraints, {name: value}, "")
            except InvalidParameterError as error:
                # scikit-learn formats the allowed values only as a part of this message.
                constraint = str(error).partition(" must be ")[2].partition(" Got ")[0]
                raise InputError(t"{setting} cannot be used: it must be {constraint}") from None


def _convert_max_features(value: int) -> float:
    """Convert the forest's `max_features` to a fraction. scikit-learn reads an int as a count."""
    if value != 1:
        raise InputError(
            t"{Setting('model.max_features', value)} cannot be used: it must be a fraction of the "
            t"features in the range (0, 1], or sqrt or log2."
        )
    return 1.0
