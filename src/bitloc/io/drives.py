"""A drive: a sequence of scans, read when asked for."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.scan import Scan
from bitloc.io.scans import READERS, read_scan
from bitloc.io.tables import read_table, to_seconds

ASSUMED_PERIOD_S = 0.1


class Drive(Protocol):
    @property
    def stamps(self) -> np.ndarray:
        """Each scan's stamp in seconds."""

    @property
    def stamps_assumed(self) -> bool:
        """True when the source has no clock, and `stamps` merely count at 10 Hz."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Scan: ...


@dataclass(frozen=True, eq=False)
class FolderDrive:
    files: Sequence[Path]
    stamps: np.ndarray
    stamps_assumed: bool

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Scan:
        return read_scan(self.files[index], float(self.stamps[index]))

    def __iter__(self) -> Iterator[Scan]:
        return (self[index] for index in range(len(self)))


def open_drive(path: str | os.PathLike[str]) -> FolderDrive:
    """Open a folder of scan files, a folder that holds them in `scans/`, or a single scan file."""
    path = Path(path)
    if not path.exists():
        raise BitlocError(f"{path} does not exist. Give a folder of scan files.")
    if path.is_file():
        if path.suffix.lower() not in READERS:
            raise BitlocError(f"{path} is not a drive. Give a folder of {', '.join(READERS)} files.")
        files, stamps = [path], None
    else:
        folder = path / "scans" if (path / "scans").is_dir() else path
        files = _scan_files(folder)
        stamps = _listed_stamps(folder, len(files))
    if stamps is None:
        stamps = _named_stamps(files)
    return FolderDrive(files, np.arange(len(files)) * ASSUMED_PERIOD_S if stamps is None else stamps, stamps is None)


def as_drive(source: Drive | str | os.PathLike[str]) -> Drive:
    return open_drive(source) if isinstance(source, str | os.PathLike) else source


def _scan_files(folder: Path) -> list[Path]:
    files = [f for f in folder.iterdir() if f.suffix.lower() in READERS and not f.name.startswith(".") and f.is_file()]
    if not files:
        raise BitlocError(f"{folder} holds no scan files ({', '.join(READERS)}). Give the folder that does.")
    # A merged map.pcd often lies among numbered scans.
    files = [f for f in files if re.search(r"\d", f.stem)] or files
    if len({f.with_suffix("") for f in files}) < len(files):
        kinds = " and ".join(sorted({f.suffix for f in files}))
        raise BitlocError(f"{folder} holds the same scans as {kinds} files. Keep one kind in the folder.")
    return sorted(files, key=_numeric_order)


def _numeric_order(file: Path) -> list[tuple[int, float] | str]:
    parts = re.split(r"(\d+(?:\.\d+)?)", file.stem)
    return [(int(p.partition(".")[0]), float("0." + p.partition(".")[2])) if i % 2 else p for i, p in enumerate(parts)]


def _listed_stamps(folder: Path, count: int) -> np.ndarray | None:
    beside = Path(os.path.abspath(folder)).parent
    file = next((f for f in (folder / "times.txt", beside / "times.txt") if f.is_file()), None)
    if file is None:
        return None
    table = read_table(file)
    if len(table.rows) != count:
        raise BitlocError(
            f"{file} has {len(table.rows)} stamps for the {count} scans in {folder}. Give one line a scan."
        )
    if table.width != 1:
        raise BitlocError(f"{file} has {table.width} columns. Give one stamp a line, with a decimal point.")
    return to_seconds(table.numbers([0])[:, 0])


def _named_stamps(files: Sequence[Path]) -> np.ndarray | None:
    """Names are times when each ends in a decimal number or an epoch stamp; other whole numbers only count."""
    matches = [re.search(r"(\d+\.\d+|[1-9]\d{8,18})$", file.stem) for file in files]
    stamps = [float(match[1]) for match in matches if match]
    return to_seconds(np.array(stamps)) if len(stamps) == len(files) else None
