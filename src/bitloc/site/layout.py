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


def take_apart(finder: Finder) -> tuple[dict[str, Any], dict[str, Arrays]]:
    surfaces, proposer, calibration = finder.surfaces, finder.proposer, finder.calibration
    graph, weights = proposer.graph.to_parts()
    description = {
        "sensor": asdict(finder.sensor),
        "map": {"fine": surfaces.fine.voxel, "coarse": surfaces.coarse.voxel, "search_step": surfaces.search_step},
        "network": {"image": asdict(proposer.grid), "graph": graph, "temperature": proposer.temperature},
        "places": {
            "spacing": proposer.places.spacing,
            "tolerance": calibration.tolerance,
            "usual_fit": calibration.usual_fit,
            "usual_conflict": calibration.usual_conflict,
        },
    }
    layers = {}
    for name, layer in (("fine", surfaces.fine), ("coarse", surfaces.coarse)):
        # Like beside like, and bricks as steps from the one before, compress best.
        layers[f"{name}.steps"] = np.diff(layer.corners, axis=0, prepend=0).T.astype(np.int32)
        layers[f"{name}.masks"], layers[f"{name}.surfels"] = layer.masks, layer.surfels.T
    places = {
        "positions": proposer.places.positions, "ups": proposer.places.ups, "poses": calibration.poses,
        "impostors": calibration.impostors, "impostor_fits": calibration.impostor_fits, "footprints": calibration.footprints,
    }  # fmt: skip
    return description, {"map": layers, "network": weights, "places": places}


def put_together(description: dict[str, Any], parts: dict[str, Arrays], threads: int) -> Finder:
    sizes, network, scalars, arrays = description["map"], description["network"], description["places"], parts["places"]
    fine, coarse = (_layer(parts["map"], name, float(sizes[name])) for name in ("fine", "coarse"))
    places = Places(_floats(arrays["positions"], 3), _floats(arrays["ups"], 3), float(scalars["spacing"]))
    graph = Graph.from_parts(network["graph"], parts["network"])
    poses, impostors, fits = (
        _floats(arrays["poses"], 4, 4),
        _floats(arrays["impostors"], 4, 4),
        _floats(arrays["impostor_fits"]),
    )
    footprints = _floats(arrays["footprints"])
    _, rows, outputs = graph.shapes()[graph.operations[-1].target]
    if len(places.ups) != len(places.positions) or (
        outputs != len(places.ups) if rows > 1 else outputs % len(places.ups)
    ):
        raise ValueError("its network and its places differ in size")
    if not len(poses) == len(impostors) == len(fits) == len(footprints) > 0:
        raise ValueError("its look-alike tables differ in size")
    return Finder(
        SensorProfile(**_with_tuples(description["sensor"])),
        SurfaceMap(fine, coarse, float(sizes["search_step"])),
        Proposer(PolarGrid(**_with_tuples(network["image"])), graph, float(network["temperature"]), places, threads),
        Calibration(
            float(scalars["tolerance"]),
            float(scalars["usual_fit"]),
            float(scalars["usual_conflict"]),
            poses,
            impostors,
            fits,
            footprints,
        ),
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
