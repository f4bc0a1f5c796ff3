"""Scans, drives and trajectories on disk. Units and invalid points are settled here."""
