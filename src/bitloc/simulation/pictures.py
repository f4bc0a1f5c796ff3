"""Generated pictures, and pairs of views of any picture with the flow between them. Brightness runs from 0 to 1."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter, map_coordinates

from bitloc.simulation.scene import Rng


class Views(NamedTuple):
    source: np.ndarray
    target: np.ndarray
    flow: np.ndarray
    """(2, H, W): dx and dy from the source into the target."""


def picture(rng: Rng, side: int) -> np.ndarray:
    """Overlapping shapes of all sizes, each blank, shaded, grainy or striped."""
    grains = [_grain(rng, side) for _ in range(3)]
    image = 0.5 + grains[0] * rng.choice([0, 0.02, 0.15])
    y, x = np.mgrid[:side, :side].astype(np.float32)
    for size in np.sort(2.5 * (side / 4) ** rng.random(int(600 ** rng.uniform(0.2, 1))) ** 2)[::-1]:
        (u, v), turn = rng.uniform(0, side, 2), rng.uniform(0, np.pi) * (rng.random() < 0.7)
        box = np.s_[
            max(int(v - 1.5 * size), 0) : int(v + 1.5 * size), max(int(u - 1.5 * size), 0) : int(u + 1.5 * size)
        ]
        along = (x[box] - u) * np.cos(turn) + (y[box] - v) * np.sin(turn)
        across = (y[box] - v) * np.cos(turn) - (x[box] - u) * np.sin(turn)
        a, b = abs(along) / size, abs(across) / (size * rng.uniform(0.05, 1))
        inside = (np.hypot(a, b) if rng.random() < 0.5 else np.maximum(a, b)) < 1
        pitch = 2 * np.pi / rng.uniform(5, 30)
        bars = np.tanh(3 * np.sin(across * pitch))
        fill = (0 * a, along / size, grains[rng.integers(3)][box], bars, bars * np.sin(along * pitch))
        shade = rng.random() + 0.3 * rng.random() ** 2 * fill[rng.choice(5, p=(0.25, 0.15, 0.4, 0.13, 0.07))]
        image[box] = np.where(inside, shade, image[box])
    return gaussian_filter(image, 0.5 * 5 ** rng.random() ** 2).clip(0, 1).astype(np.float32)


def _grain(rng: Rng, side: int) -> np.ndarray:
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)) + 1 / side
    noise = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(side, side))) / frequency ** rng.uniform(0.3, 2), (side, side))
    return (noise - noise.mean()) / noise.std()


def swell(rng: Rng, shape: tuple[int, ...], pitch: float) -> np.ndarray:
    """A smooth random field with a deviation of about one, and bumps about `pitch` pixels apart."""
    down, across = (np.exp(-np.square(np.arange(n)[:, None] / pitch - np.arange(-1, n / pitch + 2))) for n in shape)
    return 0.8 * down @ rng.normal(size=(down.shape[1], across.shape[1])) @ across.T


def random_flow(
    rng: Rng, shape: tuple[int, ...], shift: float, strain: float, ripple: float, pitch: float
) -> np.ndarray:
    """A homography that shifts by up to `shift` pixels and turns, scales and tilts by about `strain`, plus ripples."""
    y, x = np.indices(shape) - np.reshape(shape, (2, 1, 1)) / 2
    turn, zoom, stretch, shear, tilt_x, tilt_y = strain * rng.uniform(-1, 1, 6) * (1, 0.6, 0.2, 0.2, 0.5, 0.5)
    depth = 1 + (tilt_x * x + tilt_y * y) / max(shape)
    u = (1 + zoom + stretch) * (x * np.cos(turn) - y * np.sin(turn)) + shear * y
    v = (1 + zoom - stretch) * (x * np.sin(turn) + y * np.cos(turn))
    flow = np.array([u / depth - x, v / depth - y]) + rng.uniform(-shift, shift, (2, 1, 1))
    return flow + ripple * np.array([swell(rng, shape, pitch) for _ in range(2)])


def views(image: np.ndarray, flow: np.ndarray, corner: tuple[int, int] = (0, 0), order: int = 1) -> Views:
    """The target is the part of the image from that row and column on, and the source is drawn through the flow."""
    (top, left), (height, width) = corner, flow.shape[1:]
    places = np.indices((height, width)) + flow[::-1] + np.reshape(corner, (2, 1, 1))
    source = map_coordinates(image, places, order=order, mode="reflect")
    return Views(source, image[top : top + height, left : left + width].copy(), flow)


def exposed(rng: Rng, image: np.ndarray, lighting: float, noise: float) -> np.ndarray:
    """Under other light, uneven by about that share, with sensor noise, and in 8 bits."""
    gain = np.exp(lighting * (rng.uniform(-1, 0.3) + 0.5 * swell(rng, image.shape, max(image.shape) / 3)))
    lit = gain * image.clip(1e-4, 1) ** np.exp(rng.uniform(-lighting, lighting))
    return np.round(255 * (lit + noise * rng.standard_normal(image.shape, np.float32)).clip(0, 1)) / 255
