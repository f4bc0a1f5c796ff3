"""A bag: one file or several, as topics whose messages can be read in any order."""

import shutil
import tempfile
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml
import zstandard

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.io.bags import messages
from bitloc.io.bags.storage import HEAD_BYTES, Bytes, Storage, unpack
from bitloc.io.faults import DAMAGE, reading, writing
from bitloc.io.listing import bag_files
from bitloc.io.records import MAX_UNPACKED_BYTES
from bitloc.io.stamps import JUMP_S
from bitloc.io.tables import read_text

_ZSTD = b"\x28\xb5\x2f\xfd"  # no CDR message begins so
_FILE_BEST_RATIO = 100
_UNSIZED_MESSAGE_BYTES = 1 << 28


class Topic:
    """Its messages in order of record time. A place is an index into that order."""

    def __init__(self, path: Path, name: str, type: str, encoding: str, parts: list[tuple[Storage, np.ndarray]]):
        self.name, self.type, self.encoding, self._source = name, type, encoding, f"{name} in {path}"
        self._parts = sorted(((file, _in_time_order(rows)) for file, rows in parts), key=lambda part: part[1][0, 0])
        self._rows = np.vstack([rows for _, rows in self._parts])
        self._files = [file for file, rows in self._parts for _ in range(len(rows))]

    def __len__(self) -> int:
        return len(self._rows)

    def __str__(self) -> str:
        return self._source

    def decode(self, place: int, decoder: Callable[[Bytes], Any] | None = None) -> Any:
        """One message, as rosbags gives it or as `decoder` makes of its bytes."""
        with reading(f"message {place} of {self}"):
            raw = self._plain(self._stored(place))
            return decoder(raw) if decoder else messages.deserialize(raw, self.type, self.encoding)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """The place and content of each message that can be read, with one warning for those that cannot."""
        faults = []
        for place in range(len(self)):
            try:
                yield place, self.decode(place)
            except BitlocError as error:
                faults.append(error)
        if len(faults) == len(self):
            raise faults[0]
        if faults:
            warnings.warn(f"Skipped {len(faults)} messages of {self}. {faults[0]}", BitlocWarning, stacklevel=2)

    def frame(self, place: int = 0) -> str:
        return self.decode(place, lambda raw: messages.header_frame(raw, self.encoding)[0])

    def stamps(self) -> np.ndarray:
        """Seconds for each message, from its header; NaN where that is damaged or unset."""
        found = np.full(len(self), np.nan)
        heads = (head for file, rows in self._parts for head in file.heads(rows))
        for place, head in enumerate(heads):
            with suppress(*DAMAGE):
                if head[:4] == _ZSTD and self.encoding == "cdr":
                    head = unpack(self._stored(place), "zstd", HEAD_BYTES)
                found[place] = messages.header_stamp(head, self.encoding)
        if np.isnan(found).all():
            self.decode(0)
            raise BitlocError(f"No message of {self} can be read. Copy the bag again.")
        return self.settled(found)

    def settled(self, stamps: np.ndarray, places: Any = slice(None)) -> np.ndarray:
        """Header stamps, or the record times of those messages if the driver did not fill its headers."""
        known = stamps[np.isfinite(stamps)]
        if 2 * np.count_nonzero(known) < len(known) or (len(known) > 2 and known.min() == known.max()):
            message = f"The headers of {self} have no stamps, so the less exact times of recording are used."
            warnings.warn(message, BitlocWarning, stacklevel=2)
            return self._rows[places, 0] / 1e9
        return np.where(stamps == 0, np.nan, stamps) if known.max() > 1e8 else stamps

    def _stored(self, place: int) -> Bytes:
        return self._files[place].read(*self._rows[place, 1:].tolist())

    def _plain(self, raw: Bytes) -> Bytes:
        """ROS 2 may compress each message by itself."""
        if raw[:4] != _ZSTD or self.encoding != "cdr":
            return raw
        try:
            size = zstandard.frame_content_size(raw)
        except zstandard.ZstdError as error:
            raise ValueError(error) from error
        return unpack(raw, "zstd", size if size >= 0 else _UNSIZED_MESSAGE_BYTES)


class Bag:
    """A ROS 2 bag's `metadata.yaml` serves only to notice a missing file. It may be absent or stale."""

    def __init__(self, path: Path):
        self.path, self.files = path, bag_files(path)
        self._storages, faults = [], []
        for file in self.files:
            try:
                self._storages.append(_open_storage(file))
            except BitlocError as error:
                faults.append(error)
        if not self._storages:
            raise faults[0]
        for fault in faults:  # a recorder that was killed may leave its last part empty
            warnings.warn(f"A part of {path} is left out. {fault}", BitlocWarning, stacklevel=2)
        if missing := _missing_parts(path):
            warnings.warn(f"{path} lacks {', '.join(missing)}, which its metadata.yaml lists.", BitlocWarning, 2)

    @cached_property
    def topics(self) -> dict[str, Topic]:
        """Those that have messages."""
        found: dict[tuple[str, str, str], dict[Storage, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
        for file in self._storages:
            for number, (name, type, encoding) in file.channels.items():
                if len(rows := file.entries(number)):
                    found["/" + name.lstrip("/"), type.replace("/msg/", "/"), encoding][file].append(rows)
        topics = (
            Topic(self.path, *key, [(file, _merged(rows)) for file, rows in found[key].items()])
            for key in sorted(found)
        )
        return {topic.name: topic for topic in sorted(topics, key=lambda topic: (topic.name, len(topic)))}

    def of_types(self, types: tuple[str, ...]) -> list[Topic]:
        return [topic for topic in self.topics.values() if topic.type in types]

    def choose(self, name: str | None, types: tuple[str, ...], what: str, how: str) -> Topic:
        """The topic of that name or, with none, the only one of those types. `how` is the way to name one."""
        fitting = self.of_types(types)
        named = [topic for topic in fitting if name is None or topic.name == "/" + name.lstrip("/")]
        if len(named) == 1:
            return named[0]
        if fitting:
            cause = f"has no {what} topic {name}" if name else f"has {len(fitting)} {what} topics"
            raise BitlocError(f"{self.path} {cause}. Choose with {how}:\n{_listed(fitting)}")
        cause = self.lacks_lidar() if types == messages.CLOUD_TYPES else f"{self.path} has no {what} topic."
        raise BitlocError(f"{cause} It holds:\n{_listed([*self.topics.values()])}")

    def lacks_lidar(self) -> str:
        packets = any("packet" in f"{topic.name} {topic.type}".lower() for topic in self.topics.values())
        remedy = "Play its raw packets through the sensor's driver, and record" if packets else "Record"
        return f"{self.path} has no LiDAR topic. {remedy} a PointCloud2 or a Livox CustomMsg."


def _missing_parts(folder: Path) -> list[str]:
    with suppress(ValueError, OSError, yaml.YAMLError, KeyError, TypeError, RecursionError):
        listed = yaml.safe_load(read_text(folder / "metadata.yaml"))["rosbag2_bagfile_information"]
        names = [Path(name).name for name in listed["relative_file_paths"]]
        return [name for name in names if not any((folder / n).exists() for n in (name, name.removesuffix(".zstd")))]
    return []


def _listed(topics: list[Topic]) -> str:
    return "\n".join(f"  {topic.name}  {topic.type}  {len(topic)} messages" for topic in topics) or "  no messages"


def _merged(channels: list[np.ndarray]) -> np.ndarray:
    """A topic has a channel for each of its publishers."""
    rows = np.vstack(channels)
    return rows if len(channels) == 1 else rows[rows[:, 0].argsort(kind="stable")]


def _in_time_order(rows: np.ndarray) -> np.ndarray:
    """By record time, without shuffling together what came before and after that clock was set back."""
    resets = np.cumsum(np.diff(rows[:, 0], prepend=rows[0, 0]) < -JUMP_S * 1e9)
    return rows[np.lexsort((rows[:, 0], resets))]


def _open_storage(path: Path) -> Storage:
    with reading(path, zstandard.ZstdError):
        storage = _open_packed(path) if path.suffix.lower() == ".zstd" else _storage_class(path)(path)
    if storage.cut and not any(len(storage.entries(channel)) for channel in storage.channels):
        raise BitlocError(f"{path} is cut short before its first whole message. Try {storage.remedy} on it.")
    if storage.cut:
        message = f"{path} is cut short or damaged; its intact part is used. {storage.remedy} may save more."
        warnings.warn(message, BitlocWarning, stacklevel=3)
    return storage


def _storage_class(path: Path) -> Callable[[Path], Storage]:
    """Each format's libraries load only when it is met."""
    if path.suffix.lower() == ".db3":
        from bitloc.io.bags.sqlite import SqliteFile

        return SqliteFile
    if path.suffix.lower() == ".mcap":
        from bitloc.io.bags.mcap import McapFile

        return McapFile
    from bitloc.io.bags.ros1 import Ros1File

    return Ros1File


def _open_packed(path: Path) -> Storage:
    """A file that is compressed as a whole allows no random access, so is unpacked for as long as it is in use."""
    scratch = Path(tempfile.mkdtemp(prefix="bitloc-"))
    limit = MAX_UNPACKED_BYTES + _FILE_BEST_RATIO * path.stat().st_size
    too_large = BitlocError(f"it unpacks to more than the limit of {limit:,} bytes. Unpack it with `zstd -d` first.")
    try:
        with (
            path.open("rb") as packed,
            writing(f"its unpacked copy in {scratch}"),
            (scratch / path.stem).open("wb") as plain,
        ):
            if zstandard.frame_content_size(packed.peek(32)) > limit:
                raise too_large
            for block in zstandard.ZstdDecompressor().read_to_iter(packed):
                plain.write(block)
                if plain.tell() > limit:
                    raise too_large
        storage = _storage_class(scratch / path.stem)(scratch / path.stem)
    except BaseException:
        shutil.rmtree(scratch)
        raise
    weakref.finalize(storage, shutil.rmtree, scratch, ignore_errors=True)
    return storage
