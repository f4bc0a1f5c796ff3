"""What a tracker is told about its robot."""

import math
import os
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.poses import checked_pose, make_pose
from bitloc.tracking.calibration.result import ImuCalibration, read_mounting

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
    initial_gyro_bias: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """rad/s, in the IMU's axes: where learning starts, unless the IMU starts at rest."""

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
        try:
            x, y, z = np.asarray_chkfinite(self.initial_gyro_bias, float).reshape(3).tolist()
        except (TypeError, ValueError) as error:
            raise BitlocError("The setting initial_gyro_bias must be three finite rates, in rad/s.") from error
        object.__setattr__(self, "initial_gyro_bias", (x, y, z))
        for name in (entry.name for entry in fields(self)[2:-1]):
            value, least = getattr(self, name), -math.inf if name == "imu_time_offset" else 0
            if not (isinstance(value, int | float | np.number) and least < value < math.inf):
                raise BitlocError(f"The setting {name} must be a {'positive' if least == 0 else 'finite'} number.")

    def calibrated(self, calibration: ImuCalibration | str | os.PathLike[str]) -> "Settings":
        """The same with the IMU's rotation, clock and bias from a healthy calibration, or from its file."""
        if self.states_imu_mounting or self.imu_time_offset:
            raise BitlocError(
                "The IMU's mounting or time offset is stated, and the calibration gives both. Leave out one of them."
            )
        given = calibration if isinstance(calibration, ImuCalibration) else Path(calibration)
        rotation, offset, bias = read_mounting(given)
        return replace(self, R_imu_lidar=rotation, imu_time_offset=offset, initial_gyro_bias=bias)

    @property
    def states_mounting(self) -> bool:
        """A mounting that is stated, even as the identity, overrides a bag's own."""
        return self.T_base_sensor is not _UNSTATED_POSE

    @property
    def states_imu_mounting(self) -> bool:
        return self.R_imu_lidar is not _UNSTATED_ROTATION
