"""A LiDAR and an IMU on one rig, waved about for a calibration, with the faults that such drives have."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.geometry.poses import make_pose
from bitloc.geometry.trajectory import Trajectory
from bitloc.simulation.drives import SimulatedDrive
from bitloc.simulation.scene import Scene
from bitloc.simulation.sensors import Sensor

Stretch = tuple[float, float]


@dataclass(frozen=True)
class Waving:
    seconds: float = 20.0
    swing_deg: tuple[float, float, float] = (15.0, 15.0, 25.0)
    """Of roll, pitch and yaw."""
    hertz: float = 0.4
    speed: float = 0.5
    vibration: Stretch = (0.0, 0.0)
    """When the rig buzzes at 0.3 rad/s, in seconds from the start."""
    jerking: Stretch = (0.0, 0.0)
    """When it is jerked from side to side at up to 5 rad/s."""


class WavedRig(SimulatedDrive):
    """`R_imu_lidar`, `time_offset` and `gyro_bias` hold the truth, which the seed draws."""

    def __init__(self, scene: Scene, sensor: Sensor, waving: Waving, seed: int, skew: bool = True):
        rng, self.waving = np.random.default_rng([seed, 6]), waving
        self._hertz, self._phases = waving.hertz * rng.uniform(0.6, 1.4, (2, 3)), rng.uniform(0, 2 * np.pi, (2, 3))
        self.R_imu_lidar = Rotation.from_quat(rng.normal(size=4)).as_matrix()
        self.time_offset, self.gyro_bias = rng.uniform(-0.15, 0.15), rng.normal(0, 0.01, 3)
        route = replace(scene.route, speed=waving.speed, sway_deg=(0.0, 0.0, 0.0))
        super().__init__(replace(scene, route=route), sensor, route.length, False, skew, (seed, 0))
        self.stamps = 2 + np.arange(0, waving.seconds, sensor.period)
        self.trajectory = Trajectory(self.stamps, self.poses_at(self.stamps))

    def poses_at(self, stamps: np.ndarray) -> np.ndarray:
        waves = np.sin(2 * np.pi * self._hertz * stamps[:, None, None] + self._phases).mean(axis=1)
        angles = waves * np.radians(self.waving.swing_deg)
        angles[:, 2] += 0.5 * np.sin(10 * stamps) * _during(stamps - 2, self.waving.jerking)
        buzz = np.array([140.0, 190.0, 230.0])
        angles += 0.3 / buzz * np.sin(buzz * stamps[:, None]) * _during(stamps - 2, self.waving.vibration)[:, None]
        return super().poses_at(stamps) @ make_pose(Rotation.from_euler("xyz", angles).as_matrix(), np.zeros(3))

    def imu_log(self) -> np.ndarray:
        """(N, 7) in the IMU's own axes and on its own clock."""
        samples = self.imu(step=0.001)
        samples[:, 1:] = (samples[:, 1:].reshape(-1, 3) @ self.R_imu_lidar.T).reshape(-1, 6)
        return samples + np.array([-self.time_offset, *self.gyro_bias, 0, 0, 0])


def _during(seconds: np.ndarray, stretch: Stretch) -> np.ndarray:
    return np.sin(np.pi / 2 * (np.minimum(seconds - stretch[0], stretch[1] - seconds) / 0.3).clip(0, 1)) ** 2
