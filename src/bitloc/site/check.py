"""The result of a build's self-check, which the site keeps."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tally:
    views: int
    right: int
    wrong: int
    network_median_m: float
    network_top5_share: float
    """With one of the network's best five hypotheses within 5 m."""


@dataclass(frozen=True)
class WeakSpot:
    position: tuple[float, float, float]
    """In the map's frame."""
    radius: float
    missed: int
    views: int
    reason: str


@dataclass(frozen=True)
class SelfCheck:
    route_m: float
    scans: Tally
    """Recorded scans that neither the network nor the map that they were tried on had seen."""
    rendered: Tally
    """Fresh views from on and beside the route, at any heading."""
    weak_spots: tuple[WeakSpot, ...]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "SelfCheck":
        spots = tuple(WeakSpot(**{**spot, "position": tuple(spot["position"])}) for spot in data["weak_spots"])
        return cls(data["route_m"], Tally(**data["scans"]), Tally(**data["rendered"]), spots)

    @property
    def grade(self) -> str:
        share = self.scans.right / max(self.scans.views, 1)
        if self.scans.wrong or self.rendered.wrong:
            return "unsafe"
        return "good" if share >= 0.95 else "fair" if share >= 0.7 else "poor"

    def __str__(self) -> str:
        lines = [f"Self-check of {self.route_m:,.0f} m of route: {self.grade}."]
        for name, tally in (("Held-out scans", self.scans), ("Rendered views beside the route", self.rendered)):
            lines.append(
                f"  {name}: {tally.right} of {tally.views} right, {tally.wrong} wrong. Network alone: median error "
                f"{tally.network_median_m:.2f} m, best of five within 5 m for {tally.network_top5_share:.0%}."
            )
        for spot in self.weak_spots[:8]:
            where = ", ".join(f"{value:.1f}" for value in spot.position)
            lines.append(
                f"  Weak within {spot.radius:.0f} m of ({where}): {spot.missed} of {spot.views} missed; {spot.reason}."
            )
        if len(self.weak_spots) > 8:
            lines.append(f"  {len(self.weak_spots) - 8} more weak spots are listed in site.json.")
        if self.grade == "unsafe":
            lines.append(
                "  A wrong pose most often means that the given poses put one place in two positions. Check them."
            )
        elif self.grade == "poor":
            lines.append("  Unless the site is bare or repeats itself, check the poses' frame and clock.")
        return "\n".join(lines)
