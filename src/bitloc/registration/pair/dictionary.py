"""The structure dictionary: the kinds of scene that registration has met, kept in a file that the user names.

A scene is three features: the angle at its largest corner, and the logarithms of its width and of its posts' period.
An absent feature is NaN, and matches only an absent one.
"""

import json
import math
import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from filelock import FileLock
from scipy.sparse.csgraph import connected_components

from bitloc.errors import BitlocError
from bitloc.io.drafts import drafted
from bitloc.io.tables import read_text

_FORMAT, _VERSION = "bitloc-structures", 1
BUFFER, KEPT = 100, 10
_NEIGHBOUR, _CORE, _NEW = 0.15, 5, 0.2
_MONTH_S = 30 * 86400.0
_FADED = 0.1
_MAX_BYTES, _MAX_ARCHIVED = 10_000_000, 1000

Features = list[float | None]


@dataclass
class Entry:
    label: str
    features: Features
    last_seen: float
    count: int = 1
    provisional: bool = True
    """Until a cluster of sightings confirms it. Only confirmed entries lend their period."""

    @property
    def period(self) -> float | None:
        return None if self.features[2] is None else math.exp(self.features[2])

    def weight(self, now: float) -> float:
        return math.exp(-max(now - self.last_seen, 0.0) / _MONTH_S)


@dataclass
class Contents:
    compacted: float
    entries: list[Entry] = field(default_factory=list)
    archived: list[Entry] = field(default_factory=list)
    buffer: list[Features] = field(default_factory=list)


def describe(angle: float | None, gap: float | None, period: float | None) -> Features:
    return [angle, *(None if length is None else math.log(length) for length in (gap, period))]


class StructureDictionary:
    """Every call reads the file, and `learn` replaces it in one step under a lock, so processes may share one."""

    def __init__(self, path: str | os.PathLike[str], clock: Callable[[], float] = time.time):
        self.path, self.clock = Path(path).resolve(), clock
        if not self.path.parent.is_dir():
            raise BitlocError(f"Cannot keep a structure dictionary in {path}: its folder does not exist.")
        self.read()

    def read(self) -> Contents:
        """The contents as of now: faded entries are archived, and each month all but the ten strongest."""
        now = self.clock()
        contents = self._load() if self.path.exists() and self.path.stat().st_size else Contents(now)
        kept = [entry for entry in contents.entries if entry.weight(now) >= _FADED]
        if now - contents.compacted >= _MONTH_S:
            kept, contents.compacted = sorted(kept, key=lambda entry: -entry.count * entry.weight(now))[:KEPT], now
        contents.archived = [*contents.archived, *(e for e in contents.entries if e not in kept)][-_MAX_ARCHIVED:]
        contents.entries = kept
        return contents

    def period(self, features: Features) -> float | None:
        """For a scene that shows posts, but too few to measure: the period of the confirmed entry most like it."""
        entries = [entry for entry in self.read().entries if entry.period and not entry.provisional]
        nearest = _nearest(entries, features[:2], _NEW) if any(f is not None for f in features[:2]) else None
        return nearest.period if nearest else None

    def learn(self, features: Features) -> Entry:
        """Record a scene in which registration succeeded. Returns the entry that it belongs to."""
        with FileLock(self.path.with_name(self.path.name + ".lock")):
            contents, now = self.read(), self.clock()
            entry = _nearest(contents.entries, features, _NEW)
            if entry is None and (entry := _nearest(contents.archived, features, _NEW)):
                contents.archived.remove(entry)
                contents.entries.append(entry)
            if entry is None:
                entry = Entry(_label(features, contents), features, now, count=0)
                contents.entries.append(entry)
            entry.count, entry.last_seen = entry.count + 1, now
            contents.buffer = [*contents.buffer, features][-BUFFER:]
            if (cluster := _cluster_of_last(contents.buffer)) is not None:
                centre = [None if math.isnan(value) else value for value in np.median(cluster, axis=0).tolist()]
                entry.features, entry.provisional = centre, False
                for twin in [e for e in contents.entries if e is not entry and _nearest([e], centre, _NEIGHBOUR)]:
                    entry, twin = (twin, entry) if twin.count > entry.count else (entry, twin)
                    entry.features, entry.provisional, entry.last_seen = centre, False, now
                    entry.count += twin.count
                    contents.entries.remove(twin)
            with drafted(self.path) as draft:
                draft.write_text(json.dumps({"format": _FORMAT, "version": _VERSION, **asdict(contents)}, indent=1))
        return entry

    def _load(self) -> Contents:
        try:
            stored = json.loads(read_text(self.path)) if self.path.stat().st_size <= _MAX_BYTES else {}
            if stored["format"] != _FORMAT:
                raise KeyError("format")
            version = int(stored["version"])
            if version <= _VERSION:
                entries, archived = ([_entry(**item) for item in stored[name]] for name in ("entries", "archived"))
                return Contents(_number(stored["compacted"]), entries, archived, list(map(_features, stored["buffer"])))
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise BitlocError(
                f"{self.path} is not a structure dictionary, or is damaged, so it was left alone. Name a new file."
            ) from error
        raise BitlocError(f"{self.path} has format version {version}, which needs a newer bitloc.")


def _entry(label: str, features: Features, last_seen: float, count: int, provisional: bool) -> Entry:
    return Entry(str(label), _features(features), _number(last_seen), int(count), bool(provisional))


def _features(values: Features) -> Features:
    angle, gap, period = (None if value is None else _number(value, 50) for value in values)
    return [angle, gap, period]


def _number(value: float, limit: float = 1e15) -> float:
    if not abs(value) < limit:
        raise ValueError(value)
    return float(value)


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    gaps = np.where(np.isnan(a) & np.isnan(b), 0.0, a - b)
    return np.nan_to_num(np.linalg.norm(gaps, axis=-1), nan=np.inf)


def _nearest(entries: list[Entry], features: Features, within: float) -> Entry | None:
    known = np.array([entry.features[: len(features)] for entry in entries], float).reshape(-1, len(features))
    distances = _distances(known, np.array(features, float))
    return entries[distances.argmin()] if len(entries) and distances.min() <= within else None


def _cluster_of_last(buffer: list[Features]) -> np.ndarray | None:
    """DBSCAN: the members of the cluster that holds the newest sighting, or None if that is noise."""
    points = np.array(buffer, float)
    near = _distances(points[:, None], points) <= _NEIGHBOUR
    core = near.sum(axis=1) >= _CORE
    if not (anchors := np.flatnonzero(near[-1] & core)).size:
        return None
    labels = connected_components(near & core & core[:, None], directed=False)[1]
    return points[near[labels == labels[anchors[-1]]].any(axis=0)]


def _label(features: Features, contents: Contents) -> str:
    angle, gap, period = features
    name = f"passage {math.exp(gap):.1f} m wide" if gap is not None else "open ground" if angle is None else "corner"
    if gap is None and angle is not None:
        name += f" of {math.degrees(angle):.0f} deg"
    name += "" if period is None else f", posts every {math.exp(period):.1f} m"
    taken = {entry.label for entry in (*contents.entries, *contents.archived)}
    return next(label for n in range(1, len(taken) + 2) if (label := f"{name} ({n})" if n > 1 else name) not in taken)
