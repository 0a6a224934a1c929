"""A trained group finder with its mass networks: inference, its card, and its files."""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from halo_rf.catalogs.members import Members
from halo_rf.config import Settings
from halo_rf.cosmology import convert_mass
from halo_rf.errors import InputError
from halo_rf.files import validate_format, write_atomically, write_text
from halo_rf.finder.external_groups import build_group_inputs
from halo_rf.finder.magnitudes import convert_to_stellar_masses
from halo_rf.finder.network import Network, compute_probability
from halo_rf.finder.pipeline import STAGES, TrainedFinder
from halo_rf.finder.summary import OFFSET_MASSES, DistributionShift, SurveyParameterModel
from halo_rf.finder.survey import Survey
from halo_rf.quantiles import QuantilePrediction
from halo_rf.spatial import Floats32
from halo_rf.statuses import Status, build_estimate_table, select_status
from halo_rf.types import Floats, HaloMass, Ints, Progress, ignore_progress

FORMAT = 1
_CARD_FILE, _ARRAYS_FILE = "survey_model.json", "networks.npz"
_EXTERNAL_NETWORK_KEY = "given"  # the prefix of its keys in _ARRAYS_FILE
_RANGE_MARGIN_DEX = 0.3  # the extrapolation allowed beyond the training ranges
_CONVERSION_SCATTER = 0.2  # due to halo concentration, as a fraction of the change in log mass
_MAX_SYSTEMATIC_FRACTION = 0.8  # of the half-width that the external-group network predicts


class IntervalScale(Settings):
    """The factors that give a network's intervals their nominal coverage on held-out halos."""

    inner: float  # of the 68% interval
    outer: float  # of the 95% interval

    def scale_outputs(self, outputs: Floats32) -> QuantilePrediction:
        """Return the scaled intervals of a network's quantile `outputs`, of shape (n, 5)."""
        return QuantilePrediction.from_quantiles(outputs).scale(self.inner, self.outer)


class SurveyCard(Settings):
    """A survey model's training data, valid ranges and scores. The field names are stored."""

    label: str
    is_builtin: bool
    is_mock: bool  # trained on the mock, whose halos are not clustered
    halo_mass: HaloMass
    n_surveys: int
    max_redshift: float
    log_mstar_range: tuple[float, float]
    limit_range: tuple[float, float]
    transfer_dex: float  # the systematic error due to physics that training did not vary
    found: IntervalScale  # for groups from this finder
    given: IntervalScale  # for external groups, which are from any other finder
    given_offset_dex: tuple[float, ...]  # external groups' systematic error, at OFFSET_MASSES
    scores: dict[str, float]  # on held-out galaxies

    def describe(self) -> str:
        """Return the training data and the valid ranges, in two sentences."""
        min_limit, max_limit = self.limit_range
        return (
            f"A learnt group finder, trained on {self.n_surveys} mock surveys of {self.label}. "
            f"It is valid to redshift {self.max_redshift:.2g}, and for "
            f"stellar mass limits from 10^{min_limit:.1f} to 10^{max_limit:.1f} Msun."
        )


@dataclass(frozen=True, kw_only=True)
class FinderGroups:
    """The groups of a survey, numbered in the order of their centrals."""

    central_index: Ints  # (galaxies,) the survey index of the most massive galaxy in its group
    group_index: Ints  # (galaxies,)
    p_central: Floats  # (galaxies,) the probability of being the most massive in its true halo
    masses: pd.DataFrame  # (groups,) as `build_estimate_table` returns
    shift: DistributionShift  # of the survey from the training surveys


@dataclass(frozen=True, repr=False)
class SurveyModel:
    """Finds the groups in a galaxy survey, and estimates masses for those or external groups."""

    card: SurveyCard
    finder: TrainedFinder
    external_network: Network  # estimates the masses of groups from any other finder
    uri: str | None = None  # the registered version or directory, if any

    def __repr__(self) -> str:
        return f"<{type(self).__name__} trained on {self.card.label}>"

    @property
    def max_log_mstar(self) -> float:
        """The maximum log stellar mass for which the model is valid."""
        return self.card.log_mstar_range[1] + _RANGE_MARGIN_DEX

    def find_groups(
        self,
        survey: Survey,
        halo_mass: HaloMass = "200m",
        progress: Progress = ignore_progress,
        extra_scatter_dex: float = 0.0,
    ) -> FinderGroups:
        """Find the groups in `survey`, and estimate their masses of definition `halo_mass`.

        `extra_scatter_dex` is an additional systematic error, common to all groups.
        """
        survey = convert_to_stellar_masses(survey)
        state = self.finder.run_stages(survey, progress)
        is_central = state.is_central
        p_central = state.central_probability.copy()
        p_central[is_central] = compute_probability(state.outputs[:, -1])
        shift = self.finder.parameter_model.measure_shift(state.summary)
        parameter_errors = self.finder.parameter_model.predict_errors(state.summary)
        initial_log_mhalo = state.first_round_log_mhalo[is_central]
        estimates = self.card.found.scale_outputs(state.outputs[:, :-1])
        offset_error_dex = parameter_errors.interpolate_offset(initial_log_mhalo)
        masses = self._build_mass_table(
            estimates.shift(state.parameters.interpolate_offset(initial_log_mhalo)),
            halo_mass,
            central_log_mstar=survey.log_mstar[is_central],
            mass_limit=survey.mass_limit[is_central],
            redshift=survey.redshift[is_central],
            systematic_dex=np.hypot(offset_error_dex, extra_scatter_dex),
            interval_factor=shift.interval_factor,
        )
        return FinderGroups(
            central_index=state.central_index,
            group_index=state.group_index,
            p_central=p_central,
            masses=masses,
            shift=shift,
        )

    def estimate_masses(
        self,
        members: Members,
        mass_limit: Floats,
        redshift: Floats,
        halo_mass: HaloMass = "200m",
        extra_scatter_dex: float = 0.0,
        interval_factor: float = 1.0,
    ) -> pd.DataFrame:
        """Estimate the masses of external groups, as `build_estimate_table` returns them.

        Each group in `members` has at least one member, and is ranked by stellar mass.
        `mass_limit` and `redshift` have shape (groups,) and may be NaN. `extra_scatter_dex` is
        an additional systematic error, and `interval_factor` multiplies the final intervals.
        """

        def build_inputs(block: slice) -> Floats32:
            return build_group_inputs(members.take(block), mass_limit[block], redshift[block])

        outputs = self.external_network.predict(build_inputs, len(members))
        estimates = self.card.given.scale_outputs(outputs)
        # This network's intervals include the systematic error, which is reported separately.
        systematic_dex = np.minimum(
            np.interp(estimates.median, OFFSET_MASSES, self.card.given_offset_dex),
            _MAX_SYSTEMATIC_FRACTION * estimates.half_width,
        )
        return self._build_mass_table(
            estimates.add_variance(-(systematic_dex**2)),
            halo_mass,
            central_log_mstar=members.rank(1),
            mass_limit=mass_limit,
            redshift=np.nan_to_num(redshift),
            systematic_dex=np.hypot(systematic_dex, extra_scatter_dex),
            interval_factor=interval_factor,
        )

    def _build_mass_table(
        self,
        estimates: QuantilePrediction,
        halo_mass: HaloMass,
        *,
        central_log_mstar: Floats,
        mass_limit: Floats,
        redshift: Floats,
        systematic_dex: Floats,
        interval_factor: float,
    ) -> pd.DataFrame:
        """Convert `estimates` to `halo_mass`, add the systematic errors, and assign statuses."""
        card = self.card
        converted_median = convert_mass(estimates.median, redshift, card.halo_mass, halo_mass)
        shift_dex = converted_median - estimates.median
        estimates = estimates.shift(shift_dex).add_variance((_CONVERSION_SCATTER * shift_dex) ** 2)
        sigma_stat = estimates.half_width
        estimates = (
            estimates.add_variance(systematic_dex**2 + card.transfer_dex**2)
            .scale(interval_factor, interval_factor)
            .sort_bounds()
        )
        sigma_sys = np.sqrt(np.maximum(estimates.half_width**2 - sigma_stat**2, 0))
        min_log_mstar = card.log_mstar_range[0] - _RANGE_MARGIN_DEX
        status_codes = select_status(
            {
                Status.REDSHIFT_OUT_OF_RANGE: redshift > card.max_redshift,
                Status.BELOW_MASS_RANGE: central_log_mstar < min_log_mstar,
                Status.ABOVE_MASS_RANGE: central_log_mstar > self.max_log_mstar,
                Status.TOO_SHALLOW: mass_limit > card.limit_range[1] + _RANGE_MARGIN_DEX,
            }
        )
        return build_estimate_table(estimates, sigma_stat, sigma_sys, status_codes)

    def save(self, folder: str | Path) -> Path:
        """Write the model to the directory `folder` as arrays and JSON, and return its path."""
        directory = Path(folder).expanduser()
        arrays = self.finder.parameter_model.to_arrays()
        networks = {**self.finder.networks, _EXTERNAL_NETWORK_KEY: self.external_network}
        for key, network in networks.items():
            arrays |= network.to_arrays(key)
        with write_atomically(directory / _ARRAYS_FILE) as temporary_path:
            np.savez(temporary_path, allow_pickle=False, **arrays)
        document = {"format": FORMAT, "card": self.card.model_dump(mode="json")}
        write_text(directory / _CARD_FILE, json.dumps(document, indent=1))
        return directory


def is_survey_model(directory: Path) -> bool:
    """Return whether `directory` contains the card that `SurveyModel.save` writes."""
    return (directory / _CARD_FILE).is_file()


def read_survey_model(directory: Path) -> SurveyModel:
    """Read the model that `SurveyModel.save` wrote to `directory`. No stored code is executed."""
    try:
        document = json.loads((directory / _CARD_FILE).read_bytes())
        validate_format("survey model", document["format"], FORMAT)
        with np.load(directory / _ARRAYS_FILE, allow_pickle=False) as file:
            arrays = dict(file)
        networks = {stage.name: Network.from_arrays(stage.name, arrays) for stage in STAGES}
        return SurveyModel(
            SurveyCard.model_validate(document["card"]),
            TrainedFinder(networks, SurveyParameterModel.from_arrays(arrays)),
            Network.from_arrays(_EXTERNAL_NETWORK_KEY, arrays),
        )
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"The survey model in {directory} is incomplete or corrupt ({error}). Train it again."
        ) from None
