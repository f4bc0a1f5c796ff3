"""The result of a build's self-check, which the site keeps."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tally:
    views: int
    right: int
    wrong: int
    network_median_m: float | None
    network_top5_share: float | None
    """With one of the network's best five hypotheses within 5 m. Both are None in a map-only site."""

    def __str__(self) -> str:
        result = f"{self.right} of {self.views} right, {self.wrong} wrong"
        if self.network_median_m is None:
            return f"{result}, given a hint."
        return (
            f"{result}. Network alone: median error {self.network_median_m:.2f} m, "
            f"best of five within 5 m for {self.network_top5_share:.0%}."
        )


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
    scans: Tally | None
    """Recorded scans that neither the network nor the map that they were tried on had seen. A bare map has none."""
    rendered: Tally
    """Fresh views from on and beside the route, at any heading."""
    weak_spots: tuple[WeakSpot, ...]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "SelfCheck":
        spots = tuple(WeakSpot(**{**spot, "position": tuple(spot["position"])}) for spot in data["weak_spots"])
        return cls(data["route_m"], data["scans"] and Tally(**data["scans"]), Tally(**data["rendered"]), spots)

    @property
    def grade(self) -> str:
        tally = self.scans or self.rendered
        share = tally.right / max(tally.views, 1)
        if tally.wrong or self.rendered.wrong:
            return "unsafe"
        return "good" if share >= 0.95 else "fair" if share >= 0.7 else "poor"

    def __str__(self) -> str:
        subject = f"{self.route_m:,.0f} m of route" if self.scans else "a map, on rendered views alone"
        lines = [f"Self-check of {subject}: {self.grade}."]
        tallies = (("Held-out scans", self.scans), ("Rendered views", self.rendered))
        lines += [f"  {name}: {tally}" for name, tally in tallies if tally]
        for spot in self.weak_spots[:8]:
            where = ", ".join(f"{value:.1f}" for value in spot.position)
            lines.append(
                f"  Weak within {spot.radius:.0f} m of ({where}): {spot.missed} of {spot.views} missed; {spot.reason}."
            )
        if len(self.weak_spots) > 8:
            lines.append(f"  {len(self.weak_spots) - 8} more weak spots are listed in site.json.")
        if self.grade == "unsafe":
            lines.append(
                "  A wrong pose most often means that the map has one place in two positions. Check its poses."
            )
        elif self.grade == "poor":
            lines.append("  Unless the site is bare or repeats itself, check that its surfaces are not doubled.")
        return "\n".join(lines)
