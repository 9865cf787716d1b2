"""Closed-loop evaluation of driving planners over long routes, in pure JAX.

Names load on first use, so that the command line starts without JAX.
"""

from typing import TYPE_CHECKING

from odyssey_jax.entry_points import lazy_names

if TYPE_CHECKING:
    from odyssey_jax.analysis.smooth import SmoothScore, smooth_score
    from odyssey_jax.api import evaluate, falsify, load_results, load_scenes, sensitivities, sweep
    from odyssey_jax.backward import gradient_options
    from odyssey_jax.editing.actors import add_actor, add_track, move_actor, remove_actors, set_parameters
    from odyssey_jax.editing.fitting import add_hazard
    from odyssey_jax.engine.host_planner import Batch, HostPlanner
    from odyssey_jax.engine.sensor import Frame, Images, Sensor
    from odyssey_jax.episode.midway import reset_at
    from odyssey_jax.episode.notes import Boxes, Lines, Points
    from odyssey_jax.episode.planner import Planner
    from odyssey_jax.episode.prepare import prepare
    from odyssey_jax.episode.rollout import rollout
    from odyssey_jax.episode.tick import reset, step
    from odyssey_jax.errors import InputError
    from odyssey_jax.generate.hazards import add_hazards
    from odyssey_jax.inputs.cameras import Cameras
    from odyssey_jax.inputs.observation import Observation, observe
    from odyssey_jax.navsim.score_plans import score_plans
    from odyssey_jax.report.failures import plot_failures
    from odyssey_jax.report.gradients import Sensitivities
    from odyssey_jax.report.results import Episode, Results
    from odyssey_jax.rules import Rules
    from odyssey_jax.scene.file import save_scene
    from odyssey_jax.scene.types import ActorKind, Control, Scene, Track
    from odyssey_jax.scoring.score import Score, penalties, score
    from odyssey_jax.sources.gps import match_trace
    from odyssey_jax.training.actions import control_plan
    from odyssey_jax.training.environment import Environment, environment
    from odyssey_jax.training.features import flat_observation
    from odyssey_jax.training.rewards import DenseReward, Transition, reward, step_and_reset
    from odyssey_jax.world.bodies import Actors
    from odyssey_jax.world.state import End, State, Trace
    from odyssey_jax.world.tables import World

_EXPORTS = {
    ".analysis.smooth": ("SmoothScore", "smooth_score"),
    ".api": ("evaluate", "falsify", "load_results", "load_scenes", "sensitivities", "sweep"),
    ".backward": ("gradient_options",),
    ".editing.actors": ("add_actor", "add_track", "move_actor", "remove_actors", "set_parameters"),
    ".editing.fitting": ("add_hazard",),
    ".episode.midway": ("reset_at",),
    ".episode.notes": ("Boxes", "Lines", "Points"),
    ".episode.prepare": ("prepare",),
    ".episode.rollout": ("rollout",),
    ".episode.tick": ("reset", "step"),
    ".generate.hazards": ("add_hazards",),
    ".errors": ("InputError",),
    ".scoring.score": ("Score", "penalties", "score"),
    ".navsim.score_plans": ("score_plans",),
    ".report.results": ("Episode", "Results"),
    ".report.failures": ("plot_failures",),
    ".report.gradients": ("Sensitivities",),
    ".rules": ("Rules",),
    ".engine.host_planner": ("Batch", "HostPlanner"),
    ".engine.sensor": ("Frame", "Images", "Sensor"),
    ".scene.file": ("save_scene",),
    ".scene.types": ("ActorKind", "Control", "Scene", "Track"),
    ".inputs.observation": ("Observation", "observe"),
    ".episode.planner": ("Planner",),
    ".training.actions": ("control_plan",),
    ".training.environment": ("Environment", "environment"),
    ".training.features": ("flat_observation",),
    ".training.rewards": ("DenseReward", "Transition", "reward", "step_and_reset"),
    ".inputs.cameras": ("Cameras",),
    ".sources.gps": ("match_trace",),
    ".world.bodies": ("Actors",),
    ".world.state": ("End", "State", "Trace"),
    ".world.tables": ("World",),
}
__all__ = sorted(name for names in _EXPORTS.values() for name in names)
__getattr__, __dir__ = lazy_names(__name__, _EXPORTS)
