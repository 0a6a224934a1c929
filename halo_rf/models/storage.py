"""A saved model's directory: `card.json`, `arrays.npz` and, if needed, `estimator.skops`.

The estimators of `conf/model/` are stored as plain arrays. Any other is stored in skops, with its
training rows, from which it is refitted if the installed libraries cannot load it. Either way it
must reproduce the predictions that are stored with it. Nothing is a pickle.
"""

import io
import json
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from halo_rf.errors import InputError
from halo_rf.extensions import validate_function_names
from halo_rf.files import validate_format, write_atomically
from halo_rf.migrations.estimators import migrate_skops
from halo_rf.migrations.records import migrate_model
from halo_rf.models.arrays import CODECS, Arrays, find_encoding
from halo_rf.models.card import Card
from halo_rf.models.estimators import parse_estimator
from halo_rf.models.intervals import Intervals
from halo_rf.models.trust import validate_stored_config, validate_trusted_types
from halo_rf.search.engines import fit_rows
from halo_rf.types import Floats

FORMAT = 3
_CARD_FILE, _ARRAYS_FILE, _SKOPS_FILE = "card.json", "arrays.npz", "estimator.skops"
_PROBE_COUNT = 33
_RELATIVE_TOLERANCE = 1e-6  # of the probe predictions' spread


@dataclass(frozen=True, repr=False)
class FitRecord:
    """The data for verifying and refitting a stored estimator. Unrecorded fields are None."""

    seed: int | None = None
    probe_inputs: Floats | None = None  # (probes, inputs)
    training_inputs: Floats | None = None  # (rows, inputs)
    training_targets: Floats | None = None  # (rows,)

    @classmethod
    def from_training_rows(cls, inputs: Floats, targets: Floats, seed: int) -> Self:
        """Return the record of a fit. The probes are each input's quantiles, not training rows."""
        probes = np.quantile(inputs, np.linspace(0, 1, _PROBE_COUNT), axis=0, method="nearest")
        return cls(seed, probes, inputs, targets)


def write_model(
    directory: Path, card: Card, estimator: Any, intervals: Intervals, record: FitRecord
) -> None:
    """Write a model into `directory`, replacing only an earlier model that is unmodified."""
    _validate_destination(directory)
    arrays: dict[str, Any] = {}
    file_contents = {}
    if record.probe_inputs is not None:
        predictions = np.ravel(estimator.predict(record.probe_inputs))
        arrays |= {"probe_inputs": record.probe_inputs, "probe_predictions": predictions}
    if encoding := find_encoding(card.estimator):
        arrays |= CODECS[encoding].encode(estimator)
    else:
        file_contents[_SKOPS_FILE] = _dump_skops(card, estimator)
        if record.training_inputs is not None:
            arrays["training_inputs"] = record.training_inputs
            arrays["training_targets"] = record.training_targets
    np.savez(buffer := io.BytesIO(), allow_pickle=False, **arrays)
    file_contents[_ARRAYS_FILE] = buffer.getvalue()
    document = {
        "format": FORMAT,
        "encoding": encoding or "skops",
        "seed": getattr(estimator, "random_state", 0) if encoding else record.seed,
        "card": card.model_dump(mode="json"),
        "intervals": intervals.model_dump(mode="json"),
    }
    document["checksum"] = _compute_checksum(document, file_contents)
    file_contents[_CARD_FILE] = json.dumps(document, indent=1).encode()
    for name, content in file_contents.items():
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(content)
    if _SKOPS_FILE not in file_contents:
        (directory / _SKOPS_FILE).unlink(missing_ok=True)  # stale, from an overwritten model


def is_model_directory(directory: Path) -> bool:
    """Return whether `write_model` wrote into `directory`."""
    return (directory / _CARD_FILE).is_file()


def read_card(directory: Path) -> Card:
    """Return a saved model's card, without loading its estimator."""
    with _translate_read_errors(directory):
        return Card.model_validate(_read_json(directory)["card"])


def read_model(
    directory: Path, trust: Sequence[str] = ()
) -> tuple[Card, Any, Intervals, FitRecord]:
    """Return the objects that `write_model` stored. `trust` names the importable packages."""
    with _translate_read_errors(directory):
        document = _read_json(directory)
        card = Card.model_validate(document["card"])
        intervals = Intervals.model_validate(document["intervals"])
        encoding, seed, arrays = document["encoding"], document["seed"], {}
        if (directory / _ARRAYS_FILE).exists():
            with np.load(directory / _ARRAYS_FILE, allow_pickle=False) as archive:
                arrays = dict(archive)
    validate_function_names(card.member_feature_names, trust)
    record = FitRecord(
        seed, *map(arrays.get, ("probe_inputs", "training_inputs", "training_targets"))
    )
    if encoding == "skops":
        estimator = _load_or_refit_estimator(directory, card, arrays, record, trust)
    else:
        with _translate_load_errors():
            estimator = _build_unfitted_estimator(card, seed, trust)
            input_count = len(card.features) + len(card.context)
            estimator = CODECS[encoding].decode(estimator, arrays, input_count)
            _verify_predictions(estimator, arrays)
    return card, estimator, intervals, record


def list_stored_types(directory: Path) -> list[str]:
    """Return the classes and functions in a model's skops file that skops itself does not trust."""
    if not (directory / _SKOPS_FILE).exists():
        return []
    from skops.io import get_untrusted_types

    return list(get_untrusted_types(file=directory / _SKOPS_FILE))


def _load_or_refit_estimator(
    directory: Path, card: Card, arrays: Arrays, record: FitRecord, trust: Sequence[str]
) -> Any:
    from sklearn.exceptions import InconsistentVersionWarning
    from skops.io import get_untrusted_types, loads

    try:
        with _translate_load_errors(), warnings.catch_warnings():
            warnings.simplefilter("ignore", InconsistentVersionWarning)
            content = migrate_skops((directory / _SKOPS_FILE).read_bytes())
            trusted_types = validate_trusted_types(get_untrusted_types(data=content), trust)
            return _verify_predictions(loads(content, trusted=trusted_types), arrays)
    except _LoadError:
        if record.seed is None or record.training_inputs is None or record.training_targets is None:
            raise
    estimator = _build_unfitted_estimator(card, record.seed, trust)
    with _translate_load_errors():
        inputs = pd.DataFrame(record.training_inputs)
        return _verify_predictions(fit_rows(inputs, record.training_targets, estimator), arrays)


def _build_unfitted_estimator(card: Card, seed: int, trust: Sequence[str]) -> Any:
    validate_stored_config(card.estimator, trust)
    return parse_estimator(card.estimator).build(seed)


def _verify_predictions(estimator: Any, arrays: Arrays) -> Any:
    """Return `estimator`, or raise ValueError if it does not reproduce `probe_predictions`."""
    if (expected := arrays.get("probe_predictions")) is not None:
        actual = np.ravel(estimator.predict(arrays["probe_inputs"]))
        tolerance = _RELATIVE_TOLERANCE * np.ptp(expected)
        if not np.allclose(actual, expected, rtol=1e-9, atol=tolerance, equal_nan=True):
            difference = np.abs(actual - expected).max()
            raise ValueError(f"its predictions differ from the stored ones by {difference:.2g}")
    return estimator


class _LoadError(InputError):
    """The installed libraries cannot restore a stored estimator."""


@contextmanager
def _translate_load_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # skops propagates any exception from the stored classes
        raise _LoadError(
            f"The model's estimator cannot be restored: {error}. Install the versions in its "
            "requirements.txt, or fit it again with `halo-rf COMMAND rerun=RUN_ID`."
        ) from None


@contextmanager
def _translate_read_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{directory} does not hold a halo-rf model: {cause}") from None


def _read_json(directory: Path) -> dict[str, Any]:
    document = json.loads((directory / _CARD_FILE).read_bytes())
    validate_format("model", document["format"], FORMAT)
    return migrate_model(document)


def _dump_skops(card: Card, estimator: Any) -> bytes:
    from skops.io import dumps

    if "<lambda>" in str(card.estimator):
        raise InputError("This estimator contains a lambda, which cannot be saved. Use a `def`.")
    try:
        return bytes(dumps(estimator, compression=zipfile.ZIP_DEFLATED, compresslevel=1))
    except TypeError as error:
        raise InputError(f"This estimator cannot be saved without a pickle: {error}") from None


def _validate_destination(directory: Path) -> None:
    if directory.is_file():
        raise InputError(f"{directory} is a file, and a model is saved as a directory.")
    paths = [directory / name for name in (_CARD_FILE, _ARRAYS_FILE, _SKOPS_FILE)]
    existing_paths = [path for path in paths if path.exists(follow_symlinks=False)]
    if existing_paths and (any(map(Path.is_symlink, paths)) or not _is_unmodified(directory)):
        raise InputError(
            f"{existing_paths[0]} exists already, and is not part of an unmodified halo-rf model. "
            "Name another directory."
        )


def _is_unmodified(directory: Path) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        document = json.loads((directory / _CARD_FILE).read_bytes())
        paths = (directory / _ARRAYS_FILE, directory / _SKOPS_FILE)
        file_contents = {path.name: path.read_bytes() for path in paths if path.exists()}
        return bool(document.pop("checksum") == _compute_checksum(document, file_contents))
    return False


def _compute_checksum(document: Mapping[str, Any], file_contents: Mapping[str, bytes]) -> str:
    contents = (file_contents[name] for name in sorted(file_contents))
    return sha256(b"".join([json.dumps(document).encode(), *contents])).hexdigest()
