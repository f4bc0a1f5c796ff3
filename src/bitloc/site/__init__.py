"""Storing a site, and finding a scan in it."""
