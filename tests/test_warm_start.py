"""Once a site is loaded and a tracker made, no input may make a scan wait for the compiler."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import bitloc
from bitloc import jit
from bitloc.simulation import Paint, simulate


def _read_only(values):
    return np.frombuffer(values.tobytes()).reshape(values.shape)


GUISES = (
    lambda values: values.astype(np.float32),
    lambda values: np.asfortranarray(values),
    lambda values: np.repeat(values, 2, axis=-1)[..., ::2],
    lambda values: values.astype(">f8"),
    lambda values: values.astype(np.longdouble),
    lambda values: _read_only(values.astype(np.float64)),
    lambda values: values.tolist(),
)


def loaded():
    return {(kernel.__name__, signature) for kernel in jit._kernels for signature in kernel.signatures}


def drive_in_every_guise(folder):
    """In a process of its own, where nothing has been loaded for another test."""
    street, poses = bitloc.open_drive(f"{folder}/query"), bitloc.read_trajectory(f"{folder}/query/poses.tum").poses
    elsewhere = simulate("tunnel", spacing=0.4, paint=Paint()), simulate("terrain", spacing=0.5), simulate("orchard")
    scans = [street[n] for n in range(len(GUISES))] + [drive[n] for drive in elsewhere for n in range(5)]
    site = bitloc.Site.load(f"{folder}/site")
    ready = loaded()
    for scan, guise in zip(scans, GUISES * 4, strict=False):
        site.propose(guise(scan.points))
        site.locate(guise(scan.points), near=(guise(poses[0, :3, 3]), 500))
    site.locate(np.round(scans[0].points).astype(np.int16))
    assert loaded() == ready, loaded() - ready

    trackers = bitloc.Localizer(site, np.asfortranarray(poses[0], np.float32)), bitloc.Odometry()
    ready, states = loaded(), set()
    for n, (scan, guise) in enumerate(zip(scans, GUISES * 4, strict=False)):
        given = bitloc.Scan(guise(scan.points), scan.intensity.astype(np.uint8), guise(scan.times), np.float32(n))
        for tracker in trackers:
            tracker.add_imu(n - 0.5, guise(np.zeros(3)), guise(np.array([0, 0, 9.8])))
            states.add(tracker.update(given if n % 4 else given.points, guise(poses[n]) if n < 5 else None).state)
            tracker.predict(n + 0.5)
    assert {"tracking", "searching", "coasting"} <= states
    assert loaded() == ready, loaded() - ready


def test_no_dtype_memory_order_or_scene_needs_another_kernel(town):
    code = f"from tests.test_warm_start import *; drive_in_every_guise({str(town)!r})"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)
