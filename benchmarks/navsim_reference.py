"""Time NAVSIM's batched simulator and scorer. `benchmarks.navsim_speed` runs this in NAVSIM's interpreter.

It reads windows and plans from the file that is its argument, and prints CPU seconds and subscores as JSON.
"""

import json
import sys
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import shapely
from navsim.planning.simulation.planner.pdm_planner.observation.pdm_observation import PDMObservation
from navsim.planning.simulation.planner.pdm_planner.observation.pdm_occupancy_map import PDMDrivableMap
from navsim.planning.simulation.planner.pdm_planner.scoring.pdm_scorer import PDMScorer
from navsim.planning.simulation.planner.pdm_planner.simulation.pdm_simulator import PDMSimulator
from navsim.planning.simulation.planner.pdm_planner.utils.pdm_path import PDMPath
from nuplan.common.actor_state.agent import Agent
from nuplan.common.actor_state.ego_state import EgoState
from nuplan.common.actor_state.oriented_box import OrientedBox
from nuplan.common.actor_state.scene_object import SceneObjectMetadata
from nuplan.common.actor_state.state_representation import StateSE2, StateVector2D, TimePoint
from nuplan.common.actor_state.static_object import StaticObject
from nuplan.common.actor_state.tracked_objects import TrackedObjects
from nuplan.common.actor_state.tracked_objects_types import TrackedObjectType
from nuplan.common.actor_state.vehicle_parameters import get_pacifica_parameters
from nuplan.common.maps.maps_datatypes import SemanticMapLayer, TrafficLightStatusData, TrafficLightStatusType
from nuplan.planning.simulation.observation.observation_type import DetectionsTracks
from nuplan.planning.simulation.trajectory.interpolated_trajectory import InterpolatedTrajectory
from nuplan.planning.simulation.trajectory.trajectory_sampling import TrajectorySampling

SAMPLING = TrajectorySampling(num_poses=40, interval_length=0.1)
KINDS = ("VEHICLE", "PEDESTRIAN", "BICYCLE", "TRAFFIC_CONE", "BARRIER", "CZONE_SIGN", "GENERIC_OBJECT")


def ego_state(values: list, time_us: int) -> EgoState:
    motion = StateVector2D(*values[3:5]), StateVector2D(*values[5:7])
    return EgoState.build_from_rear_axle(
        StateSE2(*values[:3]), *motion, 0.0, TimePoint(time_us), get_pacifica_parameters()
    )


def detections(actors: list, step: int) -> DetectionsTracks:
    found = []
    for number, actor in enumerate(actors):
        if actor["present"][step]:
            box = OrientedBox(StateSE2(*actor["poses"][step]), *actor["size"], 1.5)
            kind, about = (
                TrackedObjectType[KINDS[actor["kind"]]],
                SceneObjectMetadata(0, str(number), number, str(number)),
            )
            moves = actor["kind"] < 3
            found.append(
                Agent(kind, box, StateVector2D(actor["speed"], 0), about)
                if moves
                else StaticObject(kind, box, about)
            )
    return DetectionsTracks(TrackedObjects(found))


def measure(window: dict) -> dict:
    names, layers, outlines = zip(*window["polygons"])
    polygons = dict(zip(names, shapely.from_wkt(outlines)))
    road = PDMDrivableMap(list(names), [SemanticMapLayer[layer] for layer in layers], list(polygons.values()))
    lanes = {name: SimpleNamespace(polygon=polygons[name]) for name in window["on_route"]}
    lights = [
        [
            TrafficLightStatusData(TrafficLightStatusType.RED, name, 0)
            for name, red in window["red"].items()
            if red[step]
        ]
        for step in range(41)
    ]
    observation = PDMObservation(
        SAMPLING, SAMPLING, 100, observation_sample_res=1, extend_observation_for_ttc=False
    )
    observation.update_detections_tracks(
        [detections(window["actors"], step) for step in range(41)], lights, lanes, True
    )
    past = [ego_state(values, 500_000 * (frame + 1)) for frame, values in enumerate(window["past"])]
    centerline, references = (
        PDMPath([StateSE2(*pose) for pose in window["centerline"]]),
        np.array(window["references"]),
    )
    references = np.concatenate([references, np.zeros((*references.shape[:2], 8))], axis=-1)

    start = time.process_time()
    states = PDMSimulator(SAMPLING).simulate_proposals(references, past[-1])
    rows = PDMScorer(SAMPLING).score_proposals(
        states, observation, centerline, list(lanes), road, human_past_trajectory=InterpolatedTrajectory(past)
    )
    seconds = time.process_time() - start
    return {"seconds": seconds, "scores": pd.concat(rows).select_dtypes("number").to_dict("list")}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps([measure(window) for window in json.loads(Path(sys.argv[1]).read_text())]))
