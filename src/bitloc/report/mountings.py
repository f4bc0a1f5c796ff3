"""Mountings that are given as files."""

from dataclasses import replace
from pathlib import Path

from bitloc.io.matrices import read_pose
from bitloc.tracking.settings import Settings


def with_mountings(settings: Settings, mounting: str | None, imu_mounting: str | None) -> Settings:
    """Pose files with T_base_sensor and T_imu_sensor, where given, override the settings."""
    if mounting:
        settings = replace(settings, T_base_sensor=read_pose(Path(mounting)))
    return replace(settings, R_imu_lidar=read_pose(Path(imu_mounting))[:3, :3]) if imu_mounting else settings
