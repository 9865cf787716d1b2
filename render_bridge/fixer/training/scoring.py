"""The metrics and the pictures of a test stretch, before and after refinement."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageDraw

from render_bridge import quality
from render_bridge.fixer.pairs.index import ASIDE, HELD_OUT, Pair, Pixels
from render_bridge.progress import Report
from render_bridge.quality.sets import features

MOST_IMAGES = 200  # of each kind and log, evenly spread
COLUMNS = ["log", "images", "held_out", "psnr", "ssim", "lpips", "aside", "kid_aside"]
PICTURE_ROWS, PICTURE_WIDTH, HEADING_PX, GAP_PX = 6, 640, 24, 4

Refine = Callable[[torch.Tensor], torch.Tensor]  # as a Fixer is


def scores(pairs: Sequence[Pair], refiners: Mapping[str, Refine], report: Report) -> pd.DataFrame:
    """A row for each log and refiner. `held_out` and `aside` count the images of the metrics that follow."""
    logs = dict.fromkeys((pair.folder, pair.log) for pair in pairs if pair.kind in (HELD_OUT, ASIDE))
    rows: list[dict] = []
    for folder, log in logs:
        own = [pair for pair in pairs if (pair.folder, pair.log) == (folder, log)]
        held_out, aside = (_spread(own, kind, MOST_IMAGES) for kind in (HELD_OUT, ASIDE))
        real = np.array([features(pair.images()[1], pair.shown()) for pair in aside])
        for name, refine in refiners.items():
            report(f"Scoring {log}: {name}", len(rows) / (len(logs) * len(refiners)))
            row = {"log": log, "images": name, "held_out": len(held_out), "aside": len(aside)}
            each = [quality.compare(_refined(refine, one), one.images()[1], one.shown()) for one in held_out]
            if len(aside) > 1:
                ours = np.array([features(_refined(refine, pair), pair.shown()) for pair in aside])
                row["kid_aside"] = quality.squared_mmd(ours, real)
            rows.append(row | pd.DataFrame(each).mean().to_dict())
    return pd.DataFrame(rows, columns=COLUMNS)


def picture(pairs: Sequence[Pair], kind: str, refiners: Mapping[str, Refine]) -> Image.Image | None:
    """A row for each of a few pairs, and a column for each refiner and for the photograph."""
    if not (chosen := _spread(pairs, kind, PICTURE_ROWS)):
        return None
    rows = [[*(_refined(refine, pair) for refine in refiners.values()), pair.images()[1]] for pair in chosen]
    heights = [round(PICTURE_WIDTH * row[0].shape[0] / row[0].shape[1]) for row in rows]
    tops, apart = np.cumsum([HEADING_PX, *np.add(heights, GAP_PX)]).tolist(), PICTURE_WIDTH + GAP_PX
    sheet = Image.new("RGB", (apart * len(rows[0]), tops[-1]), "white")
    for column, name in enumerate([*refiners, "photograph" + ", from the logged path" * (kind == ASIDE)]):
        ImageDraw.Draw(sheet).text((column * apart + GAP_PX, 2), name, "black", font_size=16)
        for row, height, top in zip(rows, heights, tops, strict=False):
            sheet.paste(Image.fromarray(row[column]).resize((PICTURE_WIDTH, height)), (column * apart, top))
    return sheet


def _refined(refine: Refine, pair: Pair) -> Pixels:
    return refine(torch.from_numpy(pair.images()[0])).numpy()


def _spread(pairs: Sequence[Pair], kind: str, most: int) -> list[Pair]:
    """Sorted by camera, so that no stride meets one camera only."""
    own = sorted(pair for pair in pairs if pair.kind == kind)
    count = min(most, len(own))
    return [own[(2 * at + 1) * len(own) // (2 * count)] for at in range(count)]
