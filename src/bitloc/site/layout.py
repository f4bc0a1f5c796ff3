"""Which part of a site goes where in its files."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np
import zstandard
from safetensors import SafetensorError
from safetensors import numpy as safetensors
from scipy.spatial.transform import Rotation

from bitloc.engine.diffusion import DiffusionModel
from bitloc.engine.graph import Graph
from bitloc.geometry.polar import PolarGrid
from bitloc.geometry.poses import make_pose
from bitloc.geometry.range_image import PoseCode, RangeGrid
from bitloc.geometry.trajectory import Trajectory
from bitloc.registration.bricks import Tiles
from bitloc.registration.surface_map import Layer, SurfaceMap
from bitloc.site import vetting
from bitloc.site.calibration import TABLES, Calibration
from bitloc.site.diffusion_proposer import DiffusionProposer
from bitloc.site.finder import Finder
from bitloc.site.places import Places
from bitloc.site.proposer import Proposer
from bitloc.site.sensor import SensorProfile
from bitloc.site.storage import Arrays
from bitloc.site.terrain import terrain_arrays, terrain_of

_LARGEST_NETWORK = 1 << 30  # bytes
_CALIBRATION_NUMBERS = ("tolerance", "usual_fit", "usual_conflict")


def take_apart(finder: Finder) -> tuple[dict[str, Any], dict[str, Arrays]]:
    description = {"sensor": asdict(finder.sensor)}
    places = place_arrays(finder.places) | calibration_arrays(finder.calibration)
    parts = {"map": surface_arrays(finder.surfaces), "places": places}
    if isinstance(finder.proposer, DiffusionProposer):
        description["diffusion"], parts["network"] = diffusion_parts(finder.proposer)
    elif finder.proposer:
        description["network"], parts["network"] = network_parts(finder.proposer)
    if finder.terrain:
        parts["terrain"] = terrain_arrays(finder.terrain)
    return description, parts


def put_together(description: dict[str, Any], parts: dict[str, Arrays], threads: int) -> Finder:
    """Raises ValueError for what no build could have saved, since the kernels check no bounds."""
    vetting.vet_description(description)
    surfaces, places = surfaces_of(parts["map"]), places_of(parts["places"])
    calibration, terrain = calibration_of(parts["places"]), None
    vetting.vet_map(surfaces)
    vetting.vet_places(places, calibration)
    if "terrain" in parts:
        vetting.vet_terrain(parts["terrain"])
        terrain = terrain_of(parts["terrain"])
    proposer: Proposer | DiffusionProposer | None = None
    if "diffusion" in description:
        proposer = _diffusion_of(description["diffusion"], parts["network"], places)
    elif "network" in parts:
        proposer = proposer_of(description["network"], parts["network"], places, threads)
    return Finder(sensor_of(description["sensor"]), surfaces, places, proposer, calibration, terrain)


def sensor_of(fields: dict[str, Any]) -> SensorProfile:
    return SensorProfile(**_with_tuples(fields))


def network_parts(proposer: Proposer) -> tuple[dict[str, Any], Arrays]:
    graph, weights = proposer.graph.to_parts()
    return {"image": asdict(proposer.grid), "graph": graph, "temperature": proposer.temperature}, weights


def proposer_of(network: dict[str, Any], weights: Arrays, places: Places, threads: int = 1) -> Proposer:
    graph, count = Graph.from_parts(network["graph"], weights), len(places.positions)
    _, rows, outputs = graph.shapes()[graph.operations[-1].target]
    if not outputs or (outputs != count if rows > 1 else outputs % count):
        raise ValueError("its network and its places differ in size")
    return Proposer(PolarGrid(**_with_tuples(network["image"])), graph, float(network["temperature"]), places, threads)


def diffusion_parts(proposer: DiffusionProposer) -> tuple[dict[str, Any], Arrays]:
    """Compressed, graphs and all: the engine lays the weights out anew, so mapping them would gain nothing."""
    graphs, weights = proposer.model.to_parts()
    weights["graphs"] = np.frombuffer(json.dumps(graphs).encode(), np.uint8)
    packed = zstandard.compress(safetensors.save({name: np.ascontiguousarray(each) for name, each in weights.items()}))
    return {"image": asdict(proposer.grid), "poses": asdict(proposer.code)}, {"zstd": np.frombuffer(packed, np.uint8)}


def _diffusion_of(network: dict[str, Any], arrays: Arrays, places: Places) -> DiffusionProposer:
    try:
        if not 0 < zstandard.frame_content_size(arrays["zstd"].data) < _LARGEST_NETWORK:
            raise ValueError("its network is larger than any preset's")
        weights = safetensors.load(zstandard.decompress(arrays["zstd"].data))
    except (zstandard.ZstdError, SafetensorError) as error:
        raise ValueError(error) from error
    model = DiffusionModel.from_parts(json.loads(weights["graphs"].tobytes()), weights)
    return DiffusionProposer(RangeGrid(**network["image"]), PoseCode(**network["poses"]), model, places)


def place_arrays(places: Places) -> Arrays:
    return {"positions": places.positions, "ups": places.ups, "spacing": np.array([places.spacing])}


def places_of(arrays: Arrays) -> Places:
    places = Places(_floats(arrays["positions"], 3), _floats(arrays["ups"], 3), float(arrays["spacing"][0]))
    if not 0 < len(places.positions) == len(places.ups):
        raise ValueError("its places do not add up")
    return places


def calibration_arrays(calibration: Calibration) -> Arrays:
    numbers = np.array([getattr(calibration, name) for name in _CALIBRATION_NUMBERS])
    return {"numbers": numbers, "bare": np.array([calibration.bare])} | {
        name: getattr(calibration, name) for name in TABLES
    }


def calibration_of(arrays: Arrays) -> Calibration:
    fields: dict[str, Any] = {name: _floats(arrays[name], *shape) for name, shape in TABLES.items()}
    if {len(table) for table in fields.values()} != {max(1, len(fields["poses"]))}:
        raise ValueError("its look-alike tables differ in size")
    fields["bare"] = "bare" in arrays and bool(arrays["bare"][0])
    return Calibration(**dict(zip(_CALIBRATION_NUMBERS, arrays["numbers"].tolist(), strict=True)), **fields)


def trajectory_arrays(trajectory: Trajectory) -> Arrays:
    turns = Rotation.from_matrix(trajectory.poses[:, :3, :3]).as_quat()
    return {"stamps": trajectory.stamps, "positions": trajectory.poses[:, :3, 3], "quat_xyzw": turns}


def trajectory_of(arrays: Arrays) -> Trajectory:
    turns = Rotation.from_quat(_floats(arrays["quat_xyzw"], 4)).as_matrix()
    return Trajectory(_floats(arrays["stamps"]), make_pose(turns, arrays["positions"]))


def surface_arrays(surfaces: SurfaceMap) -> Arrays:
    arrays = {"sizes": np.array([surfaces.fine.voxel, surfaces.coarse.voxel, surfaces.search_step])}
    for name, layer in (("fine", surfaces.fine), ("coarse", surfaces.coarse)):
        arrays |= {
            f"{name}.{key}": array for key, array in (*layer.tiles._asdict().items(), ("surfels", layer.surfels))
        }
    return arrays


def surfaces_of(arrays: Arrays) -> SurfaceMap:
    fine, coarse, search_step = arrays["sizes"].tolist()
    return SurfaceMap(_layer(arrays, "fine", fine), _layer(arrays, "coarse", coarse), search_step)


def _layer(arrays: Arrays, name: str, voxel: float) -> Layer:
    tiles, surfels = Tiles(*(arrays[f"{name}.{key}"] for key in Tiles._fields)), arrays[f"{name}.surfels"]
    if surfels.dtype != np.uint32 or surfels.ndim != 1 or not tiles.adds_up(len(surfels)):
        raise ValueError(f"its {name} map does not add up")
    return Layer(tiles, surfels, voxel)


def _floats(array: np.ndarray, *shape: int) -> np.ndarray:
    return np.array(array, np.float64).reshape(-1, *shape)


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
