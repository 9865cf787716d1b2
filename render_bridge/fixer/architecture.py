"""The sizes of a Fixer network. The defaults are those of the published weights."""

import dataclasses

NORM_EPSILON = 1e-6  # of every norm, in the tokenizer and in the transformer


@dataclasses.dataclass(frozen=True)
class Level:
    """Residual blocks at one resolution of the tokenizer."""

    width: int
    blocks: int
    resamples: bool = False  # then the encoder halves the resolution, or the decoder doubles it


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Levels are listed from the image's side to the latent's, in the decoder too."""

    image_size: tuple[int, int] = (576, 1024)  # rows and columns, as trained; other images are resized
    stem_width: int = 128
    encoder: tuple[Level, ...] = (Level(256, 2, resamples=True), Level(512, 2), Level(512, 2))
    decoder: tuple[Level, ...] = (Level(256, 3), Level(512, 3), Level(512, 3, resamples=True))
    latent_channels: int = 16
    width: int = 1280
    head_width: int = 64
    mlp_width: int = 5120
    depth: int = 20

    @property
    def latent_size(self) -> tuple[int, int]:
        """Two Haar steps divide the image by four, and each resampling level by two."""
        factor = 4 * 2 ** sum(level.resamples for level in self.encoder)
        return self.image_size[0] // factor, self.image_size[1] // factor

    @classmethod
    def from_dict(cls, fields: dict) -> "Architecture":
        """The inverse of `dataclasses.asdict`, also after a trip through JSON."""
        levels = {side: tuple(Level(**level) for level in fields[side]) for side in ("encoder", "decoder")}
        return cls(**{**fields, **levels, "image_size": tuple(fields["image_size"])})


PUBLISHED = Architecture()

# Every kind of layer that the published network has, at a size that costs a millisecond or two.
TINY = Architecture(
    image_size=(32, 48),
    stem_width=32,
    encoder=(Level(64, 1, resamples=True),),
    decoder=(Level(32, 1), Level(64, 1, resamples=True)),
    width=128,
    mlp_width=128,
    depth=1,
)
