"""The Catalog, which every reader returns. Masses are Msun and lengths physical kpc, with no h.

Galaxies are ranked by `log_mstar`. In a catalogue of magnitudes it holds -0.4 × magnitude, so that
larger is brighter and sums add luminosity. `Origin.to_user_units` converts it back.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from halo_rf.config import Settings
from halo_rf.errors import InputError, Message, Setting
from halo_rf.types import Bools, Floats, HaloMass, Ints

UNSPECIFIED = "unspecified"

Columns = Mapping[str, Floats]
"""Extra properties of galaxies or halos, by name. NaN is a missing value."""

# A member's offsets from its group's centre. They are measured in a box, and in a table they are
# read or derived from the sky coordinates.
RADIUS, VELOCITY = "r_proj_kpc", "v_los_kms"
RA, DEC, REDSHIFT = "ra", "dec", "redshift"

POSITION_COLUMNS = ("x_kpc", "y_kpc", "z_kpc")  # physical, within [0, size_kpc)
VELOCITY_COLUMNS = ("vx_kms", "vy_kms", "vz_kms")  # peculiar
_EXTRA_PREFIX = "extra:"

# Typical offsets between the two magnitude systems. Individual filters differ by about 0.05.
AB_MINUS_VEGA = {"u": 0.91, "g": -0.08, "r": 0.16, "i": 0.37, "z": 0.54}
AB_MINUS_VEGA |= {"U": 0.79, "B": -0.09, "V": 0.02, "R": 0.21, "I": 0.45}
AB_MINUS_VEGA |= {"J": 0.91, "H": 1.39, "K": 1.85, "Ks": 1.85}


class RequiredData(Settings):
    """The data that a selection, its features and its target require. Nothing else is read."""

    halo_mass: HaloMass = "200m"
    velocities: bool = False
    fof_hosts: bool = False
    columns: tuple[str, ...] = ()  # of the galaxies
    halo_columns: tuple[str, ...] = ()
    all_columns: bool = False  # also read every numeric column of a table, for use in Python
    sky: bool = False  # read a table as a Catalog of kind `survey`

    @property
    def geometry(self) -> bool:
        """Whether the members' projected radii or velocities are required."""
        return RADIUS in self.columns or VELOCITY in self.columns


class Definitions(Settings):
    """The definitions of a catalogue's quantities. For a table, the user must declare them."""

    halo_mass: str = UNSPECIFIED  # 200m, 200c, 500c or vir
    stellar_mass: str = UNSPECIFIED  # the aperture (total, 2rhalf), or the band of magnitudes
    membership: str = UNSPECIFIED  # r200m, r200c, r500c, rvir, fof or cylinder_1000kpc_1000kms
    magnitudes: str = UNSPECIFIED  # the system, ab or vega; any 5 log h is removed on reading


class Cut(Settings):
    """One filtering step, with the numbers of objects removed and remaining."""

    dataset: str
    objects: Literal["halos", "galaxies"]
    reason: str  # completes "removed because ...": "fewer than 7 members"
    removed: int
    left: int


class CutFlow:
    """Applies successive cuts to one kind of object, and records the count that each removes."""

    def __init__(
        self, dataset: str, objects: Literal["halos", "galaxies"], count: int, cuts: list[Cut]
    ) -> None:
        """Start with `count` objects. Records are appended to `cuts`, which may be shared."""
        self.dataset, self.objects, self.cuts = dataset, objects, cuts
        self.mask: Bools = np.ones(count, dtype=bool)  # the objects that pass all cuts so far

    def apply_cut(self, pass_mask: Bools, reason: str) -> Bools:
        """Remove the objects outside `pass_mask`, and return the updated `mask`."""
        previous_count = int(np.count_nonzero(self.mask))
        self.mask = self.mask & pass_mask
        self.record_cut(previous_count - int(np.count_nonzero(self.mask)), reason)
        return self.mask

    def record_cut(self, removed_count: int, reason: str) -> None:
        """Record that `removed_count` objects were removed, without changing `mask`."""
        self.cuts.append(
            Cut(
                dataset=self.dataset,
                objects=self.objects,
                reason=reason,
                removed=removed_count,
                left=int(np.count_nonzero(self.mask)),
            )
        )


class BoxInfo(Settings):
    """One simulation box and the paper's cuts for it (section 2.2)."""

    name: str
    size_mpc: float  # comoving
    min_log_mstar: float  # as configured: before `mstar_factor`
    min_log_mhalo: float
    mstar_factor: float
    resolved_above: float  # the completeness limit in `log_mstar`, after `mstar_factor`
    simulation: str | None = None  # such as TNG100-1
    partial: bool = False  # an excerpt, which contains a subset of the simulation's halos


class Origin(Settings):
    """The source of a catalogue. Samples, runs and models store it."""

    name: str  # mock, tng, tng100, table, ...: letters, digits and underscores
    is_mock: bool = False
    magnitudes: bool = False
    redshift: float | None = None
    definitions: Definitions = Definitions()
    boxes: tuple[BoxInfo, ...] = ()  # empty for a table of groups
    source: str = ""  # for display: the simulation and snapshot, or the file name

    @property
    def ranking_quantity(self) -> str:
        """A description of the quantity by which galaxies are ranked."""
        kind = "magnitudes" if self.magnitudes else "stellar masses"
        detail = self.definitions.stellar_mass
        return kind if detail == UNSPECIFIED else f"{kind} ({detail})"

    @property
    def resolved_above(self) -> float:
        """The highest completeness limit of the boxes, which makes their richness comparable."""
        return max(box.resolved_above for box in self.boxes)

    def to_user_units[Value: (float, Floats)](self, log_mstar: Value) -> Value:
        """Convert `log_mstar` to the catalogue's input quantity: log stellar mass or magnitude."""
        return log_mstar * -2.5 if self.magnitudes else log_mstar

    def from_user_units[Value: (float, Floats)](self, value: Value) -> Value:
        """Invert `to_user_units`."""
        return value / -2.5 if self.magnitudes else value


class BoxExtent(NamedTuple):
    """The geometry of one periodic box, and its rows in a Catalog's two tables."""

    size_kpc: float  # physical
    hubble_kms_kpc: float  # H(z), which converts distance along the line of sight to velocity
    galaxy_rows: slice
    halo_rows: slice


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Catalog:
    """The galaxies and halos of one dataset. Both tables have a RangeIndex; NaN is a missing value.

    The columns depend on `kind`. Those in brackets are optional.

    `boxes`: concatenated periodic volumes, in which a selection assigns membership.
        galaxies: log_mstar, POSITION_COLUMNS, [VELOCITY_COLUMNS], [host_id: its FoF halo's `id`]
        halos: id (ascending in each box), log_mhalo, radius_kpc, POSITION_COLUMNS, central_row
        (counted from the box's first galaxy)
    `groups`: groups with predefined members, including those with no usable galaxy.
        galaxies: halo_row, log_mstar (finite), [is_central: at most one for each group]
        halos: id, log_mhalo, mass_limit (as `log_mstar`; not yet applied), redshift
    `halos`: one row for each halo, and no galaxies.
        halos: id
    `survey`: every row of a galaxy survey, in file order, and no halos.
        galaxies: ra, dec (degrees), redshift, log_mstar, is_selected (has those four, and passes
        the user's cuts), mass_limit, log_mhalo, [halo_row: -1 in no group], [is_central],
        [galaxy_id]

    IDs are int64, uint64, or objects that hold str. Extra numeric columns have arbitrary names,
    so they are stored with a prefix: see `build_frame` and `get_extra_columns`.
    """

    kind: Literal["boxes", "groups", "halos", "survey"]
    origin: Origin
    galaxies: pd.DataFrame = field(default_factory=pd.DataFrame)
    halos: pd.DataFrame = field(default_factory=pd.DataFrame)
    extents: tuple[BoxExtent, ...] = ()  # one for each of `origin.boxes`
    area_deg2: float | None = None  # of a survey, if declared
    cuts: tuple[Cut, ...] = ()

    def __repr__(self) -> str:
        if self.kind == "survey":
            return f"<Catalog of {len(self.galaxies):,} galaxies of {self.origin.name}>"
        return f"<Catalog of {len(self.halos):,} halos of {self.origin.name}>"

    @classmethod
    def from_boxes(
        cls,
        origin: Origin,
        boxes: Sequence[tuple[pd.DataFrame, pd.DataFrame, float, float]],
        cuts: Sequence[Cut] = (),
    ) -> Self:
        """Concatenate `boxes`: a (galaxies, halos, size_kpc, hubble_kms_kpc) per `origin.boxes`.

        Columns that any box lacks are dropped.
        """
        extents, galaxy_start, halo_start = [], 0, 0
        for galaxies, halos, size_kpc, hubble_kms_kpc in boxes:
            galaxy_rows = slice(galaxy_start, galaxy_start := galaxy_start + len(galaxies))
            halo_rows = slice(halo_start, halo_start := halo_start + len(halos))
            extents.append(BoxExtent(size_kpc, hubble_kms_kpc, galaxy_rows, halo_rows))
        return cls(
            kind="boxes",
            origin=origin,
            galaxies=pd.concat([box[0] for box in boxes], join="inner", ignore_index=True),
            halos=pd.concat([box[1] for box in boxes], join="inner", ignore_index=True),
            extents=tuple(extents),
            cuts=tuple(cuts),
        )

    def split_boxes(self) -> list[Self]:
        """Return a Catalog for each box, without copying. `info` and `extent` describe it."""
        return [
            replace(
                self,
                origin=self.origin.model_copy(update={"boxes": (info,)}),
                galaxies=self.galaxies.iloc[extent.galaxy_rows].reset_index(drop=True),
                halos=self.halos.iloc[extent.halo_rows].reset_index(drop=True),
                extents=(extent._replace(galaxy_rows=slice(None), halo_rows=slice(None)),),
                cuts=(),
            )
            for info, extent in zip(self.origin.boxes, self.extents, strict=True)
        ]

    @property
    def info(self) -> BoxInfo:
        """The name and cuts of this catalogue's only box."""
        (info,) = self.origin.boxes
        return info

    @property
    def extent(self) -> BoxExtent:
        """The geometry of this catalogue's only box."""
        (extent,) = self.extents
        return extent

    def find_host_rows(self) -> Ints:
        """Return each galaxy's FoF halo in a single box, as a row of `halos`; -1 if absent."""
        if "host_id" not in self.galaxies:
            raise InputError(
                f"{self.info.name} was loaded without the galaxies' FoF hosts, which this "
                "selection requires. Call load_catalog with fof_hosts=True."
            )
        host_id, halo_id = self.galaxies["host_id"].to_numpy(), self.halos["id"].to_numpy()
        if not len(halo_id):
            return np.full(len(host_id), -1)
        halo_rows = np.searchsorted(halo_id, host_id).clip(max=len(halo_id) - 1)
        return np.where(halo_id[halo_rows] == host_id, halo_rows, -1)

    def require_velocities(self) -> Floats:
        """Return the (galaxies, 3) peculiar velocities in a single box, or raise InputError."""
        if VELOCITY_COLUMNS[0] not in self.galaxies:
            columns = (Setting(f"dataset.columns.{name}") for name in ("vx", "vy", "vz"))
            raise InputError(
                t"Redshift space needs velocities, and {self.info.name} has none. For a download, "
                t"run fetch again on the same dataset with selection=survey. For a table, set "
                t"{Message.join(', ', columns)}."
            )
        return get_vectors(self.galaxies, VELOCITY_COLUMNS)


def build_frame(
    columns: Mapping[str, NDArray[Any] | None], extra_columns: Columns | None = None
) -> pd.DataFrame:
    """Return one of a Catalog's tables, without copying. A column that is None is omitted."""
    prefixed_columns = {
        _EXTRA_PREFIX + name: values for name, values in (extra_columns or {}).items()
    }
    series = {
        name: pd.Series(values, dtype=values.dtype, copy=False)  # text IDs stay objects
        for name, values in {**columns, **prefixed_columns}.items()
        if values is not None
    }
    return pd.DataFrame(series, copy=False)


def get_extra_columns(frame: pd.DataFrame) -> dict[str, Floats]:
    """Return the `extra_columns` of `build_frame`, without their prefix."""
    return {
        name.removeprefix(_EXTRA_PREFIX): frame[name].to_numpy()
        for name in frame.columns
        if name.startswith(_EXTRA_PREFIX)
    }


def split_vectors(vectors: Floats | None, column_names: Sequence[str]) -> dict[str, Floats]:
    """Return the (n, 3) `vectors` as three columns for `build_frame`, or no columns for None."""
    return {} if vectors is None else dict(zip(column_names, vectors.T, strict=True))


def get_vectors(frame: pd.DataFrame, column_names: Sequence[str]) -> Floats:
    """Return three columns of `frame` as a new C-contiguous (n, 3) array."""
    return np.column_stack([frame[name].to_numpy() for name in column_names])


def wrap_positions(positions: Floats, box_size: float) -> Floats:
    """Wrap `positions` into [0, `box_size`) in place, and return them."""
    is_outside = (positions < 0) | (positions >= box_size)
    # The remainder of a tiny negative number rounds up to `box_size`, so the modulo is repeated.
    positions[is_outside] = positions[is_outside] % box_size % box_size
    return positions


def build_mass_mismatch_warning(estimate: str, reference: str) -> Message | None:
    """Return a warning unless the two halo mass definitions are specified and equal."""
    if UNSPECIFIED in (estimate, reference):
        return Message(
            t"Warning: the estimates are {estimate} masses and the reference's are {reference}, so "
            t"they may be different quantities. Declare a table's definition with "
            t"{Setting('dataset.definitions.halo_mass')}."
        )
    if estimate != reference:
        return Message(
            t"Warning: the estimates are M{estimate} and the reference is M{reference}, so part of "
            t"the bias is a difference of definition. Use a model with "
            t"{Setting('selection.halo_mass', reference)}."
        )
    return None
