"""Damaged files give a result or a BitlocError. `python -m benchmarks.fuzzing` runs many more of these trials."""

import sys

import pytest

if sys.platform != "linux":
    pytest.skip("caps a child's time and memory as Linux does", allow_module_level=True)

from tests.fuzz.harness import READ, REFUSED, Fuzzer
from tests.fuzz.specimens import SPECIMENS

ONCE_FAULTY = {
    "1.2.laz": [1056],
    "1.4.las": [596],
    "1.4.laz": [2381],
    "sqlite3_message": [394],
    "poses.tum": [126],
    "robot.toml": [134],
    "run": [513],
}


@pytest.fixture(scope="module")
def fuzzer(tmp_path_factory):
    with Fuzzer(tmp_path_factory.mktemp("fuzz")) as fuzzer:
        yield fuzzer


def faults(trial, seeds):
    return {seed: outcome for seed in seeds if (outcome := trial(seed)) not in (READ, REFUSED)}


@pytest.mark.parametrize("name", SPECIMENS)
def test_a_damaged_file(fuzzer, name):
    assert not faults(lambda seed: fuzzer.file(name, seed), [*range(40), *ONCE_FAULTY.get(name, [])])


@pytest.mark.parametrize(("resealed", "trials"), [(False, 20), (True, 60)])
def test_a_damaged_site(fuzzer, town, resealed, trials):
    assert not faults(lambda seed: fuzzer.site(town / "site", town / "query", seed, resealed), range(trials))
