"""What earlier releases saved of one simulated corridor. The folders in `stored` are never built anew."""

from pathlib import Path

import numpy as np
import pytest

import bitloc
from bitloc.geometry.poses import pose_difference
from bitloc.simulation import simulate
from bitloc.site.storage import VERSION

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("version", range(2, VERSION + 1))
def test_a_site_of_each_format_version_opens_and_finds_its_scan(version):
    site = bitloc.Site.load(STORED / f"version-{version}/site")
    later = simulate("corridor", 5, day=1, length=20, spacing=2, skew=False)
    scan, truth = np.random.default_rng(0).permutation(later[0].points)[:5000].astype("f4"), later.trajectory.poses[0]
    assert pose_difference(site.locate(scan).T_map_sensor, truth)[0] < 0.1
    assert min(pose_difference(guess.T_map_sensor, truth)[0] for guess in site.propose(scan, 3)) < 2
