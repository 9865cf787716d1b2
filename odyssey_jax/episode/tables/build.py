"""All the tables of one scene."""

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
from odyssey_jax.world.tables import World

OVERSHOOT_M = 15.0  # the ego's body, and the step that takes it past the limit of deviation


def build_world(scene: Scene, rules: Rules) -> World:
    """The World of a valid scene, in NumPy arrays of their natural sizes."""
    shapes = ShapesBuilder(frame.origin(scene))
    paths = shapely.simplify(
        shapely.MultiLineString([scene.route.xy, scene.ego.xy]), 1.0, preserve_topology=False
    )
    reach = shapely.buffer(
        shapely.union(paths, shapely.Point(scene.ego.xy[0])), rules.end.deviation_m + OVERSHOOT_M
    )
    shapely.prepare(reach)

    cut = sections.cut(scene, rules.sections)
    signals = sections.signal_table(scene, cut)
    cast = reels.cast(scene, cut)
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
        reactive=reactive.reactive_tables(scene, cut, cast, reach, rules.fleet),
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
