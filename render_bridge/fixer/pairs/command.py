"""`odyssey fixer pairs`."""

import collections
import shlex
from pathlib import Path
from typing import Annotated

import tyro

from odyssey_jax.errors import InputError
from render_bridge.command import Flag
from render_bridge.reconstruct.command import names, part_of_log


def run(
    logs: tyro.conf.Positional[tuple[Path, ...]],
    *,
    out: Path,
    scale: float = 1.0,
    frames: Annotated[str, tyro.conf.arg(metavar="START:STOP")] = ":",
    cameras: str | None = None,
    steps: int | None = None,
    frame_share: float = 0.2,
    test_share: float = 0.2,
    test_logs: str | None = None,
    gap_m: float = 20.0,
    unseen: str | None = None,
    sensors: Path | None = None,
    maps: Path | None = None,
    overwrite: Flag = False,
) -> int:
    """Make pairs of poor renderings and their photographs, on which a refiner is trained.

    Args:
        logs: Sensor logs, as for `odyssey reconstruct`. Each is fitted up to three times.
        out: The folder to write. The same command resumes a run that was cut short.
        scale: Of the photographs.
        frames: By their numbers, such as 32:72. The second is left out.
        cameras: Names separated by commas. The default is all of them.
        steps: Of a fit of all of a log's images. The default is 17.5 for each image, and 20,000 at least.
        frame_share: Of the frames, chosen at random, that give pairs. Give 1 for a short log.
        test_share: Of each drive's length, at its end, that is never trained on.
        test_logs: Names, separated by commas, of logs that are the test in place of a share of each.
        gap_m: No frame this near to one of the test is trained on.
        unseen: The cameras of the cross-reference pairs. The default is up to two that look back and aside.
        sensors: For nuPlan, the folder that has the logs' sensor files, if it is not in its usual place.
        maps: Likewise, the folder of nuPlan's maps.
        overwrite: Begin anew, in place of the pairs that the folder holds.
    """
    if not logs:
        raise InputError("give one sensor log or more")
    part = part_of_log(frames, cameras)
    from render_bridge.fixer import make_pairs  # first, since it names an extra that is missing

    # isort: split
    from render_bridge.logs import read_log

    pairs = make_pairs(
        [read_log(log, sensors=sensors, maps=maps) for log in logs],
        out,
        scale=scale,
        steps=steps,
        frame_share=frame_share,
        test_share=test_share,
        test_logs=names(test_logs) or (),
        gap_m=gap_m,
        unseen=names(unseen),
        overwrite=overwrite,
        **part,
    )
    counts = collections.Counter(pair.kind for pair in pairs)
    print(f"{out} has these pairs: {', '.join(f'{count:,} {kind}' for kind, count in counts.items())}")
    print(f"Train on them: odyssey fixer train {shlex.quote(str(out))} --out refiner")
    return 0
