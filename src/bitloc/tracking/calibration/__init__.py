"""Finding how an IMU is turned and timed against the LiDAR, and whether the drive was good enough to tell."""
