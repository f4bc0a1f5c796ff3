"""The surface map, and aligning a scan to it."""
