"""With the real sensor."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

import odyssey_jax as oj
from odyssey_jax.dataset import read
from odyssey_jax.engine.sensor_choice import Rendering
from tests.dataset.stand_ins import Straight, record

pytestmark = pytest.mark.slow
RELEASED = Path(__file__).parents[1] / "released"


class Watcher(Straight):
    cameras = oj.Cameras(names=("CAM_R0", "CAM_F0"), scale=0.03)

    def __init__(self):
        super().__init__(inputs=("cameras",))
        self._seen = {}

    def plan(self, memory, batch):
        fields = {
            name: np.array(getattr(batch.obs, name)[0]) for name in ("images", "intrinsics", "camera_to_ego")
        }
        self._seen[int(batch.obs.tick[0])] = fields
        return super().plan(memory, batch)


@pytest.mark.parametrize(
    "rendering",
    [Rendering(look_seed=3), Rendering(gaussians=RELEASED / "gaussians_1.gaussians.npz", fixer="off")],
    ids=["schematic", "reconstructed"],
)
def test_the_images_are_those_that_a_camera_planner_saw(rendering, tmp_path):
    pytest.importorskip("numba")
    options = {"out": tmp_path, "cameras": Watcher.cameras, "sensor": rendering, "duration_s": 1}
    record(RELEASED / "gaussians_1.scene.npz", driver=(driver := Watcher()), **options)
    rows = read(tmp_path)
    assert len(rows["tick"]) == 2 and rows["images"].std() > 10
    for at, tick in enumerate(rows["tick"]):
        np.testing.assert_equal({name: rows[name][at] for name in driver._seen[tick]}, driver._seen[tick])

    other = options | {"sensor": dataclasses.replace(rendering, jpeg=True)}
    with pytest.raises(oj.InputError, match=r"sensor\.jpeg"):
        record(RELEASED / "gaussians_1.scene.npz", driver=driver, **other)
    assert record(RELEASED / "gaussians_1.scene.npz", driver=Watcher(), **options)["rows"].tolist() == [2]
