"""Seeing along a tunnel: the motion that geometry leaves weak, from the intensity of its walls."""
