"""The sensor to render with when no drive shows one: a named model, a sample scan, or many at once."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.scan import Scan
from bitloc.mapping.survey import Survey, survey_sample
from bitloc.site.sensor import SensorProfile


class Model(NamedTuple):
    low_deg: float
    high_deg: float
    azimuth_deg: float = 360.0


# Fields of view from the makers' data sheets.
MODELS = {
    "velodyne-vlp16": Model(-15, 15),
    "velodyne-vlp32": Model(-25, 15),
    "velodyne-hdl32": Model(-30.7, 10.7),
    "velodyne-hdl64": Model(-24.9, 2),
    "ouster-os0": Model(-45, 45),
    "ouster-os1": Model(-22.5, 22.5),
    "ouster-os2": Model(-11.25, 11.25),
    "hesai-xt32": Model(-16, 15),
    "hesai-pandar64": Model(-25, 15),
    "robosense-rs16": Model(-15, 15),
    "livox-mid360": Model(-7, 52),
    "livox-mid70": Model(-35, 35, 70),
    "livox-avia": Model(-38.5, 38.5, 70),
}
HEIGHT_M, _HEIGHT_SPREAD_M = 1.2, 0.85
_KINDS, _RAYS_A_KIND = 40, 8000
_MAX_RANGE_M = 80.0


def named(name: str) -> Model:
    wanted = "".join(filter(str.isalnum, name.lower()))
    for known, model in MODELS.items():
        if wanted in (known.replace("-", ""), known.partition("-")[2]):
            return model
    raise BitlocError(f"There is no sensor or scan file {name!r}. Give a scan, or one of: {', '.join(MODELS)}.")


def assumed_survey(sensor: Model | Scan | None, scale: float) -> Survey:
    """`scale` is the site's, as rendering found it. A sample may be from elsewhere, so its own is not used."""
    if isinstance(sensor, Scan):
        found = survey_sample(sensor)
        reach = min(max(found.sensor.max_range, 4 * scale), 10 * scale)
        profile = replace(found.sensor, scale=scale, min_range=scale / 12, max_range=reach)
        return Survey(profile, np.eye(3)[2], found.directions)
    rng = np.random.default_rng(0)
    # A view is a run of the pool's rays, so each gets one of these fields, or parts of two.
    models = [sensor or Model(rng.uniform(-32, -7), rng.uniform(2, 36)) for _ in range(_KINDS)]
    profile = SensorProfile(
        up=(0.0, 0.0, 1.0),
        height=HEIGHT_M,
        max_tilt_deg=28.0,
        azimuth_deg=models[0].azimuth_deg,
        elevation_deg=(float(min(m.low_deg for m in models)), float(max(m.high_deg for m in models))),
        min_range=scale / 12,
        max_range=min(_MAX_RANGE_M, 10 * scale),
        scale=scale,
        sweep=None,
        height_spread=_HEIGHT_SPREAD_M,
    )
    return Survey(profile, np.eye(3)[2], np.vstack([rays(model, _RAYS_A_KIND, rng) for model in models]))


def rays(model: Model, count: int, rng: np.random.Generator) -> np.ndarray:
    """Unit directions, denser near the horizon, where those that survive a scan's thinning are."""
    low, high = np.arcsinh([model.low_deg / 10, model.high_deg / 10])
    elevation = np.radians(10 * np.sinh(rng.uniform(low, high, count)))
    azimuth = np.radians(model.azimuth_deg) * rng.uniform(-0.5, 0.5, count)
    return np.column_stack(
        [np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)]
    )
