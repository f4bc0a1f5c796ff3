"""Runs on disk, and their evaluation against a reference."""
