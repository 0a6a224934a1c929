"""`halo-rf fetch`: download the TNG fields that the selection, features and target require."""

import sys
from functools import partial
from typing import Any

from halo_rf.api.download import download_dataset
from halo_rf.catalogs.download.client import FetchSettings
from halo_rf.cli.commands.common import CommonConfig, DatasetGroup, SelectionGroup
from halo_rf.cli.context import CommandResult, Context
from halo_rf.samples.features import FeatureSettings


class Config(CommonConfig):
    """`conf/fetch.yaml`."""

    dataset: DatasetGroup
    selection: SelectionGroup
    features: FeatureSettings
    target: str | None
    fetch: FetchSettings


def run(values: dict[str, Any], context: Context) -> CommandResult:
    """Download the catalogues that the config `values` describes, and list their directories."""
    config = Config.parse(values)
    directories = download_dataset(
        config.dataset,
        selection=config.selection,
        features=config.features,
        target=config.target,
        settings=config.fetch,
        progress=context.progress,
        notify=partial(print, file=sys.stderr, flush=True),
    )
    return CommandResult("\n".join(["All required fields are in:", *map(str, directories)]))
