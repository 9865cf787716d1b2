"""Compare the cameras on a GPU with the CPU, and time them: stages of `make gpu-check`."""

import dataclasses
import functools
import importlib.util
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from odyssey_jax.api import evaluate
from odyssey_jax.campaign.frames import logged_frames
from odyssey_jax.engine.host_planner import Batch, HostPlanner
from odyssey_jax.generate.procedural import procedural_scene
from odyssey_jax.inputs.cameras import Cameras
from odyssey_jax.scene.types import Scene
from render_bridge import dlpack
from render_bridge.drive_images import seconds_per_image
from render_bridge.fixer import Fixer
from render_bridge.fixer.gpu_check import weights
from render_bridge.gaussians import Gaussians, multiply
from render_bridge.posing import PreparedScene
from render_bridge.sensor import SplatSensor
from render_bridge.synthetic import synthetic_gaussians
from render_bridge.synthetic.looks import Look

CAMERAS = Cameras(names=("CAM_L0", "CAM_F0", "CAM_R0"))
COMPARED_GAUSSIANS = 1_000_000
FULL_GAUSSIANS = 15_000_000  # a large published scene
# Where two Gaussians are equally deep to within rounding, the devices may blend them in different orders.
MOST_OFF_SHARE = 1e-3  # of the values, by more than 1/255
HANDOVERS = 20


class DenseSensor(SplatSensor):
    """Stands in for a reconstruction: schematic scenery, split into many small Gaussians of degree 3."""

    def __init__(self, count: int, **options: Any) -> None:
        super().__init__(**options)
        self._count = count

    def _prepare(self, scene: Scene, file: Path | None, look: Look) -> PreparedScene:
        return _dense_scene(scene, self._count)


class _Counter(HostPlanner):
    """Drives straight on, and notes when it was shown images and where they were."""

    inputs = ("cameras",)
    cameras = Cameras(scale=0.1)

    def __init__(self) -> None:
        self.times: list[float] = []
        self.seen_on_gpu = True

    def plan(self, memory: None, batch: Batch) -> tuple[None, torch.Tensor]:
        assert batch.obs.images is not None
        images = dlpack.to_torch(batch.obs.images)
        self.seen_on_gpu &= images.is_cuda and bool(images[0].any())
        self.times.append(time.perf_counter())
        ahead = (
            3.0 * torch.arange(1, 9, device=images.device)[:, None] * torch.eye(3, device=images.device)[0]
        )
        return memory, ahead.repeat(len(images), 1, 1)


def build() -> tuple[bool | None, str]:
    """Have gsplat compile its kernels, unless it has."""
    if not importlib.util.find_spec("gsplat"):
        return None, "gsplat is not installed"
    return True, f"its kernels are ready for {SplatSensor(device='cuda').device}"


def images(device: str = "cuda") -> tuple[bool, str]:
    """The whole sensor on both devices, at 1080p."""
    scene, drawn = procedural_scene(0), []
    for sensor in (DenseSensor(COMPARED_GAUSSIANS, device=one) for one in ("cpu", device)):
        frames = list(logged_frames(scene, sensor.open(scene)))[:: scene.rows // 3]
        drawn.append(sensor.render(frames, CAMERAS).images.cpu().short())
    off = (drawn[0] - drawn[1]).abs()
    share = float((off > 1).sum() / off.numel())
    return share <= MOST_OFF_SHARE, f"{share:.1e} of values differ by over 1/255, at most by {off.max()}"


def handover() -> tuple[bool, str]:
    """Both sides share an address, and each waits for work that the other has only queued."""
    size, shared, ordered = 4096, True, True
    slow = jax.jit(
        lambda value: jax.lax.fori_loop(0, 20, lambda _, x: x @ jnp.eye(size), jnp.full((size, size), value))
    )
    for value in map(float, range(1, HANDOVERS + 1)):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor, identity = torch.full((size, size), value, device="cuda"), torch.eye(size, device="cuda")
            for _ in range(10):
                tensor = tensor @ identity
            array = dlpack.to_jax(tensor)
            ordered &= bool(jnp.all(array == value))
            back = dlpack.to_torch(made := slow(value))
            ordered &= bool((back == value).all())
        shared &= (array.unsafe_buffer_pointer(), made.unsafe_buffer_pointer()) == (
            tensor.data_ptr(),
            back.data_ptr(),
        )
    return shared and ordered, f"memory is shared: {shared}; streams are in order: {ordered}"


def loop(width: int = 32, device: str = "cuda") -> tuple[bool, str]:
    """A pool of episodes with small cameras, and a torch planner that is given them on the GPU."""
    planner, scene = _Counter(), procedural_scene(0, rows=100)
    copies = [dataclasses.replace(scene, name=str(index)) for index in range(width)]
    runs = evaluate(planner, copies, traffic="nr", width=width, sensor=SplatSensor(device=device)).runs
    if len(failed := runs[runs["status"] != "complete"]):
        return False, f"{len(failed)} of {width} episodes are not complete: {failed['reason'].iloc[0]}"
    if not planner.seen_on_gpu:
        return False, "the planner's images were black, or not on the GPU"
    return True, f"{1000 * np.median(np.diff(planner.times)):.1f} ms a tick of {width} episodes at 192x108"


def speed(device: str = "cuda") -> tuple[bool, str]:
    """The time from a pose to finished images, with three cameras a tick."""
    scene, found = procedural_scene(0), []
    for title, sensor in {
        "schematic": SplatSensor(device=device),
        f"of {FULL_GAUSSIANS:,} Gaussians": DenseSensor(FULL_GAUSSIANS, device=device),
        "with Fixer too": DenseSensor(FULL_GAUSSIANS, fixer=Fixer(weights(), device=device), device=device),
    }.items():
        seconds = seconds_per_image(sensor, list(logged_frames(scene, sensor.open(scene))), CAMERAS)
        found.append(f"{1000 * seconds:.1f} ms {title}")
        print(found[-1])  # the log keeps it if the next one fails
    return True, f"a 1080p image takes {', '.join(found)}"


@functools.lru_cache(1)
def _dense_scene(scene: Scene, count: int) -> PreparedScene:
    """Each new Gaussian is drawn from an old one, and has a fifth of its size."""
    gaussians, random = synthetic_gaussians(scene), torch.Generator().manual_seed(0)
    old = gaussians.scenery[torch.arange(count) % len(gaussians.scenery)]
    offsets = torch.nn.functional.pad(old.scales * torch.randn(count, 3, generator=random), (1, 0))
    offsets = multiply(multiply(old.quats, offsets), old.quats * torch.tensor([1, -1, -1, -1]))[:, 1:]
    sheen = 0.02 * torch.randn(1024, 15, 3, generator=random)[torch.arange(count) % 1024]
    opacities, harmonics = torch.rand(count, generator=random), torch.cat([old.harmonics, sheen], dim=1)
    scenery = Gaussians(old.means + offsets, old.quats, old.scales / 5, opacities, harmonics)
    return PreparedScene(dataclasses.replace(gaussians, scenery=scenery, far_m=None), scene)
