"""Following a sensor from scan to scan: on a map, off it, and with none."""
