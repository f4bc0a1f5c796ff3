"""Drives that are a file for each scan: plain folders, and those of KITTI, NCLT, Oxford, MulRan and nuScenes."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.scan import Scan
from bitloc.io import bins, kitti, nuscenes
from bitloc.io.faults import reading
from bitloc.io.listing import BAG_SUFFIXES, NUMBER, SCAN_SUFFIXES, names_in, parent_of
from bitloc.io.recording import Recording
from bitloc.io.scans import read_scan
from bitloc.io.tables import read_stamps, to_seconds

PLAIN, KITTI, KITTI_RAW, NCLT = "folder of scans", "KITTI odometry sequence", "KITTI raw drive", "NCLT session"
OXFORD, MULRAN, NUSCENES = "Oxford Radar RobotCar drive", "MulRan sequence", "nuScenes scene"
_HOMES = {
    "scans": PLAIN,
    "velodyne": KITTI,
    "velodyne_points/data": KITTI_RAW,
    "velodyne_sync": NCLT,
    "velodyne_left": OXFORD,
    "velodyne_right": OXFORD,
    "Ouster": MULRAN,
    "sensor_data/Ouster": MULRAN,
}
"""Where each layout keeps its scans."""
_MOST_STRAYS = 5
_NAMED_STAMP = re.compile(r"(\d+\.\d+|[1-9]\d{8,18})(\.pcd)?\.\w+$")


class FolderDrive(Recording):
    def __init__(
        self, path: Path, kind: str, folder: Path, names: Sequence[str], stamps: np.ndarray | None, deskewed: bool
    ):
        super().__init__(path, kind, len(names), stamps, deskewed)
        self.folder, self._names, self._prefix = folder, names, os.path.join(folder, "")
        headerless = [self._prefix + name for name in names if _suffix(name) == ".bin"]
        with reading(path):
            self._form = bins.form_of(headerless) if headerless else None

    @property
    def files(self) -> list[Path]:
        return [self.folder / self._names[place] for place in self.kept]

    def _read(self, place: int, stamp: float) -> Scan:
        file = self._prefix + self._names[place]
        return bins.read_bin(file, stamp, self._form) if _suffix(file) == ".bin" else read_scan(file, stamp)


def open_folder(path: Path, topic: str | None, deskewed: bool) -> FolderDrive:
    if scene := nuscenes.find_scene(path, topic):
        return FolderDrive(path, NUSCENES, *scene, _named_stamps(scene[1]), deskewed)
    if topic is not None:
        raise BitlocError(f"{path} is not a bag, so it has no topic {topic}. Leave the topic out.")
    if not path.is_dir():
        if path.suffix.lower() not in SCAN_SUFFIXES:
            raise BitlocError(
                f"{path} is not a drive. Give a bag ({', '.join(BAG_SUFFIXES[:4])}), "
                f"or a folder of {', '.join(SCAN_SUFFIXES)} files."
            )
        return FolderDrive(path, PLAIN, path.parent, [path.name], _named_stamps([path.name]), deskewed)
    folder = next((path / home for home in _HOMES if (path / home).is_dir()), path)
    whole = Path(os.path.abspath(folder))
    kind = next((kind for home, kind in _HOMES.items() if whole.match(home)), PLAIN)
    names = (kind == OXFORD and names_in(folder, (".png",))) or _scan_names(folder)
    if _suffix(names[0]) not in (".bin", ".png") or (kind == KITTI and not kitti.is_sequence(whole.parent)):
        kind = PLAIN
    stamps = _listed_stamps(folder, len(names), kind)
    stamps = _named_stamps(names) if stamps is None else stamps
    return FolderDrive(path, kind, folder, names, stamps, deskewed or kind == KITTI)


def _suffix(name: str) -> str:
    return name[-4:].lower()


def _scan_names(folder: Path) -> list[str]:
    names = names_in(folder, SCAN_SUFFIXES)
    if not names:
        inner = [sub for sub in sorted(folder.glob("sequences/*")) + sorted(folder.glob("*")) if _holds_scans(sub)]
        raise BitlocError(
            f"{folder} holds no scan files ({', '.join(SCAN_SUFFIXES)}) and no bag. "
            f"Give the folder that does{f', such as {inner[0]}' if inner else ''}."
        )
    # A merged map.pcd or map_v2.pcd often lies among the scans, which are many and named alike.
    shapes = [NUMBER.sub("0", name[:-4]) for name in names]
    usual, count = Counter(sorted(shapes, key=lambda shape: "0" not in shape)).most_common(1)[0]
    if "0" in usual and len(names) - count < min(count, _MOST_STRAYS):
        names = [name for name, shape in zip(names, shapes, strict=True) if shape == usual]
    else:
        names = [name for name, shape in zip(names, shapes, strict=True) if "0" in shape] or names
    if len({name[:-4] for name in names}) < len(names):
        kinds = " and ".join(sorted(set(map(_suffix, names))))
        raise BitlocError(f"{folder} holds the same scans as {kinds} files. Keep one kind in the folder.")
    return names


def _holds_scans(folder: Path) -> bool:
    return os.access(folder, os.R_OK) and folder.is_dir() and (
        any((folder / home).is_dir() for home in _HOMES) or bool(names_in(folder, SCAN_SUFFIXES + BAG_SUFFIXES))
    )  # fmt: skip


def _listed_stamps(folder: Path, count: int, kind: str) -> np.ndarray | None:
    name = "timestamps.txt" if kind == KITTI_RAW else "times.txt"
    file = next((f for f in (folder / name, parent_of(folder) / name) if f.is_file()), None)
    if file is None:
        return None
    stamps = kitti.read_dates(file) if kind == KITTI_RAW else read_stamps(file)
    if len(stamps) != count:
        raise BitlocError(f"{file} has {len(stamps)} stamps for the {count} scans in {folder}. Give one line a scan.")
    return stamps


def _named_stamps(names: Sequence[str]) -> np.ndarray | None:
    """Names are times when each ends in a decimal number or an epoch stamp; other whole numbers only count."""
    stamps = []
    for name in names:
        if not (match := _NAMED_STAMP.search(name)):
            return None
        stamps.append(float(match[1]))
    return to_seconds(np.array(stamps))
