"""`odyssey merge`."""

from pathlib import Path

import tyro

from odyssey_jax.cli.eval import conclude


def run(shards: tyro.conf.Positional[tuple[Path, ...]], *, out: Path) -> int:
    """Join the shards of a run.

    Args:
        shards: The results folder of each shard.
        out: A folder for the whole run. The shards are left as they are.
    """
    from odyssey_jax.runner.merge import merge

    return conclude(merge(shards, out))
