"""One homography for the whole image, by SIFT and RANSAC. It reaches turns and shifts that the network does not."""

import math
import warnings
from types import ModuleType

import numpy as np

from bitloc.errors import BitlocWarning

_RATIO, _INLIER_PIXELS, _LEAST_INLIERS = 0.75, 3.0, 12
_LONGEST_SIDE, _FEATURES = 1024, 2000
_EXPLAINED, _LEAST_SURE = 0.9, 0.25  # shares of the sure pixels, and of all


def find_homography(source: np.ndarray, target: np.ndarray, flow: np.ndarray, sure: np.ndarray) -> np.ndarray | None:
    """From the source's pixels to the target's. SIFT is spared if one explains the (2, H, W) flow where `sure`."""
    try:
        import cv2
    except ImportError:
        message = "The SIFT fallback needs OpenCV. In bitloc's source folder, run: pip install '.[images]'"
        warnings.warn(message, BitlocWarning, stacklevel=3)
        return None
    stride = max(round(math.sqrt(sure.size / _FEATURES)), 1)
    y, x = (stride * axis for axis in np.nonzero(sure[::stride, ::stride]))
    places, least = np.column_stack([x, y]).astype(np.float32), max(_EXPLAINED * len(x), _LEAST_SURE * _FEATURES)
    homography = _by_ransac(cv2, places, places + flow[:, y, x].T, 1.0, least)
    return by_sift(cv2, source, target) if homography is None else homography


def by_sift(cv2: ModuleType, source: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    def features(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shrink = min(_LONGEST_SIDE / max(image.shape), 1.0)
        size = np.ceil(np.multiply(image.shape[::-1], shrink)).astype(int)
        small = cv2.resize(_in_bytes(image), size.tolist(), interpolation=cv2.INTER_AREA)
        points, descriptors = cv2.SIFT.create(_FEATURES).detectAndCompute(small, None)
        return (np.reshape([point.pt for point in points], (-1, 2)) + 0.5) * image.shape[::-1] / size - 0.5, descriptors

    (mine, my_looks), (theirs, their_looks) = features(source), features(target)
    if min(len(mine), len(theirs)) < _LEAST_INLIERS:
        return None
    # Keyed by the target's feature: many matches to one would support a homography that shrinks all to a point.
    pairs = {
        tuple(theirs[best.trainIdx]): mine[best.queryIdx]
        for best, second in cv2.BFMatcher().knnMatch(my_looks, their_looks, 2)
        if best.distance < _RATIO * second.distance
    }
    reach = _INLIER_PIXELS * max(max(target.shape) / _LONGEST_SIDE, 1.0)
    return _by_ransac(cv2, np.array(list(pairs.values())), np.array(list(pairs)), reach, _LEAST_INLIERS)


def _by_ransac(cv2: ModuleType, mine: np.ndarray, theirs: np.ndarray, reach: float, least: float) -> np.ndarray | None:
    if len(mine) < least:
        return None
    homography, inliers = cv2.findHomography(mine, theirs, cv2.RANSAC, reach)
    return homography if homography is not None and inliers.sum() >= least else None


def flow_through(homography: np.ndarray, first: np.ndarray) -> np.ndarray:
    """The (2, H, W) flow of the flow `first` followed by the homography."""
    grid = np.indices(first.shape[1:], np.float32)[::-1]
    x, y = grid + first
    u, v, depth = (a * x + b * y + c for a, b, c in homography.tolist())
    return np.array([u, v]) / np.copysign(np.maximum(abs(depth), 1e-6), depth) - grid


def _in_bytes(image: np.ndarray) -> np.ndarray:
    known = image[np.isfinite(image)]
    low, middle, high = np.percentile(known[:: len(known) // 20_000 + 1], (0.2, 50, 99.8)) if len(known) else (0, 0, 0)
    return ((np.nan_to_num(image, nan=middle) - low) * (255 / (high - low or 1))).clip(0, 255).astype(np.uint8)
