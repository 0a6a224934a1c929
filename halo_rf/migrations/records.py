"""Conversion of stored plain data: model cards, sample provenance, run configs and `best.yaml`."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
from numpy.typing import NDArray

from halo_rf.config import load_preset

type PlainData = dict[str, Any]

# Format 1 had three estimators, and stored only their names.
_ESTIMATOR_CLASSES = {
    "forest": "sklearn.ensemble.RandomForestRegressor",
    "smooth": "halo_rf.models.smooth.smooth",
    "linear": "sklearn.linear_model.LinearRegression",
}
_SUBFIND_MAGNITUDE_SYSTEMS = dict.fromkeys("UBVK", "vega") | dict.fromkeys("griz", "ab")


def migrate_provenance(provenance: PlainData) -> PlainData:
    """Return a sample's provenance in the current format."""
    if "observed" not in provenance:
        # Format 1 held only the selection's name and settings, and centred cylinders on centrals.
        is_survey = provenance["selection"] == "survey"
        settings = provenance.get("selection_settings", {})
        provenance = provenance | {
            "observed": is_survey,
            "ranks_by_mass": is_survey or settings.get("central") == "most_massive",
            "selection_settings": {"centres": "halos", **settings} if is_survey else settings,
        }
    origin = provenance["origin"]
    definitions = origin["definitions"]
    if definitions["stellar_mass"] == "ks":  # up to format 2, a table's band Ks was lowercased
        origin = origin | {"definitions": (definitions := definitions | {"stellar_mass": "Ks"})}
    if origin["magnitudes"] and origin["boxes"]:
        # Format 1 did not record the magnitude system, which a simulation's band determines.
        system = _SUBFIND_MAGNITUDE_SYSTEMS.get(definitions["stellar_mass"])
        if system and definitions.get("magnitudes", "unspecified") == "unspecified":
            origin = origin | {"definitions": definitions | {"magnitudes": system}}
    return provenance | {"origin": origin}


def migrate_model(contents: PlainData) -> PlainData:
    """Return the contents of a model's `card.json` in the current format."""
    if contents["format"] >= 3:
        return contents
    card = dict(contents["card"])
    if "witnesses" in card:
        counts_members = bool({"total", "richness"}.intersection(card["features"]))
        card |= {
            "format": 1,
            "columns": (),
            "bands": {},
            "scatter_dex": card["rmse_dex"],
            "known_halos": card.pop("witnesses"),
            "counts_members": counts_members or card["trained_on"]["selection"] == "survey",
        }
    # Format 1 could not record a table's magnitude system, so its models cannot require one.
    card["requires_magnitude_system"] = card.pop("format", 2) > 1
    card["trained_on"] = migrate_provenance(card["trained_on"])
    card["estimator"] = _migrate_estimator_config(card["estimator"])
    return contents | {"card": card, "encoding": "skops", "seed": None}


def migrate_run_config(config: PlainData, stored_format: int) -> tuple[PlainData, PlainData]:
    """Return a run's config in the current format, and the changes to its samples' provenance."""
    selection = config["selection"]
    if selection.get("axis") in (0, 1, 2):  # up to format 2, an index could select the axis
        selection = selection | {"axis": "xyz"[selection["axis"]]}
    if stored_format > 1:
        return config | {"selection": selection}, {}
    if selection["name"] == "survey":
        selection = {"centres": "halos", **selection}
    new_values = config | {
        "selection": load_preset("selection", selection["name"], **selection),
        "features": {"columns": [], **config["features"]},
        "model": _migrate_estimator_config(config["model"]),
        "target": None,
        "tuned_on": {} if config["tuned"] else None,
    }
    return new_values, {"holdout_seed": config["seed"]}  # format 1 drew the holdout from `seed`


def migrate_tuned_file(contents: PlainData) -> PlainData:
    """Return the contents of a `best.yaml` in the current format, except its `halos_sha256`."""
    return {"name": "forest", "estimator": _ESTIMATOR_CLASSES["forest"]} | contents


def migrate_tuning_record(
    tuned_on: Mapping[str, Any],
    halos: tuple[NDArray[Any], NDArray[Any], int | None],
    tuned_path: Path,
    store_directory: Path,
    compute_fingerprint: Callable[[NDArray[Any], NDArray[Any], int | None], Any],
) -> PlainData:
    """Return the record of the halos on which a `best.yaml` was tuned, in the current format.

    Format 2 hashed their exact target values, whose last bits depend on the processor. The hash
    is therefore matched against `halos` (IDs, targets and holdout seed), and then against each
    `sample.csv` that the tuning may have written. The match gives the fingerprint.
    """
    new_values = dict(tuned_on)
    if digest := new_values.pop("halos_sha256", None):
        target_name = new_values.get("target", "log_mhalo")
        candidates = _read_tuning_samples(digest, target_name, tuned_path, store_directory)
        for ids, targets, holdout_seed in chain([halos], candidates):
            pairs = sorted(zip(map(str, ids), targets.tolist(), strict=True))
            if hashlib.sha256(repr((pairs, holdout_seed)).encode()).hexdigest() == digest:
                return new_values | {"halos": compute_fingerprint(ids, targets, holdout_seed)}
    return new_values


def _read_tuning_samples(
    digest: str, target_name: str, tuned_path: Path, store_directory: Path
) -> Iterator[tuple[NDArray[Any], NDArray[Any], None]]:
    """Yield the IDs and targets of the `sample.csv` of each `best.yaml` with `digest`."""
    for path in chain([tuned_path], store_directory.glob("artifacts/*/artifacts/best.yaml")):
        with suppress(OSError, ValueError, KeyError):
            if digest.encode() in path.read_bytes():
                sample = pd.read_csv(
                    path.with_name("sample.csv"),
                    dtype={"halo_id": str, target_name: float},
                    float_precision="round_trip",
                )
                yield sample["halo_id"].to_numpy(), sample[target_name].to_numpy(), None


def _migrate_estimator_config(config: PlainData) -> PlainData:
    if "_target_" in config or config.get("name") not in _ESTIMATOR_CLASSES:
        return config
    return load_preset("model", config["name"], **config)
