"""Runs on disk, their evaluation, reports and exports, and describing any file."""
