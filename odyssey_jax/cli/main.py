"""Parse the command line and run one command.

A command is a module with a `run` function that returns the exit code. It imports what it needs
inside `run`, so that `--help` loads no JAX. Other packages add theirs as entry points.
A name may have two words, as `fixer train` has.
"""

import importlib.metadata
import sys
from collections.abc import Callable, Sequence

import tyro

from odyssey_jax.campaign import stopping
from odyssey_jax.cli import check, dataset, eval, export, generate, import_, inspect, pseudo, report, rescore
from odyssey_jax.entry_points import load_entry
from odyssey_jax.errors import InputError

ENTRY_POINTS = "odyssey_jax.commands"
COMMANDS: dict[str, Callable[..., int]] = {
    "check": check.run,
    "dataset": dataset.run,
    "eval": eval.run,
    "export": export.run,
    "import": import_.run,
    "generate": generate.run,
    "inspect": inspect.run,
    "merge": eval.merge,
    "report": report.run,
    "rescore": rescore.run,
    "pseudo": pseudo.run,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Exit code 0 is success, 1 a sheet that is not final, 2 bad usage or input, and 130 an interruption."""
    try:
        with stopping.stoppable(whole_process=argv is None):
            added = importlib.metadata.entry_points(group=ENTRY_POINTS)
            commands = COMMANDS | {entry.name: load_entry(entry) for entry in added}
            words = list(sys.argv[1:] if argv is None else argv)
            if " ".join(words[:2]) in commands:
                words[:2] = [" ".join(words[:2])]
            return tyro.extras.subcommand_cli_from_dict(
                commands,
                prog="odyssey",
                description="Closed-loop evaluation of driving planners over long routes.",
                args=words,
            )
    except (InputError, OSError) as error:
        print(f"odyssey: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return stopping.EXIT_CODE
