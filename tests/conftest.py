import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import bitloc
from bitloc.simulation import simulate
from tests.gpu_simulator import why_no_gpu

settings.register_profile(
    "quick",
    max_examples=30,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def no_compile_notice(monkeypatch):
    """What a command prints must not depend on which test was the first to need a kernel."""
    monkeypatch.setattr("bitloc.jit.on_compile", [])


@pytest.fixture
def gpu(monkeypatch):
    """True with a real one. Without, the kernels run in a simulator, which is only quick enough for small inputs."""
    if not why_no_gpu():
        return True
    pytest.importorskip("numba_cuda", reason="needs the cuda extra, though no GPU")
    from tests.gpu_simulator.device import Device

    Device(monkeypatch)
    return False


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("BITLOC_DATA", "BITLOC_DATA is not set"))
    if not folder.is_dir():
        pytest.skip("needs real scans: set BITLOC_DATA to the folder that holds nclt/, kitti/ and formats/")
    return folder


@pytest.fixture(scope="session")
def town(tmp_path_factory):
    """Holds the drives `map` and `query` (another day, the opposite lane), and the `site` built from the first."""
    folder = tmp_path_factory.mktemp("town")
    simulate("town", 21, length=300, spacing=1.5).save(folder / "map")
    simulate("town", 21, day=1, reverse=True, length=300, spacing=6).save(folder / "query")
    bitloc.build(folder / "map/scans", folder / "map/poses.tum", folder / "site", steps=500)
    return folder


@pytest.fixture(scope="session")
def site(town):
    return bitloc.Site.load(town / "site")


@pytest.fixture(scope="session")
def queries(town):
    """(scan, true pose) pairs."""
    return list(
        zip(bitloc.open_drive(town / "query"), bitloc.read_trajectory(town / "query/poses.tum").poses, strict=True)
    )
