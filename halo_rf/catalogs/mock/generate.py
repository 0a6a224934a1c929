"""The mock's settings, and the generation of its Catalog."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self, get_args

import numpy as np
import pandas as pd
from pydantic import Field, model_validator

from halo_rf.catalogs.catalog import (
    POSITION_COLUMNS,
    VELOCITY_COLUMNS,
    BoxInfo,
    Catalog,
    Cut,
    CutFlow,
    Definitions,
    Origin,
    RequiredData,
    build_frame,
    split_vectors,
    wrap_positions,
)
from halo_rf.catalogs.mock import galaxies, halos
from halo_rf.catalogs.subfind.datasets import Aperture, MassCuts
from halo_rf.config import Seed, Settings
from halo_rf.cosmology import COSMOLOGY
from halo_rf.errors import InputError, Setting
from halo_rf.types import Floats, HaloMass, Ints, Progress, ignore_progress

_BULK_DISPERSION_KMS = 200.0  # of the halos' peculiar velocities, along one axis
_GALAXY_COLUMNS = ("g_r", "sfr")
_MASS_COLUMNS = {f"log_m{definition}": definition for definition in get_args(HaloMass)}
_HALO_COLUMNS = ("concentration", "radius_kpc", *_MASS_COLUMNS)


@dataclass(frozen=True)
class _Simulation:
    """The simulation that a mock box models."""

    size_mpc: float
    min_log_mstar: float  # its resolution limit
    mstar_deficit: float  # the factor by which its stellar masses are too low


_SIMULATIONS = {
    "tng100": _Simulation(110.7, min_log_mstar=6.0, mstar_deficit=1.0),
    "tng300": _Simulation(302.6, min_log_mstar=7.0, mstar_deficit=1.4),
}


class MockBoxes(Settings):
    """The paper's cuts for each box."""

    tng100: MassCuts
    tng300: MassCuts

    @model_validator(mode="after")
    def _validate_cuts(self) -> Self:
        for box_name, cuts in self:
            minima = {
                "min_log_mstar": _SIMULATIONS[box_name].min_log_mstar,
                "min_log_mhalo": halos.MIN_LOG_MHALO,
            }
            for key, minimum in minima.items():
                if (value := getattr(cuts, key)) < minimum:
                    raise InputError(
                        t"{Setting(f'dataset.boxes.{box_name}.{key}', value)} is below the lowest "
                        t"mass that the mock generates. Set it to {minimum:g} or more."
                    )
        return self


class Mock(Settings):
    """One realisation of the mock. Only `seed` and `scale` change which galaxies exist."""

    kind: Literal["mock"]
    seed: Seed
    scale: float = Field(ge=0.001, le=10)  # multiplies each box's volume
    stellar_aperture: Aperture
    keep_flagged: bool
    boxes: MockBoxes


def generate_mock(
    mock: Mock, required_data: RequiredData, progress: Progress = ignore_progress
) -> Catalog:
    """Return both boxes at z = 0. `required_data` selects columns, and changes no value."""
    _validate_columns("galaxies", required_data.columns, _GALAXY_COLUMNS)
    _validate_columns("halos", required_data.halo_columns, _HALO_COLUMNS)
    box_infos, boxes = [], []
    cuts: list[Cut] = []
    progress("Generating the mock", 0, len(_SIMULATIONS))
    for index, (name, simulation) in enumerate(_SIMULATIONS.items()):
        mass_cuts: MassCuts = getattr(mock.boxes, name)
        size_mpc = simulation.size_mpc * mock.scale ** (1 / 3)
        info = mass_cuts.build_box_info(
            mass_cuts.min_log_mstar, name=f"mock_{name}", size_mpc=size_mpc
        )
        rng = np.random.default_rng([mock.seed, index])
        frames = _generate_box(simulation, info, mock, required_data, rng, cuts)
        box_infos.append(info)
        boxes.append((*frames, size_mpc * 1000, COSMOLOGY["H0"] / 1000))
        progress("Generating the mock", index + 1, len(_SIMULATIONS))
    origin = Origin(
        name="mock",
        is_mock=True,
        redshift=0.0,
        definitions=Definitions(
            halo_mass=required_data.halo_mass, stellar_mass=mock.stellar_aperture
        ),
        boxes=tuple(box_infos),
        source=f"a mock of TNG100 and TNG300 (seed {mock.seed}, scale {mock.scale:g})",
    )
    return Catalog.from_boxes(origin, boxes, cuts)


def _validate_columns(
    objects: str, requested_names: tuple[str, ...], available_names: tuple[str, ...]
) -> None:
    if missing_names := [name for name in requested_names if name not in available_names]:
        raise InputError(
            f"The mock's {objects} have no column {missing_names[0]!r}. Choose from "
            f"{', '.join(available_names)}; a real simulation has more."
        )


def _generate_box(
    simulation: _Simulation,
    info: BoxInfo,
    mock: Mock,
    required_data: RequiredData,
    rng: np.random.Generator,
    cuts: list[Cut],
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return one box's galaxies and halos, and append its cuts to `cuts`.

    The galaxies are the centrals in halo order, then the satellites, then the flagged fragments.
    """
    # Each optional property has a separate generator, so that omitting it changes no other.
    velocity_rng, aperture_rng, star_formation_rng = rng.spawn(3)
    size_kpc, deficit_dex = info.size_mpc * 1000, np.log10(simulation.mstar_deficit)

    log_m200m = halos.draw_masses(info.size_mpc**3, rng)
    halo_count = len(log_m200m)
    age = rng.standard_normal(halo_count)
    min_log_mstar = simulation.min_log_mstar + deficit_dex
    satellites = galaxies.draw_satellites(log_m200m, age, min_log_mstar, rng)
    central_log_mstar = galaxies.draw_centrals(log_m200m, age, satellites, rng)
    fragments = galaxies.draw_fragments(log_m200m, central_log_mstar, rng)
    log_c200m = galaxies.draw_concentrations(log_m200m, central_log_mstar, rng)

    log_mstar = np.concatenate([central_log_mstar, satellites.log_mstar, fragments.log_mstar])
    host_row = np.concatenate([np.arange(halo_count), satellites.host_row, fragments.host_row])
    columns = {}
    if required_data.columns:
        is_central = np.arange(len(log_mstar)) < halo_count
        columns = galaxies.draw_star_formation(log_mstar, is_central, star_formation_rng)
    if mock.stellar_aperture == "2rhalf":
        log_mstar = galaxies.draw_aperture_masses(log_mstar, aperture_rng)
    log_mstar -= deficit_dex

    # The stellar mass cut, the flag and the resolution factor apply as in a real box.
    limit_text = f"10^{info.min_log_mstar:g} Msun"
    is_flagged = np.arange(len(log_mstar)) >= halo_count + len(satellites.host_row)
    galaxy_flow = CutFlow(info.name, "galaxies", len(log_mstar), cuts)
    galaxy_flow.apply_cut(log_mstar > info.min_log_mstar, f"stellar mass below {limit_text}")
    mask = galaxy_flow.apply_cut(~is_flagged | mock.keep_flagged, "flagged as not cosmological")
    halo_flow = CutFlow(info.name, "halos", halo_count, cuts)
    halo_ids = np.flatnonzero(halo_flow.apply_cut(mask[:halo_count], f"central below {limit_text}"))

    def draw_vectors(
        halo_vectors: Floats, draw_offsets: Callable[..., Floats], rng: np.random.Generator
    ) -> Floats:
        """Return the (n, 3) positions or velocities of the galaxies that pass the cuts."""
        satellite_vectors = [
            halo_vectors[population.host_row] + draw_offsets(population, log_m200m, rng)
            for population in (satellites, fragments)
        ]
        return np.concatenate([halo_vectors, *satellite_vectors]).compress(mask, axis=0)

    halo_positions = halos.draw_positions(log_m200m, size_kpc, rng)
    positions = draw_vectors(halo_positions, galaxies.draw_position_offsets, rng)
    velocities = None
    if required_data.velocities:
        halo_velocities = velocity_rng.normal(0, _BULK_DISPERSION_KMS, (halo_count, 3))
        velocities = draw_vectors(halo_velocities, galaxies.draw_velocity_offsets, velocity_rng)

    galaxy_frame = build_frame(
        {
            "log_mstar": log_mstar[mask] + np.log10(info.mstar_factor),
            **split_vectors(wrap_positions(positions, size_kpc), POSITION_COLUMNS),
            **split_vectors(velocities, VELOCITY_COLUMNS),
            "host_id": host_row[mask] if required_data.fof_hosts else None,
        },
        {name: columns[name][mask] for name in required_data.columns},
    )
    halo_frame = _build_halo_frame(
        halo_ids, log_m200m[halo_ids], log_c200m[halo_ids], halo_positions[halo_ids], required_data
    )
    return galaxy_frame, halo_frame


def _build_halo_frame(
    halo_ids: Ints,
    log_m200m: Floats,
    log_c200m: Floats,
    positions: Floats,
    required_data: RequiredData,
) -> pd.DataFrame:
    log_mhalo = halos.convert_m200m(log_m200m, log_c200m, required_data.halo_mass)
    radius_kpc = halos.compute_radius_kpc(log_mhalo, required_data.halo_mass)

    def compute_column(name: str) -> Floats:
        if name == "concentration":
            return halos.compute_c200c(log_m200m, log_c200m)
        if name == "radius_kpc":
            return radius_kpc
        return halos.convert_m200m(log_m200m, log_c200m, _MASS_COLUMNS[name])

    return build_frame(
        {
            "id": halo_ids,
            "log_mhalo": log_mhalo,
            "radius_kpc": radius_kpc,
            **split_vectors(positions, POSITION_COLUMNS),
            "central_row": np.arange(len(halo_ids)),
        },
        {name: compute_column(name) for name in required_data.halo_columns},
    )
