"""The settings of a table: its files, its columns, and their units and definitions."""

import codecs
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    ValidationInfo,
    field_validator,
    model_validator,
)

from halo_rf.catalogs.catalog import AB_MINUS_VEGA, UNSPECIFIED, Definitions
from halo_rf.catalogs.tables.units import STANDARD_UNITS, parse_unit
from halo_rf.config import Settings
from halo_rf.errors import InputError, Message, Placeholder, Setting
from halo_rf.types import HaloMass

COLUMN, FILE = Placeholder("COLUMN"), Placeholder("FILE")
POSITION_KEYS, VELOCITY_KEYS = ("x", "y", "z"), ("vx", "vy", "vz")
_HALO_MASS_DEFINITIONS = get_args(HaloMass)
_MAGNITUDE_SYSTEMS = (UNSPECIFIED, "ab", "vega", "ab_h", "vega_h")


def name_column(key: str, value: Any = ...) -> Setting:
    """Return the setting `dataset.columns.<key>`, for an error message."""
    return Setting(f"dataset.columns.{key}", value)


def _parse_source(source: Any) -> Any:
    """Return `source` as a Path, unless it is None, a DataFrame or an astropy Table."""
    is_path = source is not None and not hasattr(source, "columns")
    return Path(str(source)).expanduser() if is_path else source


def _flatten_bounds(bounds: Any) -> Any:
    """Join the nested keys that Hydra makes of a dotted name, as in `+dataset.min.hosts.z=0.1`."""
    if not isinstance(bounds, Mapping):
        return {} if bounds is None else bounds
    flat_bounds: dict[str, Any] = {}
    for name, value in bounds.items():
        if isinstance(value, Mapping):
            flat_bounds |= {f"{name}.{key}": bound for key, bound in _flatten_bounds(value).items()}
        elif value is not None:
            flat_bounds[name] = value
    return flat_bounds


def _normalize_overdensity(text: str) -> str:
    """Return `200c` for lowercase `text` such as `m200c` and `r_200crit`."""
    text = re.sub(r"^[mr]|[\s_,]", "", text)
    return text.replace("crit", "c").replace("mean", "m").replace("virial", "vir")


def _normalize_definitions(definitions: Definitions) -> Definitions:
    values = {key: text.strip().lower() or UNSPECIFIED for key, text in definitions}
    values["halo_mass"] = _normalize_overdensity(values["halo_mass"])
    if values["halo_mass"] not in (*_HALO_MASS_DEFINITIONS, UNSPECIFIED):
        raise InputError(
            t"{Setting('dataset.definitions.halo_mass', definitions.halo_mass)} is not a known "
            t"definition. Choose from {', '.join(_HALO_MASS_DEFINITIONS)} or {UNSPECIFIED}."
        )
    if values["magnitudes"] not in _MAGNITUDE_SYSTEMS:
        raise InputError(
            t"{Setting('dataset.definitions.magnitudes', definitions.magnitudes)} is not a known "
            t"system. Choose from {', '.join(_MAGNITUDE_SYSTEMS)}; _h means M - 5 log h."
        )
    if (overdensity := _normalize_overdensity(values["membership"])) in _HALO_MASS_DEFINITIONS:
        values["membership"] = f"r{overdensity}"
    # A one-letter band retains its case, which distinguishes Johnson U from Sloan u.
    band = definitions.stellar_mass.strip()
    if len(band) == 1:
        values["stellar_mass"] = band
    elif band.capitalize() in AB_MINUS_VEGA:  # such as Ks
        values["stellar_mass"] = band.capitalize()
    return Definitions(**values)


Source = Annotated[Any, AfterValidator(_parse_source)]
Bounds = Annotated[dict[str, float], BeforeValidator(_flatten_bounds)]


class TableFile(Settings):
    """The settings common to every kind of table: a file, its format, and cuts on its rows."""

    name: str
    path: Source
    min: Bounds
    max: Bounds
    sentinels: tuple[float, ...]
    repeats: Literal["refuse", "drop", "keep"]
    part: str | None
    format: str | None
    read_options: dict[str, Any]
    encoding: str
    decimal_comma: bool | None

    @property
    def source(self) -> str:
        """The file's name without its directory, or the type of an in-memory table."""
        return self.path.name if isinstance(self.path, Path) else f"a {type(self.path).__name__}"

    def select_part[Key](self, part_names: Mapping[Key, str], option: str = "") -> Key:
        """Return the key in `part_names` whose key or name is `read_options[option]` or `part`."""
        requested_part = str(self.read_options.get(option, self.part or "")).strip("/").lower()
        matches = [
            key
            for key, name in part_names.items()
            if requested_part in ("", str(key), name.strip("/").lower())
        ]
        if len(matches) != 1:
            raise InputError(
                t"contains these tables: {', '.join(list(part_names.values())[:40]) or 'none'}. "
                t"Choose one with {Setting('dataset.part', Placeholder('NAME'))}."
            )
        return matches[0]

    @model_validator(mode="before")
    @classmethod
    def _require_path(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and values.get("path") is None:
            raise InputError(
                t"{Setting('dataset', values.get('kind'))} needs a file: set "
                t"{Setting('dataset.path', FILE)}."
            )
        return values

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Za-z0-9_]{1,64}", name) or name.lower().startswith("mock"):
            raise ValueError(
                "it is the prefix of registered model names, so it must be at most 64 letters, "
                'digits and underscores, and not begin with "mock"'
            )
        return name

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError("it must be an encoding such as utf-8, utf-16 or cp1252") from None
        return codecs.lookup(encoding).name


class HaloColumns(Settings):
    """The only column of a table of halos that is not a feature or a target."""

    id: str | None


class HaloTableSettings(TableFile):
    """A table with one row per halo. `conf/dataset/halos.yaml` documents each key."""

    kind: Literal["halos"]
    columns: HaloColumns


class MemberColumns(Settings):
    """Column names, in any letter case. The prefix `hosts.` or `members.` selects the file."""

    group: str | None
    stellar_mass: str | None
    magnitude: str | None
    halo_mass: str | None
    mass_limit: str | None
    redshift: str | None
    cz: str | None
    central: str | None
    galaxy: str | None
    parent: str | None
    host: str | None
    central_id: str | None
    central_mass: str | None
    ra: str | None
    dec: str | None
    radius: str | None
    velocity: str | None
    x: str | None
    y: str | None
    z: str | None
    vx: str | None
    vy: str | None
    vz: str | None

    @property
    def rank_key(self) -> str:
        """The key of the column by which galaxies are ranked."""
        return "magnitude" if self.magnitude else "stellar_mass"

    @property
    def redshift_key(self) -> str:
        """The key of the column that gives redshifts."""
        return "cz" if self.cz else "redshift"

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.magnitude and self.stellar_mass not in (None, "stellar_mass"):
            raise InputError(
                t"Members are ranked by one column: set either {name_column('stellar_mass')} or "
                t"{name_column('magnitude')}."
            )
        keys: tuple[str, ...]
        for keys in (("central", "central_id", "central_mass", "parent"), ("redshift", "cz")):
            if len(assigned_keys := self._list_assigned_keys(keys)) > 1:
                raise InputError(
                    t"{Message.join(' and ', assigned_keys)} are mutually exclusive: set only one."
                )
        for keys in (POSITION_KEYS, VELOCITY_KEYS):
            if 0 < len(assigned_keys := self._list_assigned_keys(keys)) < len(keys):
                raise InputError(
                    t"{assigned_keys[0]} describes a periodic box, which needs all of "
                    t"{Message.join(', ', map(name_column, keys))}. For redshifts, set "
                    t"{name_column('redshift')} instead."
                )
        id_keys = self._list_assigned_keys(("central_id", "parent"))
        if id_keys and not self.galaxy:
            raise InputError(
                t"{id_keys[0]} refers to the members' IDs: set {name_column('galaxy', COLUMN)}."
            )
        return self

    def _list_assigned_keys(self, keys: tuple[str, ...]) -> list[Setting]:
        return [name_column(key) for key in keys if getattr(self, key)]


class Units(Settings):
    """The declared units. None means the unit that the file states, or else the default."""

    stellar_mass: str | None
    halo_mass: str | None
    length: str | None
    velocity: str | None
    ra: str | None
    dec: str | None

    @field_validator("*")
    @classmethod
    def _validate_unit(cls, text: str | None, info: ValidationInfo) -> str | None:
        quantity = str(info.field_name)
        if text and not parse_unit(text, quantity):
            standard_unit = STANDARD_UNITS[quantity]
            raise ValueError(f"it must be a unit that astropy can convert to {standard_unit}")
        return text


class TableSettings(TableFile):
    """A table with one row per galaxy. `conf/dataset/table.yaml` documents each key."""

    kind: Literal["table"]
    hosts: Source
    columns: MemberColumns
    central_value: StrictBool | str
    units: Units
    file_units: bool
    h: float | None = Field(ge=0.4, le=1)
    min_log_mhalo: float | None = Field(ge=0, le=16)
    mass_limit: float | None
    redshift: float | None = Field(ge=0, le=20)
    area_deg2: float | None = Field(gt=0, le=41253)
    box_size: float | None = Field(gt=0)
    omega_m: float = Field(gt=0, le=1)
    blank_velocities: Literal["refuse", "drop", "draw"]
    definitions: Annotated[Definitions, AfterValidator(_normalize_definitions)]
    ungrouped: tuple[str, ...] | None
    hosts_part: str | None
    hosts_format: str | None
    hosts_read_options: dict[str, Any]

    @property
    def five_log_h(self) -> float:
        """The offset that converts the table's magnitudes to M: 0 unless they are M - 5 log h."""
        is_h_scaled = self.definitions.magnitudes.endswith("_h")
        return 5 * math.log10(self.h) if self.h and is_h_scaled else 0

    @model_validator(mode="after")
    def _validate_dependencies(self) -> Self:
        columns, system = self.columns, self.definitions.magnitudes
        system_setting = Setting("dataset.definitions.magnitudes", system)
        for key in ("host", "central_id", "central_mass"):
            if getattr(columns, key) and self.hosts is None:
                raise InputError(
                    t"{name_column(key)} names a column of the hosts file: set "
                    t"{Setting('dataset.hosts', FILE)}."
                )
        for key, column_key in (("mass_limit", "mass_limit"), ("redshift", columns.redshift_key)):
            if getattr(self, key) is not None and getattr(columns, column_key):
                raise InputError(
                    t"Set either {Setting(f'dataset.{key}')} or {name_column(column_key)}, "
                    t"not both."
                )
        if self.min_log_mhalo is not None and not columns.halo_mass:
            raise InputError(
                t"{Setting('dataset.min_log_mhalo', self.min_log_mhalo)} needs halo masses: set "
                t"{name_column('halo_mass', COLUMN)}."
            )
        if system != UNSPECIFIED and not columns.magnitude:
            raise InputError(
                t"{system_setting} describes magnitudes, but members are ranked by mass. Omit it, "
                t"or set {name_column('magnitude', COLUMN)}."
            )
        if system.endswith("_h") and self.h is None:
            raise InputError(
                t"{system_setting} needs the Hubble parameter to remove 5 log h: set it, as in "
                t"{Setting('dataset.h', 0.7)}."
            )
        if columns.x and columns.central_mass:
            raise InputError(
                t"A box needs all its galaxies in one file, but {name_column('central_mass')} "
                t"reads the centrals from the hosts file. Join the two files first."
            )
        if bool(columns.x) != bool(self.box_size):
            raise InputError(
                t"A periodic box needs both {Setting('dataset.box_size')} and the positions "
                t"{Message.join(', ', map(name_column, POSITION_KEYS))}."
            )
        return self

    @model_validator(mode="after")
    def _validate_mass_limit(self) -> Self:
        low, high, expected = 0, 13, "log10 of a stellar mass in Msun, such as 9.5"
        if self.columns.magnitude:
            low, high, expected = -30, 40, "a magnitude"
        if self.mass_limit is not None and not low < self.mass_limit < high:
            raise InputError(
                t"{Setting('dataset.mass_limit', self.mass_limit)} cannot be used: it must be "
                t"{expected}, between {low} and {high}."
            )
        return self
