"""Ray-cast worlds, sensors and drives for the demo, tests and benchmarks."""

from bitloc.simulation.drives import SimulatedDrive, simulate
from bitloc.simulation.paint import Paint
from bitloc.simulation.scenes import SCENES
from bitloc.simulation.sensors import NarrowSensor, SpinningSensor

__all__ = ["SCENES", "NarrowSensor", "Paint", "SimulatedDrive", "SpinningSensor", "simulate"]
