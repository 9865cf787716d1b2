"""`odyssey fixer train`."""

import shlex
from pathlib import Path

import tyro

from odyssey_jax.errors import InputError
from render_bridge.command import Flag


def run(
    pairs: tyro.conf.Positional[tuple[Path, ...]],
    *,
    out: Path,
    network: str = "small",
    steps: int | None = None,
    batch: int | None = None,
    learning_rate: float | None = None,
    lpips_weight: float | None = None,
    gram_weight: float | None = None,
    seed: int = 0,
    overwrite: Flag = False,
) -> int:
    """Train a small refiner, or fine-tune Fixer, on pairs of renderings and photographs.

    Args:
        pairs: Folders that `odyssey fixer pairs` wrote.
        out: The folder to write. The same command resumes a run that was cut short.
        network: small for a new small refiner, fixer for the weights that `odyssey fixer` has converted,
            or a .safetensors file of either.
        steps: The default is 1,300 for a small refiner, and 11,000 for Fixer.
        batch: Pairs in a step, over all GPUs. The default is 2 for a small refiner, and 16 for Fixer.
        learning_rate: The default is 0.004 for a small refiner, and 0.00002 for Fixer.
        lpips_weight: Against L2. The default is 0.15 for a small refiner, and 1 for Fixer.
        gram_weight: In the last eleventh of the steps. The default is 0.003, and 0.02 for Fixer.
        seed: Of the order of the pairs, and of a new network.
        overwrite: Begin anew, in place of the run that the folder holds.
    """
    if not pairs:
        raise InputError("give one folder of pairs or more")
    from render_bridge.fixer import train_refiner

    made = train_refiner(
        pairs,
        out,
        network=network,
        steps=steps,
        batch=batch,
        learning_rate=learning_rate,
        lpips_weight=lpips_weight,
        gram_weight=gram_weight,
        seed=seed,
        overwrite=overwrite,
    )
    for row in made.quality.itertuples():
        scores = f"PSNR {row.psnr:.2f}, SSIM {row.ssim:.3f}, LPIPS {row.lpips:.3f}"
        print(f"{row.log}, {row.images}: {scores}, KID aside x 1,000 {1000 * row.kid_aside:.1f}")
    if made.pictures:
        print(f"Look for invented kerbs and lane lines in {' and '.join(map(str, made.pictures))}")
    print(f"Use the weights: odyssey eval ... --fixer {shlex.quote(str(made.weights))}")
    return 0
