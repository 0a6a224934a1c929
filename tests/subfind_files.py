"""Synthetic Subfind catalogues, in the file layouts of the real simulations.

    fields = generate_fields()
    path = write_catalog(tmp_path / "output", fields)
    catalog = read_subfind(build_dataset("tng100", path=path), RequiredData())

They have realistic units, ordering and edge cases, but only approximate physics.
"""

import h5py
import numpy as np
import pandas as pd

from halo_rf.catalogs.subfind.datasets import JoinedSubfind, Subfind
from halo_rf.catalogs.subfind.simulations import SIMULATIONS
from halo_rf.config import load_preset

H, OMEGA_M, BOX_SIZE = 0.6774, 0.3089, 75_000.0
CRITICAL_DENSITY = 2.775e-8  # 1e10 Msun/h per (kpc/h)^3
OVERDENSITIES = {  # mass relative to M200m, and density relative to critical
    "Mean200": (1.0, 200 * OMEGA_M),
    "Crit200": (0.72, 200),
    "Crit500": (0.5, 500),
    "TopHat200": (0.87, 102),
}
LAYOUTS = {
    "tng": "groups_{snapshot:03}/fof_subhalo_tab_{snapshot:03}.{chunk}.hdf5",
    "illustris": "groups_{snapshot:03}/groups_{snapshot:03}.{chunk}.hdf5",
    "api": "groupcat-{snapshot}.{chunk}.hdf5",
    "camels": "groups_{snapshot:03}.hdf5",
    "old_camels": "fof_subhalo_tab_{snapshot:03}.hdf5",
}


def generate_fields(
    group_count=400,
    subhalo_count=4000,
    *,
    min_log_mhalo=12.0,
    simulation="TNG100-1",
    seed=0,
    all_fields=True,
):
    """Return arrays by field name; with `all_fields=False`, only those of the paper's sample.

    The defaults give about 200 halos with seven members above 10^12.3 Msun.
    """
    rng, run = np.random.default_rng(seed), SIMULATIONS[simulation]
    dark_matter_mass = (20 + np.arange(subhalo_count) % 97) * run.particle_mass
    log_mhalo = min_log_mhalo + np.sort(rng.exponential(0.462, group_count))[::-1]
    log_mhalo = np.where(log_mhalo > 14, 14 + (log_mhalo - 14) * 0.4, log_mhalo)
    halo_mass = 10 ** (log_mhalo - 10) * H
    group_position = _draw_clustered_positions(rng, group_count, run.box_size)

    if subhalo_count < group_count:
        host_count = int(0.62 * group_count)
    else:
        host_count = group_count - group_count // 20
    richness = np.zeros(group_count, np.int32)
    weights = halo_mass[:host_count] ** 0.95
    richness[:host_count] = 1 + rng.multinomial(subhalo_count - host_count, weights / weights.sum())
    first_subhalo_ids = np.cumsum(richness) - richness
    host_ids = np.repeat(np.arange(group_count, dtype=np.int32), richness)
    is_central = np.arange(subhalo_count) == first_subhalo_ids[host_ids]

    central_log_mstar = np.minimum(7 + 1.9 * (log_mhalo - 10.3), 10.6 + 0.55 * (log_mhalo - 12.2))
    log_mstar = central_log_mstar[host_ids] + rng.normal(0, 0.15, subhalo_count)
    log_mstar -= ~is_central * (0.2 + rng.gamma(4, 1.0, subhalo_count))
    stellar_mass = np.where(log_mstar > 5, 10 ** (log_mstar - 10) * H, 0)
    host_radius = ~is_central * _compute_radius(halo_mass, OVERDENSITIES["Mean200"][1])[host_ids]
    offset = rng.standard_normal((subhalo_count, 3), np.float32) * (0.4 * host_radius[:, None])

    fields = {
        "GroupFirstSub": np.where(richness > 0, first_subhalo_ids, -1).astype(np.int32),
        "GroupPos": group_position,
        "SubhaloFlag": rng.random(subhalo_count) > np.where(is_central, 0.005, 0.03),
        "SubhaloMassType": _build_masses_by_type(stellar_mass, dark_matter_mass),
        "SubhaloPos": ((group_position[host_ids] + offset) % run.box_size).astype(np.float32),
    }
    halo_mass[-(group_count // 40 + 1) :] = 0  # too diffuse to attain the overdensity
    for name in OVERDENSITIES if all_fields else ["Mean200"]:
        fraction, density = OVERDENSITIES[name]
        mass = fraction * halo_mass
        fields[f"Group_M_{name}"] = mass.astype(np.float32)
        fields[f"Group_R_{name}"] = _compute_radius(mass, density).astype(np.float32)
    if all_fields:
        magnitude = (4.6 - 2.5 * log_mstar + rng.normal(0, 0.3, subhalo_count))[:, None]
        photometry = np.where(stellar_mass[:, None] > 0, magnitude + np.linspace(1, -1, 8), 1e37)
        fields |= {
            "GroupMassType": _build_masses_by_type(0.02 * halo_mass, 0.8 * halo_mass),
            "SubhaloGrNr": host_ids,
            "SubhaloSFR": np.where(is_central, stellar_mass, 0).astype(np.float32),
            "SubhaloVmax": np.linspace(900, 20, subhalo_count, dtype=np.float32),
            "SubhaloMassInRadType": _build_masses_by_type(0.7 * stellar_mass, dark_matter_mass),
            "SubhaloStellarPhotometrics": photometry.astype(np.float32),
            "SubhaloVel": rng.normal(0, 300, (subhalo_count, 3)).astype(np.float32),
        }
    return fields


def write_catalog(
    output_directory,
    fields,
    *,
    layout="tng",
    chunk_count=4,
    snapshot=99,
    redshift=0.0,
    count_name="subgroups",
    **header_attributes,
):
    """Write `fields` as a catalogue in `output_directory`, and return that directory.

    If `chunk_count` is at least 3, the first chunk is empty, as it can be in TNG.
    """
    chunk_count = chunk_count if "{chunk}" in LAYOUTS[layout] else 1
    count_names = {"Group": "groups", "Subhalo": count_name}
    row_counts = {"Group": len(fields["GroupPos"]), "Subhalo": len(fields["SubhaloPos"])}
    if chunk_count > 2:
        boundaries = np.r_[0, np.linspace(0, 1, chunk_count)]
    else:
        boundaries = np.linspace(0, 1, chunk_count + 1)
    for chunk in range(chunk_count):
        path = get_chunk_path(output_directory, chunk, layout, snapshot)
        path.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(path, "w") as file:
            attributes = file.create_group("Header").attrs
            attributes.update(BoxSize=BOX_SIZE, NumFiles=np.int32(chunk_count))
            attributes.update(HubbleParam=H, Omega0=OMEGA_M, OmegaLambda=1 - OMEGA_M)
            attributes.update(Redshift=redshift, Time=1 / (1 + redshift))
            for table, name in count_names.items():
                start, stop = np.rint(boundaries[chunk : chunk + 2] * row_counts[table]).astype(int)
                attributes[f"N{name}_Total"] = np.int32(row_counts[table])
                attributes[f"N{name}_ThisFile"] = np.int32(stop - start)
                group = file.create_group(table)
                for field, values in fields.items():
                    if field.startswith(table) and stop > start:
                        group[field] = values[start:stop]
            attributes.update(header_attributes)
    return output_directory


def write_public_run(root, simulation):
    """Write a small catalogue with the size and resolution of `simulation`, under `root`."""
    fields = generate_fields(120, 1500, simulation=simulation)
    box_size = SIMULATIONS[simulation].box_size
    return write_catalog(root / simulation / "output", fields, BoxSize=box_size)


def get_chunk_path(output_directory, chunk, layout="tng", snapshot=99):
    return output_directory / LAYOUTS[layout].format(snapshot=snapshot, chunk=chunk)


def build_dataset(name="tng100", **overrides):
    """Return the settings of `dataset=name`, with `overrides`."""
    values = load_preset("dataset", name, **overrides)
    return (JoinedSubfind if values["kind"] == "joined" else Subfind).parse(values, "dataset")


def assert_boxes_equal(actual, expected):
    """Assert that two single-box catalogues have identical geometry and tables."""
    assert actual.extent.size_kpc == expected.extent.size_kpc
    assert actual.extent.hubble_kms_kpc == expected.extent.hubble_kms_kpc
    pd.testing.assert_frame_equal(actual.halos, expected.halos, check_exact=True)
    pd.testing.assert_frame_equal(actual.galaxies, expected.galaxies, check_exact=True)


def _draw_clustered_positions(rng, group_count, box_size):
    """Return positions: half within a few Mpc of the most massive groups, and half uniform."""
    position = rng.random((group_count, 3), np.float32) * np.float32(box_size)
    massive_count = group_count // 500 + 1
    clustered_position = position[massive_count::2]
    clustered_position[:] = position[rng.integers(massive_count, size=len(clustered_position))]
    clustered_position += 2500 * rng.standard_normal(clustered_position.shape, np.float32)
    return position % np.float32(box_size)


def _compute_radius(mass, density):
    return np.cbrt(mass / (4 / 3 * np.pi * density * CRITICAL_DENSITY))


def _build_masses_by_type(stellar_mass, dark_matter_mass):
    masses = np.full((len(stellar_mass), 6), 0.3, np.float32)
    masses[:, 1], masses[:, 4] = dark_matter_mass, stellar_mass
    return masses
