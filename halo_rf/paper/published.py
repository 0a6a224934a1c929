"""The published values in `published.yaml`, and a sample's deviations from the paper's sample."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from halo_rf.config import Settings
from halo_rf.samples.sample import Sample

_COUNT_TOLERANCE = 0.02  # relative; ambiguities in the published cuts affect a few halos
_REDSHIFT_TOLERANCE = 0.005


class PublishedBox(Settings):
    """A row of Table 1, with the cuts and the halo count of section 2.2."""

    run: str
    size_mpc: float
    dm_per_side: int
    dm_mass_msun: float
    baryon_mass_msun: float
    min_log_mstar: float
    min_log_mhalo: float
    mstar_factor: float
    n_halos: int


class PublishedValues(Settings):
    """The schema of `published.yaml`."""

    citation: str
    title: str
    min_members: int
    definitions: dict[str, str]
    boxes: dict[str, PublishedBox]
    hyperparameters: dict[str, int]
    holdout_r2: float
    holdout_mse: float
    top_mdi_features: tuple[str, ...]
    subsets: tuple[tuple[str, float, float], ...]

    def get_subset_scores(self) -> pd.DataFrame:
        """Return Table 3, with the columns `n_features`, `rank`, `features`, `r2` and `r2_err`."""
        records = [
            (len(ranks), "+".join(f"sm{rank}" for rank in ranks), r2, error)
            for ranks, r2, error in self.subsets
        ]
        table = pd.DataFrame(records, columns=["n_features", "features", "r2", "r2_err"])
        table.insert(1, "rank", table.groupby("n_features").cumcount() + 1)
        return table


@cache
def load_published_values() -> PublishedValues:
    """Return the contents of `published.yaml`."""
    text = Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8")
    return PublishedValues.model_validate(yaml.safe_load(text))


def count_halos(sample: Sample) -> dict[str, int]:
    """Return the number of halos in `sample` per dataset: a simulation box or a table."""
    dataset_names = sample.about.datasets
    counts = np.bincount(sample.dataset, minlength=len(dataset_names))
    return dict(zip(dataset_names, counts.tolist(), strict=True))


def list_deviations(sample: Sample) -> list[str]:
    """Return one sentence per difference between `sample` and the paper's sample."""
    paper, provenance = load_published_values(), sample.about
    origin, messages = provenance.origin, []
    if origin.is_mock:
        messages.append("The dataset is a generated mock, not a simulation or an observation.")
    elif set(provenance.datasets) != set(paper.boxes):
        actual = " and ".join(provenance.datasets)
        expected = " and ".join(box.run for box in paper.boxes.values())
        messages.append(f"The sample contains {actual}; the paper combines {expected}.")
    if origin.magnitudes:
        messages.append("Galaxies are ranked by magnitude, not by stellar mass.")
    if origin.redshift is not None and abs(origin.redshift) > _REDSHIFT_TOLERANCE:
        messages.append(f"The sample is at redshift {origin.redshift:.2f}, not 0.")
    for key, expected in paper.definitions.items():
        if (actual := getattr(origin.definitions, key)) != expected:
            messages.append(f"The {key.replace('_', ' ')} definition is {actual}, not {expected}.")
    if provenance.min_members != paper.min_members:
        messages.append(
            f"The minimum richness is {provenance.min_members}, not {paper.min_members}."
        )
    return messages + _list_box_deviations(sample)


def _list_box_deviations(sample: Sample) -> list[str]:
    messages, halo_counts, origin = [], count_halos(sample), sample.about.origin
    for box in origin.boxes:
        reference = load_published_values().boxes.get(box.name.removeprefix("mock_"))
        if reference is None:
            continue
        for key in ("min_log_mstar", "min_log_mhalo", "mstar_factor"):
            actual, expected = getattr(box, key), getattr(reference, key)
            if actual != expected:
                messages.append(f"{box.name} has {key} = {actual:g}, not {expected:g}.")
        halo_count = halo_counts[box.name]
        if box.partial:
            messages.append(
                f"{box.name} is only a part of {reference.run}: it has {halo_count:,} halos, and "
                f"the full box in the paper has {reference.n_halos:,}."
            )
        elif not origin.is_mock and abs(halo_count / reference.n_halos - 1) > _COUNT_TOLERANCE:
            messages.append(f"{box.name} gives {halo_count:,} halos, not {reference.n_halos:,}.")
    return messages
