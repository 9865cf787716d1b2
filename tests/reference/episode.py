"""The closed loop: one planner drives one scene to its end."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from odyssey_jax.scene.types import ActorKind

from .actors import Replay
from .ego import bicycle_step, initial_ego, logged_poses, resample, track
from .geometry import DT, HANDOFF
from .observation import CommandView, RouteView
from .reactive import Fleet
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


def run_episode(
    scene,
    planner,
    *,
    traffic="nr",
    plan_dt=0.5,
    reads_route=True,
    inherit_speed_limit=False,
    unseen_block=False,
    sequential=True,
):
    """Drive `scene` with `planner(obs)`, which returns (N, 3) poses in the rear-axle frame.

    The last three options are accidents of the official release's reactive traffic, where all are true:
    a vehicle on a lane without a speed limit takes that of the vehicle placed before it; a hand-off
    vehicle that the ego gate drops drives on unseen; vehicles move one after another.
    """
    if traffic not in ("nr", "r"):
        raise ValueError(f"traffic must be 'nr' or 'r', not {traffic!r}")
    log = logged_poses(scene.ego)
    clocks, referee = Clocks(scene), Referee(scene)
    route_view, command_view = RouteView(scene.route.xy), CommandView(scene)
    ego = initial_ego(scene.ego)
    replay, fleet = Replay(scene, reactive=traffic == "r"), None
    if traffic == "r":
        fleet = Fleet(
            scene, inherit_speed_limit=inherit_speed_limit, unseen_block=unseen_block, sequential=sequential
        )
        clocks.advance(0, ego)
    egos, actors, lights = [], [], []
    tick, exhausted = 0, False
    while True:
        boxes = replay.step(clocks, ego)
        if fleet:
            boxes = np.concatenate([boxes, fleet.show(clocks, ego)])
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
        if fleet:
            fleet.drive(clocks, ego, replay.obstacles(clocks))
        ego = bicycle_step(ego, *track(ego, reference))

    dropped = [*replay.tracks[replay.dropped], *(fleet.dropped if fleet else ())]
    return Episode(
        steps=tick,
        term_reason=reason,
        ego=np.array([[*state.xy, state.heading, state.v, state.a, state.steer] for state in egos]),
        yaw_rate=np.array([state.yaw_rate for state in egos]),
        section_open_ticks=clocks.open_ticks,
        actors=actors,
        lights=lights,
        dropped=frozenset(scene.tracks[number].id for number in dropped),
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
