"""Options that several commands share, each with its help."""

import re
from pathlib import Path
from typing import Annotated

from tyro.conf import FlagCreatePairsOff, arg

from odyssey_jax.errors import InputError

# These are the fields of `Rendering`.
Gaussians = Annotated[
    Path | None,
    arg(help="The folder of the scenes' reconstructions, for rendered images. The default is schematic."),
]
Fixer = Annotated[
    str | None,
    arg(
        help="off, the backend that refines images, a file of `odyssey fixer train`, or BACKEND:FILE. "
        "The default is torch, given converted weights and --gaussians."
    ),
]
Jpeg = Annotated[
    bool, FlagCreatePairsOff, arg(help="Pass rendered images through JPEG once, as the benchmark does.")
]
Schematic = Annotated[
    bool,
    FlagCreatePairsOff,
    arg(help="Give one of the benchmark's agents schematic images, in place of the benchmark's cameras."),
]
LookSeed = Annotated[
    int | None, arg(help="Give each schematic scene its own light, weather, colours and camera noise.")
]


def parsed_shard(shard: str) -> tuple[int, int]:
    """The two numbers of `--shard`."""
    if not (part := re.fullmatch(r"(\d+)/(\d+)", shard)):
        raise InputError(f"--shard is I/N, such as 1/4, not {shard!r}")
    return int(part[1]), int(part[2])
