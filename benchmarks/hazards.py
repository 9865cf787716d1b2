"""How far hazards set planners apart: `python -m benchmarks.hazards SCENES FOLDER [nr] [r]`.

Each scene gets its hazards, and is kept in the folder for later runs. `log`, the tutorial's last planner
and `expert` then drive them.
"""

import ast
import re
import sys
from pathlib import Path

import pandas as pd

import odyssey_jax as oj
from odyssey_jax.campaign.scene_list import list_scenes
from odyssey_jax.report.comparison import interval
from odyssey_jax.report.hazards import by_hazard
from odyssey_jax.scene.file import file_name
from planners.expert import Expert
from planners.log import LogFollower

TUTORIAL = Path(__file__).parent.parent / "docs/tutorial.md"


def tutorial_planner() -> type:
    """Its last class, from the page's own definitions."""
    code = ast.parse(
        "\n".join(re.findall(r"^```python\n(.*?)^```", TUTORIAL.read_text(), re.DOTALL | re.MULTILINE))
    )
    kinds = ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef
    code.body, names = [node for node in code.body if isinstance(node, kinds)], {"__name__": __name__}
    exec(compile(code, str(TUTORIAL), "exec"), names)
    return [one for one in names.values() if isinstance(one, type)][-1]


def main(scenes: str, folder: str, *traffic: str) -> None:
    for entry in list_scenes(scenes):
        if not (path := Path(folder, file_name(entry.name))).exists():
            oj.save_scene(oj.add_hazards(entry.load()), path)
    kinds = {"log": LogFollower, "tutorial": tutorial_planner(), "expert": Expert}
    inputs = tuple({name: None for kind in kinds.values() for name in kind.inputs})  # one world serves all
    for react in traffic or ("nr", "r"):
        runs = {
            name: oj.evaluate(type(name, (kind,), {"inputs": inputs})(), folder, traffic=react)
            for name, kind in kinds.items()
        }
        scores = pd.DataFrame({name: one.runs.set_index("scene")["RouteDS"] for name, one in runs.items()})
        lead = (scores["expert"] - scores["tutorial"]).to_numpy()
        print(f"{react}: {len(scores)} scenes, RouteDS {scores.mean().round(1).to_dict()}")
        print(
            "expert less tutorial: {:.1f}, 95% interval {:.1f} to {:.1f}".format(lead.mean(), *interval(lead))
        )
        print(
            pd.concat({name: by_hazard(one.events) for name, one in runs.items()}).round(1).to_string(),
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
