"""The sizes of LTF and DiffusionDrive."""

from dataclasses import dataclass, fields

from odyssey_jax.errors import InputError
from odyssey_jax.inputs.cameras import Cameras

POSES = 8  # of a plan, 0.5 s apart
MAX_SIZE, MAX_LAYERS = 4096, 16
FUSION_HEADS = 4


@dataclass(frozen=True, kw_only=True)
class Config:
    """The defaults are the published networks'. Change one with `dataclasses.replace`.

    >>> SMALL.cameras.width, SMALL.cameras.height, PUBLISHED.cameras.width
    (120, 68, 1920)
    """

    # The design for little data and a CPU: the backbone of `lifting.py`, and plans in terms of `motion.py`.
    lifted: bool = False
    image_scale: float = 1.0  # of 1920 x 1080. Only the lifted backbone takes another
    channels: tuple[int, ...] = (64, 128, 256, 512)  # of the backbone's stages: four, or two if lifted
    blocks: tuple[int, ...] = (3, 4, 6, 3)  # residual blocks in each stage
    width: int = 256  # of the decoder
    heads: int = 8
    hidden: int = 1024  # of its feed-forward layers
    layers: int = 3
    agents: int = 30  # queries for boxes
    frequencies: int = 64  # of the route encoder
    anchors: int = 20  # of DiffusionDrive
    denoiser_layers: int = 2

    def __post_init__(self) -> None:
        if not isinstance(self.lifted, bool) or not isinstance(self.image_scale, int | float):
            raise InputError("a network's `lifted` is True or False, and its `image_scale` is a number")
        stages = 2 if self.lifted else 4
        for name in ("channels", "blocks"):
            if not isinstance(sizes := getattr(self, name), tuple | list) or len(sizes) != stages:
                raise InputError(f"this backbone has {stages} stages, so `{name}` cannot be {sizes!r}")
            object.__setattr__(self, name, tuple(sizes))
        for name in (field.name for field in fields(self) if field.name not in ("lifted", "image_scale")):
            most, value = MAX_LAYERS if name.endswith(("layers", "blocks")) else MAX_SIZE, getattr(self, name)
            sizes = value if name in ("channels", "blocks") else (value,)
            if not all(isinstance(size, int) and 1 <= size <= most for size in sizes):
                raise InputError(f"a network's `{name}` takes whole numbers from 1 to {most}, not {value!r}")
        if self.width % self.heads or self.width % 4:
            raise InputError(f"a width of {self.width} must be a multiple of 4 and of {self.heads} heads")
        if self.cameras.scale != 1 and not self.lifted:
            raise InputError("the published backbone reads images of 1920 x 1080, so its `image_scale` is 1")
        if not self.lifted and any(size % FUSION_HEADS for size in self.channels):
            raise InputError(f"the channels {self.channels} cannot be shared among {FUSION_HEADS} heads")

    @property
    def cameras(self) -> Cameras:
        """What the network sees."""
        return Cameras(names=("CAM_L0", "CAM_F0", "CAM_R0"), scale=self.image_scale)


PUBLISHED = Config()
SMALL = Config(
    lifted=True,
    image_scale=0.0625,
    channels=(32, 64),
    blocks=(1, 1),
    width=64,
    heads=2,
    hidden=192,
    layers=1,
    agents=4,
    frequencies=4,
    anchors=12,
    denoiser_layers=1,
)
