"""Image files, and the file that holds the result of registering two."""

import warnings
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from bitloc.errors import BitlocError
from bitloc.geometry.image import check_size
from bitloc.io.drafts import drafted
from bitloc.io.faults import reading
from bitloc.io.oxford import is_scan

_SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".pgm", ".ppm", ".pnm"}
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM")
_FIELDS = ("flow", "observability", "method")


def is_image(path: Path) -> bool:
    """Oxford's raw scans are PNG files too, and are not images."""
    if path.suffix.lower() != ".png":
        return path.suffix.lower() in _SUFFIXES
    with reading(path), _opened(path) as image:
        return not (is_scan(image) and image.width > 5 * image.height)


def read_image(path: Path) -> np.ndarray:
    """As a viewer shows it: (H, W) at its own depth, or (H, W, 4) RGBA."""
    with reading(path, SyntaxError), _opened(path) as image:
        check_size(image.height, image.width, "it")
        upright = ImageOps.exif_transpose(image) or image
        return np.asarray(upright if upright.mode[0] in "IF" or upright.mode == "L" else upright.convert("RGBA"))


def check_flow_destination(path: Path) -> None:
    if path.suffix.lower() != ".npz" or not path.parent.is_dir():
        raise BitlocError(f"Cannot write {path}: for images, give a name that ends in .npz, in a folder that exists.")
    if path.exists() and not _holds_flow(path):
        raise BitlocError(f"{path} is not the result of registering images, so it was left alone. Give another name.")


def write_flow(path: Path, *arrays: np.ndarray) -> None:
    check_flow_destination(path)
    with drafted(path) as draft, draft.open("wb") as stream:
        np.savez(stream, **dict(zip(_FIELDS, arrays, strict=True)))  # type: ignore[arg-type]


def _holds_flow(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with reading(path, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.namelist() == [f"{name}.npy" for name in _FIELDS]


def _opened(path: Path) -> Image.Image:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # `check_size` is stricter
            return Image.open(path, formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise BitlocError("it has far too many pixels. Shrink or crop it.") from error
    except Image.UnidentifiedImageError as error:
        raise BitlocError(f"it is damaged, or none of {', '.join(_FORMATS)}. Save it as one of those.") from error
