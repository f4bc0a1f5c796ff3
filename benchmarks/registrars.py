"""bitloc and its peers, each as a function of source, target, guess and threads. They import only what they need.

    python -m benchmarks.registrars NAME FOLDER

runs one of them over the pairs saved in a folder, in a process of its own so that its peak memory can be read.
"""

import re
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

VOXEL, REACH = 0.25, 1.0


def ours(source, target, guess, threads):
    import bitloc

    return bitloc.register(source, target, guess, threads=threads).T_target_source


def gicp(kind, source, target, guess, threads):
    import small_gicp

    options = {"downsampling_resolution": VOXEL, "max_correspondence_distance": REACH, "num_threads": threads}
    return small_gicp.align(target, source, guess, kind, **options).T_target_source


def kiss(source, target, guess, threads):
    """One step of its odometry, with voxels for a 50 m sensor and the threshold that suits a prior good to 0.5 m."""
    from kiss_icp.mapping import VoxelHashMap
    from kiss_icp.registration import Registration
    from kiss_icp.voxelization import voxel_down_sample

    local_map, voxel = VoxelHashMap(0.5, 100.0, 20), 0.5
    local_map.add_points(voxel_down_sample(target, 0.5 * voxel))
    points = voxel_down_sample(voxel_down_sample(source, 0.5 * voxel), 1.5 * voxel)
    return Registration(500, 1e-4, threads).align_points_to_map(points, local_map, guess, 1.5, 0.5)


def kiss_odometry(deskew, threads):
    """A function from each scan of a drive to its pose, with KISS-ICP's defaults."""
    from kiss_icp.config import load_config
    from kiss_icp.kiss_icp import KissICP

    config = load_config(None)
    config.registration.max_num_threads, config.data.deskew = threads, deskew
    peer = KissICP(config)

    def step(scan):
        peer.register_frame(scan.points, np.zeros(0) if scan.times is None else scan.times)
        return peer.last_pose.copy()

    return step


def open3d_planes(source, target, guess, threads):
    import open3d as o3d

    moving, fixed = (
        o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points)).voxel_down_sample(VOXEL)
        for points in (source, target)
    )
    fixed.estimate_normals(o3d.geometry.KDTreeSearchParamKNN(20))
    icp = o3d.pipelines.registration
    return icp.registration_icp(moving, fixed, REACH, guess, icp.TransformationEstimationPointToPlane()).transformation


METHODS = {
    "bitloc": ours,
    "small_gicp GICP": partial(gicp, "GICP"),
    "small_gicp VGICP": partial(gicp, "VGICP"),
    "KISS-ICP": kiss,
    "Open3D point-to-plane": open3d_planes,
}


def main(name, folder):
    poses, seconds = [], []
    for n, file in enumerate(sorted(Path(folder).glob("pair-*.npz"))):
        with np.load(file) as saved:
            pair = saved["source"], saved["target"], saved["guess"]
        for _ in range(1 if n else 2):
            start = time.perf_counter()
            pose = METHODS[name](*pair, 1)
        seconds.append(time.perf_counter() - start)
        poses.append(np.array(pose))
    peak_kb = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    np.savez(Path(folder) / "answers.npz", poses=poses, seconds=seconds, peak_mb=peak_kb / 1000)


if __name__ == "__main__":
    main(*sys.argv[1:])
