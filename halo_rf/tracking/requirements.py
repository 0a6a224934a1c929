"""The requirements of a logged model, from which an environment that loads it can be built.

halo-rf is not on a package index, where anyone could register its name. So each model includes a
wheel of the code that logged it, under a local version, which no public index can serve.
"""

import base64
import hashlib
import io
import json
import re
import zipfile
from collections.abc import Iterator
from functools import cache
from importlib.metadata import distribution, packages_distributions
from pathlib import Path

from halo_rf.config import CONF_DIRECTORY
from halo_rf.files import PACKAGE_DIRECTORY, compute_code_digest
from halo_rf.models.card import Card
from halo_rf.models.storage import list_stored_types

_WHEEL_DIRECTORY = "wheels"  # pip and uv resolve it against the directory of requirements.txt
# The libraries that compute a prediction. The wheel's metadata requires all the others.
_PINNED_LIBRARIES = ("mlflow", "scikit-learn", "skops", "scipy", "numpy", "pandas")
_PINNED_MODULES = {"halo_rf", "sklearn", "scipy", "numpy", "pandas", "builtins"}
_WHEEL_METADATA = (
    "Wheel-Version: 1.0\nGenerator: halo-rf\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
)


def list_requirements(card: Card, model_directory: Path) -> list[str]:
    """Return the lines of `requirements.txt` for the model that is saved in `model_directory`."""
    classes = re.findall(r'"_target_": "([^"]+)"', json.dumps(card.estimator))
    dotted_names = [*classes, *list_stored_types(model_directory), *card.member_feature_names]
    modules = {name.partition(".")[0] for name in dotted_names if "." in name} - _PINNED_MODULES
    providers = packages_distributions() if modules else {}
    libraries = sorted({name for module in modules for name in providers.get(module, ())})
    return [
        f"--find-links {_WHEEL_DIRECTORY}",
        f"halo-rf=={_get_local_version()}",
        *map(_format_requirement, dict.fromkeys([*_PINNED_LIBRARIES, *libraries])),
    ]


def write_wheel(mlflow_directory: Path) -> None:
    """Write the wheel of halo-rf that `list_requirements` names into an MLflow model."""
    wheel_directory = mlflow_directory / _WHEEL_DIRECTORY
    wheel_directory.mkdir()
    name = f"halo_rf-{_get_local_version()}-py3-none-any.whl"
    (wheel_directory / name).write_bytes(_build_wheel())


def _format_requirement(name: str) -> str:
    """Return a pin, or the source of a library that was not installed from an index (PEP 610)."""
    library = distribution(name)
    source = json.loads(library.read_text("direct_url.json") or "{}")
    if not source:
        return f"{name}=={library.version}"
    url = source["url"]
    if repository := source.get("vcs_info"):
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
    if subdirectory := source.get("subdirectory"):
        url += f"#subdirectory={subdirectory}"
    return f"{name} @ {url}"


def _get_local_version() -> str:
    public_version = distribution("halo-rf").version.partition("+")[0]
    return f"{public_version}+h{compute_code_digest('.')[:12]}"


@cache
def _build_wheel() -> bytes:
    """Return a wheel of the running package, whether that is installed or a checkout."""
    package, version = distribution("halo-rf"), _get_local_version()
    metadata = package.read_text("METADATA") or ""
    metadata = metadata.replace(f"\nVersion: {package.version}\n", f"\nVersion: {version}\n", 1)
    dist_info = f"halo_rf-{version}.dist-info"
    files = {
        **dict(_read_files(PACKAGE_DIRECTORY, "halo_rf")),
        **dict(_read_files(CONF_DIRECTORY, "halo_rf/conf")),
        f"{dist_info}/METADATA": metadata.encode(),
        f"{dist_info}/WHEEL": _WHEEL_METADATA.encode(),
        f"{dist_info}/entry_points.txt": (package.read_text("entry_points.txt") or "").encode(),
    }
    record_lines = [
        f"{name},sha256={_compute_record_hash(data)},{len(data)}\n" for name, data in files.items()
    ]
    files[f"{dist_info}/RECORD"] = "".join([*record_lines, f"{dist_info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(output := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    return output.getvalue()


def _read_files(directory: Path, prefix: str) -> Iterator[tuple[str, bytes]]:
    for path in sorted(directory.rglob("*", recurse_symlinks=True)):
        relative_path = path.relative_to(directory)
        is_generated = any(part.startswith((".", "__pycache__")) for part in relative_path.parts)
        if path.is_file() and not is_generated:
            yield f"{prefix}/{relative_path.as_posix()}", path.read_bytes()


def _compute_record_hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
