"""`best.yaml`: tuned hyperparameters, and the record of the halos that the tuning used."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import yaml

from halo_rf.config import CONF_DIRECTORY, Settings
from halo_rf.errors import InputError, Setting
from halo_rf.files import validate_format, write_text
from halo_rf.identity import Fingerprint
from halo_rf.migrations.records import migrate_tuned_file
from halo_rf.models.estimators import Estimator
from halo_rf.models.trust import validate_stored_config
from halo_rf.samples.sample import Sample

FORMAT = 3
FILE_NAME = "best.yaml"


class TunedEstimator(Settings):
    """The keys of `best.yaml` that describe the estimator."""

    format: int = FORMAT
    name: str
    estimator: str  # its `_target_`
    model: dict[str, Any]  # its hyperparameters

    @classmethod
    def from_estimator(cls, estimator: Estimator) -> Self:
        """Return the description of `estimator`."""
        return cls(name=estimator.name, estimator=estimator.import_path, model=estimator.params)

    @property
    def overrides(self) -> str:
        """The overrides that select this estimator."""
        if (CONF_DIRECTORY / "model" / f"{self.name}.yaml").is_file():
            return f"model={self.name}"
        return f"model=custom model._target_={self.estimator}"


class TuningRecord(Settings):
    """The other keys of `best.yaml`: the halos on which the hyperparameters were tuned."""

    dataset: str = "an unknown dataset"
    target: str = "log_mhalo"
    halos: Fingerprint | None = None
    holdout: float = 0  # the fraction of those halos that the tuning did not use

    @classmethod
    def from_sample(cls, sample: Sample, holdout: float) -> Self:
        """Return the record of tuning on `sample`, outside the fraction `holdout`."""
        provenance = sample.about
        halos = Fingerprint.compute(sample.halo_id, sample.y, provenance.holdout_seed)
        target_name = provenance.target.name
        return cls(dataset=provenance.label, target=target_name, halos=halos, holdout=holdout)

    def excludes_holdout(self, sample: Sample, holdout: float) -> bool:
        """Return whether the tuning is known to exclude the fraction `holdout` of `sample`."""
        halos = Fingerprint.compute(sample.halo_id, sample.y, sample.about.holdout_seed)
        return halos.matches(self.halos) and holdout <= self.holdout


def write_tuned_file(directory: Path, estimator: Estimator, tuning_record: TuningRecord) -> None:
    """Write `best.yaml` into `directory`."""
    values = TunedEstimator.from_estimator(estimator).model_dump() | tuning_record.model_dump()
    write_text(directory / FILE_NAME, yaml.safe_dump(values, sort_keys=False))


def apply_tuned_file(
    values: dict[str, Any], overridden_keys: Sequence[str], trust: Sequence[str]
) -> dict[str, Any]:
    """Return the config `values` with the hyperparameters in the file `values["tuned"]`.

    A hyperparameter in `overridden_keys` keeps its value. The file's other keys become `tuned_on`.
    """
    path = Path(str(values["tuned"]))
    setting = Setting("tuned", path)
    try:
        file_values = yaml.safe_load(path.expanduser().read_bytes())
        validate_format(FILE_NAME, int(file_values.get("format", 0)), FORMAT)
        tuning_record = migrate_tuned_file(file_values)
        estimator_keys = TunedEstimator.model_fields.keys() & tuning_record.keys()
        tuned_estimator = TunedEstimator.model_validate(
            {key: tuning_record.pop(key) for key in estimator_keys}
        )
    except InputError:
        raise
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(t"{setting} cannot be read: {cause}.") from None
    except yaml.YAMLError, AttributeError, TypeError, ValueError:
        raise InputError(t"{setting} is not a best.yaml from `halo-rf tune`.") from None
    if values["model"].get("_target_") != tuned_estimator.estimator:
        raise InputError(
            t"{setting} holds another model's settings: set {tuned_estimator.overrides}."
        )
    validate_stored_config(tuned_estimator.model, trust)
    hyperparameters = {
        name: value
        for name, value in tuned_estimator.model.items()
        if f"model.{name}" not in overridden_keys
    }
    return values | {"model": values["model"] | hyperparameters, "tuned_on": tuning_record}
