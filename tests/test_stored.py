"""What earlier releases saved. The folders in `stored` are never built anew."""

from pathlib import Path

import numpy as np
import pytest

import bitloc
from bitloc.geometry.poses import pose_difference
from bitloc.site.storage import VERSION

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("version", range(2, VERSION + 1))
def test_a_site_of_each_format_version_opens_and_finds_its_scan(version):
    folder = STORED / f"version-{version}"
    site, scan = bitloc.Site.load(folder / "site"), bitloc.read_scan(folder / "scan.pcd")
    truth = np.loadtxt(folder / "T_map_sensor.txt")
    assert pose_difference(site.locate(scan).T_map_sensor, truth)[0] < 0.1
    assert min(pose_difference(guess.T_map_sensor, truth)[0] for guess in site.propose(scan, 3)) < 2
