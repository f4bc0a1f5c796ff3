"""Localizers that share a site give what one alone gives."""

import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from itertools import islice
from threading import Event

import numpy as np
import pytest

import bitloc
from bitloc.site import storage


def tracked(site, town):
    """States, and then poses and covariances, from a cold start."""
    localizer = bitloc.Localizer(site if isinstance(site, bitloc.Site) else bitloc.Site.load(site))
    estimates = [localizer.update(scan) for scan in islice(bitloc.open_drive(town / "map"), 20, 45)]
    posed = [estimate for estimate in estimates if estimate.T_map_sensor is not None]
    return [each.state for each in estimates], np.array([[*e.T_map_sensor.flat, *e.covariance.flat] for e in posed])


def same(ours, theirs, tolerance=0.0):
    return ours[0] == theirs[0] and np.allclose(ours[1], theirs[1], rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def alone(site, town):
    result = tracked(site, town)
    assert result[0].count("tracking") > 20
    return result


def test_threads_on_a_site_that_none_has_used_yet(town, alone):
    site = bitloc.Site.load(town / "site", threads=2)
    with ThreadPoolExecutor(4) as pool:
        assert all(same(result, alone) for result in pool.map(tracked, [site] * 4, [town] * 4))


def test_processes(town, alone):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        first, second = pool.map(tracked, [town / "site"] * 2, [town] * 2)
    # A process that compiles its kernels and one that finds them cached can differ in the last bits.
    assert same(first, second) and same(first, alone, 1e-3)


def test_an_update_changes_nothing_for_those_who_hold_the_site_and_all_at_once_for_the_rest(town, alone, tmp_path):
    folder, done = shutil.copytree(town / "site", tmp_path / "site"), Event()
    held = bitloc.Site.load(folder)

    def repeated(site):
        results = [tracked(site, town)]
        while not done.wait(0.5):
            results.append(tracked(site, town))
        return [*results, tracked(site, town)]

    with ThreadPoolExecutor(2) as pool:
        holding, loading = pool.submit(repeated, held), pool.submit(repeated, folder)
        try:
            bitloc.update(folder, town / "query", town / "query/poses.tum", steps=1)
        finally:
            done.set()
    updated = tracked(folder, town)
    assert not same(updated, alone) and all(same(result, alone) for result in holding.result())
    assert all(same(result, alone) or same(result, updated) for result in loading.result())


def rewrite(folder, times):
    for value in range(1, times + 1):
        storage.write(folder, {"value": value}, {part: {"a": np.full(9, value)} for part in ("map", "network")})


def test_a_site_that_another_process_keeps_replacing_is_always_read_whole(tmp_path):
    rewrite(tmp_path, 1)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        writer = pool.submit(rewrite, tmp_path, 100)
        while not wait([writer], 0.001).done:
            description, parts = storage.read(tmp_path)
            assert description["value"] == parts["map"]["a"][0] == parts["network"]["a"][0]
    assert writer.result() is None and storage.read(tmp_path)[0]["value"] == 100
