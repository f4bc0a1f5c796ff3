"""Sites that are damaged behind good checksums, so that only the checks of their structure stand before the kernels."""

import json
import math
from contextlib import suppress

import numpy as np

import bitloc
from bitloc.site import storage
from tests.fuzz.mutations import mutated


def reseal(source, folder, rng):
    """Save a copy of a site with one array, or its description, changed."""
    description, parts = storage.read(source)
    del description["files"]
    if rng.random() < 0.5:
        arrays = rng.choice(list(parts.values()))
        name = rng.choice(sorted(arrays))
        arrays[name] = _changed(arrays[name], rng)
    else:
        key = rng.choice(sorted(description))
        description[key] = _changed_json(description[key], rng)
    storage.write(folder, description, parts)


def read_site(folder, scan, position):
    site = bitloc.Site.load(folder)
    estimate = site.locate(scan, (position, 5.0) if site.finder.needs_hint else None)
    assert estimate.T_map_sensor is None or np.isfinite(estimate.T_map_sensor).all()
    assert str(site) and np.isfinite(site.bounds()).all()


def _changed(array, rng):
    if rng.random() < 0.25:
        return rng.choice((array[:0], array[1:], array[::-1], array.ravel(), array.T, array.astype("i2"), 0 * array))
    content, row = mutated(array.tobytes(), rng), math.prod(array.shape[1:])
    count = len(content) // array.itemsize // row * row
    return np.frombuffer(content, array.dtype, count).reshape(-1, *array.shape[1:])


def _changed_json(value, rng):
    while True:
        with suppress(ValueError, RecursionError):
            if (changed := json.loads(mutated(json.dumps(value, indent=0).encode(), rng))) != value:
                return changed
