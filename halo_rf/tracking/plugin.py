"""The `mlflow.artifact_repository` entry point for the scheme `halo-rf:`.

Every `import mlflow` in this environment imports this module, so it imports nothing itself.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from halo_rf.tracking.artifacts import StoreArtifactRepository


def create_repository(
    artifact_uri: str, tracking_uri: str | None = None, registry_uri: str | None = None
) -> StoreArtifactRepository:
    """Return the repository for a `halo-rf:` URI."""
    from halo_rf.tracking.artifacts import StoreArtifactRepository

    return StoreArtifactRepository(artifact_uri, tracking_uri, registry_uri)
