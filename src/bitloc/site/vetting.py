"""Whether what a site's files hold could have come from a build. Checksums show only that it is what was saved.

The limits are far wider than any build's. They keep the kernels, which check no bounds, within their arrays.
"""

from dataclasses import is_dataclass
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from bitloc.geometry.polar import BANDS, COLUMNS, RINGS, PolarGrid
from bitloc.geometry.range_image import CHANNELS, PoseCode, RangeGrid
from bitloc.registration.surface_map import SurfaceMap
from bitloc.registration.terrain.landmarks import KINDS
from bitloc.site.calibration import Calibration
from bitloc.site.check import SelfCheck
from bitloc.site.places import Places
from bitloc.site.sensor import SensorProfile
from bitloc.site.storage import Arrays

_FAR_M = 1e6  # in the local frame


def vet_description(description: dict[str, Any]) -> None:
    _require(_conforms(description["check"], SelfCheck), "self-check")
    frame = np.array(description["T_map_local"], np.float64).reshape(4, 4)
    _require(_within(frame, 1e12) and _are_rigid(frame), "frame")
    _require(_conforms(sensor := description["sensor"], SensorProfile) and _is_sensor(sensor), "sensor")
    if network := description.get("network"):
        _require(_conforms(network["image"], PolarGrid) and _is_polar(network["image"]), "network's image")
        graph = network["graph"]
        sizes = [op[key] for op in graph["operations"] for key in ("kernel", "stride") if key in op]
        _require(_conforms([graph["columns"], graph["channels"], *sizes], tuple[int, ...]), "network")
        _require(graph["columns"] == network["image"]["sector"][1] and 0 <= network["temperature"] < 1e6, "network")
    if network := description.get("diffusion"):
        image, code = network["image"], network["poses"]
        _require(_conforms(image, RangeGrid) and _conforms(code, PoseCode), "network's image")
        sides, (down, up) = (image["rows"], image["columns"]), (image["down_deg"], image["up_deg"])
        _require(0 < min(sides) <= max(sides) <= 4096 and -180 < down < up < 180, "network's image")
        scalings = ((image["mean"], image["deviation"], CHANNELS), (code["centre"], code["spread"], 3))
        for middle, spread, size in scalings:
            _require(len(middle) == size and _within([middle, spread], _FAR_M) and min(spread) > 1e-3, "network")


def vet_places(places: Places, calibration: Calibration) -> None:
    upright = _within(np.linalg.norm(places.ups.clip(-9, 9), axis=1) - 1, 0.01) and places.ups[:, 2].min() > -0.999
    _require(_within(places.positions, _FAR_M) and upright and 1e-3 < places.spacing < 1e3, "places")
    poses = np.vstack([calibration.poses, calibration.impostors])
    numbers = [calibration.usual_fit, calibration.usual_conflict, *calibration.impostor_fits, *calibration.footprints]
    _require(_within(poses, _FAR_M) and _are_rigid(poses), "look-alikes")
    _require(_within(numbers, 1e9) and 1e-3 < calibration.tolerance < 10, "look-alikes")


def vet_map(surfaces: SurfaceMap) -> None:
    fine, coarse, step = surfaces.fine, surfaces.coarse, surfaces.search_step
    _require(1e-3 < fine.voxel < 100 and 1e-3 < coarse.voxel < 100 * step and 0.1 < step < 100, "map's grain")
    pages = max(layer.tiles.corners.max() for layer in (fine, coarse))
    _require(pages < 1 << 15 and _within([fine.extent, coarse.extent], _FAR_M), "map's extent")


def vet_terrain(arrays: Arrays) -> None:
    known, kinds, floats = arrays["known"], arrays["kinds"], [arrays[n] for n in ("nodes", "grid", "spots", "bends")]
    typed = known.dtype == bool and kinds.dtype == np.int64 and arrays["prints"].dtype.kind == "f"
    _require(typed and min(known.shape) > 1 and set(kinds.tolist()) <= set(range(len(KINDS))), "terrain")
    _require(all(each.dtype.kind == "f" and _within(each, _FAR_M) for each in floats), "terrain")
    _require(0.1 < arrays["grid"][2] < 1e3, "terrain")


def _is_sensor(sensor: dict[str, Any]) -> bool:
    others = [np.ravel(value) for name, value in sensor.items() if name != "sweep"]
    return (
        _within(np.concatenate(others), 1e4)
        and _within(sensor["sweep"] or 0, 1e12)
        and _within(np.linalg.norm(sensor["up"]) - 1, 0.01)
        and 0.1 < sensor["scale"] < 1e3
        and min(sensor["min_range"], sensor["max_range"], sensor["max_tilt_deg"]) >= 0
    )


def _is_polar(image: dict[str, Any]) -> bool:
    rings, bands, (first, count) = image["ring_edges"], image["band_edges"], image["sector"]
    sized = (len(rings), len(bands)) == (RINGS + 1, BANDS - 1) and abs(first) <= COLUMNS and 0 < count <= COLUMNS
    return sized and _within(rings + bands, 1e4) and rings[-1] > 1e-3 and bands[-1] > bands[0] + 1e-3


def _conforms(value: Any, hint: Any) -> bool:
    """Whether a value from JSON is of a type: a dataclass, a tuple or sequence, a choice, or a plain one."""
    if is_dataclass(hint):
        hints = get_type_hints(hint)
        return isinstance(value, dict) and all(_conforms(each, hints[name]) for name, each in value.items())
    if isinstance(hint, UnionType):
        return any(_conforms(value, choice) for choice in get_args(hint))
    if (origin := get_origin(hint)) and isinstance(value, list):
        items = get_args(hint) if origin is tuple and ... not in get_args(hint) else get_args(hint)[:1] * len(value)
        return len(items) == len(value) and all(map(_conforms, value, items))
    if type(value) is int:
        return hint in (int, float) and abs(value) < 1 << 53
    return hint in (float, str, bool, NoneType) and type(value) is hint


def _within(values: Any, limit: float) -> bool:
    return bool((abs(np.asarray(values, np.float64)) <= limit).all())


def _are_rigid(poses: np.ndarray) -> bool:
    turns = poses[..., :3, :3]
    return _within(turns @ turns.swapaxes(-1, -2) - np.eye(3), 0.02) and _within(poses[..., 3, :] - (0, 0, 0, 1), 1e-3)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"no build could have made its {what}")
