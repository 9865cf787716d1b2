"""The world's side of a pool: rows of episodes that start, step and are scored. It holds no planner code."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from odyssey_jax import xla
from odyssey_jax.engine import rows as programs
from odyssey_jax.engine.bank import Bank, SceneTables
from odyssey_jax.engine.packing import Packed
from odyssey_jax.engine.programs import Programs, is_ours
from odyssey_jax.engine.rows import NewEpisodes, Rows, Setup
from odyssey_jax.engine.view import View
from odyssey_jax.episode.compiling import compiling
from odyssey_jax.inputs.observation import tables_for
from odyssey_jax.loops import take
from odyssey_jax.rules import Rules
from odyssey_jax.scene.script import PARAMETERS
from odyssey_jax.scoring.score import Score
from odyssey_jax.traffic.replay import Replay
from odyssey_jax.world.interfaces import Traffic
from odyssey_jax.world.scripts import ScriptState
from odyssey_jax.world.sizes import capacity
from odyssey_jax.world.state import End, Trace

_ROWS = (2,)  # their place among the arguments of a program, which changes them in place
_PARTS = {"start": "an episode's start", "step": "the world's tick", "ended": "an episode's end"}


class Simulator:
    """Rows of one size class and kind of traffic. A call leaves alone the rows that it is not for."""

    def __init__(
        self,
        size: str,
        rules: Rules,
        traffic: Traffic,
        width: int,
        *,
        inputs: tuple[str, ...],
        extras: tuple[str, ...] = (),
        scored: bool = True,
    ) -> None:
        self.size, self.width = size, width
        self._setup = Setup(jax.tree.structure(rules), inputs, extras, scored)
        with jax.enable_x64(False):
            self._traffic = jax.tree.map(jnp.asarray, traffic)
        self._programs, self._ready = Programs(programs.__name__), dict[Any, Callable[..., Any]]()
        self._bank: Bank | None = None
        self._rows: Rows | None = None
        self._scene = np.zeros(width, np.int32)
        self._rules = np.tile(_leaves(rules), (width, 1))
        self._starts: Float[np.ndarray, " rows"] | None = None
        self._parameters: np.ndarray | None = None  # only for scenes with scripted actors
        self._placed, self._fresh = np.zeros(width, bool), np.zeros(width, bool)

    @property
    def view(self) -> Packed[View]:
        """Of every row. One that has ended keeps its last. It lasts until the next `start` or `step`."""
        assert self._rows is not None
        return self._rows.view

    @property
    def rows(self) -> Rows:
        """On the device. They last as long as `view` does."""
        assert self._rows is not None
        return self._rows

    def saved(self, rows: Int[np.ndarray, " _"]) -> Rows:
        """A copy of some rows on the host, without what was recorded of them."""
        return jax.tree.map(lambda part: np.asarray(part)[rows], self.rows._replace(recorded=None))

    def resume(self, saved: Rows) -> None:
        """Go on from `saved` rows, one for each, whose scenes must still be here. They cannot be scored."""
        self._rows = jax.device_put(saved)._replace(recorded=self.rows.recorded)

    def stop(self, rows: Int[np.ndarray, " _"]) -> None:
        """End the episodes of some rows where they are. One that has ended keeps its reason."""
        status = np.array(self.rows.status)
        status[rows[status[rows, 0] == End.RUNNING], 0] = End.TIME_LIMIT
        self._rows = self.rows._replace(status=jax.device_put(status))

    def ends(self) -> Int[np.ndarray, " rows"]:
        """The `End` of each row. It waits for the device."""
        assert self._rows is not None
        return np.array(self._rows.status)[:, 0]

    def scripts(self) -> ScriptState | None:
        """Of every row, on the host. It needs no scoring."""
        assert self._rows is not None
        return jax.device_get(self._rows.carried).unpacked().state.scripts

    def place(
        self,
        row: int,
        scene: SceneTables,
        rules: Rules,
        *,
        start: float | None = None,
        parameters: Float[np.ndarray, "14 _"] | None = None,
    ) -> None:
        """Put a new episode in a row. It begins with the next `start`.

        With a `start` from 0 to 1, it begins that far into the log, and its score means nothing.
        `parameters` replace those of the scene's scripts, where they are not NaN.
        """
        if start is not None and self._starts is None:
            self._starts = np.zeros(self.width, np.float32)
        if self._starts is not None:
            self._starts[row] = start or 0
        load, self._placed[row] = scene.load, False
        scene = scene._replace(load=lambda: tables_for(load(), self._setup.inputs))
        if self._bank is None:
            self._bank = Bank(like := scene.load(), self.size, self.width)
            if like.scripts is not None:
                shape = self.width, len(PARAMETERS), capacity(self.size, "scripts")
                self._parameters = np.full(shape, np.nan, np.float32)
        if self._parameters is not None:
            self._parameters[row] = np.nan
            if parameters is not None:
                self._parameters[row, :, : parameters.shape[1]] = parameters
        jax.block_until_ready(self._rows)
        self._scene[row] = self._bank.place(scene, set(self._scene[self._placed].tolist()))
        self._rules[row], self._placed[row], self._fresh[row] = _leaves(rules), True, True

    def start(self) -> Bool[np.ndarray, " rows"]:
        """Bring the episodes that were placed to tick 0, and say which rows those are."""
        fresh, self._fresh = self._fresh, np.zeros(self.width, bool)
        if fresh.any():
            # A row that has never had an episode gets one that has ended, so that its view makes sense.
            scene = np.where(self._placed, self._scene, self._scene[fresh][0])
            rules, starts, parameters = copy(self._rules), copy(self._starts), copy(self._parameters)
            new = NewEpisodes(fresh | (self._rows is None), ~fresh, scene, rules, starts, parameters)
            rows = self._rows or self._blank(new)
            self._rows = self._call(
                programs.start, self._setup, rows, new, variant=starts is None, donate=_ROWS, quickly=True
            )
        return fresh

    def step(self, plans: Any, plan_dt: float) -> None:
        """One tick of every running episode, with plans (rows, poses, 3) in float32."""
        self._rows = self._call(
            programs.step,
            (self._setup, plan_dt),
            self._rows,
            plans,
            variant=(plans.shape, plan_dt),
            donate=_ROWS,
        )

    def score(self, rows: Sequence[int]) -> list[tuple[Trace, Score]]:
        """Of episodes that have ended, on the host. A Trace is `summarised`, with sketches of plans."""
        # Scoring is made of short loops. A CPU runs them one episode at a time, an accelerator in bulk.
        group, scored = self.group, []
        for first in range(0, len(rows), group):
            chosen = np.array(rows[first : first + group], np.int32)
            episodes = self._call(programs.ended, None, self._rows, np.resize(chosen, group))
            if "score" not in self._ready:
                with compiling(f"the score for {self.size} scenes, which is kept for later runs"):
                    self._ready["score"] = self._programs.compiled(
                        programs.score, None, episodes, quickly=True
                    )
            found = jax.device_get(self._ready["score"](episodes))
            scored += [take(found, place).unpacked() for place in range(len(chosen))]
        return scored

    @property
    def group(self) -> int:
        """How many episodes are scored at once."""
        return 1 if xla.for_cpu() else -(-self.width // 4)

    def _call(self, function: Callable, static: Any, *given: Any, variant: Any = None, **options: Any) -> Any:
        assert self._bank is not None
        arguments, key = (self._bank.scenes, self._traffic, *given), (function, self._bank.room, variant)
        if key not in self._ready:
            part, traffic = _PARTS[function.__name__], type(self._traffic).__name__
            kept = ", which is kept for later runs" * is_ours(self._traffic)
            with compiling(f"{part} for {self.size} scenes in {traffic} traffic{kept}"):
                self._ready[key] = self._programs.compiled(function, static, *arguments, **options)
        return self._ready[key](*arguments)

    def _blank(self, new: NewEpisodes) -> Rows:
        assert self._bank is not None
        shapes = self._programs.shapes(programs.blank, self._setup, self._bank.scenes, self._traffic, new)
        leaves, tree = jax.tree.flatten(shapes)  # the tree may have the types of a user's traffic in it
        return jax.tree.unflatten(tree, self._programs.compiled(programs.zeros, leaves)())


def is_reactive(traffic: Traffic) -> bool:
    """Whether it may read `World.reactive`. A user's own may be built on ours."""
    return not isinstance(traffic, Replay)


def _leaves(rules: Rules) -> Float[np.ndarray, " leaves"]:
    return np.array(jax.tree.leaves(rules), np.float32)
