"""Map clouds: one file, or a folder of tiles, read a chunk at a time."""

import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
import yaml

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.io.fields import scan_from_fields
from bitloc.io.listing import BAG_SUFFIXES, names_in, parent_of
from bitloc.io.records import MAX_MAP_POINTS, Fields
from bitloc.io.scans import open_cloud
from bitloc.io.tables import read_text

_SUFFIXES = (".pcd", ".ply", ".las", ".laz")
_AUTOWARE_MAP, _AUTOWARE_TILES = "pointcloud_map.pcd", "pointcloud_map_metadata.yaml"
_CHUNK = 1_000_000
_COARSE_STEP_M = 0.015  # float32 is this coarse from 131 km on
_TILES_TRIED, _POINTS_TRIED = 6, 200_000


@dataclass(frozen=True)
class MapCloud:
    files: tuple[Path, ...]
    count: int
    """Stored points, with any invalid ones."""

    def chunks(self) -> Iterator[np.ndarray]:
        """Valid (N, 3) float64 points, at most a million at a time. No chunk is empty, or spans two files."""
        warned = False
        for file in self.files:
            with open_cloud(file, MAX_MAP_POINTS) as stored:
                for fields in stored.blocks(_CHUNK):
                    points = _points(fields)
                    if not warned and (step := _rounding_step(points)) > _COARSE_STEP_M:
                        warned = True
                        warnings.warn(
                            f"{file} holds map coordinates as float32, which has rounded them to steps of "
                            f"{step:.2g} m. Export it again as float64 or LAS, or about a nearby origin.",
                            BitlocWarning,
                            stacklevel=2,
                        )
                    if len(points):
                        yield points


def is_map_cloud(path: str | os.PathLike[str]) -> bool:
    """Whether the path is one cloud, an Autoware map, or a folder of tiles, rather than a drive."""
    path = Path(path)
    if not path.is_dir():
        return path.suffix.lower() in _SUFFIXES
    if _autoware_files(path):
        return True
    files = _clouds_in(path)
    if len(files) == 1:
        return not (names_in(path, (*BAG_SUFFIXES, ".bin")) or any(map(Path.is_dir, path.iterdir())))
    return len(files) > 1 and not (path / "times.txt").exists() and _are_tiles(files)


def open_map(path: str | os.PathLike[str]) -> MapCloud:
    """Every header is checked now; points are read when asked for."""
    path = Path(path)
    files = (_autoware_files(path) or _clouds_in(path)) if path.is_dir() else [path] * is_map_cloud(path)
    if not files:
        raise BitlocError(
            f"{path} holds no map cloud ({', '.join(_SUFFIXES)}). Give the map's file, or its tiles' folder."
        )
    count = 0
    for file in files:
        with open_cloud(file, MAX_MAP_POINTS) as stored:
            count += stored.points
    if count > MAX_MAP_POINTS:
        raise BitlocError(f"The tiles in {path} hold {count:,} points; the limit is {MAX_MAP_POINTS:,}. Thin them.")
    return MapCloud(tuple(files), count)


def _clouds_in(folder: Path) -> list[Path]:
    return [folder / name for name in names_in(folder, _SUFFIXES)]


def _autoware_files(folder: Path) -> list[Path]:
    """Tiles lie in the folder of their list, or in a folder beside it, which may be named like the single file."""
    if (folder / _AUTOWARE_MAP).is_file():
        return [folder / _AUTOWARE_MAP]
    inside, beside = folder / _AUTOWARE_TILES, parent_of(folder) / _AUTOWARE_TILES
    if listing := next((file for file in (inside, beside) if file.is_file()), None):
        names = _listed_tiles(listing)
        homes = [folder, *sorted(filter(Path.is_dir, folder.iterdir()))] if listing == inside else [folder]
        for home in homes:
            if tiles := [file for file in _clouds_in(home) if file.name in names]:
                if missing := sorted(names - {tile.name for tile in tiles}):
                    message = f"{home} lacks {len(missing)} of the tiles that {listing} lists, such as {missing[0]}."
                    warnings.warn(message, BitlocWarning, stacklevel=3)
                return tiles
        if listing == inside:
            raise BitlocError(f"None of the tiles that {listing} lists is in {folder}. Copy them there.")
    homes = [folder / _AUTOWARE_MAP, (folder / _AUTOWARE_MAP).with_suffix("")]
    return next((_clouds_in(home) for home in homes if home.is_dir()), [])


def _listed_tiles(listing: Path) -> set[str]:
    text = read_text(listing)
    try:
        entries = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise BitlocError(f"{listing} is not YAML. Mend it, or remove it to use every tile.") from error
    if not isinstance(entries, dict):
        raise BitlocError(f"{listing} does not list tiles as `name.pcd: [x, y]`. Mend it, or remove it.")
    return {Path(str(name)).name for name in entries if Path(str(name)).suffix.lower() in _SUFFIXES}


def _are_tiles(files: list[Path]) -> bool:
    """Scans that follow one another cover nearly the same ground, in any frame. Tiles share none."""
    boxes = []
    for file in files[max(0, (len(files) - _TILES_TRIED) // 2) :][:_TILES_TRIED]:
        with suppress(BitlocError), open_cloud(file, MAX_MAP_POINTS) as stored:
            ground = _points(next(stored.blocks(_POINTS_TRIED)))[:, :2]
            if len(ground) and np.ptp(ground, axis=0).min() > 0:
                boxes.append(np.array([ground.min(axis=0), ground.max(axis=0)]))
    return len(boxes) > 1 and all(
        (np.minimum(a[1], b[1]) - np.maximum(a[0], b[0])).clip(0).prod()
        < 0.2 * min((a[1] - a[0]).prod(), (b[1] - b[0]).prod())
        for a, b in combinations(boxes, 2)
    )


def _points(fields: Fields) -> np.ndarray:
    """A map's point times span its whole survey, so must not be used to drop strays."""
    return scan_from_fields({axis: fields[axis] for axis in "xyz"} if fields.keys() >= set("xyz") else fields).points


def _rounding_step(points: np.ndarray) -> float:
    """The step of float32 at the points, if they went through it: also when later saved as float64 or as text."""
    sample = points[:: max(1, len(points) // 1000)]
    if len(sample) < 20:
        return 0.0
    values = sample[:, np.median(abs(sample), axis=0).argmax()]
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = values.astype(np.float32)
        step = float(np.spacing(np.median(abs(narrow))))
        on_a_coarser_grid = not (narrow % (2 * step)).any()
        return step if (abs(narrow - values) < 0.03 * step).all() and not on_a_coarser_grid else 0.0
