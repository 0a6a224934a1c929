"""Training and calibration of a SurveyModel, on generated universes or on a user's simulation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from halo_rf.catalogs.catalog import Catalog
from halo_rf.catalogs.universes import MAX_REDSHIFT, MIN_LOG_MSTAR
from halo_rf.errors import InputError, Setting
from halo_rf.finder.external_groups import sample_group_examples
from halo_rf.finder.mocks import MockSurvey, build_training_surveys, generate_universe_survey
from halo_rf.finder.model import IntervalScale, SurveyCard, SurveyModel, read_survey_model
from halo_rf.finder.network import MAX_EXAMPLES, QUANTILES, Network, train_network
from halo_rf.finder.pipeline import FIRST_ROUND, STAGES, FinderState, StageInputs, TrainedFinder
from halo_rf.finder.summary import OFFSET_MASSES, SurveyParameterModel, SurveyParameters
from halo_rf.quantiles import QuantilePrediction
from halo_rf.spatial import Floats32
from halo_rf.threads import map_in_threads
from halo_rf.types import Bools, Floats, HaloMass, Ints, Progress, ignore_progress

BUILTIN_DIRECTORY = Path(__file__).with_name("weights")
_BUILTIN_UNIVERSE_COUNT = 600
_HOLDOUT_INTERVAL = 7  # every seventh universe is held out
_TRANSFER_DEX = 0.15  # systematic error of a model trained on one simulation's galaxy physics


def load_builtin_model() -> SurveyModel:
    """Return the built-in model, whose weights are package data."""
    return read_survey_model(BUILTIN_DIRECTORY)


def train_builtin_model(universe_count: int = _BUILTIN_UNIVERSE_COUNT) -> SurveyModel:
    """Train on one mock survey of each universe. The default reproduces the packaged weights."""
    is_held_out = [index % _HOLDOUT_INTERVAL == 0 for index in range(universe_count)]
    return _train_model(
        map_in_threads(generate_universe_survey, range(universe_count), is_held_out),
        min(0.08 + universe_count / _BUILTIN_UNIVERSE_COUNT, 1),
        label=f"a halo model ({universe_count} generated universes)",
        is_builtin=True,
        is_mock=False,
        halo_mass="200m",
        max_redshift=MAX_REDSHIFT,
        transfer_dex=0.0,
    )


def train_survey_model(
    catalog: Catalog, progress: Progress = ignore_progress, seed: int = 0
) -> SurveyModel:
    """Train on `catalog`: boxes with velocities and host IDs, or a light cone with true halos."""
    origin = catalog.origin
    if origin.definitions.halo_mass not in get_args(HaloMass):
        raise InputError(
            t"The group finder converts between halo mass definitions, so it requires that of its "
            t"training data, which is {origin.definitions.halo_mass}. Set "
            t"{Setting('dataset.definitions.halo_mass')} to 200m, 200c, 500c or vir."
        )
    mocks = build_training_surveys(catalog, seed)
    galaxy_count = len(catalog.galaxies if catalog.kind == "boxes" else mocks[0].central_index)
    max_redshift = max(float(mock.survey.redshift.max(initial=0)) for mock in mocks)
    return _train_model(
        mocks,
        float(np.clip(galaxy_count / 300_000, 0.1, 0.6)),  # more steps would overfit
        seed,
        progress,
        label=(origin.source or origin.name) + " (not real data)" * origin.is_mock,
        is_builtin=False,
        is_mock=origin.is_mock and origin.name == "mock",
        halo_mass=origin.definitions.halo_mass,
        max_redshift=round(max_redshift + 0.1, 2),
        transfer_dex=_TRANSFER_DEX,
    )


def _train_model(
    mocks: Sequence[MockSurvey],
    step_fraction: float,
    seed: int = 0,
    progress: Progress = ignore_progress,
    **card_fields: Any,
) -> SurveyModel:
    """Train every network for `step_fraction` of its full step count, and calibrate intervals."""
    from threadpoolctl import threadpool_limits

    rng, task_count = np.random.default_rng(seed), len(STAGES) + 2
    completed_counts = iter(range(task_count + 1))
    mocks = [mock for mock in mocks if len(mock.central_index)]

    def report_progress() -> None:
        progress("Training the group finder", next(completed_counts), task_count)

    report_progress()
    # The matrices are too small for BLAS threads to offset their synchronization cost.
    with threadpool_limits(1, "blas"):
        finder = _train_finder(mocks, step_fraction, rng, report_progress)
        network, external_scale, offsets_dex = _train_external_network(mocks, step_fraction, rng)
        report_progress()
        scale, scores = _evaluate_finder(finder, [mock for mock in mocks if mock.is_held_out.any()])
        report_progress()
    limits = [(mock.survey.mass_limit.min(), mock.survey.mass_limit.max()) for mock in mocks]
    card = SurveyCard(
        n_surveys=len(mocks),
        log_mstar_range=(
            max(min(mock.survey.log_mstar[-1] for mock in mocks), MIN_LOG_MSTAR),
            max(mock.survey.log_mstar[0] for mock in mocks),
        ),
        limit_range=(np.min(limits), np.quantile(limits, 0.99)),
        found=scale,
        given=external_scale,
        given_offset_dex=offsets_dex,
        scores=scores,
        **card_fields,
    )
    return SurveyModel(card, finder, network)


def _train_finder(
    mocks: Sequence[MockSurvey],
    step_fraction: float,
    rng: np.random.Generator,
    report_progress: Callable[[], None],
) -> TrainedFinder:
    """Train each stage on the previous stages' predictions for `mocks`, including their errors."""
    states = [FinderState(mock.survey) for mock in mocks]
    networks: dict[str, Network] = {}
    for stage in STAGES:
        stage_inputs = map_in_threads(stage.prepare_inputs, states)
        networks[stage.name] = network = train_network(
            *_sample_stage_examples(stage_inputs, mocks, rng),
            quantiles=stage.quantiles,
            hidden_sizes=stage.hidden_sizes,
            step_count=int(stage.step_count * step_fraction),
            input_noise=stage_inputs[0].input_noise,
            rng=rng,
        )
        if stage is not STAGES[-1]:
            map_in_threads(FinderState.apply_network, states, [network] * len(states), stage_inputs)
        if stage is FIRST_ROUND[-1]:
            parameter_model, mocks = _fit_parameter_model(states, mocks)
        report_progress()
    return TrainedFinder(networks, parameter_model)


def _sample_stage_examples(
    stage_inputs: Sequence[StageInputs], mocks: Sequence[MockSurvey], rng: np.random.Generator
) -> tuple[Floats32, Floats32, Floats32]:
    """Return the inputs, true masses and labels of up to about MAX_EXAMPLES training rows."""
    total_weight = sum(
        np.broadcast_to(inputs.sampling_weight, inputs.galaxy_index.shape).sum()
        for inputs in stage_inputs
    )

    def sample_mock(
        inputs: StageInputs, mock: MockSurvey, rng: np.random.Generator
    ) -> tuple[Floats32, Floats, Bools]:
        probability = inputs.sampling_weight * MAX_EXAMPLES / max(total_weight, 1)
        is_sampled = rng.random(len(inputs.galaxy_index)) < probability
        indices = np.flatnonzero(is_sampled & ~mock.is_held_out[inputs.galaxy_index])
        labels = _compute_labels(inputs, mock)[indices]
        # Only the final stage's mass is not conditional on the galaxy being a central.
        log_mhalo = mock.log_mhalo[inputs.galaxy_index[indices]]
        log_mhalo = np.where(labels | inputs.is_final, log_mhalo, np.nan)
        return inputs.build_rows(indices), log_mhalo, labels

    examples = map_in_threads(sample_mock, stage_inputs, mocks, rng.spawn(len(mocks)))
    features, log_mhalo, labels = (
        np.concatenate(arrays, dtype=np.float32) for arrays in zip(*examples, strict=True)
    )
    return features, log_mhalo, labels


def _compute_labels(inputs: StageInputs, mock: MockSurvey) -> Bools:
    """Return whether each row's galaxy is a true central or, for pairs, has this true host."""
    galaxy, host = inputs.galaxy_index, inputs.host_index
    if host is None:
        return mock.is_central[galaxy]
    # The true central may not be a candidate, so use the most massive candidate in the same halo.
    same_halo_mask = mock.central_index[host] == mock.central_index[galaxy]
    true_host = np.full(len(mock.central_index), len(mock.central_index))
    np.minimum.at(true_host, galaxy[same_halo_mask], host[same_halo_mask])
    return np.asarray(true_host[galaxy] == host)


def _fit_parameter_model(
    states: Sequence[FinderState], mocks: Sequence[MockSurvey]
) -> tuple[SurveyParameterModel, list[MockSurvey]]:
    """Fit the regression, and set each state's `parameters` to its leave-one-out prediction.

    Also returns `mocks` with their true offsets subtracted. The later networks then model only the
    scatter within a survey, and the regression models the error that its groups share.
    """
    summaries = np.array(map_in_threads(FinderState.finish_first_round, states))
    targets = np.array(list(map(_measure_true_parameters, states, mocks, strict=True)))
    is_held_out = np.array([[mock.is_held_out.all()] for mock in mocks])
    model, predictions = SurveyParameterModel.fit(summaries, np.where(is_held_out, np.nan, targets))
    for state, prediction in zip(states, predictions, strict=True):
        state.parameters = SurveyParameters(*prediction)
    return model, list(map(_subtract_true_offset, states, mocks, strict=True))


def _measure_true_parameters(state: FinderState, mock: MockSurvey) -> Floats:
    """Return the SurveyParameters from the true halos of `mock`; NaN where galaxies are too few."""
    central_mask = mock.is_central & np.isfinite(mock.log_mhalo)
    estimate = state.first_round_log_mhalo[central_mask]
    residual, bin_index = mock.log_mhalo[central_mask] - estimate, _assign_offset_bins(estimate)
    binned_residuals = [residual[bin_index == index] for index in range(len(OFFSET_MASSES))]
    offsets = [np.median(values) if len(values) >= 15 else np.nan for values in binned_residuals]
    log_scatter = central_excess = np.nan
    if len(low_mass_residual := residual[estimate < 12.3]) >= 50:
        log_scatter = np.log(np.abs(low_mass_residual - np.median(low_mass_residual)).mean())
    if (is_ambiguous := np.abs(state.central_probability - 0.5) < 0.4).sum() >= 50:
        central_excess = (mock.is_central - state.central_probability)[is_ambiguous].mean()
    return np.array([*offsets, log_scatter, central_excess])


def _subtract_true_offset(state: FinderState, mock: MockSurvey) -> MockSurvey:
    """Return `mock` without its true mass offset, or the predicted one where that is unknown."""
    true_values = _measure_true_parameters(state, mock)
    parameters = SurveyParameters(*np.where(np.isnan(true_values), state.parameters, true_values))
    offset = parameters.interpolate_offset(state.first_round_log_mhalo)
    return replace(mock, log_mhalo=mock.log_mhalo - offset)


def _assign_offset_bins(log_mhalo: Floats | Floats32) -> Ints:
    """Return the index of the nearest of OFFSET_MASSES to each `log_mhalo`."""
    return np.asarray(np.abs(log_mhalo[:, None] - OFFSET_MASSES).argmin(axis=1))


def _train_external_network(
    mocks: Sequence[MockSurvey], step_fraction: float, rng: np.random.Generator
) -> tuple[Network, IntervalScale, tuple[float, ...]]:
    """Train the network for externally defined groups.

    Also returns its interval scale, and the rms offset of held-out surveys at OFFSET_MASSES.
    """
    max_counts = [MAX_EXAMPLES / len(mocks)] * len(mocks)
    examples = map_in_threads(sample_group_examples, mocks, max_counts, rng.spawn(len(mocks)))
    inputs, log_mhalo, is_held_out = map(np.concatenate, zip(*examples, strict=True))
    network = train_network(
        inputs[~is_held_out],
        log_mhalo[~is_held_out].astype(np.float32),
        quantiles=QUANTILES,
        hidden_sizes=(64, 48),
        step_count=int(6000 * step_fraction),
        rng=rng,
    )
    predictions = [
        (network.predict(inputs[mask].__getitem__, int(mask.sum())), log_mhalo[mask])
        for inputs, log_mhalo, mask in examples
        if mask.any()
    ]
    offsets: list[list[float]] = [[] for _ in OFFSET_MASSES]
    for quantiles, true_log_mhalo in predictions:
        residual, bin_index = true_log_mhalo - quantiles[:, 2], _assign_offset_bins(quantiles[:, 2])
        for index in np.flatnonzero(np.bincount(bin_index) >= 20):
            offsets[index].append(np.median(residual[bin_index == index]))
    rms_offsets = tuple(float(np.sqrt(np.mean(np.square(values or [0.0])))) for values in offsets)
    scale = _calibrate_intervals(*map(np.concatenate, zip(*predictions, strict=True)))
    return network, scale, rms_offsets


def _evaluate_finder(
    finder: TrainedFinder, mocks: Sequence[MockSurvey]
) -> tuple[IntervalScale, dict[str, float]]:
    """Return the interval scale and the scores of `finder`, on the held-out galaxies."""

    def evaluate_mock(mock: MockSurvey) -> tuple[Floats32, Floats, Floats, Bools]:
        state = finder.run_stages(mock.survey)
        is_central, is_scored = state.is_central, mock.is_held_out & np.isfinite(mock.log_mhalo)
        offset = state.parameters.interpolate_offset(state.first_round_log_mhalo)
        log_mhalo = state.outputs[state.group_index, 2] + offset[state.central_index]
        return (
            state.outputs[is_scored[is_central], :-1],
            # The network's intervals exclude the offset that a survey's groups share.
            _subtract_true_offset(state, mock).log_mhalo[is_central & is_scored],
            np.abs(log_mhalo - mock.log_mhalo)[is_scored],
            (is_central != mock.is_central)[is_scored],
        )

    quantiles, true_log_mhalo, error, is_misclassified = map(
        np.concatenate, zip(*map_in_threads(evaluate_mock, mocks), strict=True)
    )
    # A mean along axis 0 sums sequentially, which reproduces the packaged card to the last bit.
    mean_error, misclassified_fraction = np.column_stack([error, is_misclassified]).mean(axis=0)
    scores = {"host_error_dex": float(mean_error), "wrong_leads": float(misclassified_fraction)}
    return _calibrate_intervals(quantiles, true_log_mhalo), scores


def _calibrate_intervals(quantiles: Floats32, true_log_mhalo: Floats) -> IntervalScale:
    """Return the factors that give (n, 5) `quantiles` 68% and 95% coverage of the true masses."""
    prediction = QuantilePrediction.from_quantiles(quantiles)
    residual = true_log_mhalo - prediction.median
    lower68, upper68, lower95, upper95 = np.maximum(np.abs(prediction.offsets), 1e-3).T
    inner_ratio = np.maximum(-residual / lower68, residual / upper68)
    outer_ratio = np.maximum(-residual / lower95, residual / upper95)
    return IntervalScale(inner=np.quantile(inner_ratio, 0.68), outer=np.quantile(outer_ratio, 0.95))
