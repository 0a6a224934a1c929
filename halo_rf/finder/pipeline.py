"""The finder's five stages, from a survey to groups and their masses (docs/finder.md).

Each of two rounds estimates the halo mass around every galaxy, and then the membership probability
of its neighbours. The second round's inputs include the first round's groups and the survey
parameters estimated from them. The last stage predicts the quantiles of each group's mass.

A group's central is its most massive galaxy.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from halo_rf import spatial
from halo_rf.cosmology import compute_circular_velocity_kms, compute_radius_mpc
from halo_rf.finder.features import (
    SELECTION_NOISE,
    build_cylinder_features,
    build_member_features,
    build_selection_features,
)
from halo_rf.finder.network import (
    QUANTILES,
    Network,
    compute_probability,
    compute_sampling_weight,
    stack_columns,
)
from halo_rf.finder.summary import SurveyParameterModel, SurveyParameters, compute_summary
from halo_rf.finder.survey import Survey
from halo_rf.spatial import Floats32, Pairs, SkyIndex
from halo_rf.types import Bools, Floats, Ints, Progress, ignore_progress

# The cylinder of candidate members, in units of the estimated halo's radius and circular velocity.
_SEARCH_RADIUS, _SEARCH_VELOCITY = 2.3, 2.6
_SECOND_ROUND_NOISE = SELECTION_NOISE + (0.4,) * len(SurveyParameters._fields)
_MIN_PROBABILITY = 0.02  # less probable hosts and pairs are discarded
_MEMBERSHIP_THRESHOLD = 0.44  # below 0.5, to compensate for the discarded probability


@dataclass(frozen=True)
class StageInputs:
    """The rows that one stage's network is evaluated on: galaxies, or pairs of galaxies."""

    build_rows: Callable[[slice | Ints], Floats32]
    galaxy_index: Ints  # of each row
    host_index: Ints | None = None  # of each row, if the rows are pairs
    sampling_weight: Floats | float = 1.0  # of each row, in training
    is_final: bool = False
    input_noise: tuple[float, ...] = SELECTION_NOISE  # for the last columns, in training


class FinderState:
    """One survey's intermediate results. Each `prepare_*` method reads the previous `outputs`."""

    outputs: Floats32  # of the last network applied
    log_mhalo: Floats  # each galaxy's estimated halo mass, conditional on being a central
    first_round_log_mhalo: Floats
    central_probability: Floats  # the probability that a galaxy has no host
    summary: Floats
    parameters: SurveyParameters  # set by the caller, after `finish_first_round`
    central_index: Ints  # of each galaxy's group, after the last stage

    _index: SkyIndex
    _pairs: Pairs
    _pair_probability: Floats
    _cylinder_features: Floats32
    _member_features: Floats32
    _host_features: Floats32
    _group_direction: Floats
    _group_velocity: Floats

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self._galaxy_indices = np.arange(len(survey.log_mstar))
        self._selection_features = build_selection_features(survey)

    @property
    def is_central(self) -> Bools:
        """The mask of the groups' centrals, after the last stage."""
        return np.asarray(self.central_index == self._galaxy_indices)

    @property
    def group_index(self) -> Ints:
        """Each galaxy's group, numbered in the order of the centrals, after the last stage."""
        return (np.cumsum(self.is_central) - 1)[self.central_index]

    def apply_network(self, network: Network, inputs: StageInputs) -> None:
        """Set `outputs` to the predictions of `network` for `inputs`."""
        self.outputs = network.predict(inputs.build_rows, len(inputs.galaxy_index))

    def prepare_first_masses(self) -> StageInputs:
        """Return the inputs for each galaxy's halo mass: the sums in cylinders around it."""
        survey = self.survey
        velocity = spatial.convert_redshift_to_velocity(survey.redshift)
        self._index = spatial.build_sky_index(survey.direction, velocity, survey.distance_mpc)
        cylinders = self._cylinder_features = build_cylinder_features(survey, self._index)
        return StageInputs(
            lambda indices: stack_columns(cylinders[indices], self._selection_features[indices]),
            self._galaxy_indices,
            sampling_weight=compute_sampling_weight(cylinders[:, 3]),
        )

    def prepare_first_pairs(self) -> StageInputs:
        """Find each estimated halo's candidate members, and return the inputs for those pairs."""
        self.log_mhalo = self.outputs[:, 0].astype(np.float64)
        is_candidate_host = compute_probability(self.outputs[:, 1]) > _MIN_PROBABILITY
        radius = _SEARCH_RADIUS * compute_radius_mpc(self.log_mhalo) * is_candidate_host
        max_velocity = _SEARCH_VELOCITY * compute_circular_velocity_kms(self.log_mhalo) + 100
        self._pairs = spatial.find_pairs(self._index, radius, max_velocity)
        del self._index
        galaxy_features = stack_columns(self.outputs, self._cylinder_features[:, :6])

        def build_rows(indices: slice | Ints) -> Floats32:
            host, galaxy, separation, velocity = self._pairs.take(indices)
            return stack_columns(
                *self._convert_to_halo_units(host, separation, velocity),
                galaxy_features.take(host, axis=0),
                galaxy_features.take(galaxy, axis=0),
                self._selection_features.take(host, axis=0),
            )

        return StageInputs(build_rows, self._pairs.galaxy, self._pairs.host)

    def finish_first_round(self) -> Floats:
        """Compute the membership probabilities, then set and return `summary`."""
        self.first_round_log_mhalo = self.log_mhalo
        self._update_probabilities()
        self.summary = compute_summary(
            self.survey,
            self.log_mhalo,
            self.central_probability,
            self._pairs,
            self._pair_probability,
        )
        return self.summary

    def prepare_second_masses(self) -> StageInputs:
        """Return the inputs for each galaxy's halo mass, with its probable members and hosts."""
        probable_indices = np.flatnonzero(self._pair_probability > _MIN_PROBABILITY)
        self._pairs = self._pairs.take(probable_indices)
        self._pair_probability = self._pair_probability[probable_indices]
        self._member_features, self._group_direction, self._group_velocity = build_member_features(
            self.survey, self._pairs, self._pair_probability
        )
        return self._build_galaxy_inputs(self._galaxy_indices)

    def prepare_second_pairs(self) -> StageInputs:
        """Return the inputs for each pair, with the host's members and the galaxy's other hosts."""
        self.outputs[:, 0] += self.parameters.interpolate_offset(self.first_round_log_mhalo)
        self.log_mhalo = self.outputs[:, 0].astype(np.float64)
        direction, distance = self.survey.direction, self.survey.distance_mpc
        galaxy_features = stack_columns(
            self.outputs,
            self._cylinder_features[:, :6],
            self._host_features,
            self._member_features[:, :2],
        )

        def build_rows(indices: slice | Ints) -> Floats32:
            host, galaxy, separation, velocity = self._pairs.take(indices)
            offset = direction.take(galaxy, axis=0) - self._group_direction.take(host, axis=0)
            group_separation = np.sqrt(np.einsum("ij,ij->i", offset, offset)) * distance[host]
            group_velocity = velocity - self._group_velocity[host]
            return stack_columns(
                *self._convert_to_halo_units(host, separation, velocity),
                *self._convert_to_halo_units(host, group_separation, group_velocity),
                _compute_smoothed_logit(self._pair_probability[indices]),
                galaxy_features.take(host, axis=0),
                galaxy_features.take(galaxy, axis=0),
                self._member_features.take(host, axis=0)[:, 2:],
                self._selection_features.take(host, axis=0),
                *self.parameters,
            )

        return StageInputs(
            build_rows, self._pairs.galaxy, self._pairs.host, input_noise=_SECOND_ROUND_NOISE
        )

    def prepare_group_masses(self) -> StageInputs:
        """Assign galaxies to groups, and return the inputs for each group's mass quantiles."""
        self._update_probabilities()
        galaxy_count = len(self._galaxy_indices)
        self.central_index = spatial.join_hosts(
            self._pairs, self._pair_probability, galaxy_count, _MEMBERSHIP_THRESHOLD
        )
        richness = np.bincount(self.central_index, minlength=galaxy_count)
        self._member_features = stack_columns(
            build_member_features(self.survey, self._pairs, self._pair_probability)[0],
            np.log(np.maximum(richness, 1)),
        )
        return replace(self._build_galaxy_inputs(np.flatnonzero(self.is_central)), is_final=True)

    def _build_galaxy_inputs(self, galaxy_index: Ints) -> StageInputs:
        blocks = [
            self._cylinder_features,
            self._member_features,
            self._host_features,
            self._selection_features,
        ]

        def build_rows(indices: slice | Ints) -> Floats32:
            selected_blocks = (block.take(galaxy_index[indices], axis=0) for block in blocks)
            return stack_columns(*selected_blocks, *self.parameters)

        weight = compute_sampling_weight(self._member_features[galaxy_index, 0] * 1.5)
        return StageInputs(
            build_rows, galaxy_index, sampling_weight=weight, input_noise=_SECOND_ROUND_NOISE
        )

    def _convert_to_halo_units(
        self, host_index: Ints, separation_mpc: Floats, velocity: Floats
    ) -> list[Floats]:
        log_mhalo = self.log_mhalo[host_index]
        radius = separation_mpc / compute_radius_mpc(log_mhalo)
        speed = np.abs(velocity) / compute_circular_velocity_kms(log_mhalo)
        return [radius, np.log(radius + 0.03), speed]

    def _update_probabilities(self) -> None:
        """Convert `outputs` to membership probabilities that sum to at most 1 for each galaxy.

        Also sets `central_probability` and the features of each galaxy's hosts.
        """
        host, galaxy, galaxy_count = self._pairs.host, self._pairs.galaxy, len(self._galaxy_indices)
        probability = compute_probability(self.outputs[:, 0]).astype(np.float64)
        total_probability = np.bincount(galaxy, probability, galaxy_count)
        probability /= np.maximum(total_probability, 1)[galaxy]
        self._pair_probability = probability
        self.central_probability = 1 - np.minimum(total_probability, 1)
        log_mass_ratio = self.log_mhalo[host] - self.log_mhalo[galaxy]
        self._host_features = stack_columns(
            _compute_smoothed_logit(self.central_probability),
            np.sqrt(np.bincount(galaxy, probability**2, galaxy_count)),
            np.bincount(galaxy, probability * log_mass_ratio, galaxy_count)
            / (1.01 - self.central_probability),
        )


@dataclass(frozen=True)
class Stage:
    """One stage of the finder, and the hyperparameters of its network."""

    name: str  # the network's key in networks.npz, which must not change
    prepare_inputs: Callable[[FinderState], StageInputs]
    quantiles: tuple[float, ...]
    hidden_sizes: tuple[int, ...]
    step_count: int  # of a full-length training


FIRST_ROUND = (
    Stage("first_masses", FinderState.prepare_first_masses, (0.5,), (48, 32), 4000),
    Stage("first_pairs", FinderState.prepare_first_pairs, (), (48, 32), 5000),
)
STAGES = (
    *FIRST_ROUND,
    Stage("second_masses", FinderState.prepare_second_masses, (0.5,), (64, 48), 6000),
    Stage("second_pairs", FinderState.prepare_second_pairs, (), (64, 48), 10000),
    Stage("group_masses", FinderState.prepare_group_masses, QUANTILES, (96, 64), 12000),
)


@dataclass(frozen=True)
class TrainedFinder:
    """A network for each of STAGES, and the regression for the survey parameters."""

    networks: Mapping[str, Network]
    parameter_model: SurveyParameterModel

    def run_stages(self, survey: Survey, progress: Progress = ignore_progress) -> FinderState:
        """Run every stage on `survey`, and return the final state.

        Its `outputs` are (groups, 6): the mass quantiles without the survey's offset, and the logit
        of the probability that the group's central is a true central.
        """
        state = FinderState(survey)
        for index, stage in enumerate(STAGES):
            progress("Finding groups", index, len(STAGES))
            state.apply_network(self.networks[stage.name], stage.prepare_inputs(state))
            if stage is FIRST_ROUND[-1]:
                state.parameters = self.parameter_model.predict(state.finish_first_round())
        progress("Finding groups", len(STAGES), len(STAGES))
        return state


def _compute_smoothed_logit(probability: Floats) -> Floats:
    return np.log((probability + 0.003) / (1.003 - probability))
