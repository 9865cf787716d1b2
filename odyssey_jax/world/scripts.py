"""Scripted actors on the device, in the order of `Scene.tracks`. A World without any has none of this."""

import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.geometry.segments import FAR
from odyssey_jax.geometry.table import Column, Table, padded_with


class Scripts(Table):
    """Each has a slot, whose fields are those of its `Script`."""

    track: Int[Column, " scripts"] = padded_with(-1)
    kind: Int[Column, " scripts"]
    size: Float[Column, "2 scripts"]  # length and width
    parameters: Float[Column, "14 scripts"] = padded_with(1)  # the fields of `Parameters`
    waits: Bool[Column, " scripts"]
    start_m: Float[Column, " scripts"]
    meet_m: Float[Column, " scripts"]
    signal: Int[Column, " scripts"]
    line_m: Float[Column, " scripts"]  # -FAR without a signal
    logged_trigger: Float[Column, "2 scripts"]  # its time and the ego's speed, if that drives as recorded
    first_step: Int[Column, " scripts"]
    step_count: Int[Column, " scripts"] = padded_with(1)
    step_m: Float[Column, " scripts"] = padded_with(1)
    steps: Float[Column, "script_steps 6"]  # of all paths, as `path_steps` gives them
    drive: Float[Column, "6 route_vertices"] = padded_with(FAR)  # `Segments` of the `drive_line`
    logged_segment: Int[Column, " rows"]  # where the recorded driver is on it
    start_row: Int[Column, " rows"]  # where a random start goes that has drawn this row

    @classmethod
    def empty(cls) -> "Scripts":
        """For a scene without any that shares a batch with one that has some."""
        kinds = {Int: np.int32, Float: np.float32, Bool: bool}
        columns = {
            name: np.zeros(
                [int(axis) if axis.isdigit() else 0 for axis in column.dim_str.split()], kinds[column.dtype]
            )
            for name, column in cls.__annotations__.items()
        }
        return cls(**columns)


class ScriptState(struct.PyTreeNode):
    """The scripts of one episode: their parameters, their triggers, and how near each has come to the ego."""

    parameters: Float[Array, "14 scripts"]  # from the World at tick 0, so that episodes can share its tables
    segment: Int[Array, ""]  # of the drive, at which the ego's centre is
    ego_m: Float[Array, ""]  # and its place along the drive
    margin_m: Float[Array, " scripts"]  # the `trigger_margin`, or 0 while a red light holds the trigger
    started_s: Float[Array, " scripts"]  # between two ticks, or `NEVER_S`
    ego_speed: Float[Array, " scripts"]  # at the trigger
    clearance_m: Float[Array, " scripts"]  # the least so far, since the warm-up; negative after an overlap
    nearest_tick: Int[Array, " scripts"]  # that of the first contact, or else of the least clearance
    impact_mps: Float[Array, " scripts"]  # the speed relative to the ego on that tick
