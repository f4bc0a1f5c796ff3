"""Registering two images, with a map of where the answer can be trusted."""
