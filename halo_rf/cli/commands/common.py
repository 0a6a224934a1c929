"""The config keys that every command has, and the types of its config groups."""

from typing import Annotated

from pydantic import PlainValidator

from halo_rf.catalogs.load import Dataset, parse_dataset
from halo_rf.config import Seed, Settings, UserPath
from halo_rf.samples.selections import Selection, parse_selection
from halo_rf.search.workers import Parallel
from halo_rf.tracking.store import Tracking

DatasetGroup = Annotated[Dataset, PlainValidator(lambda values: parse_dataset(values))]
SelectionGroup = Annotated[Selection, PlainValidator(parse_selection)]


class CommonConfig(Settings):
    """`conf/common.yaml`. Each command adds its own keys."""

    command: str
    seed: Seed
    out: UserPath
    trust: tuple[str, ...]
    tracking: Tracking
    parallel: Parallel
