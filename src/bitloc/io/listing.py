"""Finding files by their names."""

import os
import re
from pathlib import Path

SCAN_SUFFIXES = (".pcd", ".ply", ".bin", ".las", ".laz")
BAG_SUFFIXES = (".bag", ".bag.active", ".mcap", ".db3", ".mcap.zstd", ".db3.zstd")
NUMBER = re.compile(r"(\d+)(\.\d+)?")


def names_in(folder: Path, suffixes: tuple[str, ...]) -> list[str]:
    """The files that end so and are not hidden, in numeric order."""
    with os.scandir(folder) as entries:
        names = [e.name for e in entries if e.name.lower().endswith(suffixes) and e.name[0] != "." and e.is_file()]
    return sorted(names, key=_numeric_order)


def bag_files(path: Path) -> list[Path]:
    """The parts of the bag that a path stands for; none if it is no bag, or holds scan files with a bag among them."""
    if not path.is_dir():
        return [path] if path.name.lower().endswith(BAG_SUFFIXES) else []
    names = names_in(path, BAG_SUFFIXES)
    if names and ((path / "scans").is_dir() or len(names_in(path, SCAN_SUFFIXES)) > len(names) + 1):
        return []
    copies = {f"{name}.zstd" for name in names} | {
        name.replace(".bag", ".orig.bag") for name in names if ".bag" in name
    }
    return [path / name for name in names if name not in copies]  # playing and reindexing each leave one behind


def parent_of(path: Path) -> Path:
    """Also of `.`, and without following links."""
    return Path(os.path.abspath(path)).parent


def _numeric_order(name: str) -> list[str | int | float]:
    parts: list = NUMBER.split(name)
    parts[1::3], parts[2::3] = map(int, parts[1::3]), [float(decimals or 0) for decimals in parts[2::3]]
    return parts
