"""Which scenes stay in memory."""

from collections import Counter
from collections.abc import Callable, Hashable

import torch

from render_bridge.packed_scene import PackedScene
from render_bridge.posing import PreparedScene

Prepared = PreparedScene | PackedScene

GPU_SHARE = 0.6  # of the memory that is free at the start; the rest is for rasterising and for the planner
CPU_BYTES = 2**30  # for scenes that no episode has open


class SceneCache:
    """An open scene is always on the host. The device holds as many as fit, open or not."""

    def __init__(self, device: torch.device, budget_bytes: float | None = None) -> None:
        if budget_bytes is None:
            budget_bytes = (
                GPU_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else CPU_BYTES
            )
        self._device, self._budget_bytes = device, budget_bytes
        self._users: Counter[Hashable] = Counter()
        self._host: dict[Hashable, Prepared] = {}
        self._resident: dict[Hashable, Prepared] = {}  # the one used longest ago comes first

    def open(self, key: Hashable, load: Callable[[], Prepared]) -> None:
        """Count one more user, and load the scene unless it is somewhere in memory."""
        if key not in self._host:
            self._host[key] = self._resident[key].to(torch.device("cpu")) if key in self._resident else load()
        self._users[key] += 1

    def close(self, key: Hashable) -> None:
        """Count one user less."""
        self._users[key] -= 1
        if not self._users[key]:
            del self._users[key], self._host[key]

    def resident(self, key: Hashable) -> Prepared:
        """An open scene on the device.

        Closed scenes make room first, and then the one used last: a pool visits its scenes in a cycle,
        so that is the one which it needs latest.
        """
        if (prepared := self._resident.pop(key, None)) is None:
            closed = [other for other in self._resident if other not in self._users]
            for other in dict.fromkeys([*closed, *reversed(self._resident)]):
                if (
                    sum(one.bytes for one in (self._host[key], *self._resident.values()))
                    <= self._budget_bytes
                ):
                    break
                del self._resident[other]
            prepared = self._host[key] if self._device.type == "cpu" else self._host[key].to(self._device)
        self._resident[key] = prepared
        return prepared
