from dataclasses import replace

import pytest
from sklearn.svm import SVR

import halo_rf
from halo_rf.models.comparison import compare_estimators
from halo_rf.models.estimators import resolve_estimator
from halo_rf.models.fitting import Problem
from halo_rf.targets import Target


@pytest.fixture(scope="module")
def sample(small_mock):
    return halo_rf.select_sample(small_mock)


def test_halo_table_is_compared_without_proxies_under_target_name(sample):
    columns = {"a+b": sample.y**2, "mass": 10**sample.y}
    halo_sample = replace(sample, columns=columns).with_provenance(
        has_members=False, target=Target(name="mass")
    )
    comparison = compare_estimators(Problem(halo_sample, ["a+b"], resolve_estimator(SVR())), [1])
    assert comparison.table["model"].tolist() == ["forest", "smooth", "linear", "SVR"]
    assert comparison.best["rmse"] == comparison.table["rmse"].min()
    assert {"mass", "bias"} <= set(comparison.bias) and not comparison.bias.empty
    assert "4 models of mass" in repr(comparison) and len(repr(comparison)) < 100


def test_estimator_that_would_ignore_badly_scaled_column_is_excluded(sample):
    columns = {"a": 10 ** sample.members.rank(1), "b": sample.members.rank(2)}
    halo_sample = replace(sample, columns=columns).with_provenance(has_members=False)
    forest = resolve_estimator("forest", n_estimators=8)
    comparison = compare_estimators(Problem(halo_sample, ["a", "b"], forest), [])
    assert list(comparison.skip_reasons) == ["linear"] and len(comparison.table) == 2
