"""A PyTorch network as a planner: `odyssey eval --planner planners.torch_example:TorchPlanner`."""

import os

from odyssey_jax.engine.host_planner import Batch, HostPlanner
from odyssey_jax.errors import import_extra

import_extra("torch", "torch")

import torch  # noqa: E402
from torch import Tensor, nn  # noqa: E402

ROUTE_ROWS = slice(3, 35, 4)  # a point every 4 m, which is 8 m/s at two poses a second
HIDDEN = 32


class RouteNet(nn.Module):
    """Points of the route ahead, and a correction to them. Untrained, it roughly follows the route."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.correction = nn.Linear(8 * 3 + 1, HIDDEN), nn.Linear(HIDDEN, 8 * 3)

    def forward(self, route: Tensor, speed: Tensor) -> Tensor:
        """Plans (rows, 8, 3) from routes (rows, 120, 5) and speeds (rows,)."""
        poses = route[:, ROUTE_ROWS][..., [0, 1, 4]]
        poses[..., 2] = torch.atan2(poses[..., 1], poses[..., 0])  # head for each point
        features = torch.cat([poses.flatten(1), speed[:, None]], dim=1) / 10
        return poses + 0.02 * self.correction(torch.tanh(self.hidden(features))).view(-1, 8, 3)


class TorchPlanner(HostPlanner):
    """Runs a `RouteNet` on the device on which the observations are."""

    def __init__(self, checkpoint: str | os.PathLike | None = None) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.network = RouteNet().eval()
        if checkpoint is not None:
            self.network.load_state_dict(torch.load(checkpoint, map_location="cpu", weights_only=True))

    @torch.no_grad()
    def plan(self, memory: None, batch: Batch) -> tuple[None, Tensor]:
        route, speed = torch.from_dlpack(batch.obs.route), torch.from_dlpack(batch.obs.speed)  # no copy
        return memory, self.network.to(route.device)(route, speed)
