"""Reads one Subfind box, or joins several, as a Catalog."""

import math
from itertools import combinations

from halo_rf.catalogs.cache import load_or_build_box
from halo_rf.catalogs.catalog import (
    POSITION_COLUMNS,
    UNSPECIFIED,
    BoxInfo,
    Catalog,
    Definitions,
    Origin,
    RequiredData,
    get_vectors,
)
from halo_rf.catalogs.subfind.chunks import validate_chunks
from halo_rf.catalogs.subfind.datasets import MassCuts, SubfindDataset
from halo_rf.catalogs.subfind.extract import BoxExtractor
from halo_rf.catalogs.subfind.fields import select_fields
from halo_rf.catalogs.subfind.paths import CatalogFiles, find_catalog
from halo_rf.catalogs.subfind.simulations import find_public_run, validate_simulation_name
from halo_rf.errors import InputError, Message, Setting
from halo_rf.types import Progress, ignore_progress

_REDSHIFT_TOLERANCE = 0.005  # TNG's snapshots are at least 0.009 apart
_MAGNITUDE_SYSTEMS = dict.fromkeys("UBVK", "vega") | dict.fromkeys("griz", "ab")


def read_subfind(
    dataset: SubfindDataset, requirements: RequiredData, progress: Progress = ignore_progress
) -> Catalog:
    """Return the resolved galaxies of every box, and the halos whose central is one of them."""
    for name, settings in dataset.boxes.items():
        validate_simulation_name(name, settings, dataset.get_box_key(name))
    try:
        # Resolve all paths first, so that an invalid one is reported before any box is read.
        files = {name: find_catalog(dataset, name) for name in dataset.boxes}
        boxes = {
            name: _read_box(dataset, name, files[name], requirements, progress) for name in files
        }
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
    redshift = _get_common_redshift(dataset, boxes)
    _validate_distinct_halos(dataset, boxes)
    origin = Origin(
        name=dataset.name,
        magnitudes=dataset.band is not None,
        redshift=redshift,
        definitions=Definitions(
            halo_mass=requirements.halo_mass,
            stellar_mass=dataset.band or dataset.stellar_aperture,
            magnitudes=_MAGNITUDE_SYSTEMS[dataset.band] if dataset.band else UNSPECIFIED,
        ),
        boxes=tuple(_apply_cuts(box.info, dataset.boxes[name]) for name, box in boxes.items()),
        source=" and ".join(
            _describe_box(box, files[name].snapshot) for name, box in boxes.items()
        ),
    )
    scaled_boxes = []
    for name, box in boxes.items():
        log_mstar = box.galaxies["log_mstar"] + math.log10(dataset.boxes[name].mstar_factor)
        galaxies = box.galaxies.assign(log_mstar=log_mstar)
        scaled_boxes.append((galaxies, box.halos, box.extent.size_kpc, box.extent.hubble_kms_kpc))
    cuts = [cut for box in boxes.values() for cut in box.cuts]
    return Catalog.from_boxes(origin, scaled_boxes, cuts)


def _read_box(
    dataset: SubfindDataset,
    box_name: str,
    files: CatalogFiles,
    requirements: RequiredData,
    progress: Progress,
) -> Catalog:
    """Return one box, from the cache if possible, before `min_log_mhalo` and `mstar_factor`."""
    box = dataset.boxes[box_name]
    selection = select_fields(dataset, requirements, find_public_run(box.simulation))

    def build_box() -> Catalog:
        chunks = validate_chunks(files, selection.input_fields, f"Checking {box_name}", progress)
        if missing_fields := sorted(set(selection.required) - set(chunks.fields)):
            hint = (
                t"If fetch wrote this catalogue, fetch again with the same dataset, selection, "
                t"features and target to add the missing fields. Otherwise fetch into a new "
                t"{Setting('dataset.root')}."
                if box.simulation
                else t"Choose a selection, features, target and {Setting('dataset.band')} that "
                t"do not require the missing fields."
            )
            raise InputError(t"{files.first_path} has no {' or '.join(missing_fields)}. {hint}")
        return BoxExtractor(chunks, selection, dataset, box_name).extract_catalog(progress)

    if not dataset.cache:
        return build_box()
    cache_key = [
        box_name,
        files.compute_fingerprint(),
        box.model_dump(include={"simulation", "min_log_mstar"}),
        dataset.model_dump(include={"stellar_aperture", "band", "keep_flagged"}),
        requirements.model_dump(exclude={"all_columns", "sky"}),
    ]
    return load_or_build_box(cache_key, build_box)


def _apply_cuts(info: BoxInfo, cuts: MassCuts) -> BoxInfo:
    """Return the `info` of an extracted box, with `min_log_mhalo` and `mstar_factor` of `cuts`."""
    metadata = info.model_dump(exclude={"resolved_above", *MassCuts.model_fields})
    return cuts.build_box_info(info.resolved_above, **metadata)


def _describe_box(box: Catalog, snapshot: int | None) -> str:
    """Return a description such as `excerpt of TNG100-1 (snapshot 99)`."""
    simulation = box.info.simulation or f"a Subfind box of {box.info.size_mpc:.3g} Mpc"
    epoch = f"z = {box.origin.redshift:.3g}" if snapshot is None else f"snapshot {snapshot}"
    return f"{'excerpt of ' if box.info.partial else ''}{simulation} ({epoch})"


def _get_common_redshift(dataset: SubfindDataset, boxes: dict[str, Catalog]) -> float:
    """Return the first box's redshift. Raise InputError if the redshifts of `boxes` differ."""
    redshifts = {name: box.origin.redshift or 0.0 for name, box in boxes.items()}
    min_redshift, max_redshift = min(redshifts.values()), max(redshifts.values())
    if max_redshift - min_redshift > _REDSHIFT_TOLERANCE * (1 + min_redshift):
        description = " and ".join(f"{name} is at z = {z:.3g}" for name, z in redshifts.items())
        settings = (Setting(f"{dataset.get_box_key(name)}.snapshot") for name in boxes)
        raise InputError(
            t"{description}, so their halos cannot form one sample. Set "
            t"{Message.join(' and ', settings)} to the same redshift."
        )
    return next(iter(redshifts.values()))


def _validate_distinct_halos(dataset: SubfindDataset, boxes: dict[str, Catalog]) -> None:
    """Raise InputError if two boxes share a halo, which would leak from training to test data."""
    # A copy or an excerpt has identical positions. The first halos are the most massive.
    positions = {
        name: set(map(tuple, get_vectors(box.halos.head(2000), POSITION_COLUMNS).tolist()))
        for name, box in boxes.items()
    }
    for first_name, second_name in combinations(boxes, 2):
        if positions[first_name] & positions[second_name]:
            raise InputError(
                t"{first_name} and {second_name} contain the same halos, which would be counted "
                t"twice. Set {Setting(f'{dataset.get_box_key(second_name)}.path')} to another "
                t"simulation, or use a dataset of one box."
            )
