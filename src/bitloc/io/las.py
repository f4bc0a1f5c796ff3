"""LAS and LAZ, through laspy."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import laspy
import lazrs
import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.scan import Scan
from bitloc.io import records

_BLOCK = 1_000_000  # memory then follows what the file holds, whatever its header claims
_STEP_M = 0.001
_LAZ_BEST_RATIO = 10_000  # one point repeated for ever packs less than half as well
_RECORD_HEADER_BYTES = 54
_LAYERS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}  # by point format


def open_las(stream: BinaryIO, limit: int) -> records.Stored:
    size = records.bytes_left(stream)
    signature, start, described = struct.unpack("<4s92xII", stream.read(104).ljust(104, b"\0"))
    if signature == b"LASF" and not described * _RECORD_HEADER_BYTES <= start <= size:
        raise BitlocError(f"it is cut short or damaged: its header claims more than its {size:,} bytes. Copy it again.")
    stream.seek(0)
    with _explained():
        reader = laspy.open(stream, closefd=False, laz_backend=laspy.LazBackend.Lazrs, read_evlrs=False)
        header = reader.header
        count = records.check_count(header.point_count, limit)
        unpacked = count * header.point_format.size
        records.require_bytes(size - start, unpacked // _LAZ_BEST_RATIO if header.are_points_compressed else unpacked)
        if header.are_points_compressed and count:
            _check_chunks(stream, header, size)
    names = [name for name in ("intensity", "gps_time") if name in header.point_format.dimension_names]

    def blocks(most: int) -> Iterator[records.Fields]:
        for rows in records.block_sizes(count, min(most, _BLOCK)):
            with _explained():
                points = reader.read_points(rows)
            yield {name: np.asarray(points[name]) for name in ("x", "y", "z", *names)}

    return records.Stored(count, blocks)


def _check_chunks(stream: BinaryIO, header: laspy.LasHeader, size: int) -> None:
    """The decompressor allocates whatever the chunks and their table claim, and a failure there ends the process."""
    for record in header.vlrs.get("LasZipVlr"):
        packing = lazrs.LazVlr(record.record_data)
        usual = lazrs.LazVlr.new_for_compression(header.point_format.id, header.point_format.num_extra_bytes)
        if _items(record.record_data) != _items(usual.record_data()):
            raise ValueError("its compressed fields are not those of its point format")
        if not packing.uses_variable_size_chunks():
            records.check_unpacked(min(packing.chunk_size(), header.point_count) * packing.item_size())
    stream.seek(header.offset_to_point_data)
    (table,) = struct.unpack("<q", stream.read(8))
    if table > header.offset_to_point_data:
        records.require_bytes(size, table + 8)
        stream.seek(table)
        records.require_bytes(size, struct.unpack("<4xI", stream.read(8))[0])
        if header.point_format.id in _LAYERS:
            _check_layers(stream, header, table)
    stream.seek(header.offset_to_point_data)


def _items(record: bytes) -> list[tuple[int, int]]:
    """The type and size of each group of fields that a LasZip record lists."""
    return [struct.unpack_from("<HH", record, 34 + 6 * n) for n in range(*struct.unpack_from("<H", record, 32))]


def _check_layers(stream: BinaryIO, header: laspy.LasHeader, end: int) -> None:
    """A chunk of LAS 1.4 points begins with one raw point, their number, and the size of each group of fields."""
    form, at = header.point_format, header.offset_to_point_data + 8
    sizes, left = struct.Struct(f"<{1 + _LAYERS[form.id] + form.num_extra_bytes}I"), header.point_count
    while left > 0 and at < end:
        stream.seek(at + form.size)
        points, *layers = sizes.unpack(stream.read(sizes.size))
        at, left = stream.tell() + sum(layers), left - points
        records.require_bytes(end, at)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        panic = type(error).__name__ == "PanicException"  # the decompressor's, whose class cannot be imported
        if not (panic or isinstance(error, laspy.LaspyException | lazrs.LazrsError)):
            raise
        raise BitlocError(f"it is cut short, damaged or not LAS ({error}). Copy it again.") from error


def write_las(path: Path, scan: Scan, compress: bool = False) -> None:
    """In millimetre steps from a whole-metre origin. Intensities between 0 and 1 are spread over LAS's 16 bits."""
    header = laspy.LasHeader(version="1.2", point_format=0)
    low, high = (scan.points.min(axis=0), scan.points.max(axis=0)) if len(scan) else np.zeros((2, 3))
    if (extent := (high - low).max()) > 4e9 * _STEP_M:
        raise BitlocError(f"A cloud {extent / 1000:,.0f} km wide does not fit LAS's millimetre steps. Write a .pcd.")
    header.scales, header.offsets = np.full(3, _STEP_M), np.round((low + high) / 2)
    gain = 65535 if scan.intensity is not None and scan.intensity.max(initial=0) <= 1 else 1
    with (
        path.open("wb") as stream,
        laspy.LasWriter(stream, header, do_compress=compress, laz_backend=laspy.LazBackend.Lazrs) as writer,
    ):
        for start in range(0, len(scan), _BLOCK):
            part = slice(start, start + _BLOCK)
            points = laspy.ScaleAwarePointRecord.zeros(len(scan.points[part]), header=header)
            points.x, points.y, points.z = scan.points[part].T
            if scan.intensity is not None:
                points.intensity = np.nan_to_num(scan.intensity[part] * gain).round().clip(0, 65535).astype(np.uint16)
            writer.write_points(points)


def write_laz(path: Path, scan: Scan) -> None:
    try:
        write_las(path, scan, compress=True)
    except lazrs.LazrsError as error:  # which hides the system's own
        raise OSError(f"{error}. Check that the disk has room") from error
