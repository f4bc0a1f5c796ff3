"""What any source must become before a network can be taught."""

from dataclasses import dataclass

import numpy as np

from bitloc.mapping.keyframes import Keyframe
from bitloc.mapping.surfaces import PosedView
from bitloc.mapping.views import Renderer
from bitloc.registration.surface_map import SurfaceMap
from bitloc.site.calibration import Calibration


@dataclass(frozen=True, eq=False)
class Groundwork:
    T_map_local: np.ndarray
    surfaces: SurfaceMap
    trial_surfaces: SurfaceMap
    """Without the held-out scans."""
    renderer: Renderer
    calibration: Calibration
    """With no look-alikes yet."""
    recorded: list[PosedView]
    held_out: list[Keyframe]
    route_m: float
    """The last three are empty for a bare map."""
