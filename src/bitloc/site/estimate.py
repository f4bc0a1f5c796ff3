"""What a site answers with."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from bitloc.registration.diagnosis import WeakDirection


class State(str, Enum):
    SEARCHING = "searching"
    """No pose that can be trusted."""
    TRACKING = "tracking"
    """The pose is verified, and constrained in all six directions."""
    DEGRADED = "degraded"
    """The place is known, but the weak directions ride on the motion model."""
    COASTING = "coasting"
    """The pose has not been checked against the map."""

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True, eq=False)
class Hypothesis:
    T_map_sensor: np.ndarray
    score: float
    """The network's probability. It ranks hypotheses and proves nothing: a scan from elsewhere also has a best."""


@dataclass(frozen=True, eq=False)
class Estimate:
    state: State
    T_map_sensor: np.ndarray | None = None
    """At the scan's stamp; None while searching."""
    covariance: np.ndarray | None = None
    """6×6: x, y, z, then rotations about the map's axes, at the sensor."""
    weak: tuple[WeakDirection, ...] = ()
    """The directions that the scan leaves free."""
    fit: float = 0.0
    """The share of the scan's structure that lies on the map at the best pose found."""
    rival_fit: float = 0.0
    """The same at the best pose that is clearly another."""
    reason: str = ""
    """Why there is no pose."""
