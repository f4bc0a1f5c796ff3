"""Poses, scans, voxels and the images that the network reads. Knows nothing of files."""
