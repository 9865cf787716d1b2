"""All the tables of one scene."""

from typing import NamedTuple

import shapely

from odyssey_jax.episode.tables import (
    frame,
    graph,
    reactive,
    red_zones,
    reels,
    road,
    route,
    sections,
    stop_lines,
)
from odyssey_jax.episode.tables.lane_guide import lane_guide
from odyssey_jax.episode.tables.lane_map import lane_pieces, signalled_lanes
from odyssey_jax.geometry.shapes import ShapesBuilder
from odyssey_jax.rules import Rules
from odyssey_jax.scene.types import Scene
from odyssey_jax.world.lanes import LaneMap
from odyssey_jax.world.tables import Reactive, World

OVERSHOOT_M = 15.0  # the ego's body, and the step that takes it past the limit of deviation


class Groundwork(NamedTuple):
    """What the tables of both kinds of traffic start from."""

    reach: shapely.Geometry  # where the ego can get to
    cut: sections.Cut
    cast: reels.Cast

    @classmethod
    def of(cls, scene: Scene, rules: Rules) -> "Groundwork":
        """That of a valid scene."""
        paths = shapely.simplify(
            shapely.MultiLineString([scene.route.xy, scene.ego.xy]), 1.0, preserve_topology=False
        )
        reach = shapely.buffer(
            shapely.union(paths, shapely.Point(scene.ego.xy[0])), rules.end.deviation_m + OVERSHOOT_M
        )
        shapely.prepare(reach)
        cut = sections.cut(scene, rules.sections)
        return cls(reach, cut, reels.cast(scene, cut))


def build_reactive(scene: Scene, rules: Rules, groundwork: Groundwork) -> Reactive:
    """`World.reactive`."""
    return reactive.reactive_tables(scene, groundwork.cut, groundwork.cast, groundwork.reach, rules.fleet)


def build_world(scene: Scene, rules: Rules, groundwork: Groundwork) -> World:
    """The rest of the World, in NumPy arrays of their natural sizes."""
    shapes, (reach, cut, cast) = ShapesBuilder(frame.origin(scene)), groundwork
    signals = sections.signal_table(scene, cut)
    poses, replay = reels.replay_tables(scene, cut, cast)
    line = route.route_line(scene)
    span = route.scored_span(scene, line)
    route_lanes, lines = stop_lines.lane_tables(scene, shapes)
    approaches = red_zones.approach_table(scene, shapes)
    return World(
        log=frame.log_table(scene),
        sections=sections.section_table(scene, cut),
        signals=signals,
        poses=poses,
        replay=replay,
        reactive=None,  # type: ignore[arg-type]
        route=route.route_table(scene, line, span),
        graph=graph.graph_table(scene, line, span, reach, shapes),
        red_zones=red_zones.red_zone_table(scene, signals, approaches, shapes),
        approaches=approaches,
        road=road.road_table(scene, reach, shapes, rules.road),
        route_lanes=route_lanes,
        stop_lines=lines,
        lane_map=LaneMap(lane_pieces(scene, reach), signalled_lanes(scene, reach), lane_guide(scene)),
        shapes=shapes.build(),
        slots_wanted=reels.most_alive(scene),
    )
