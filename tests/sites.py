"""Drives to build sites from, and ways to compare the results."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc import Scan, Trajectory
from bitloc.geometry.poses import invert, make_pose, transform


@dataclass
class Altered:
    """A drive with `change` applied to each scan."""

    drive: object
    change: object = lambda scan: scan
    stamps_assumed: bool = False
    deskewed: bool = False

    @property
    def stamps(self):
        return self.drive.stamps

    def __len__(self):
        return len(self.drive)

    def __getitem__(self, index):
        return self.change(self.drive[index])


def turned(rotation_deg, translation=(0, 0, 0)):
    return make_pose(Rotation.from_euler("xyz", rotation_deg, degrees=True).as_matrix(), np.array(translation, float))


def remounted(drive, T_new_old, T_map_world):
    scans = Altered(drive, lambda scan: Scan(transform(T_new_old, scan.points), None, scan.times, scan.stamp))
    return scans, Trajectory(drive.stamps, T_map_world @ drive.trajectory.poses @ invert(T_new_old))


@dataclass
class Listed:
    scans: list
    stamps_assumed = deskewed = False

    @property
    def stamps(self):
        return np.array([scan.stamp for scan in self.scans])

    def __len__(self):
        return len(self.scans)

    def __getitem__(self, index):
        return self.scans[index]


def contents(folder):
    return {
        file.name: file.read_bytes() for file in folder.iterdir() if file.name not in (".bitloc.lock", "report.html")
    }
