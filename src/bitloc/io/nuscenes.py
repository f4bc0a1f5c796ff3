"""nuScenes: the scans of many scenes in two folders, and JSON tables that say which is which."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.errors import BitlocError
from bitloc.geometry.poses import make_pose
from bitloc.geometry.trajectory import Trajectory
from bitloc.io.listing import names_in, parent_of
from bitloc.io.tables import read_text

_HOMES = ("samples/LIDAR_TOP", "sweeps/LIDAR_TOP")
_MARK = "__LIDAR_TOP__"


def find_scene(path: Path, chosen: str | None) -> tuple[Path, list[str]] | None:
    """A folder, and one scene's files from there in order of time. Without tables, a log stands for a scene."""
    homes = [home for home in _HOMES if (path / home).is_dir()]
    if not homes and not (path.is_dir() and os.path.basename(os.path.abspath(path)) == "LIDAR_TOP"):
        return None
    names = [os.path.join(home, name) for home in homes or [""] for name in names_in(path / home, (".pcd.bin",))]
    scene_of: dict[str, str] = {}
    for tables in table_folders(path if homes else parent_of(path).parent):
        with _consulting(tables):
            titles = {row["token"]: row["name"] for row in _rows(tables, "scene")}
            samples = {row["token"]: titles[row["scene_token"]] for row in _rows(tables, "sample")}
            scene_of |= {os.path.basename(row["filename"]): samples[row["sample_token"]] for row in _sweeps(tables)}
    scenes = defaultdict(list)
    for name in sorted(names, key=lambda name: name.rpartition(_MARK)[2]):
        if _MARK in (base := os.path.basename(name)):
            scenes[scene_of.get(base, base.partition(_MARK)[0])].append(name)
    if not scenes:
        return None
    if chosen is None and len(scenes) == 1:
        (chosen,) = scenes
    if chosen is None or chosen not in scenes:
        listed = ", ".join(f"{title} ({len(scenes[title])} scans)" for title in sorted(scenes)[:10])
        raise BitlocError(
            f"{path} holds {len(scenes)} nuScenes scenes{f', and none is {chosen}' if chosen else ''}. "
            f"Choose one with --topic: {listed}{', ...' if len(scenes) > 10 else '.'}"
        )
    return path, scenes[chosen]


def is_table(file: Path) -> bool:
    return file.suffix == ".json" and (file.parent / "sample_data.json").is_file()


def table_folders(root: Path) -> list[Path]:
    return sorted(file.parent for file in root.glob("v*/sample_data.json"))


def read_poses(tables: Path, files: set[str] | None = None) -> Trajectory:
    """T_world_sensor for each LiDAR scan of the tables, or for those with these names, from any release beside them."""
    for release in [tables, *(other for other in table_folders(tables.parent) if files and other != tables)]:
        with _consulting(release):
            sweeps = [row for row in _sweeps(release) if files is None or os.path.basename(row["filename"]) in files]
            if sweeps:
                egos = {row["token"]: row for row in _rows(release, "ego_pose")}
                mounts = {row["token"]: row for row in _rows(release, "calibrated_sensor")}
                stamps, first = np.unique([row["timestamp"] / 1e6 for row in sweeps], return_index=True)
                T_world_ego = _poses([egos[row["ego_pose_token"]] for row in sweeps])
                T_ego_sensor = _poses([mounts[row["calibrated_sensor_token"]] for row in sweeps])
                return Trajectory(stamps, (T_world_ego @ T_ego_sensor)[first])
    raise BitlocError(f"The tables in {tables} list none of these scans. Give those of the scans' own release.")


def _poses(rows: list[dict[str, Any]]) -> np.ndarray:
    quat_xyzw = np.roll([row["rotation"] for row in rows], -1, axis=1)
    return make_pose(Rotation.from_quat(quat_xyzw).as_matrix(), np.array([row["translation"] for row in rows]))


def _sweeps(tables: Path) -> list[dict[str, Any]]:
    return [row for row in _rows(tables, "sample_data") if _MARK in row["filename"]]


def _rows(tables: Path, name: str) -> list[dict[str, Any]]:
    return json.loads(read_text(tables / f"{name}.json"))


@contextmanager
def _consulting(tables: Path) -> Iterator[None]:
    try:
        yield
    except BitlocError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BitlocError(f"The tables in {tables} are not nuScenes' own ({error!r}). Unpack them again.") from error
