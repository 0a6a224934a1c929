"""A multilayer perceptron that predicts quantiles of a mass and the logit of a binary label.

scikit-learn's networks have no quantile loss, and its boosted trees are ten times slower to
evaluate on the millions of pairs in a large survey.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from halo_rf.spatial import Floats32
from halo_rf.threads import map_in_threads, split_rows
from halo_rf.types import Floats

QUANTILES = (0.025, 0.16, 0.5, 0.84, 0.975)  # of a halo's mass
MAX_EXAMPLES = 700_000  # per network
_BATCH_SIZE, _LEARNING_RATE, _WEIGHT_DECAY = 512, 6e-3, 0.02
_BLOCK_SIZE = 2048  # rows whose activations fit in the CPU cache


@dataclass(frozen=True)
class Network:
    """A ReLU network with clipped and standardized inputs."""

    scaling: Floats32  # (4, inputs): training minimum, maximum, mean and standard deviation
    weights: tuple[Floats32, ...]
    biases: tuple[Floats32, ...]

    def predict(self, build_inputs: Callable[[slice], Floats32], row_count: int) -> Floats32:
        """Return the (row_count, outputs) predictions.

        `build_inputs` returns the inputs for a slice of the rows, which bounds the memory in use.
        """
        outputs = np.empty((row_count, len(self.biases[-1])), dtype=np.float32)

        def predict_chunk(chunk: slice) -> None:
            inputs, chunk_outputs = build_inputs(chunk), outputs[chunk]
            for start in range(0, len(inputs), _BLOCK_SIZE):
                block = slice(start, start + _BLOCK_SIZE)
                scaled_inputs = self.scale_inputs(inputs[block])
                chunk_outputs[block] = self.compute_activations(scaled_inputs)[-1]

        map_in_threads(predict_chunk, split_rows(row_count))
        return outputs

    def scale_inputs(self, inputs: Floats32) -> Floats32:
        """Clip `inputs` to the training range, standardize them, and replace NaN with 0."""
        minimum, maximum, mean, std = self.scaling
        scaled_inputs: Floats32 = np.minimum(np.maximum(inputs, minimum), maximum)
        scaled_inputs -= mean
        scaled_inputs /= std
        scaled_inputs[np.isnan(scaled_inputs)] = 0
        return scaled_inputs

    def compute_activations(self, scaled_inputs: Floats32) -> list[Floats32]:
        """Return the activations of every layer, from `scaled_inputs` to the outputs."""
        layers = [scaled_inputs]
        for weight, bias in zip(self.weights, self.biases, strict=True):
            values = layers[-1] @ weight
            values += bias
            layers.append(values if bias is self.biases[-1] else np.maximum(values, 0, out=values))
        return layers

    def to_arrays(self, name: str) -> dict[str, Floats32]:
        """Return the parameters for storage, under keys that start with `name`."""
        arrays = {f"{name}.scaling": self.scaling}
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            arrays |= {f"{name}.weight{layer}": weight, f"{name}.bias{layer}": bias}
        return arrays

    @classmethod
    def from_arrays(cls, name: str, arrays: Mapping[str, Floats32]) -> Self:
        """Return the network that `to_arrays` stored under `name`."""
        layers = range(sum(key.startswith(f"{name}.weight") for key in arrays))
        return cls(
            arrays[f"{name}.scaling"],
            tuple(arrays[f"{name}.weight{layer}"] for layer in layers),
            tuple(arrays[f"{name}.bias{layer}"] for layer in layers),
        )


def train_network(
    inputs: Floats32,
    log_mhalo: Floats32,
    labels: Floats32 | None = None,
    *,
    quantiles: Sequence[float],
    hidden_sizes: Sequence[int],
    step_count: int,
    input_noise: Sequence[float] = (),
    rng: np.random.Generator,
) -> Network:
    """Fit a network with AdamW. Its outputs are the `quantiles` of `log_mhalo`, then a logit.

    Rows where `log_mhalo` is NaN add no quantile loss. `labels` are 0 or 1; if it is None, there is
    no logit. `input_noise` is the Gaussian noise, in standard deviations, for the last columns of
    `inputs`. Those describe a whole survey, so without noise the network would use them to identify
    each training survey and memorize its masses.
    """
    layer_sizes = [inputs.shape[1], *hidden_sizes, len(quantiles) + (labels is not None)]
    # All layers are views of one array, so an optimizer step takes only a few array operations.
    parameters = np.zeros(sum(_count_layer_parameters(layer_sizes)), np.float32)
    gradient, momentum, variance = np.zeros((3, len(parameters)), np.float32)
    network = Network(_compute_scaling(inputs), *_split_layers(parameters, layer_sizes))
    weight_gradients, bias_gradients = _split_layers(gradient, layer_sizes)
    for weight in network.weights[:-1]:
        weight[:] = rng.normal(0, np.sqrt(1 / len(weight)), weight.shape)
    mean_log_mhalo = float(np.nanmean(log_mhalo)) if quantiles else 0.0
    levels = np.array(quantiles, dtype=np.float32)
    noise = rng.normal(0, input_noise, (16 * _BATCH_SIZE, len(input_noise))).astype(np.float32)

    for step in range(1, step_count + 1):
        batch = rng.integers(len(inputs), size=_BATCH_SIZE)
        scaled_inputs = network.scale_inputs(inputs.take(batch, axis=0))
        start = rng.integers(len(noise) - _BATCH_SIZE)
        scaled_inputs[:, layer_sizes[0] - len(input_noise) :] += noise[start : start + _BATCH_SIZE]
        *activations, outputs = network.compute_activations(scaled_inputs)
        delta = np.empty_like(outputs)  # gradient of the loss with respect to a layer's outputs
        if quantiles:
            residual = outputs[:, : len(levels)] - (log_mhalo[batch, None] - mean_log_mhalo)
            delta[:, : len(levels)] = 2 * ((residual > 0) - levels) * ~np.isnan(residual)
        if labels is not None:
            delta[:, -1] = compute_probability(outputs[:, -1]) - labels[batch]
        for layer in reversed(range(len(activations))):
            np.matmul(activations[layer].T, delta, out=weight_gradients[layer])
            delta.sum(axis=0, out=bias_gradients[layer])
            if layer:
                delta = delta @ network.weights[layer].T
                delta *= activations[layer] > 0
        # The constant keeps the moments of dead units from becoming denormal, which is slow.
        gradient += 1e-12
        momentum += 0.1 * (gradient - momentum)
        variance += max(0.01, 1 / step) * (gradient**2 - variance)
        learning_rate = _LEARNING_RATE * min(step / 50, 1) * (1 - step / (step_count + 1))
        update = momentum / (np.sqrt(variance) + 1e-6) + _WEIGHT_DECAY * parameters
        parameters -= learning_rate * update
    network.biases[-1][: len(levels)] += mean_log_mhalo
    return network


def compute_probability(logits: Floats32) -> Floats32:
    """Return the logistic function of `logits`."""
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * logits))


def compute_sampling_weight(log_richness: Floats32 | Floats) -> Floats:
    """Return weights that oversample rich groups, which are rare but contain many galaxies."""
    return np.minimum(0.12 * np.exp(0.7 * log_richness.astype(np.float64)), 1)


def stack_columns(*columns: NDArray[np.generic] | float) -> Floats32:
    """Stack 1-D arrays, 2-D arrays and scalars as columns. The first sets the row count."""
    blocks = [np.asarray(column) for column in columns]
    widths = [block.shape[1] if block.ndim == 2 else 1 for block in blocks]
    table = np.empty((len(blocks[0]), sum(widths)), dtype=np.float32)
    for block, stop, width in zip(blocks, np.cumsum(widths), widths, strict=True):
        table[:, stop - width : stop] = block if block.ndim == 2 else block[..., None]
    return table


def _compute_scaling(inputs: Floats32) -> Floats32:
    subsample = inputs[:: len(inputs) // 50_000 + 1]
    subsample = np.where(np.isnan(subsample).all(axis=0), 0, subsample).astype(np.float64)
    minimum, maximum = np.nan_to_num(np.fmin.reduce(inputs)), np.nan_to_num(np.fmax.reduce(inputs))
    std = np.maximum(np.nanstd(subsample, axis=0), 1e-3)
    return np.array([minimum, maximum, np.nanmean(subsample, axis=0), std], dtype=np.float32)


def _count_layer_parameters(layer_sizes: Sequence[int]) -> list[int]:
    return [(fan_in + 1) * fan_out for fan_in, fan_out in pairwise(layer_sizes)]


def _split_layers(
    parameters: Floats32, layer_sizes: Sequence[int]
) -> tuple[tuple[Floats32, ...], tuple[Floats32, ...]]:
    """Return the weights and the biases of every layer, as views of `parameters`."""
    blocks = np.split(parameters, np.cumsum(_count_layer_parameters(layer_sizes))[:-1])
    layers = [block.reshape(-1, size) for block, size in zip(blocks, layer_sizes[1:], strict=True)]
    return tuple(layer[:-1] for layer in layers), tuple(layer[-1] for layer in layers)
