"""The recommended estimator: ridge regression on linear, additive spline and quadratic terms."""

from collections.abc import Callable
from typing import Any

import numpy as np
from pydantic import Field

from halo_rf.config import Count, Settings
from halo_rf.types import Floats

type ArrayFunction = Callable[[Floats], Floats]
"""Maps features (rows, features) to one value for each row."""


class _Hyperparameters(Settings):
    """The schema of `conf/model/smooth.yaml`."""

    n_knots: int = Field(ge=2, le=100, strict=True)
    line_weight: float = Field(ge=0, le=1000)
    spline_weight: float = Field(ge=0, le=1000)
    product_weight: float = Field(ge=0, le=1000)
    min_alpha: float = Field(gt=0)
    max_alpha: float = Field(gt=0)
    n_alphas: Count = Field(le=100)


def smooth(**hyperparameters: Any) -> Any:
    """Return the unfitted pipeline. Stored models and runs refer to this function by name.

    All steps are scikit-learn classes, so a stored pipeline does not depend on halo_rf.
    """
    from sklearn.linear_model import RidgeCV
    from sklearn.pipeline import FeatureUnion, make_pipeline
    from sklearn.preprocessing import PolynomialFeatures, SplineTransformer, StandardScaler

    params = _Hyperparameters.parse(hyperparameters, "model")
    terms = FeatureUnion(
        [
            ("line", "passthrough"),
            ("splines", SplineTransformer(n_knots=params.n_knots, extrapolation="linear")),
            ("products", PolynomialFeatures((2, 2), include_bias=False)),
        ],
        transformer_weights={
            "line": params.line_weight,
            "splines": params.spline_weight,
            "products": params.product_weight,
        },
    )
    alphas = np.geomspace(params.min_alpha, params.max_alpha, params.n_alphas)
    return make_pipeline(StandardScaler(), terms, RidgeCV(alphas=alphas))


def build_smooth_predictor(pipeline: Any) -> ArrayFunction:
    """Return a faster `predict` for the fitted `smooth` `pipeline`, for millions of rows.

    scikit-learn computes every basis column before it applies the coefficients. Applying them
    first leaves one spline for each feature and one quadratic form, which are several times faster.
    """
    scaler, terms, ridge = pipeline
    splines, weights = terms.named_transformers["splines"], terms.transformer_weights
    feature_count = scaler.n_features_in_
    linear_coefficients, spline_coefficients, product_coefficients = np.split(
        ridge.coef_, [feature_count, feature_count + splines.n_features_out_]
    )
    sum_splines = _build_additive_spline(
        splines.bsplines_, weights["splines"] * spline_coefficients.reshape(feature_count, -1)
    )
    slopes = weights["line"] * linear_coefficients
    quadratic_form = np.zeros((feature_count, feature_count))
    quadratic_form[np.triu_indices(feature_count)] = weights["products"] * product_coefficients

    def predict(x: Floats) -> Floats:
        scaled_x = (x - scaler.mean_) / scaler.scale_
        polynomial = np.einsum("ij,ij->i", scaled_x, scaled_x @ quadratic_form + slopes)
        return np.asarray(ridge.intercept_ + polynomial + sum_splines(scaled_x))

    return predict


def _build_additive_spline(bases: list[Any], coefficients: Floats) -> ArrayFunction:
    """Return the sum of one spline per feature, each extrapolated linearly beyond its knots.

    `bases` has a B-spline basis for each feature, and `coefficients` is (features, basis size).
    """
    from scipy.interpolate import BSpline, PPoly

    splines = {}
    for column, (basis, column_coefficients) in enumerate(zip(bases, coefficients, strict=True)):
        bounds = basis.t[[basis.k, -basis.k - 1]]
        if bounds[0] < bounds[1]:  # a constant feature has no spline
            spline = BSpline(basis.t, column_coefficients, basis.k)
            splines[column] = PPoly.from_spline(spline), bounds, spline(bounds, nu=1)

    def sum_splines(x: Floats) -> Floats:
        total = np.zeros(len(x))
        for column, (spline, bounds, boundary_slopes) in splines.items():
            clipped_values = np.clip(x[:, column], *bounds)
            excess = x[:, column] - clipped_values
            total += spline(clipped_values) + excess * np.where(excess < 0, *boundary_slopes)
        return total

    return sum_splines
