import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bitloc
from bitloc import BitlocError, StructureDictionary
from bitloc.registration.pair.dictionary import describe
from bitloc.simulation import SpinningSensor, simulate

DAY = 86400.0
TUNNEL, AISLE = describe(1.57, 6.0, 3.2), describe(1.57, 2.5, None)


class Clock:
    now = 1e9

    def __call__(self):
        return self.now


@pytest.fixture
def known(tmp_path):
    return StructureDictionary(tmp_path / "scenes.json", Clock())


def jittered(features, rng):
    return [None if value is None else rng.normal(value, 0.03) for value in features]


def test_two_kinds_of_scene_give_two_entries_once_five_sightings_confirm_them(known):
    rng = np.random.default_rng(0)
    for n in range(70):
        entries = [known.learn(jittered(features, rng)) for features in (TUNNEL, AISLE)]
        assert [entry.provisional for entry in entries] == [n < 4] * 2
    contents = StructureDictionary(known.path, known.clock).read()
    assert [entry.count for entry in contents.entries] == [70, 70] and len(contents.buffer) == 100
    assert contents.entries[0].period == pytest.approx(3.2, rel=0.02) and contents.entries[1].period is None


def test_an_absent_feature_matches_only_an_absent_one(known):
    labels = [
        known.learn(describe(*scene)).label for scene in ((1.57, 6.0, 3.2), (1.57, 6.0, None), (None, None, None))
    ]
    assert labels == ["passage 6.0 m wide, posts every 3.2 m", "passage 6.0 m wide", "open ground"]


def test_idle_entries_are_archived_after_70_days_and_come_back_when_seen(known):
    label = known.learn(TUNNEL).label
    known.learn(AISLE)
    known.clock.now += 68 * DAY
    known.learn(AISLE)
    assert len(known.read().entries) == 2
    known.clock.now += 2 * DAY
    assert [entry.label for entry in known.read().archived] == [label] and len(known.read().entries) == 1
    assert known.learn(TUNNEL).label == label and not known.read().archived


def test_each_month_only_the_ten_strongest_are_kept(known):
    for n in range(14):
        for _ in range(1 + (n >= 4)):
            known.learn(describe(1.0, 1.5**n, None))
    assert len(known.read().entries) == 14
    known.clock.now += 31 * DAY
    assert [entry.count for entry in known.read().entries] == [2] * 10 and len(known.read().archived) == 4


def test_writers_at_the_same_time_lose_nothing(known):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: StructureDictionary(known.path).learn(AISLE), range(20)))
    assert [entry.count for entry in known.read().entries] == [20]


@pytest.mark.parametrize(
    "text", ["my notes", "[1]", '{"format": "other"}', '{"format": "bitloc-structures", "version": 9}', "[" * 10**5]
)
def test_another_file_is_refused_and_left_alone(known, text):
    known.path.write_text(text)
    with pytest.raises(BitlocError, match=r"left alone|newer"):
        known.learn(AISLE)
    assert known.path.read_text() == text


def test_register_labels_scenes_and_borrows_a_period_that_it_cannot_measure(known, tmp_path, monkeypatch):
    drive = simulate("gallery", 4, length=30, post_spacing=7.0, spacing=0.6, skew=False, sensor=SpinningSensor(64))
    near = [scan[np.linalg.norm(scan, axis=1) < 7.2] for scan in (drive[8].points, drive[7].points)]
    monkeypatch.chdir(tmp_path)
    alone = bitloc.register(*near)
    assert alone.period is None and alone.scene is None and not list(tmp_path.iterdir())
    labels = {bitloc.register(drive[n + 1], drive[n], dictionary=known).scene for n in range(6)}
    assert len(labels) == 1 and "posts every 7.0 m" in labels.pop()

    stored = json.loads(known.path.read_text())
    stored["entries"][0]["label"] = "east drift"
    known.path.write_text(json.dumps(stored), "utf-8-sig")
    fit = bitloc.register(*near, dictionary=known)
    assert fit.period == pytest.approx(7, abs=0.05) and fit.scene == "east drift" and fit.ambiguous
    assert not bitloc.register(near[0][:5], near[1], dictionary=known).converged
    assert [entry.count for entry in known.read().entries] == [7]
