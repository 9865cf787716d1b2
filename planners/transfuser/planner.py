"""LTF and DiffusionDrive as planners, and their files."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike, DTypeLike

from odyssey_jax.episode.notes import Boxes, Lines, Notes
from odyssey_jax.episode.planner import Planner
from odyssey_jax.errors import InputError
from odyssey_jax.inputs.cameras import Cameras
from odyssey_jax.inputs.observation import Observation
from odyssey_jax.world.interfaces import Plan
from planners.training.weights import Weights, WeightsFile, save_weights
from planners.transfuser.config import POSES, SMALL, Config
from planners.transfuser.diffusion import cluster_anchors
from planners.transfuser.layers import Inputs
from planners.transfuser.losses import LABELS, Parts, losses
from planners.transfuser.network import Network, Prediction, blueprint, initial_values

SHIPPED = Path(__file__).parent / "trained"
_RELEASE = "release"  # a file's `origin`


class TransFuser(Planner):
    """What the four planners share. Without `weights`, a planner has its shipped ones."""

    weights: Weights = struct.field(default=None, repr=False)
    buffers: Weights = struct.field(default_factory=dict, repr=False)  # anchors and batch norms' statistics
    config: Config = struct.field(default=SMALL, pytree_node=False, repr=False)
    # Whether it is from one of the release's checkpoints, and so has learned on the benchmark's images.
    from_release: bool = struct.field(default=False, pytree_node=False, repr=False)

    kind: ClassVar[str]  # its name on the command line, and the `network` of its file
    diffusion: ClassVar[bool] = False
    inputs: ClassVar[tuple[str, ...]] = ("cameras", "route")

    def __post_init__(self) -> None:
        if self.weights is not None:
            return
        file = SHIPPED / f"{self.kind}.npz"
        if not file.exists() or self.config != SMALL:
            raise InputError(
                f"no weights are shipped for {self.kind} at this size: load a file, or use `untrained`"
            )
        for name, value in vars(load(file)).items():
            object.__setattr__(self, name, value)

    @classmethod
    def untrained(cls, seed: int = 0, config: Config = SMALL, *, plans: ArrayLike | None = None) -> Self:
        """With random weights. DiffusionDrive finds its anchors among recorded `plans` (rows, 8, 3)."""
        weights, buffers = (initial_values(shapes, seed) for shapes in cls.blueprint(config)[1:])
        if cls.diffusion:
            if plans is None:
                raise InputError(f"{cls.kind} needs recorded `plans`, among which to find its anchors")
            buffers["denoiser"]["anchors"] = jnp.asarray(cluster_anchors(plans, config.anchors, seed))
        return cls(weights, buffers, config)

    @classmethod
    def blueprint(cls, config: Config) -> tuple[nnx.GraphDef, Weights, Weights]:
        """The network's structure, and the shapes of its weights and buffers."""
        return blueprint(config, cls.diffusion, "route" in cls.inputs)

    @classmethod
    def columns(cls) -> tuple[str, ...]:
        """Those of a data set that `loss` reads."""
        return *(name for name in Inputs._fields if "route" in cls.inputs or "route" not in name), *LABELS

    @property
    def cameras(self) -> Cameras:  # type: ignore[override]
        return self.config.cameras

    @property
    def _benchmark_cameras(self) -> bool:
        return self.from_release

    @property
    def network(self) -> Network:
        """The Flax module that has these weights."""
        return nnx.merge(self.blueprint(self.config)[0], self.weights, self.buffers)

    def save(self, path: str | os.PathLike, dtype: DTypeLike = np.float32) -> None:
        """Write a file for `load`. If its name ends in .npz, it also serves as a planner's name."""
        arrays, config = {"weights": self.weights, "buffers": self.buffers}, dataclasses.asdict(self.config)
        origin = {"origin": _RELEASE} if self.from_release else {}
        save_weights(path, arrays, dtype, network=self.kind, config=json.dumps(config), **origin)

    def loss(self, batch: Mapping[str, Any], key: PRNGKeyArray) -> Parts:
        """The weighted parts of the loss on rows of a data set. It is pure, so `grad` reaches `weights`."""
        if missing := [name for name in self.columns() if name not in batch]:
            raise InputError(f"the batch lacks the columns {', '.join(missing)}")
        self._check(batch["images"].shape[1:])
        if (shape := batch["plan"].shape[1:]) != (POSES, 3):
            raise InputError(f"this network learns plans of the shape {POSES, 3}, and these have {shape}")
        return losses(self.network, {name: batch[name] for name in self.columns()}, key)

    def predict(self, obs: Observation | Mapping[str, Any], key: PRNGKeyArray) -> Prediction:
        """The plans, boxes and semantic map for one observation, or for one row of a data set."""
        given, read = obs if isinstance(obs, Mapping) else vars(obs), self.columns()
        inputs = Inputs._make(jnp.asarray(given[name]) if name in read else None for name in Inputs._fields)
        self._check(inputs.images.shape)
        return self.network(inputs, key)

    def init(self, key: PRNGKeyArray) -> PRNGKeyArray:
        """DiffusionDrive's noise follows from this key, which is the episode's own, and from the tick."""
        return key

    def plan(self, memory: PRNGKeyArray, obs: Observation) -> tuple[PRNGKeyArray, Plan]:
        return self._noted_plan(memory, obs)[:2]

    def _noted_plan(self, memory: PRNGKeyArray, obs: Observation) -> tuple[PRNGKeyArray, Plan, Notes]:
        prediction = self.predict(obs, jax.random.fold_in(memory, obs.tick))
        boxes, chance, modes = prediction.boxes, jax.nn.sigmoid(prediction.box_logits), prediction.modes[-1]
        notes: dict[str, Any] = {"vehicles": Boxes(boxes[:, :3], boxes[:, 3:], chance, chance > 0.5)}
        if self.diffusion:
            notes["modes"] = Lines(modes.poses[..., :2], jax.nn.sigmoid(modes.logits))
        return memory, prediction.plan, notes

    def _check(self, shape: tuple[int, ...]) -> None:
        names, width, height = self.cameras.names, self.cameras.width, self.cameras.height
        if shape != (len(names), height, width, 3):
            raise InputError(
                f"this network reads {', '.join(names)} at {width}x{height}, which is a scale of "
                f"{self.cameras.scale}, and these images have the shape {shape}"
            )


class Ltf(TransFuser):
    """Latent TransFuser, guided by the SD route.

    >>> planner = Ltf.untrained()
    >>> planner.inputs, planner.cameras.names
    (('cameras', 'route'), ('CAM_L0', 'CAM_F0', 'CAM_R0'))
    """

    kind: ClassVar[str] = "ltf"


class LtfCommand(TransFuser):
    """Latent TransFuser, guided only by the driving command."""

    kind: ClassVar[str] = "ltf-command"
    inputs: ClassVar[tuple[str, ...]] = ("cameras",)


class DiffusionDrive(TransFuser):
    """DiffusionDrive, guided by the SD route."""

    kind: ClassVar[str] = "diffusion-drive"
    diffusion: ClassVar[bool] = True


class DiffusionDriveCommand(TransFuser):
    """DiffusionDrive, guided only by the driving command."""

    kind: ClassVar[str] = "diffusion-drive-command"
    diffusion: ClassVar[bool] = True
    inputs: ClassVar[tuple[str, ...]] = ("cameras",)


KINDS = {planner.kind: planner for planner in (Ltf, LtfCommand, DiffusionDrive, DiffusionDriveCommand)}


def load(path: str | os.PathLike) -> TransFuser:
    """The planner in a file that `odyssey train` or `save` wrote."""
    return planner_in(WeightsFile(path))


def planner_in(file: WeightsFile) -> TransFuser:
    """The planner of a file's `network` and `config`, with every array checked."""
    kind = str(file.arrays.get("network", "learned"))
    if kind not in KINDS:
        raise InputError(f"{file.path} has the network {kind!r}, which is none of {', '.join(KINDS)}")
    text = file.text("config")
    try:
        config = Config(**json.loads(text))
    except (InputError, TypeError, ValueError) as error:
        raise file.damaged(f"its config cannot be read ({error})") from error
    _, weights, buffers = KINDS[kind].blueprint(config)
    arrays = file.weights({"weights": weights, "buffers": buffers})
    return KINDS[kind](**arrays, config=config, from_release=str(file.arrays.get("origin")) == _RELEASE)
