import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import r2_score
from sklearn.model_selection import train_test_split

import halo_rf
from halo_rf.errors import InputError
from halo_rf.search.folds import make_folds, score_folds, split_holdout, subsample_by_bin
from tests.search.factories import make_halos

SEEDS = st.integers(0, 2**32 - 1)


@given(st.integers(20, 300), SEEDS, st.floats(0.15, 0.8), st.sampled_from([int, str]))
def test_split_holdout_depends_only_on_halo_ids(halo_count, seed, fraction, id_type):
    halo_ids = np.arange(halo_count).astype(id_type)
    shuffled_ids = np.random.default_rng(seed).permutation(halo_ids)
    train_indices, holdout_indices = split_holdout(halo_ids, fraction)
    assert len(holdout_indices) == np.ceil(fraction * halo_count)
    assert sorted([*train_indices, *holdout_indices]) == list(range(halo_count))
    assert set(shuffled_ids[split_holdout(shuffled_ids, fraction)[1]]) == set(
        halo_ids[holdout_indices]
    )
    assert set(split_holdout(halo_ids, 0.1)[1]) <= set(holdout_indices)


def test_split_holdout_is_uniform_over_folds_and_row_order():
    _, holdout_indices = split_holdout(np.arange(5000), 0.2)
    folds = [validation_indices for _, validation_indices in make_folds(5000, 0)]
    for row_indices in folds + np.array_split(np.arange(5000), 5):
        assert 150 < np.isin(holdout_indices, row_indices).sum() < 250


def test_split_holdout_keeps_rows_of_one_halo_together():
    halo_ids = np.repeat(np.arange(33), 3)
    train_indices, holdout_indices = split_holdout(halo_ids, 0.2)
    assert not set(halo_ids[train_indices]) & set(halo_ids[holdout_indices])


@given(st.integers(10, 300), SEEDS, st.floats(0.15, 0.8))
def test_split_holdout_with_seed_matches_train_test_split(halo_count, seed, fraction):
    """Runs stored in format 1 drew their holdout with `train_test_split`."""
    halo_ids = np.arange(halo_count)
    expected = train_test_split(halo_ids, test_size=fraction, random_state=seed)
    np.testing.assert_equal(split_holdout(halo_ids, fraction, seed), list(map(np.sort, expected)))


@pytest.mark.parametrize("fraction", [-0.2, 0, 1, 20, np.nan, np.inf, True, None, "0.2"])
def test_split_holdout_rejects_fraction_outside_unit_interval(fraction):
    with pytest.raises(InputError, match=r"^holdout=.* greater than 0 and less than 1"):
        split_holdout(np.arange(100), fraction)


def test_tune_rejects_negative_holdout():
    x, y = make_halos()
    with pytest.raises(InputError, match=r"holdout=-0\.2 cannot be used"):
        halo_rf.tune(x.assign(mass=y), list(x), "smooth", target="mass", holdout=-0.2)


def test_folds_and_holdout_reject_too_few_halos():
    with pytest.raises(InputError, match="There are 4 halos"):
        make_folds(4, 0)
    with pytest.raises(InputError, match=r"Set holdout=0\.2"):
        split_holdout(np.arange(20), 0.01)
    assert len(split_holdout(np.arange(20), 0.2)[1]) == 4


@pytest.mark.parametrize("scale", [1e-6, 1, 1e14])
def test_subsample_by_bin_retains_rare_values_at_any_scale(scale):
    estimate = np.random.default_rng(0).exponential(0.4, 50_000)
    row_indices = subsample_by_bin(estimate * scale, 5000)
    assert len(row_indices) == pytest.approx(5000, rel=0.05)
    assert np.isin(np.flatnonzero(estimate > 2.5), row_indices).all()


def test_score_folds_matches_equations_3_and_4():
    x, y = make_halos(100)
    predicted, splits = x["sm1"].to_numpy() + 2, make_folds(100, 0)
    r2 = np.array([r2_score(y[indices], predicted[indices]) for _, indices in splits])
    scores = score_folds(y, predicted, splits)
    assert scores.r2 == pytest.approx(r2.mean())
    assert scores.r2_err == pytest.approx(np.sqrt(np.sum((r2 - r2.mean()) ** 2) / (5 * 4)))
    assert scores.rmse_dex == pytest.approx(np.sqrt(np.mean((predicted - y) ** 2)))
    assert np.isnan(score_folds(y, predicted, splits[:1]).r2_err)


def test_score_folds_rejects_constant_target():
    with pytest.raises(InputError, match="constant target"):
        score_folds(np.full(20, 13.1), np.zeros(20), make_folds(20, 0))
