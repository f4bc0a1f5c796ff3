"""What a drive is: a sequence of scans, read when asked for."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from bitloc.geometry.scan import Scan
from bitloc.io.stamps import ASSUMED_PERIOD_S, usable_stamps


class Drive(Protocol):
    """Any number of threads may read one."""

    @property
    def stamps(self) -> np.ndarray:
        """Each scan's stamp in seconds."""

    @property
    def stamps_assumed(self) -> bool:
        """True when the source has no clock, and `stamps` merely count at 10 Hz."""

    @property
    def deskewed(self) -> bool:
        """True when the scans are known to be free of the sensor's motion, and must not be corrected again."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Scan: ...


class Recording(ABC):
    """A drive on disk."""

    def __init__(self, path: Path, kind: str, stored: int, stamps: np.ndarray | None, deskewed: bool):
        self.path, self.kind, self.deskewed, self.stamps_assumed = path, kind, deskewed, stamps is None
        stamps = np.arange(stored) * ASSUMED_PERIOD_S if stamps is None else stamps
        self.stored, self.kept = stored, usable_stamps(stamps, path)
        """How many scans the source holds, and the place of each of ours among them."""
        self.stamps = stamps[self.kept]

    def mounting(self) -> np.ndarray | None:
        """T_base_sensor, if the recording has it."""
        return None

    @abstractmethod
    def _read(self, place: int, stamp: float) -> Scan: ...

    def __len__(self) -> int:
        return len(self.stamps)

    def __getitem__(self, index: int) -> Scan:
        scan = self._read(self.kept.item(index), self.stamps.item(index))
        return Scan.of_valid(scan.points, scan.intensity, None, scan.stamp) if self.deskewed else scan

    def __iter__(self) -> Iterator[Scan]:
        return (self[index] for index in range(len(self)))
