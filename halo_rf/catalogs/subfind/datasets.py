"""The settings of a simulation dataset: one Subfind box, or several that form one sample."""

import math
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from halo_rf.catalogs.catalog import BoxInfo
from halo_rf.config import Settings, UserPath


def _validate_name(name: str) -> str:
    if name.lower().split("_")[0] == "mock":
        raise ValueError("the prefix mock is reserved for generated data. Choose another name")
    return name


Aperture = Literal["total", "2rhalf"]
Band = Literal["U", "B", "V", "K", "g", "r", "i", "z"]  # ordered as SubhaloStellarPhotometrics
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_]+$"), AfterValidator(_validate_name)]


class MassCuts(Settings):
    """The cuts for one box, real or mock (section 2.2 of the paper)."""

    min_log_mstar: Annotated[float, Field(ge=0, le=13)]
    min_log_mhalo: Annotated[float, Field(ge=0, le=17)]
    mstar_factor: Annotated[float, Field(gt=0, le=100)]

    def build_box_info(self, completeness_limit: float, **metadata: Any) -> BoxInfo:
        """Return a BoxInfo with these cuts, and with `metadata` as its other fields.

        `completeness_limit` is in `log_mstar`, before `mstar_factor`.
        """
        return BoxInfo(
            resolved_above=completeness_limit + math.log10(self.mstar_factor),
            **self.model_dump(include=set(MassCuts.model_fields)),
            **metadata,
        )


class BoxSettings(MassCuts):
    """The location and cuts of one box."""

    path: UserPath | None = None  # the output directory, or a single file
    # The name in the TNG API, which is also the directory under `root`.
    simulation: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$")] | None = None
    snapshot: Annotated[int, Field(ge=0, le=9999, strict=True)] | None = None


class SharedSettings(Settings):
    """The settings that apply to every box of a dataset."""

    name: Name
    root: UserPath | None = None  # contains <simulation>/output
    stellar_aperture: Aperture
    band: Band | None
    keep_flagged: bool
    cache: bool


class Subfind(SharedSettings, BoxSettings):
    """A dataset of one box."""

    kind: Literal["subfind"]

    @property
    def boxes(self) -> dict[str, BoxSettings]:
        """The single box by name, as in `JoinedSubfind.boxes`."""
        return {self.name: self}

    def get_box_key(self, box_name: str) -> str:
        """Return the config key that contains the settings of the box `box_name`."""
        return "dataset"


class JoinedSubfind(SharedSettings):
    """Several boxes with separate cuts, whose halos form one sample."""

    kind: Literal["joined"]
    boxes: Annotated[dict[Name, BoxSettings], Field(min_length=1)]

    def get_box_key(self, box_name: str) -> str:
        """Return the config key that contains the settings of the box `box_name`."""
        return f"dataset.boxes.{box_name}"


type SubfindDataset = Subfind | JoinedSubfind
