"""A whole folder of pairs: plan it, fit what is not fitted yet, and list the pairs."""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from odyssey_jax.errors import InputError, naming
from odyssey_jax.files import DRAFTS, OVERWRITE, is_named, locked, write_file
from odyssey_jax.sources.reading import warn
from render_bridge.fixer.pairs import index
from render_bridge.fixer.pairs.degradations import WORK, Degradations, first_fit_files, shows_too_little
from render_bridge.fixer.pairs.index import CROSS_REFERENCE, CYCLE, NVIDIA_LIST, RECORD, Pair
from render_bridge.fixer.pairs.plan import Choices, Plan, plans
from render_bridge.logs import SensorLog, check_log, read_log
from render_bridge.progress import reporting
from render_bridge.quality.images import pair as checked_pair
from render_bridge.quality.perceptual import MIN_SIDE
from render_bridge.reconstruct.folder import check_names, log_digest, remove_files


def make_pairs(
    logs: Sequence[SensorLog | str | os.PathLike[str]],
    out: str | os.PathLike[str],
    *,
    scale: float = 1.0,
    frames: slice = slice(None),
    cameras: Sequence[str] | None = None,
    steps: int | None = None,
    frame_share: float = 0.2,
    test_share: float = 0.2,
    test_logs: Sequence[str] = (),
    gap_m: float = 20.0,
    unseen: Sequence[str] | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> list[Pair]:
    """Reconstruct each log in three poor ways, and write the renderings beside their photographs.

    The same call resumes a run that was cut short.

    Args:
        scale: This and the next two are as for `reconstruct_log`, and hold for every log.
        steps: Of a fit of all of a log's images. The default is 17.5 for each image, and 20,000 at least.
        frame_share: Of the frames, chosen at random, that give pairs.
        test_share: Of each drive's length, at its end, that is never trained on.
        test_logs: The names of logs that are the test, in place of a share of each.
        gap_m: No frame this near to one of the test is trained on.
        unseen: The cameras of the cross-reference pairs. The default is up to two that look back and aside.
        overwrite: Begin anew, in place of the pairs that the folder holds.
    """
    choices = Choices(
        scale=scale,
        steps=steps,
        frame_share=frame_share,
        test_share=test_share,
        test_logs=tuple(test_logs),
        gap_m=gap_m,
        unseen=None if unseen is None else tuple(unseen),
        seed=seed,
    )
    whole = [log if isinstance(log, SensorLog) else read_log(log) for log in logs]
    chosen = [_checked(log.select(frames=frames, cameras=cameras), scale) for log in whole]
    planned, out = plans(chosen, choices), Path(out)
    for plan in planned:
        if len(plan.log.cameras) == 1 and plan.photos[CYCLE]:
            warn(f"{plan.log.name} has one camera, so it gives no cross-reference pairs")
    with locked(out), reporting(progress) as report:
        record = _begun(out, _record(planned, choices), overwrite)
        for plan in planned:
            fits = Degradations(plan, choices, out, device, report)
            stages = [fits.first_fit]
            stages += [fits.cycle] * bool(plan.photos[CYCLE])
            stages += [fits.cross_reference] * bool(plan.photos[CROSS_REFERENCE])
            for stage in stages:
                if (name := [plan.log.name, stage.__name__]) not in record["done"]:
                    stage()
                    record["done"].append(name)
                    write_file(out / RECORD, json.dumps(record))
            shutil.rmtree(fits.work, ignore_errors=True)
        return _finished(out, record | {"drives": [plan.drive.as_json() for plan in planned]})


def _checked(log: SensorLog, scale: float) -> SensorLog:
    for warning in log.warnings:
        warn(f"{log.name}: {warning}")
    check_names(log)
    check_log(log)
    for camera, photo in {photo.camera: photo for photo in log.photos}.items():
        with naming(f"the images of {camera!r} cannot be trained on at the scale {scale:g}"):
            image = log.image(photo, scale)
            checked_pair(image, image, log.mask(photo, scale), metric="LPIPS", least=MIN_SIDE)
    return log


def _record(planned: Sequence[Plan], choices: Choices) -> dict[str, Any]:
    """As it is after a trip through JSON."""
    record = {
        "format": index.FORMAT,
        "logs": {plan.log.name: log_digest(plan.log) for plan in planned},
        "settings": dataclasses.asdict(choices),
        "pairs": [
            (kind, plan.log.name, photo.camera, int(photo.frame))
            for plan in planned
            for kind, photos in plan.photos.items()
            for photo in photos
        ],
    }
    return json.loads(json.dumps(record))


def _begun(out: Path, record: dict[str, Any], overwrite: bool) -> dict[str, Any]:
    """The folder's record, with the stages that are done. No file of the user's is replaced."""
    old = index.read_record(out)
    if not old and any(not is_named(entry, ".lock", DRAFTS) for entry in out.iterdir()):
        raise InputError(f"{out} holds other files than pairs: give an empty folder, or a new one")
    for name in record["logs"].keys() - old.get("logs", {}).keys():
        if os.path.lexists(out / name):
            raise InputError(f"{out / name} exists, and is not of these pairs: give another folder")
    if old and not overwrite:
        for key in (key for key in record if old.get(key) != record[key]):
            what = "other logs, frames or cameras" if key == "logs" else "other settings"
            raise InputError(f"{out} holds pairs of {what}: {OVERWRITE}")
        return old
    if old:
        write_file(out / RECORD, json.dumps(old | {"done": [], "finished": False}))
        _clear(out.resolve(), old)
    write_file(out / RECORD, json.dumps(record := record | {"done": []}))
    return record


def _clear(out: Path, old: dict[str, Any]) -> None:
    """Remove all that an earlier run wrote, with the folders that hold nothing else."""
    pairs = index.listed(out, old["pairs"])
    stale = [file for pair in pairs for file in (pair.rendering, pair.photograph, pair.mask)]
    for log in old["logs"]:
        stale += [*first_fit_files(out, log), *(out / log / WORK).glob("*"), *(out / log).rglob(DRAFTS)]
    remove_files(out, [NVIDIA_LIST, *map(str, stale)])
    folders = {out / log / WORK for log in old["logs"]} | {file.parent for file in stale}
    within = {one for folder in folders for one in (folder, *folder.parents) if out in one.resolve().parents}
    for folder in sorted(within, reverse=True):
        with contextlib.suppress(OSError):
            folder.rmdir()


def _finished(out: Path, record: dict[str, Any]) -> list[Pair]:
    """List the pairs that are of use."""
    planned = index.listed(out, record["pairs"])
    for file in (file for pair in planned for file in (pair.rendering, pair.photograph) if not file.exists()):
        raise InputError(f"{out} holds finished pairs, but {file} is gone: {OVERWRITE}")
    crossed = [pair for pair in planned if pair.kind == CROSS_REFERENCE]
    if dropped := [pair[1:] for pair in crossed if shows_too_little(pair)]:
        warn(
            f"{len(dropped)} of {len(crossed)} cross-reference pairs are left out, "
            "since the other cameras saw too little of what they show"
        )
    write_file(out / RECORD, json.dumps(record | {"dropped": dropped, "finished": True}))
    pairs = index.read_pairs(out)
    write_file(out / NVIDIA_LIST, json.dumps(index.nvidia_list(pairs), indent=1))
    return pairs
