"""Registering two images: the network first, and the fallback where its heat is low."""

import numpy as np
from numpy.typing import ArrayLike

from bitloc.geometry.image import as_grey
from bitloc.registration.filters import block_means, enlarged, warped
from bitloc.registration.images import network
from bitloc.registration.images.evidence import CELL
from bitloc.registration.images.fallback import find_homography, flow_through
from bitloc.registration.images.result import FALLBACK, NETWORK, TILE, UNOBSERVABLE, ImageRegistration

_WARM, _SURE = 0.5, 0.8
_LEVELS_AFTER_FALLBACK = 3


def register_images(source: ArrayLike, target: ArrayLike) -> ImageRegistration:
    """Find where each pixel of the source lies in the target, and how far that can be trusted.

    Images are grey or colour arrays in any units, and may differ in size. NaN marks a pixel that is not known.
    """
    mine, theirs = as_grey(source, "The source"), as_grey(target, "The target")
    levels = network.levels_for(mine.shape + theirs.shape)
    flow, heat = _by_network(mine, theirs, levels)
    warmth = _by_tile(heat)
    method, homography = np.where(warmth >= _WARM, NETWORK, UNOBSERVABLE).astype(np.uint8), None
    # Nothing can place what has left the picture, so a cold rim is no reason to fall back.
    inside = _by_tile(warped(np.ones((1, *theirs.shape), np.float32), flow, 0)[0]) > 0.9
    if (inside & (warmth < _WARM)).any() or method.mean() < 0.5:
        homography = find_homography(mine, theirs, flow, heat > _SURE)
    if homography is not None:
        # The scene need not be a plane, so the network mends what the homography leaves, and judges the outcome.
        rest, new_heat = _by_network(mine, _seen_through(theirs, homography, flow), min(levels, _LEVELS_AFTER_FALLBACK))
        new_warmth = _by_tile(new_heat)
        taken = (warmth < _WARM) & (new_warmth > warmth - 0.1)
        flow, heat = np.where(taken, flow_through(homography, rest), flow), np.where(taken, new_heat, heat)
        method[taken & (new_warmth >= _WARM)] = FALLBACK
    return ImageRegistration(np.ascontiguousarray(flow.transpose(1, 2, 0)), heat, method, homography)


def _by_network(source: np.ndarray, target: np.ndarray, levels: int) -> tuple[np.ndarray, np.ndarray]:
    match = network.estimate(source, target, levels, 1)  # a second pass at the finest level gains next to nothing
    heat = enlarged(match.heat[None], CELL, *source.shape)[0]
    return enlarged(match.flow, CELL, *source.shape), heat.clip(0, 1) * np.isfinite(source)


def _seen_through(image: np.ndarray, homography: np.ndarray, like: np.ndarray) -> np.ndarray:
    planes = np.array([image, np.ones_like(image)], np.float32)
    values, inside = warped(planes, flow_through(homography, np.zeros_like(like)), 0)
    return np.where(inside > 0, values, np.nan)


def _by_tile(values: np.ndarray) -> np.ndarray:
    """Each pixel's tile's mean."""
    means = block_means(values[None], TILE)[0]
    return means.repeat(TILE, 0).repeat(TILE, 1)[: values.shape[0], : values.shape[1]]
