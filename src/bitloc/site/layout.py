"""Which part of a site goes where in its files."""

from dataclasses import asdict
from typing import Any

import numpy as np

from bitloc.engine.graph import Graph
from bitloc.geometry.polar import PolarGrid
from bitloc.registration.bricks import voxel_count
from bitloc.registration.surface_map import Layer, SurfaceMap
from bitloc.site.calibration import Calibration
from bitloc.site.finder import Finder
from bitloc.site.places import Places
from bitloc.site.proposer import Proposer
from bitloc.site.sensor import SensorProfile
from bitloc.site.storage import Arrays

_CALIBRATION_NUMBERS = ("tolerance", "usual_fit", "usual_conflict")
_CALIBRATION_SHAPES = {"poses": (4, 4), "impostors": (4, 4), "impostor_fits": (), "footprints": ()}


def take_apart(finder: Finder) -> tuple[dict[str, Any], dict[str, Arrays]]:
    surfaces, proposer, calibration = finder.surfaces, finder.proposer, finder.calibration
    graph, weights = proposer.graph.to_parts()
    description = {
        "sensor": asdict(finder.sensor),
        "map": {"fine": surfaces.fine.voxel, "coarse": surfaces.coarse.voxel, "search_step": surfaces.search_step},
        "network": {"image": asdict(proposer.grid), "graph": graph, "temperature": proposer.temperature},
        "place_spacing": proposer.places.spacing,
        "calibration": {name: getattr(calibration, name) for name in _CALIBRATION_NUMBERS},
    }
    layers = {}
    for name, layer in (("fine", surfaces.fine), ("coarse", surfaces.coarse)):
        # Like beside like, and bricks as steps from the one before, compress best.
        layers[f"{name}.steps"] = np.diff(layer.corners, axis=0, prepend=0).T.astype(np.int32)
        layers[f"{name}.masks"], layers[f"{name}.surfels"] = layer.masks, layer.surfels.T
    places = {"positions": proposer.places.positions, "ups": proposer.places.ups}
    places |= {name: getattr(calibration, name) for name in _CALIBRATION_SHAPES}
    return description, {"map": layers, "network": weights, "places": places}


def put_together(description: dict[str, Any], parts: dict[str, Arrays], threads: int) -> Finder:
    """Raises ValueError where sizes disagree, since the kernels check no bounds."""
    sizes, network, arrays = description["map"], description["network"], parts["places"]
    fine, coarse = (_layer(parts["map"], name, float(sizes[name])) for name in ("fine", "coarse"))
    places = Places(_floats(arrays["positions"], 3), _floats(arrays["ups"], 3), float(description["place_spacing"]))
    graph = Graph.from_parts(network["graph"], parts["network"])
    numbers: dict[str, Any] = {name: float(description["calibration"][name]) for name in _CALIBRATION_NUMBERS}
    tables: dict[str, Any] = {name: _floats(arrays[name], *shape) for name, shape in _CALIBRATION_SHAPES.items()}

    _, rows, outputs = graph.shapes()[graph.operations[-1].target]
    count = len(places.positions)
    if not 0 < count == len(places.ups) or (outputs != count if rows > 1 else outputs % count):
        raise ValueError("its network and its places differ in size")
    if {len(table) for table in tables.values()} != {max(1, len(tables["poses"]))}:
        raise ValueError("its look-alike tables differ in size")
    return Finder(
        SensorProfile(**_with_tuples(description["sensor"])),
        SurfaceMap(fine, coarse, float(sizes["search_step"])),
        Proposer(PolarGrid(**_with_tuples(network["image"])), graph, float(network["temperature"]), places, threads),
        Calibration(**numbers, **tables),
    )


def _layer(arrays: Arrays, name: str, voxel: float) -> Layer:
    corners, masks = np.cumsum(arrays[f"{name}.steps"].T, axis=0), arrays[f"{name}.masks"].astype(np.uint64)
    surfels = np.ascontiguousarray(arrays[f"{name}.surfels"].T, np.int8)
    if (
        corners.shape != (len(masks), 3)
        or corners.min() < 0
        or surfels.shape != (voxel_count(masks), 8)
        or not voxel > 0
    ):
        raise ValueError(f"its {name} map does not add up")
    return Layer(corners.astype(np.int32), masks, surfels, voxel)


def _floats(array: np.ndarray, *shape: int) -> np.ndarray:
    return np.array(array, np.float64).reshape(-1, *shape)


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
