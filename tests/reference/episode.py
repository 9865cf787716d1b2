"""The closed loop: one planner drives one scene to its end."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from odyssey_jax.scene.types import ActorKind

from .actors import Replay
from .ego import bicycle_step, initial_ego, logged_poses, resample, track
from .geometry import DT, HANDOFF
from .observation import CommandView, RouteView
from .sections import Clocks
from .span import Referee

WARM_UP_POSES = 9
STOP_PLAN = np.zeros((5, 3))  # 0.1 s apart


@dataclass(frozen=True)
class Episode:
    """What happened on ticks 0 to `steps`, both included."""

    steps: int
    term_reason: str
    ego: np.ndarray  # (steps + 1, 6): rear-axle x and y, heading, v, a, steering angle
    yaw_rate: np.ndarray  # (steps + 1,)
    section_open_ticks: np.ndarray  # -1 for a section that never opened
    actors: list  # per tick, the road users as an array of `actors.BOX`
    lights: list  # per tick, {connector id: Light}
    dropped: frozenset  # ids of the tracks that were dropped for the whole episode
    traffic: str = "nr"


def run_episode(scene, planner, *, traffic="nr", plan_dt=0.5, reads_route=True):
    """Drive `scene` with `planner(obs)`, which returns (N, 3) poses in the rear-axle frame."""
    if traffic != "nr":
        raise ValueError(f"traffic must be 'nr', not {traffic!r}")
    log = logged_poses(scene.ego)
    clocks, referee = Clocks(scene), Referee(scene)
    route_view, command_view = RouteView(scene.route.xy), CommandView(scene)
    replay = Replay(scene, reactive=False)
    ego = initial_ego(scene.ego)
    egos, actors, lights = [], [], []
    tick, exhausted = 0, False
    while True:
        boxes = replay.step(clocks, ego)
        egos.append(ego)
        actors.append(boxes[boxes["kind"] <= ActorKind.BICYCLE])
        lights.append(clocks.lights())
        if tick > 0 and (reason := referee.verdict(tick, ego.xy, exhausted=exhausted)):
            break

        plan = planner(_observation(tick, ego, route_view, command_view))
        exhausted = reads_route and tick >= HANDOFF and route_view.exhausted
        if tick < HANDOFF:
            reference = log[np.minimum(tick + np.arange(WARM_UP_POSES), scene.rows - 1)]
        else:
            reference = resample(STOP_PLAN, DT, ego) if exhausted else resample(plan, plan_dt, ego)

        tick += 1
        clocks.advance(tick, ego)
        ego = bicycle_step(ego, *track(ego, reference))

    return Episode(
        steps=tick,
        term_reason=reason,
        ego=np.array([[*state.xy, state.heading, state.v, state.a, state.steer] for state in egos]),
        yaw_rate=np.array([state.yaw_rate for state in egos]),
        section_open_ticks=clocks.open_ticks,
        actors=actors,
        lights=lights,
        dropped=frozenset(scene.tracks[number].id for number in replay.tracks[replay.dropped]),
        traffic=traffic,
    )


def _observation(tick, ego, route_view, command_view):
    route, route_mask = route_view.observe(ego)
    return SimpleNamespace(
        tick=tick,
        speed=ego.v,
        velocity=ego.velocity,
        acceleration=np.array([ego.a, ego.v * ego.yaw_rate]),
        command=command_view.observe(tick, ego),
        route=route,
        route_mask=route_mask,
        pose=np.array([*ego.xy, ego.heading]),
    )
