"""What a tracker is told about its robot."""

import math
from dataclasses import dataclass, field, fields

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.poses import checked_pose, make_pose

_UNSTATED_POSE, _UNSTATED_ROTATION = np.eye(4), np.eye(3)
_UNSTATED_POSE.flags.writeable = _UNSTATED_ROTATION.flags.writeable = False


@dataclass(frozen=True, eq=False)
class Settings:
    """Noises are standard deviations. The defaults suit a car, a small robot or a sensor in the hand."""

    T_base_sensor: np.ndarray = field(default_factory=lambda: _UNSTATED_POSE)
    """The mounting, if the odometry gives the pose of the base rather than of the sensor."""
    R_imu_lidar: np.ndarray = field(default_factory=lambda: _UNSTATED_ROTATION)
    imu_time_offset: float = 0.0
    """Seconds to add to IMU stamps to get the scans' time."""
    odometry_noise: float = 0.03
    """Metres for each √m driven."""
    odometry_scale_error: float = 0.03
    """As a share. The scale is learned wherever scans fix the pose."""
    gyro_noise: float = 0.002
    """rad/√s."""
    gyro_bias: float = 0.02
    """rad/s, before it is learned."""
    acceleration: float = 2.0
    """How freely the speed changes, m/s for each √s. It rises by itself on a livelier robot, as does the next."""
    angular_acceleration: float = 0.5
    coasting_limit: float = 3.0
    """The deviation of the position, in metres, at which coasting gives way to searching."""

    def __post_init__(self) -> None:
        if np.shape(self.R_imu_lidar) != (3, 3):
            raise BitlocError(
                f"R_imu_lidar must be a 3×3 rotation, not an array of shape {np.shape(self.R_imu_lidar)}."
            )
        if self.states_imu_mounting:
            rotation = checked_pose(make_pose(self.R_imu_lidar, np.zeros(3)), "R_imu_lidar")[:3, :3]
            object.__setattr__(self, "R_imu_lidar", rotation)
        if self.states_mounting:
            object.__setattr__(self, "T_base_sensor", checked_pose(self.T_base_sensor, "T_base_sensor"))
        for name in (entry.name for entry in fields(self)[2:]):
            value, least = getattr(self, name), -math.inf if name == "imu_time_offset" else 0
            if not (isinstance(value, int | float | np.number) and least < value < math.inf):
                raise BitlocError(f"The setting {name} must be a {'positive' if least == 0 else 'finite'} number.")

    @property
    def states_mounting(self) -> bool:
        """A mounting that is stated, even as the identity, overrides a bag's own."""
        return self.T_base_sensor is not _UNSTATED_POSE

    @property
    def states_imu_mounting(self) -> bool:
        return self.R_imu_lidar is not _UNSTATED_ROTATION
