"""What a SUMO run recorded: floating car data (FCD), the sizes of its vehicle types, and its lights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float, Integer
from scipy.ndimage import gaussian_filter1d

from odyssey_jax.errors import InputError
from odyssey_jax.geometry.polyline import Points, direction
from odyssey_jax.rules import DT
from odyssey_jax.scene.types import ActorKind, Light
from odyssey_jax.sources.sumo.files import elements, reading

MAX_POSITIONS = 20_000_000  # after resampling to 10 Hz
SMOOTHING_S = 0.3  # SUMO moves along polylines and changes speed at once; no real car does
TELEPORT_MPS = 80.0  # a faster move is SUMO lifting a vehicle out of a jam
# SUMO's default length, width and height of each vehicle class [m]. Other classes have a car's.
CLASS_SIZES_M = {
    "passenger": (5.0, 1.8, 1.5),
    "pedestrian": (0.215, 0.478, 1.719),
    "bicycle": (1.6, 0.65, 1.7),
    "moped": (2.1, 0.8, 1.7),
    "motorcycle": (2.2, 0.9, 1.5),
    "delivery": (6.5, 2.16, 2.86),
    "emergency": (6.5, 2.16, 2.86),
    "truck": (7.1, 2.4, 2.4),
    "trailer": (16.5, 2.55, 4.0),
    "bus": (12.0, 2.5, 3.4),
    "coach": (14.0, 2.6, 4.0),
    "tram": (22.0, 2.4, 3.2),
}
_KINDS = {"pedestrian": ActorKind.PEDESTRIAN, "bicycle": ActorKind.BICYCLE}
_BUILT_IN = {
    "DEFAULT_VEHTYPE": "passenger",
    "DEFAULT_TAXITYPE": "taxi",
    "DEFAULT_BIKETYPE": "bicycle",
    "DEFAULT_PEDTYPE": "pedestrian",
}
# `s` is a green arrow that asks for a stop first, and `u` is red with yellow. A dark light is UNKNOWN.
_COLOURS = (
    dict.fromkeys("Ggs", Light.GREEN) | dict.fromkeys("yY", Light.YELLOW) | dict.fromkeys("ru", Light.RED)
)


@dataclass(frozen=True)
class Body:
    """A vehicle type: SUMO's class, and length, width and height [m]."""

    vehicle_class: str
    size_m: tuple[float, ...]

    @property
    def kind(self) -> ActorKind:
        return _KINDS.get(self.vehicle_class, ActorKind.VEHICLE)


@dataclass(frozen=True, kw_only=True)
class Passage:
    """One actor's unbroken stay, at 10 Hz. Row r is at r * DT seconds of simulation time."""

    id: str
    type: str
    body: Body
    first_row: int
    xy: Float[np.ndarray, "rows 2"]  # box centre
    heading: Float[np.ndarray, " rows"]  # unwrapped

    @property
    def end_row(self) -> int:
        return self.first_row + len(self.xy)


@dataclass(frozen=True)
class Recording:
    """A run's passages, and for each traffic light the rows on which it switched and its states."""

    passages: tuple[Passage, ...]
    switches: Mapping[str, tuple[list[int], list[str]]]
    warnings: tuple[str, ...] = ()

    def lights(self, light: str, index: int, rows: np.ndarray) -> Integer[np.ndarray, " rows"]:
        """The colour of one link. It is UNKNOWN before the first recorded state."""
        starts, states = self.switches.get(light, ([], []))
        colours = [
            Light.UNKNOWN,
            *(_COLOURS.get(state[index : index + 1], Light.UNKNOWN) for state in states),
        ]
        return np.array(colours, np.int8)[np.searchsorted(starts, rows, side="right")]


def read_recording(fcd: Path, *, types: Iterable[Path], lights: Iterable[Path]) -> Recording:
    """Read FCD as XML or Parquet, with the files that define vehicle types and those of light states."""
    bodies = _read_types(types)
    with reading(fcd, "SUMO's FCD output"):
        table = _without_riders(_read_parquet(fcd, bodies) if fcd.suffix == ".parquet" else _read_xml(fcd))
        values = table[["time", "x", "y", "angle"]].to_numpy(float)
        if len(np.unique(values[:, 0])) < 2:
            raise InputError("it has no vehicles, or only one time step")
        if not np.isfinite(values).all():
            raise InputError(
                f"the pose of {table.id.iloc[np.isfinite(values).all(1).argmin()]!r} is not finite"
            )
        period = float(np.median(np.diff(np.unique(values[:, 0]))))
        if len(table) * period / DT > MAX_POSITIONS:
            raise InputError(f"it has over {MAX_POSITIONS:,} positions at 10 Hz; record a shorter time")
    passages, unknown = [], set()
    for (name, person), index in table.groupby(["id", "person"], sort=False).indices.items():
        kind = table["type"].iat[index[0]].partition("@")[0]  # SUMO renames a type that it changes
        body = bodies.get(kind) or _body("pedestrian" if person else "passenger", {})
        if kind not in bodies:
            unknown.add(kind)
        passages += _passages(f"person:{name}" if person else name, kind, body, values[index], period)
    warnings = []
    if period > 1.5 * DT:
        warnings.append(f"SUMO recorded every {period:g} s, so poses are interpolated; use --step-length 0.1")
    if unknown:
        warnings.append(f"no file defines the vehicle types {sorted(unknown)}, so they have default sizes")
    return Recording(tuple(passages), _read_switches(lights), tuple(warnings))


def _without_riders(table: pd.DataFrame) -> pd.DataFrame:
    """SUMO lists a passenger after the vehicle, at the same place."""
    return table[~(table.person.astype(bool) & table.duplicated(["time", "x", "y"]))]


def _read_parquet(path: Path, bodies: Mapping[str, Body]) -> pd.DataFrame:
    """Here, only its type says that an actor is a person."""
    table = pd.read_parquet(path).rename(columns=lambda name: name.rpartition("_")[2])
    walkers = [name for name, body in bodies.items() if body.kind == ActorKind.PEDESTRIAN]
    return table.assign(person=table["type"].isin(walkers)).dropna(subset="id")


def _read_xml(path: Path) -> pd.DataFrame:
    columns = ["time", "id", "person", "type", "x", "y", "angle"]
    chunks, rows, total = [], [], 0
    for step in elements(path):
        if step.tag != "timestep":
            continue
        time = _seconds(step.attrib["time"])
        for actor in step:
            fields, person = actor.attrib, actor.tag == "person"
            if person or actor.tag == "vehicle":
                pose = float(fields["x"]), float(fields["y"]), float(fields["angle"])
                default = "DEFAULT_PEDTYPE" if person else "DEFAULT_VEHTYPE"
                rows.append((time, fields["id"], person, fields.get("type", default), *pose))
        step.clear()
        if len(rows) > 100_000:  # tuples take five times the memory of a table
            chunks.append(pd.DataFrame(rows, columns=columns))
            rows, total = [], total + len(rows)
            if total > MAX_POSITIONS:
                raise InputError(f"it has over {MAX_POSITIONS:,} positions; record a shorter time")
    return pd.concat([*chunks, pd.DataFrame(rows, columns=columns)] if rows or not chunks else chunks)


def _seconds(text: str) -> float:
    """A time in seconds, or as `[days:]hours:minutes:seconds` from `--human-readable-time`."""
    return sum(
        float(part) * unit for part, unit in zip(text.split(":")[::-1], (1, 60, 3600, 86400), strict=False)
    )


def _passages(name: str, kind: str, body: Body, values: np.ndarray, period_s: float) -> list[Passage]:
    """SUMO gives the front bumper and a compass angle: degrees, clockwise from north."""
    time, heading = values[:, 0], np.unwrap(np.radians(90.0 - values[:, 3]))
    centre = values[:, 1:3] - body.size_m[0] / 2 * direction(heading)
    steps, moves = np.diff(time), np.hypot(*np.diff(values[:, 1:3], axis=0).T)
    breaks = np.flatnonzero(
        (steps > 1.5 * period_s) | (steps <= 0) | (moves > TELEPORT_MPS * max(period_s, DT))
    )
    passages: list[Passage] = []
    for part in np.split(np.arange(len(time)), breaks + 1):
        first = max(int(np.ceil(time[part[0]] / DT - 1e-6)), passages[-1].end_row if passages else 0)
        times = np.arange(first, int(time[part[-1]] / DT + 1e-6) + 1) * DT
        if len(times) >= 2:
            poses = np.stack([np.interp(times, time[part], v[part]) for v in (*centre.T, heading)], axis=-1)
            poses = _smoothed(poses)
            passages.append(
                Passage(id=name, type=kind, body=body, first_row=first, xy=poses[:, :2], heading=poses[:, 2])
            )
    return passages


def _smoothed(values: Points) -> Points:
    """A Gaussian mean over time that keeps the speed at both ends."""
    margin = int(4 * SMOOTHING_S / DT) + 1
    padded = np.pad(values, ((margin, margin), (0, 0)), mode="reflect", reflect_type="odd")
    return gaussian_filter1d(padded, SMOOTHING_S / DT, axis=0)[margin:-margin]


def _body(vehicle_class: str, fields: Mapping[str, str]) -> Body:
    defaults = CLASS_SIZES_M.get(vehicle_class, CLASS_SIZES_M["passenger"])
    names = "length", "width", "height"
    return Body(vehicle_class, tuple(float(fields.get(n, d)) for n, d in zip(names, defaults, strict=True)))


def _read_types(paths: Iterable[Path]) -> dict[str, Body]:
    bodies = {name: _body(vehicle_class, {}) for name, vehicle_class in _BUILT_IN.items()}
    for path in paths:
        with reading(path, "a SUMO route file"):
            for node in elements(path):
                if node.tag == "vType" and "id" in node.attrib:
                    name = node.attrib["id"]
                    bodies[name] = _body(node.get("vClass", _BUILT_IN.get(name, "passenger")), node.attrib)
                node.clear()
    return bodies


def _read_switches(paths: Iterable[Path]) -> dict[str, tuple[list[int], list[str]]]:
    """From `SaveTLSStates`, which writes every step, or from `SaveTLSSwitchStates`."""
    found: dict[str, tuple[list[int], list[str]]] = {}
    for path in paths:
        switches: dict[str, tuple[list[int], list[str]]] = {}
        with reading(path, "SUMO's traffic light states"):
            for node in elements(path):
                if node.tag == "tlsState":
                    rows, states = switches.setdefault(node.attrib["id"], ([], []))
                    if states[-1:] != [node.attrib["state"]]:
                        rows.append(round(_seconds(node.attrib["time"]) / DT))
                        states.append(node.attrib["state"])
                    node.clear()
        if twice := [light for light in switches if found.get(light, switches[light]) != switches[light]]:
            raise InputError(
                f"{path}: another file has other states for {twice[0]!r}; give each run a folder"
            )
        found |= switches
    return found
