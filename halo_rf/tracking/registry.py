"""Register models, and load them by URI.

Models are loaded by halo-rf's reader, never by MLflow's, so no code in a model's directory is run.
"""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import fill, indent
from typing import TYPE_CHECKING

from halo_rf.config import Settings, UserPath
from halo_rf.errors import InputError, Setting
from halo_rf.figures.naming import format_bracketed
from halo_rf.models.card import Card
from halo_rf.models.loading import load_model_directory
from halo_rf.models.storage import read_card
from halo_rf.samples.features import describe_feature
from halo_rf.tracking.finder_index import DIGEST_TAG, read_finder_index, update_finder_index
from halo_rf.tracking.requirements import list_requirements, write_wheel
from halo_rf.tracking.runs import MAX_NAME_LENGTH, Run, flatten_params
from halo_rf.tracking.store import Store, Tracking, open_store, suppress_already_exists

if TYPE_CHECKING:
    from mlflow.entities.model_registry import ModelVersion

    from halo_rf.finder.model import SurveyCard
    from halo_rf.models.finder_model import FinderModel
    from halo_rf.models.model import Model

DATA_DIRECTORY = Path("data", "halo_rf")  # relative to the MLflow model's directory
_MODEL_ARTIFACT_PATH = "model"
_DATA_ARTIFACT_PATH = f"{_MODEL_ARTIFACT_PATH}/{DATA_DIRECTORY.as_posix()}"
_FINDER_MODEL_TAG = "learnt finder"  # the value of the tag `model` on a finder's version
_MAX_DESCRIPTION_LENGTH = 5000


def register_model(run: Run, model_directory: Path, scores: Mapping[str, float]) -> None:
    """Log the model in `model_directory` to `run`, and register it as a new version.

    The parent of `model_directory` must be a temporary directory, and is deleted.
    """
    import mlflow.pyfunc
    from mlflow.models import Model as MlflowModel

    from halo_rf.tracking import pyfunc

    card = read_card(model_directory)
    mlflow_directory = model_directory.with_name(_MODEL_ARTIFACT_PATH)
    # `log_model` uses the process-wide tracking URI, and stores the files outside the run.
    mlflow.pyfunc.save_model(
        mlflow_directory,
        loader_module=pyfunc.__name__,
        data_path=model_directory,
        # Passing the signature this way avoids the warning about a missing input example.
        mlflow_model=MlflowModel(
            _MODEL_ARTIFACT_PATH, run.id, signature=pyfunc.build_signature(card)
        ),
        pip_requirements=list_requirements(card, model_directory),
    )
    write_wheel(mlflow_directory)
    run.store.client.log_artifacts(run.id, str(mlflow_directory), _MODEL_ARTIFACT_PATH)
    shutil.rmtree(model_directory.parent)
    target_name = "halo mass" if card.target.is_halo_mass else card.target.name
    summary = f"Estimates {target_name}. Trained on {card.trained_on.label}."
    inputs = _describe_inputs(card)
    settings = (f"  {key}: {value}" for key, value in card.estimator.items() if key != "name")
    estimator = "\n".join(["Estimator:", *settings])
    _create_version(
        run,
        name=card.name,
        model_description=_format_description(summary, inputs),
        title=f"{card.estimator['name']} {format_bracketed(card.features)}",
        version_description=_format_description(card.describe(), estimator, inputs),
        tags=card.compatibility_tags
        | card.target.rename_keys({"rmse_dex": f"{card.rmse_dex:.4g}"}),
        params=flatten_params({"model": card.estimator}),
        scores=scores,
    )


def register_finder(run: Run, model_directory: Path, card: SurveyCard, name: str) -> None:
    """Log the group finder in `model_directory` to `run`, and register it as a version of `name`.

    A finder's input is a whole survey, so it has no pyfunc flavor and MLflow cannot serve it.
    """
    run.store.client.log_artifacts(run.id, str(model_directory), _DATA_ARTIFACT_PATH)
    _create_version(
        run,
        name=name,
        model_description="Finds the groups in a galaxy survey, and estimates their halo masses.",
        title=name,
        version_description=_format_description(fill(card.describe(), 90)),
        tags={
            "model": _FINDER_MODEL_TAG,
            "trained_on": card.label,
            DIGEST_TAG: run.metadata.digest,
        },
        params={"halo_mass": card.halo_mass},
        scores=card.scores,
    )


def _create_version(
    run: Run,
    *,
    name: str,
    model_description: str,
    title: str,
    version_description: str,
    tags: dict[str, str],
    params: dict[str, str],
    scores: Mapping[str, float],
) -> None:
    """Register the model in `run`. Log its files first, so that no version is ever incomplete.

    `model_description` applies to all versions of `name`. `title` appears on the UI's Models page.
    """
    from mlflow.entities import LoggedModelOutput

    client = run.store.client
    source = f"{client.get_run(run.id).info.artifact_uri}/{_MODEL_ARTIFACT_PATH}"
    with run.store.lock:
        with suppress_already_exists():
            client.create_registered_model(name)
        if not client.get_registered_model(name).description:
            client.update_registered_model(name, model_description)
        version_number = client.create_model_version(
            name, source, run.id, tags=tags | params, description=version_description
        ).version
    run.model_uris.append(uri := f"models:/{name}/{version_number}")
    client.set_tag(run.id, "model_uri", uri)

    # The UI's Models page and column list logged models. This one is external: it has no files.
    link_tags = {
        "mlflow.model.isExternal": "true",
        "mlflow.modelVersions": json.dumps([{"name": name, "version": version_number}]),
        "model_uri": uri,
    }
    title = re.sub(r"""[/:.%"']""", "_", title)[:MAX_NAME_LENGTH]
    logged_model = client.create_logged_model(run.experiment_id, title, run.id, link_tags, params)
    client.log_outputs(run.id, [LoggedModelOutput(logged_model.model_id, step=0)])
    run.log({}, scores, logged_model.model_id)
    client.finalize_logged_model(logged_model.model_id, "READY")


def _describe_inputs(card: Card) -> str:
    lines = (
        f"  {name}: {'a halo column' if name in card.columns else describe_feature(name)}"
        for name in card.features
    )
    origin, heading = card.trained_on.origin, "Inputs:"
    if card.member_feature_names:
        unit = "" if origin.magnitudes else ", in log10 Msun"
        heading = (
            f"Inputs. Galaxies are ranked by, and specified as, {origin.ranking_quantity}{unit}:"
        )
    return "\n".join([heading, *lines])


def _format_description(*paragraphs: str) -> str:
    """Return `paragraphs` as a Markdown code block, which the UI displays verbatim."""
    return indent("\n\n".join(paragraphs), "    ")[:_MAX_DESCRIPTION_LENGTH]


class _ModelPath(Settings):
    model_uri: UserPath


def load_model_from_uri(
    uri: str, tracking: Tracking, trust: Sequence[str] = ()
) -> Model | FinderModel:
    """Load `models:/NAME/VERSION` (or `/latest`, `@alias`), `runs:/RUN/model`, or a directory.

    The model's `uri` has the version number to which `/latest` or an alias was resolved.
    """
    if not uri.startswith(("models:/", "runs:/")):
        directory = _ModelPath.parse({"model_uri": uri}).model_uri
        if not directory.is_dir():
            raise InputError(
                t"{Setting('model_uri', uri)} is not a directory. Pass the models:/NAME/VERSION "
                t"that training prints, or the directory of a saved model."
            )
        data_directory = directory / DATA_DIRECTORY
        model_directory = data_directory if data_directory.is_dir() else directory
        return load_model_directory(model_directory, trust, str(directory.resolve()))

    with open_store(tracking, create=False) as store, TemporaryDirectory() as download_directory:
        uri, run_id = _resolve_uri(store, uri)
        path = store.client.download_artifacts(run_id, _DATA_ARTIFACT_PATH, download_directory)
        return load_model_directory(Path(path), trust, uri)


def _resolve_uri(store: Store, uri: str) -> tuple[str, str]:
    """Return the canonical form of `uri`, and the ID of the model's run.

    MLflow's resolver is not used, since it requires a process-wide tracking URI.
    """
    scheme, _, path = uri.partition(":/")
    name, separator, selector = re.split(r"([/@]|$)", path.strip("/"), maxsplit=1)
    if scheme == "runs":
        return f"runs:/{name}/{_MODEL_ARTIFACT_PATH}", name
    client = store.client
    if not (re.fullmatch(r"[\w.-]+", name) and client.search_registered_models(f"name='{name}'")):
        model_names = [model.name for model in client.search_registered_models(max_results=1000)]
        suggestions = ", ".join(get_close_matches(name, model_names, n=5, cutoff=0)) or "none"
        raise InputError(f"No model is registered as {name}. Similar names: {suggestions}.")
    if separator == "@":
        version = client.get_model_version_by_alias(name, selector)
    elif selector == "latest":
        version = client.get_model_version(name, _resolve_latest_version(store, name))
    elif selector.isdigit():
        version = client.get_model_version(name, selector)
    else:
        raise InputError(f"{uri} names no version. Use models:/{name}/1 or models:/{name}/latest.")
    return f"models:/{name}/{version.version}", str(version.run_id)


def _resolve_latest_version(store: Store, name: str) -> str:
    """Return the highest version of `name`. Raise InputError if its versions are incompatible."""
    versions = store.client.search_model_versions(f"name='{name}'", order_by=["version_number"])
    if len(versions) < 2:
        return str(versions[0].version) if versions else "1"
    latest_version = str(versions[-1].version)
    definitions = {str(version.version): _read_definition(store, version) for version in versions}
    keys = dict.fromkeys(key for definition in definitions.values() for key in definition)
    differing_keys = [
        key for key in keys if len({definition.get(key) for definition in definitions.values()}) > 1
    ]
    if not differing_keys:
        return latest_version
    versions_by_variant: dict[str, list[str]] = {}
    for number, definition in definitions.items():
        variant = ", ".join(
            f"{key} {definition[key]}" for key in differing_keys if key in definition
        )
        versions_by_variant.setdefault(variant, []).append(number)
    variants = "; ".join(
        f"version {', '.join(numbers)}: {variant}"
        for variant, numbers in versions_by_variant.items()
    )
    setting = Setting("model_uri", f"models:/{name}/{latest_version}")
    raise InputError(
        t"The versions of {name} have different definitions, so /latest is ambiguous "
        t"({variants}). Specify the version, as in {setting}."
    )


def _read_definition(store: Store, version: ModelVersion) -> dict[str, str]:
    """Return the properties in which `version` must equal the others for `/latest` to resolve."""
    from mlflow.exceptions import MlflowException

    if version.tags.get("model") == _FINDER_MODEL_TAG:
        return {key: version.tags.get(key, "") for key in ("model", "trained_on")}
    with TemporaryDirectory() as download_directory:
        try:
            card_path = store.client.download_artifacts(
                str(version.run_id), f"{_DATA_ARTIFACT_PATH}/card.json", download_directory
            )
        except MlflowException, OSError:
            return {"files": "missing"}
        return read_card(Path(card_path).parent).compatibility_tags


def find_finder_uri(digest: str, tracking: Tracking) -> str | None:
    """Return the URI of a registered finder that has `digest`, or None if there is none."""
    if not tracking.server:
        if not tracking.database.exists():
            return None
        if (uris := read_finder_index(tracking.database)) is not None:
            return uris.get(digest)
    with open_store(tracking) as store:
        return update_finder_index(store).get(digest)
