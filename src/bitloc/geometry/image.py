"""What counts as an image."""

import numpy as np
from numpy.typing import ArrayLike

from bitloc.errors import BitlocError

LEAST_SIDE, MAX_PIXELS = 8, 16_000_000
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def check_size(height: int, width: int, name: str) -> None:
    if min(height, width) < LEAST_SIDE:
        raise BitlocError(f"{name} is {width}×{height} pixels. Give an image of at least {LEAST_SIDE} each way.")
    if height * width > MAX_PIXELS:
        raise BitlocError(f"{name} is {width}×{height} pixels. Shrink or crop it to {MAX_PIXELS // 10**6} million.")


def as_grey(image: ArrayLike, name: str) -> np.ndarray:
    """(H, W) floats in the image's own units, NaN where it is masked, transparent or not finite."""
    try:
        given: np.ma.MaskedArray = np.ma.asarray(image)
    except ValueError as error:
        raise BitlocError(f"{name} must be an array of numbers: {error}") from error
    channels = 1 if given.ndim == 2 else given.shape[2] if given.ndim == 3 else 0
    if given.dtype.kind not in "buif" or not 1 <= channels <= 4:
        raise BitlocError(
            f"{name} must be real numbers of shape (H, W), or (H, W, C) for up to four channels, "
            f"not {given.dtype} of shape {given.shape}."
        )
    check_size(given.shape[0], given.shape[1], name)
    planes = np.atleast_3d(np.ma.filled(given.astype(np.result_type(given.dtype, np.float32)), np.nan))
    with np.errstate(invalid="ignore"):
        grey = planes[..., :3] @ _LUMA if channels > 2 else planes[..., 0]
    return np.where(np.isfinite(grey) & (planes[..., -1] > 0 if channels in (2, 4) else True), grey, np.nan)
