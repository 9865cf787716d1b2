"""All the tables of one scene."""

from typing import NamedTuple

import shapely

from odyssey_jax.geometry.shapes import ShapesBuilder
from odyssey_jax.geometry.table import Table
from odyssey_jax.inputs.input import Input
from odyssey_jax.inputs.observation import INPUTS
from odyssey_jax.rules import Rules
from odyssey_jax.scene.types import Scene
from odyssey_jax.scoring.score import RULES
from odyssey_jax.traffic.reactive import tables
from odyssey_jax.traffic.replay import TrackClasses, build_replay, classify, most_alive
from odyssey_jax.traffic.scripted import script_table
from odyssey_jax.traffic.sections import SectionSplit, section_table, signal_table, split_log
from odyssey_jax.world import log_table, route_table
from odyssey_jax.world.start import start_table
from odyssey_jax.world.tables import BuildContext, ByType, Reactive, World

OVERSHOOT_M = 15.0  # the ego's body, and the step that takes it past the limit of deviation


class SceneAnalysis(NamedTuple):
    """What the tables of both kinds of traffic start from."""

    reach: shapely.Geometry  # where the ego can get to
    split: SectionSplit
    classes: TrackClasses

    @classmethod
    def of(cls, scene: Scene, rules: Rules) -> "SceneAnalysis":
        """That of a valid scene."""
        paths = shapely.simplify(
            shapely.MultiLineString([scene.route.xy, scene.ego.xy]), 1.0, preserve_topology=False
        )
        reach = shapely.buffer(
            shapely.union(paths, shapely.Point(scene.ego.xy[0])), rules.end.deviation_m + OVERSHOOT_M
        )
        shapely.prepare(reach)
        split = split_log(scene, rules.sections)
        return cls(reach, split, classify(scene, split))


def build_reactive(scene: Scene, rules: Rules, analysis: SceneAnalysis) -> Reactive:
    """`World.reactive`."""
    return tables.reactive_tables(scene, analysis.split, analysis.classes, analysis.reach, rules.fleet)


def build_input(scene: Scene, rules: Rules, analysis: SceneAnalysis, one: Input) -> Table:
    """The table of an input that is built on demand. It may add nothing to `World.shapes`."""
    assert one.build is not None
    return one.build(_context(scene, rules, analysis))


def build_world(scene: Scene, rules: Rules, analysis: SceneAnalysis) -> World:
    """The rest of the World, in NumPy arrays of their natural sizes."""
    context, (_, split, classes) = _context(scene, rules, analysis), analysis
    poses, replay = build_replay(scene, split, classes)
    parts = [table for rule in RULES if rule.tables for table in rule.tables(context)]
    parts += [one.build(context) for one in INPUTS.values() if one.build and not one.on_demand]
    log = log_table.log_table(scene)
    if rules.episode.perturbs_start:
        parts.append(start_table(scene, log, rules.episode))
    return World(
        log=log,
        sections=section_table(scene, split),
        signals=context.signals,
        poses=poses,
        replay=replay,
        reactive=None,  # type: ignore[arg-type]
        route=route_table.route_table(scene, context.line, context.span),
        parts=ByType.of(parts),
        shapes=context.shapes.build(),
        slots_wanted=most_alive(scene),
        scripts=script_table(scene),  # type: ignore[arg-type]
    )


def _context(scene: Scene, rules: Rules, analysis: SceneAnalysis) -> BuildContext:
    shapes, signals = ShapesBuilder(log_table.origin(scene)), signal_table(scene, analysis.split)
    line = route_table.route_line(scene)
    span = route_table.scored_span(scene, line)
    return BuildContext(scene, rules, analysis.reach, shapes, signals, line, span)
