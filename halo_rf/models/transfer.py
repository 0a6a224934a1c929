"""The systematic error of applying a regressor to a catalogue other than its training data."""

import numpy as np

from halo_rf.catalogs.catalog import UNSPECIFIED, BoxInfo
from halo_rf.errors import Setting, Text
from halo_rf.models.card import Card
from halo_rf.models.prediction import PredictOptions
from halo_rf.samples.sample import Provenance, Sample

TRANSFER_DEX = 0.35  # for halo mass, as benchmarks/transfer.py measures (docs/predicting.md)


def estimate_transfer_scatter(card: Card, sample: Sample, options: PredictOptions) -> float | None:
    """Return the transfer error for `sample`, in dex; None for a target where it is unmeasured."""
    if options.transfer_scatter_dex is not None:
        return options.transfer_scatter_dex
    if not options.shift_dex and _is_training_distribution(card, sample):
        return 0.0
    return TRANSFER_DEX if card.target.is_halo_mass else None


def _is_training_distribution(card: Card, sample: Sample) -> bool:
    """Return whether `sample` is the training table, or its simulation with the same settings."""
    training_origin, boxes = card.trained_on.origin, sample.about.origin.boxes
    if not boxes:
        return not training_origin.boxes and card.is_training_table(sample)

    def is_same_simulation(box: BoxInfo, training_box: BoxInfo) -> bool:
        if box.mstar_factor != training_box.mstar_factor:
            return False
        if box.simulation and training_box.simulation:
            return box.simulation == training_box.simulation
        # A mock, or a box whose simulation is not recorded, as in CAMELS.
        return box.name == training_box.name and (
            training_origin.is_mock or card.overlaps_training_data(sample)
        )

    if _get_observation_settings(card.trained_on) != _get_observation_settings(sample.about):
        return False
    return all(
        any(is_same_simulation(box, training_box) for training_box in training_origin.boxes)
        for box in boxes
    )


def _get_observation_settings(provenance: Provenance) -> list[object]:
    """Return the selection settings that change the relation between members and halo mass."""
    settings = map(provenance.selection_settings.get, ("noise_dex", "centres", "central"))
    return [provenance.origin.definitions.membership, *settings]


def describe_transfer(
    card: Card, sample: Sample, transfer_dex: float | None, extra_scatter_dex: float
) -> tuple[Text, ...]:
    """Return notes on what the intervals include, and on what could not be validated."""
    notes: list[Text] = []
    if transfer_dex is None:
        notes.append(
            "The intervals are valid within the training catalogue only. The transfer error of "
            f"{card.target.name} has not been measured, so sigma_sys excludes it."
        )
    elif transfer_dex:
        notes.append(
            f"The intervals include {transfer_dex:g} dex for applying the model to another "
            "catalogue. That is sigma_sys, and much of it is an offset common to all groups."
        )
    else:
        notes.append("The intervals are valid within the simulation or table of training.")
    if extra_scatter_dex:
        notes.append(t"sigma_sys also includes {Setting('extra_scatter_dex', extra_scatter_dex)}.")
    if not sample.about.has_members:
        return tuple(notes)

    actual, expected = sample.about.origin.definitions, card.trained_on.origin.definitions
    if actual.stellar_mass != expected.stellar_mass or actual.stellar_mass == UNSPECIFIED:
        notes.append(
            t"The aperture or band is {actual.stellar_mass} in this catalogue, and "
            t"{expected.stellar_mass} in training. Correct a known offset with "
            t"{Setting('shift_dex')}."
        )
    if card.trained_on.origin.magnitudes and card.magnitude_system == UNSPECIFIED:
        notes.append("The training table declared no magnitude system, so it was not validated.")
    if np.isnan(sample.redshift).any() or card.redshift_range is None:
        notes.append(
            t"Unknown redshifts were not validated: set {Setting('dataset.columns.redshift')}."
        )
    elif not sample.about.origin.boxes and sample.about.origin.redshift is None:
        notes.append(
            t"Redshifts were validated. They are from the column cz or redshift, unless "
            t"{Setting('dataset.columns')} names another."
        )
    if actual.membership != expected.membership or actual.membership == UNSPECIFIED:
        notes.append(
            f"The membership rule is {actual.membership} in this catalogue, and "
            f"{expected.membership} in training. A group finder's errors can exceed these "
            "intervals; those of the built-in model include them."
        )
    if len(card.features) > 1 and not card.bands:
        notes.append(
            "This model's feature ranges are validated only individually. Train it again to "
            "validate them jointly."
        )
    return tuple(notes)
