"""Aligning one cloud to another: preparing them, finding a start, and saying what the result can be trusted for."""
