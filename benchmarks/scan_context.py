"""The baseline: Scan Context (Kim and Kim, IROS 2018) proposes, and small_gicp's GICP refines and chooses.

A 20×60 descriptor is stored for each map scan and for copies of it 3 m to either side. All of them are compared at
all 60 turns, which finds at least what the usual ring-key shortlist would. The best five are registered to a map
prepared beforehand, and the one that overlaps most is the answer.
"""

import numpy as np
import small_gicp

from bitloc.geometry.poses import make_pose, transform, yaw_rotation
from bitloc.jit import kernel

RINGS, SECTORS = 20, 60
CANDIDATES = 5
MAP_VOXEL, SCAN_VOXEL = 0.25, 0.5
MIN_OVERLAP = 0.8  # the share of points within a metre of the map; Scan Context has no check of its own


@kernel
def describe(points, max_range, shift_y):
    """The greatest height in each cell, with unit columns."""
    heights = np.zeros((SECTORS, RINGS), np.float32)
    for p in range(len(points)):
        x, y = points[p, 0], points[p, 1] - shift_y
        ring = int(np.sqrt(x * x + y * y) * RINGS / max_range)
        if ring < RINGS:
            sector = int((np.arctan2(y, x) + 2 * np.pi) * SECTORS / (2 * np.pi)) % SECTORS
            heights[sector, ring] = max(heights[sector, ring], points[p, 2] + 2.0)
    for sector in range(SECTORS):
        heights[sector] /= max(np.sqrt(np.sum(heights[sector] ** 2)), 1e-6)
    return heights


def _thinned(points, voxel):
    return small_gicp.voxelgrid_sampling(points, voxel).points()[:, :3]


class ScanContextGicp:
    def __init__(self, max_range, descriptors, poses, surface, threads=1):
        self._saved = {"max_range": max_range, "descriptors": descriptors, "poses": poses, "surface": surface}
        self.max_range, self.poses, self.threads = float(max_range), poses, threads
        self.descriptors, self.filled = descriptors.reshape(len(poses), -1), descriptors.any(axis=2).astype(np.float32)
        self.map, self.tree = small_gicp.preprocess_points(surface, MAP_VOXEL, num_threads=threads)
        self.turns = (np.arange(SECTORS) - np.arange(SECTORS)[:, None]) % SECTORS

    @classmethod
    def of(cls, drive, trajectory):
        scans, sides = [scan.points for scan in drive], (0.0, -3.0, 3.0)
        max_range = min(80.0, np.percentile(np.linalg.norm(np.vstack(scans[::10]), axis=1), 99.5))
        descriptors = np.array([describe(points, max_range, side) for points in scans for side in sides])
        poses = np.array([pose @ make_pose(np.eye(3), (0, side, 0)) for pose in trajectory.poses for side in sides])
        merged = np.vstack(
            [transform(T, _thinned(points, 0.1)) for points, T in zip(scans, trajectory.poses, strict=True)]
        )
        return cls(max_range, descriptors, poses, _thinned(merged, MAP_VOXEL))

    def save(self, path):
        np.savez(path, **self._saved)

    @classmethod
    def load(cls, path, threads):
        return cls(**np.load(path), threads=threads)

    def track(self, points, guess):
        return self._aligned(points, [guess])[0][0].T_target_source

    def _aligned(self, points, guesses):
        source, _ = small_gicp.preprocess_points(points, SCAN_VOXEL, num_threads=self.threads)
        return [
            small_gicp.align(self.map, source, self.tree, T, "GICP", num_threads=self.threads) for T in guesses
        ], source

    def propose(self, points):
        turned = describe(points, self.max_range, 0.0)[self.turns]
        shared = self.filled @ turned.any(axis=2).T.astype(np.float32)
        similarity = self.descriptors @ turned.reshape(SECTORS, -1).T / np.maximum(shared, 1)
        best = np.argsort(-similarity.max(axis=1))[:CANDIDATES]
        return self.poses[best] @ make_pose(
            yaw_rotation(similarity[best].argmax(axis=1) * 2 * np.pi / SECTORS), np.zeros(3)
        )

    def locate(self, points):
        """T_map_sensor, or None."""
        results, source = self._aligned(points, self.propose(points))
        best = max(results, key=lambda result: (result.num_inliers, -result.error))
        return best.T_target_source if best.num_inliers >= MIN_OVERLAP * source.size() else None
