import errno
import json
import mmap
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

from bitloc import BitlocError, Site
from bitloc.site import storage
from tests.sites import contents


@pytest.fixture
def copy(town, tmp_path):
    return shutil.copytree(town / "site", tmp_path / "site")


def test_saving_a_loaded_site_gives_the_same_bytes(site, copy, tmp_path):
    site.save(tmp_path / "deep/again")
    assert contents(tmp_path / "deep/again") == contents(copy)


@pytest.mark.parametrize("pattern", ["site.json", "map-*", "network-*", "places-*"])
@pytest.mark.parametrize("harm", ["flip", "cut", "empty", "delete"])
def test_damage_to_any_file_is_reported(copy, pattern, harm):
    (file,) = copy.glob(pattern)
    content = bytearray(file.read_bytes())
    content[content.index(b"1", len(content) // 2)] = ord("2")
    file.write_bytes({"flip": content, "cut": file.read_bytes()[:-9]}.get(harm, b""))
    if harm == "delete":
        file.unlink()
    with pytest.raises(BitlocError, match=r"damaged|not a bitloc site"):
        Site.load(copy)


def test_a_newer_site_asks_for_an_upgrade(copy):
    (copy / "site.json").write_text(json.dumps({"format": "bitloc-site", "version": storage.VERSION + 1}))
    with pytest.raises(BitlocError, match="Upgrade"):
        Site.load(copy)


@pytest.mark.parametrize(
    ("part", "name"),
    [
        ("map", "fine.surfels"),
        ("map", "fine.bricks"),
        ("map", "coarse.pages"),
        ("network", "places.weights"),
        ("places", "positions"),
    ],
)
def test_arrays_that_do_not_add_up_never_reach_a_kernel(copy, part, name):
    description, parts = storage.read(copy)
    parts[part][name] = parts[part][name][:-1]
    storage.write(copy, {key: value for key, value in description.items() if key != "files"}, parts)
    with pytest.raises(BitlocError, match="damaged"):
        Site.load(copy)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_write_that_fails_at_any_step_leaves_a_whole_site(tmp_path, monkeypatch, failure):
    def write(value):
        storage.write(
            tmp_path, {"value": value}, {"map": {"a": np.full(3, value)}, "network": {"a": np.full(2, value)}}
        )

    seen = []
    for step in range(6):
        write(1)
        calls = iter(range(99))

        def fsync(descriptor, calls=calls, step=step):
            if next(calls) == step:
                raise failure

        with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, BitlocError)):
            patch.setattr(os, "fsync", fsync)
            write(2)
        description, parts = storage.read(tmp_path)
        assert description["value"] == parts["map"]["a"][0] == parts["network"]["a"][0]
        seen.append(description["value"])
    assert seen == [1, 1, 1, 1, 1, 2]


def test_replacing_a_site_clears_its_old_files_and_keeps_the_users(site, copy):
    (copy / "notes.txt").write_text("mine")
    before = set(contents(copy))
    calibration = site.finder.calibration
    replace(
        site, finder=replace(site.finder, calibration=replace(calibration, footprints=calibration.footprints + 1))
    ).save(copy)
    assert len(set(contents(copy)) - before) == len(before - set(contents(copy))) == 1
    assert (copy / "notes.txt").read_text() == "mine" and Site.load(copy).check == site.check


@pytest.mark.parametrize("name", ["thesis.tex", "site.json"])
def test_a_folder_that_is_not_ours_is_left_alone(site, tmp_path, name):
    (tmp_path / name).write_text('{"title": "mine"}')
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(BitlocError, match="Give -o a new folder"):
            site.save(path)
    assert [file.name for file in tmp_path.iterdir()] == [name] and (tmp_path / name).read_text() == '{"title": "mine"}'


def test_the_map_is_mapped_from_its_file_and_outlives_it(copy, queries):
    site = Site.load(copy)
    base = site.finder.surfaces.fine.grid.surfels
    while isinstance(base, np.ndarray):
        base = base.base
    shutil.rmtree(copy)
    assert isinstance(base, mmap.mmap) and site.locate(queries[5][0]).state == "tracking"


def test_an_unknown_device_is_refused(town):
    with pytest.raises(BitlocError, match="device"):
        Site.load(town / "site", device="tpu")
