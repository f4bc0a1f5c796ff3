import numpy as np
import pytest
from scipy.spatial import KDTree

from bitloc import BitlocError
from bitloc.geometry.deskewing import deskew
from bitloc.geometry.poses import transform
from bitloc.simulation import SCENES, SpinningSensor, raycast, simulate
from bitloc.simulation.world import World, solid


def cast(world, origin, directions, movers=(), velocities=(), times=0.0):
    count = len(directions)
    return raycast.cast(
        np.tile(np.array(origin, float), (count, 1)), np.array(directions, float), np.zeros(count) + times,
        np.ones(count), 60.0,
        *world.packed, np.array(movers).reshape(-1, raycast.ROW), np.array(velocities, float).reshape(-1, 3),
    )[0]  # fmt: skip


def test_ranges_equal_marching_along_each_ray():
    rng = np.random.default_rng(0)
    world = World((60, 60), rng, relief=0.7, hill_m=8)
    for x, y in rng.uniform(3, 25, (10, 2)):
        world.box((x, y, -1), rng.uniform(1, 5, 3), x)
        world.post((60 - x, y, -1), 0.8, 6)
        world.blob((x, 60 - y, 1), rng.uniform(1, 3, 3))
    directions = rng.normal(0, (1, 1, 0.15), (200, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    origin, steps, solids = np.array([30, 30, 4.0]), np.arange(0, 60, 0.01), world.packed[0]
    expected = []
    for direction in directions:
        points = origin + steps[:, None] * direction
        local = np.einsum("sij,pj->spi", solids[:, :12].reshape(-1, 3, 4), np.column_stack([points, 1 + 0 * steps]))
        sizes = [
            abs(local).max(2),
            np.maximum(np.hypot(local[..., 0], local[..., 1]), abs(local[..., 2])),
            np.linalg.norm(local, axis=2),
        ]
        inside = (np.choose(solids[:, raycast.SHAPE, None].astype(int), sizes) < 1).any(0) | (
            points[:, 2] < world.ground(points[:, :2])
        )
        expected.append(steps[inside.argmax()] if inside.any() else np.inf)
    assert (
        np.isclose(cast(world, origin, directions), expected, atol=0.1).mean() > 0.98
    )  # the march can step over a corner
    assert 50 < np.isfinite(expected).sum() < 190


def test_a_mover_is_where_it_is_at_each_rays_time():
    car = solid(raycast.BOX, np.array([20.0, 10, 1]), np.ones(3), np.eye(3), 0.5)
    ranges = cast(
        World((40, 20), np.random.default_rng(0)), (10, 10, 1), [(1, 0, 0)] * 2, [car], [(10, 0, 0)], np.array([0, 0.1])
    )
    assert ranges == pytest.approx([9, 10])


@pytest.mark.parametrize("kind", SCENES)
def test_every_scene_gives_the_same_full_scans_each_time(kind):
    first, again = (simulate(kind, 3, spacing=10)[2] for _ in range(2))
    assert len(first) > 5000 and first.intensity.std() > 3 and 0.09 < first.times.max() < 0.1
    assert np.array_equal(first.points, again.points)


def test_a_narrow_sensor_keeps_to_its_cone():
    points = simulate("courtyard")[0].points
    assert np.degrees(np.arccos(points[:, 0] / np.linalg.norm(points, axis=1))).max() == pytest.approx(35, abs=0.2)


def test_a_sweep_is_bent_by_exactly_the_sensors_motion():
    drive = simulate("corridor", sensor=SpinningSensor(noise=0.0, period=0.5))
    scan, pose = drive[20], drive.trajectory.poses[20]
    still = simulate("corridor", sensor=SpinningSensor(128, 2000, noise=0.0), skew=False, spacing=1.0)
    surfaces = KDTree(np.vstack([transform(still.trajectory.poses[i], still[i].points) for i in (20, 21)]))
    straight = deskew(scan.points, scan.times, np.array([0, 0, 0, 1.0, 0, 0]), np.zeros(6))
    bent, mended = ((surfaces.query(transform(pose, points))[0] > 0.1).mean() for points in (scan.points, straight))
    assert mended < bent / 2


def test_another_day_changes_a_town_in_part_and_reverse_takes_the_other_lane():
    today, tomorrow = simulate("town", length=200), simulate("town", day=1, reverse=True, length=200)
    solids = [{row.tobytes() for row in drive.scene.world.packed[0]} for drive in (today, tomorrow)]
    assert 0.4 < len(solids[0] & solids[1]) / len(solids[0]) < 0.9
    apart = KDTree(today.trajectory.poses[:, :3, 3]).query(tomorrow.trajectory.poses[:, :3, 3])[0]
    assert np.median(apart) == pytest.approx(3.5, abs=0.1)
    with pytest.raises(BitlocError, match="Choose from"):
        simulate("moon")
