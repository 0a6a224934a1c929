from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import halo_rf
from halo_rf.identity import Fingerprint, hash_arrays, is_close_to_any
from halo_rf.models.comparison import remove_training_halos
from halo_rf.samples.sample import compute_sample_hash


@pytest.fixture(scope="module")
def sample(small_mock):
    return halo_rf.select_sample(small_mock)


@pytest.fixture(scope="module")
def perturbed(sample):
    """The sample as another processor computes it: every float differs in its last bit."""
    members = replace(sample.members, log_mstar=np.nextafter(sample.members.log_mstar, 0))
    return replace(sample, log_mhalo=np.nextafter(sample.log_mhalo, np.inf), members=members)


def test_sample_hash_ignores_rounding_errors_only(sample, perturbed):
    assert compute_sample_hash(perturbed) == compute_sample_hash(sample)
    assert compute_sample_hash(
        replace(sample, log_mhalo=sample.log_mhalo + 1e-4)
    ) != compute_sample_hash(sample)


def test_hash_treats_signed_zeros_and_nans_as_equal():
    assert hash_arrays([np.array([0.0, np.nan])]) == hash_arrays([np.array([-0.0, -np.nan])])


def test_fingerprint_ignores_rounding_errors_and_row_order(sample, perturbed):
    expected = Fingerprint.compute(sample.halo_id, sample.y, None)
    assert Fingerprint.compute(perturbed.halo_id[::-1], perturbed.y[::-1], None).matches(expected)
    assert not Fingerprint.compute(sample.halo_id, sample.y[::-1], None).matches(expected)
    assert not Fingerprint.compute(sample.halo_id + 1, sample.y, None).matches(expected)
    assert not Fingerprint.compute(sample.halo_id, sample.y, 0).matches(expected)


def test_card_recognizes_training_halos_despite_rounding_errors(sample, perturbed):
    card = halo_rf.fit(sample, [1, 2], "linear").card
    assert card.overlaps_training_data(perturbed)
    assert card.is_training_table(perturbed)
    assert not card.overlaps_training_data(replace(sample, log_mhalo=sample.log_mhalo + 1e-6))


def test_training_halos_are_removed_from_test_set_despite_rounding_errors(sample, perturbed):
    with pytest.raises(halo_rf.InputError, match=f"{len(sample)} of the test dataset's"):
        remove_training_halos(sample, perturbed)


@given(st.lists(st.integers(-20, 20)), st.lists(st.integers(-20, 20)))
def test_is_close_to_any_matches_isin(values, candidates):
    actual = is_close_to_any(np.array(values) * 0.1, np.array(candidates) / 10)
    np.testing.assert_array_equal(actual, np.isin(values, candidates))
