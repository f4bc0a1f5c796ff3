"""LiDAR localization from one scan: a 1-bit network proposes, registration refines and verifies."""

from importlib import import_module
from typing import Any

# Names load on first use, so that `import bitloc` and `bitloc --help` do not pay for Numba.
_HOMES = {
    "BitlocError": "errors",
    "BitlocWarning": "errors",
    "Scan": "geometry.scan",
    "Trajectory": "geometry.trajectory",
    "read_scan": "io.scans",
    "open_drive": "io.drives",
    "open_map": "io.maps",
    "drive_poses": "io.poses",
    "read_trajectory": "io.trajectories",
    "write_trajectory": "io.trajectories",
    "register": "registration.pair.register",
    "diagnose": "registration.pair.register",
    "Registration": "registration.pair.result",
    "Bounds": "registration.pair.bounds",
    "StructureDictionary": "registration.pair.dictionary",
    "register_images": "registration.images.register",
    "ImageRegistration": "registration.images.result",
    "WeakDirection": "registration.diagnosis",
    "Estimate": "site.estimate",
    "Hypothesis": "site.estimate",
    "State": "site.estimate",
    "Site": "site.site",
    "Localizer": "tracking.localizer",
    "Odometry": "tracking.odometry",
    "Settings": "tracking.settings",
    "calibrate": "tracking.calibration.calibrate",
    "ImuCalibration": "tracking.calibration.result",
    "localize": "report.runs",
    "run_odometry": "report.runs",
    "write_report": "report.reports",
    "export_run": "report.replay",
    "evaluate": "report.evaluation",
    "inspect": "report.inspection",
    "build": "mapping.build",
    "update": "mapping.update",
    "run_study": "research.running",
    "run_demo": "demo",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bitloc' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"bitloc.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
