"""What registering two images answers with."""

from dataclasses import dataclass
from typing import Any

import numpy as np

TILE = 32
METHODS = ("unobservable", "network", "fallback")
UNOBSERVABLE, NETWORK, FALLBACK = range(3)
_MARKS, _WIDEST_MAP = ".#+", 100


@dataclass(frozen=True, eq=False)
class ImageRegistration:
    flow: np.ndarray
    """(H, W, 2): dx and dy from each pixel of the source to its place in the target."""
    observability: np.ndarray
    """(H, W): from 0 to 1, how surely the images fix that flow to a pixel. It is low where they are blank."""
    method: np.ndarray
    """(H, W) numbers in `METHODS`, the same throughout each tile. An unobservable tile's flow is only a guess."""
    homography: np.ndarray | None = None
    """3×3, from the source's pixels to the target's, if the fallback was needed and found one."""

    @property
    def regions(self) -> np.ndarray:
        """The name of the method for each tile."""
        return np.array(METHODS)[self.method[::TILE, ::TILE]]

    def __str__(self) -> str:
        summary, (height, width) = self.to_json(), self.method.shape
        shares = ", ".join(f"{summary['shares'][name]:.0%} {name} ({_MARKS[n]})" for n, name in enumerate(METHODS))
        lines, step = [f"Of {width}x{height} pixels: {shares}."], TILE * -(-width // (TILE * _WIDEST_MAP))
        lines += ["  " + "".join(_MARKS[n] for n in row) for row in self.method[::step, ::step]]
        if flow := summary["median_flow"]:
            lines.append(f"Median flow where it is observed: dx {flow[0]:.2f}, dy {flow[1]:.2f} pixels.")
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        """A summary, with the flow and the observability at the middle of each tile."""
        seen, shares = self.flow[self.method > 0], np.bincount(self.method.ravel(), minlength=3) / self.method.size
        middles = np.ix_(*(np.minimum(np.arange(0, n, TILE) + TILE // 2, n - 1) for n in self.method.shape))
        return {
            "shares": dict(zip(METHODS, shares.tolist(), strict=True)),
            "median_flow": np.median(seen, axis=0).tolist() if len(seen) else None,
            "homography": None if self.homography is None else self.homography.tolist(),
            "tile": TILE,
            "regions": self.regions.tolist(),
            "flow": self.flow[middles].astype(float).round(3).tolist(),
            "observability": self.observability[middles].astype(float).round(3).tolist(),
        }
