import numpy as np
import pytest

from halo_rf.finder.network import compute_probability, train_network


def test_network_learns_quantiles_and_probabilities_without_extrapolating():
    rng = np.random.default_rng(0)
    x = rng.random((40_000, 1), dtype=np.float32)
    log_mhalo = rng.normal(12 + x[:, 0], 0.1 + 0.4 * x[:, 0]).astype(np.float32)
    log_mhalo[::3] = np.nan
    labels = (rng.random(len(x)) < x[:, 0]).astype(np.float32)
    network = train_network(
        x, log_mhalo, labels, quantiles=(0.16, 0.84), hidden_sizes=(16,), step_count=1500, rng=rng
    )
    inputs = np.array([[0.25], [0.75], [1], [50]], dtype=np.float32)
    outputs = network.predict(inputs.__getitem__, len(inputs))
    assert np.allclose(outputs[:2, :2], [[12.05, 12.45], [12.35, 13.15]], atol=0.03)
    assert compute_probability(outputs[:2, 2]) == pytest.approx([0.25, 0.75], abs=0.04)
    assert np.allclose(outputs[2], outputs[3])
