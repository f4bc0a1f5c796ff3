"""Rain, blocked views, wrong hints and look-alike places, on sites with no network, which are quick to build."""

from dataclasses import replace

import numpy as np
import pytest

import bitloc
from benchmarks.stress import BEFORE, Trial
from bitloc import Localizer
from bitloc.geometry.poses import make_pose, yaw_rotation
from bitloc.simulation import NarrowSensor, SpinningSensor, nuisances, simulate
from bitloc.site import verdict
from bitloc.site.candidates import Candidate
from bitloc.site.drops import without_drops
from bitloc.site.places import Places
from tests.tracks import errors, states


def passage(seed=42, day=1, **options):
    return simulate("corridor", seed, day=day, length=40, **{"spacing": 0.1, **options})


@pytest.fixture(scope="module")
def corridor():
    mapping = passage(day=0, spacing=0.5)
    return bitloc.build(mapping, mapping.trajectory, preset="none")


def spoilt(drive, index, nuisance, seed=0):
    return nuisance(drive.echoes(index), drive.scene.route.sensor_height, np.random.default_rng(seed)).scan()


def followed(localizer, scans):
    return [localizer.update(replace(scan, stamp=None)) for scan in scans]


@pytest.mark.parametrize("nuisance", [nuisances.crowd, nuisances.lorry, nuisances.screen])
def test_things_in_the_way_only_shorten_rays(nuisance):
    echoes = simulate("town", length=60).echoes(5)
    behind = nuisance(echoes, 1.8, np.random.default_rng(1)).ranges
    assert (behind <= echoes.ranges).all() and 0.15 < (behind < echoes.ranges).mean() < 0.95


@pytest.mark.parametrize("kind", ["town", "orchard", "warehouse"])
def test_most_drops_go_and_little_else_and_a_dry_scan_is_left_alone(kind):
    echoes = simulate(kind, 1).echoes(20)
    wet, dry = nuisances.rain(echoes, 1.0, np.random.default_rng(0)), echoes.scan()
    labelled = replace(wet, intensity=1.0 * (wet.ranges < echoes.ranges - 0.5)).scan()
    before, after = (np.bincount(scan.intensity.astype(int)) for scan in (labelled, without_drops(labelled)))
    assert after[0] > 0.99 * before[0] and after[1] < 0.3 * before[1]
    assert without_drops(dry) is dry


def test_in_the_rain_scans_fit_nearly_as_usual_and_are_tracked(corridor):
    drive = passage()
    truths = drive.trajectory.poses
    fits = [corridor.locate(spoilt(drive, n, nuisances.rain, n), (truths[n, :2, 3], 5.0)).fit for n in (60, 180, 300)]
    assert min(fits) > 0.8 * corridor.finder.calibration.usual_fit
    scans = [drive[n] if n < 103 else spoilt(drive, n, nuisances.rain) for n in range(100, 110)]
    assert (states(followed(Localizer(corridor, truths[100]), scans))[-5:] == "tracking").all()


@pytest.mark.parametrize("seed", [43, 44, 45])
def test_a_track_that_is_carried_into_another_corridor_claims_nothing_there(corridor, seed):
    home, other = (passage(each, sensor=SpinningSensor(32, 512, 2, -25)) for each in (42, seed))
    for start in (100, 250):
        scans = [*(home[n] for n in range(start, start + 3)), *(other[n] for n in range(start, start + 5))]
        seen = states(followed(Localizer(corridor, home.trajectory.poses[start]), scans))
        assert (seen[:3] == "tracking").all() and set(seen[3:]) <= {"coasting", "searching"}


def test_a_track_that_is_carried_off_while_mostly_blocked_is_not_believed(corridor):
    drive = passage(sensor=NarrowSensor(points=8000))
    truths = drive.trajectory.poses
    for seed in range(6):
        scans = [drive[100], drive[101], *(spoilt(drive, n, nuisances.screen, seed) for n in (220, 221))]
        estimates = followed(Localizer(corridor, truths[100]), scans)
        claimed = np.isin(states(estimates), ["tracking", "degraded"])
        assert claimed[:2].all() and (errors(estimates, truths[[100, 101, 220, 221]])[claimed] < 2).all()


def test_a_wrong_hint_or_initial_pose_does_not_overrule_a_place_that_fits_better(corridor):
    drive = passage(spacing=2.5)
    truths, reasons = drive.trajectory.poses, set()
    for n, scan in enumerate(drive):
        elsewhere = truths[(n + len(drive) // 2) % len(drive)]
        hinted, started = corridor.locate(scan, (elsewhere[:2, 3], 1.5)), Localizer(corridor, elsewhere).update(scan)
        assert hinted.T_map_sensor is None and not 0.5 < errors([started], [truths[n]])[0] < np.inf
        reasons.add(hinted.reason)
    assert verdict.AGAINST_HINT in reasons


def test_an_initial_pose_serves_in_a_tunnel_whose_map_is_denser_elsewhere():
    options = {"length": 190, "sensor": SpinningSensor(24, 600, max_range=30.0)}
    mapping, drive = (simulate("underpass", 3, day=day, spacing=2.5 - 1.3 * day, **options) for day in (0, 1))
    mapping.stamps = mapping.stamps[15:55]
    site, truths = bitloc.build(mapping, mapping.trajectory, preset="none"), drive.trajectory.poses
    estimates = [Localizer(site, truths[n]).update(drive[n]) for n in (76, 84, 92)]
    assert (states(estimates) == "degraded").all() and errors(estimates, truths[[76, 84, 92]]).max() < 0.3


def case_of(site, scan, fit, rival_fit):
    """A pose and a rival 10 m away, whose misses are spread evenly over the scan."""
    sample = site.finder.query(scan).matcher.sample
    draws, everything = np.random.default_rng(0).random(len(sample.scored)), np.ones(len(sample.scored), bool)
    best, rival = (
        Candidate(make_pose(np.eye(3), np.array([x, 0, 0])), np.zeros(6), draws < share, everything, share)
        for x, share in ((0.0, fit), (10.0, rival_fit))
    )
    return verdict.Case(best, [rival], sample, 0.0, 0.0, impostor_fit=0.75, usual_footprint=sample.footprint)


def test_on_bare_ground_a_middling_fit_is_not_believed_however_far_it_leads(corridor):
    case = replace(case_of(corridor, passage()[100], fit=0.63, rival_fit=0.2), impostor_fit=0.17)
    built_up = replace(corridor.finder.calibration, usual_fit=0.86)
    assert not case.objection(built_up, True)
    assert case.objection(replace(built_up, bare=True), True) == verdict.LOOK_ALIKE


def test_a_glimpse_with_a_twin_that_the_build_never_met_is_not_believed(corridor):
    case = replace(case_of(corridor, passage()[100], fit=0.99, rival_fit=0.7), impostor_fit=0.4)
    calibration = replace(corridor.finder.calibration, usual_fit=0.92)
    glimpse = replace(case, usual_footprint=3 * case.sample.footprint)
    assert not case.objection(calibration, True) and glimpse.objection(calibration, True) == verdict.LOOK_ALIKE


def test_a_glimpse_needs_a_wider_lead_and_a_modest_motion(corridor):
    scan, calibration = passage()[100], corridor.finder.calibration
    case = replace(case_of(corridor, scan, fit=0.99, rival_fit=0.91), impostor_fit=0.85)
    glimpse = replace(case, usual_footprint=7 * case.sample.footprint)
    assert not case.objection(calibration, True) and glimpse.objection(calibration, True) == verdict.TOO_LITTLE
    unrivalled = replace(glimpse, rivals=[], impostor_fit=0.2)
    hurled = replace(unrivalled, best=replace(case.best, motion=3.0 * np.eye(6)[0]))
    assert not unrivalled.objection(calibration, True) and hurled.objection(calibration, True) == verdict.TOO_LITTLE


def test_a_twin_does_not_lose_for_holes_in_its_ceiling(corridor):
    case, calibration = case_of(corridor, passage()[100], fit=0.96, rival_fit=0.75), corridor.finder.calibration
    on_ceiling = replace(case, best=replace(case.best, counts=case.rivals[0].on_map))
    assert not case.objection(calibration, True) and on_ceiling.objection(calibration, True) == verdict.AMBIGUOUS


def test_a_twin_that_the_build_never_met_raises_the_bar(corridor):
    calibration = replace(corridor.finder.calibration, usual_fit=0.87)
    middling, usual = (replace(case_of(corridor, passage()[100], fit, 0.66), impostor_fit=0.27) for fit in (0.78, 0.87))
    assert middling.objection(calibration, True) == verdict.LOOK_ALIKE and not usual.objection(calibration, True)


def test_no_narrow_lead_is_enough_over_an_unforeseen_twin_that_fits_as_true_poses_do(corridor):
    """As for a narrow view into a tunnel, where the search may never have met the other portal."""
    calibration, case = (
        replace(corridor.finder.calibration, usual_fit=0.85),
        case_of(corridor, passage()[100], 0.99, 0.84),
    )
    assert replace(case, impostor_fit=0.41).objection(calibration, True) == verdict.LOOK_ALIKE
    assert not replace(case, impostor_fit=0.8).objection(calibration, True)


def test_a_scan_is_narrow_only_beside_a_sensor_that_saw_far_more(corridor):
    whole, narrow = (
        corridor.finder.query(drive[100]).matcher.sample for drive in (passage(), passage(sensor=NarrowSensor()))
    )
    assert narrow.is_narrow(corridor.sensor) and not whole.is_narrow(corridor.sensor)
    assert not narrow.is_narrow(replace(corridor.sensor, azimuth_deg=70.0))


def test_a_narrow_scan_with_a_twin_is_not_believed_however_much_it_covers(corridor):
    case = replace(case_of(corridor, passage()[100], fit=0.99, rival_fit=0.6), impostor_fit=0.6)
    calibration, narrow = replace(corridor.finder.calibration, usual_fit=0.92), replace(case, narrow=True)
    assert not case.objection(calibration, True) and narrow.objection(calibration, True) == verdict.LOOK_ALIKE
    assert not replace(narrow, rivals=[]).objection(calibration, True)


def test_a_narrow_scan_that_another_place_could_claim_must_fit_nearly_as_usual(corridor):
    calibration = replace(corridor.finder.calibration, usual_fit=0.92)
    middling, usual = (replace(case_of(corridor, passage()[100], fit, 0.45), impostor_fit=0.5) for fit in (0.75, 0.92))
    assert not middling.objection(calibration, True) and not replace(usual, narrow=True).objection(calibration, True)
    assert replace(middling, narrow=True).objection(calibration, True) == verdict.LOOK_ALIKE


def test_a_glimpse_of_a_place_with_a_twin_is_not_believed_for_its_lead_alone(corridor):
    """As when the cars now parked on one deck happen to stand where those of another were mapped."""
    case = replace(case_of(corridor, passage()[100], fit=0.67, rival_fit=0.35), impostor_fit=0.69)
    calibration = replace(corridor.finder.calibration, usual_fit=0.92)
    glimpse = replace(case, usual_footprint=2 * case.sample.footprint)
    assert not case.objection(calibration, True) and glimpse.objection(calibration, True) == verdict.LOOK_ALIKE


def test_a_pose_is_tried_once_on_each_other_storey_above_and_below_it():
    deck = np.mgrid[:10, :10, :1].reshape(3, -1).T * 2.0
    positions = np.vstack([deck + np.array(shift) for shift in ((0, 0, -3), (0, 0, 0), (0, 0, 3), (50, 0, 6))])
    places, pose = Places(positions, np.zeros_like(positions), 2.0), make_pose(yaw_rotation(1.0), np.array([5, 7, 0.2]))
    expected = [make_pose(pose[:3, :3], np.array([5, 7, z])) for z in (-3, 3)]
    np.testing.assert_allclose(places.on_other_storeys(pose), expected)
    assert not len(places.on_other_storeys(make_pose(np.eye(3), np.array([55, 7, 6]))))


def test_a_coasting_track_does_not_rejoin_while_its_view_stays_about_half_blocked():
    """It is carried into a warehouse with the same racks, where a lorry and a screen hide half of the view."""
    mapping = simulate("warehouse", 38000, spacing=0.7, aisles=3, bays=8)
    legs = Trial("warehouse", 38000, 231).kidnapping("lorry and screen")
    localizer = Localizer(bitloc.build(mapping, mapping.trajectory, preset="none"), legs[0][1])
    seen = states([localizer.update(scan) for scan, _ in legs])
    assert (seen[:BEFORE] == "tracking").all() and set(seen[BEFORE:]) <= {"coasting", "searching"}
