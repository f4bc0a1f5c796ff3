"""Headerless `.bin` scans: rows of four floats (KITTI, MulRan) or five (nuScenes), and NCLT's and Oxford's own."""

import os
from collections.abc import Sequence
from typing import Literal

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.scan import MAX_POINTS, Scan
from bitloc.io import records
from bitloc.io.faults import reading
from bitloc.io.fields import scan_from_fields
from bitloc.jit import kernel

Form = Literal["fours", "fives", "nclt", "oxford"]
_POINT_BYTES: dict[Form, int] = {"fours": 16, "fives": 20, "nclt": 8, "oxford": 16}
_FOLDER_FORMS: dict[str, Form] = {"velodyne_sync": "nclt", "velodyne_left": "oxford", "velodyne_right": "oxford"}
_NCLT_STEP_M, _NCLT_ZERO = 0.005, 20_000
_BLOCK = 4096
_FILES_TRIED, _VALUES_TRIED = 9, 400_000


def read_bin(path: str, stamp: float | None, form: Form | None = None) -> Scan:
    with reading(path), open(path, "rb", buffering=0) as stream:
        form, size = form or form_of([path]), os.fstat(stream.fileno()).st_size
        step = _POINT_BYTES[form]
        count = records.check_count(size // step, MAX_POINTS)
        if size % step:
            raise BitlocError(
                f"it is cut short: expected a multiple of {step} bytes, such as {(count + 1) * step:,}, "
                f"found {size:,}. Copy it again."
            )
        body = stream.readall()
        records.require_bytes(len(body), size)
        if form == "fours":
            points, intensity = np.empty((count, 3)), np.empty(count, np.float32)
            if _widen(np.frombuffer(body, "<f4"), points.reshape(-1), intensity):
                return Scan.of_valid(points, intensity, None, stamp)
        return scan_from_fields(_fields(body, form), stamp)


@kernel
def _widen(values: np.ndarray, points: np.ndarray, intensity: np.ndarray) -> bool:
    """Copies rows of four, unless it meets an invalid point. Having none to drop lets it use vector instructions."""
    for start in range(0, len(intensity), _BLOCK):
        rows, place, shine, valid = values[4 * start :], points[3 * start :], intensity[start : start + _BLOCK], True
        for row in range(len(shine)):
            x, y, z = rows[4 * row], rows[4 * row + 1], rows[4 * row + 2]
            place[3 * row], place[3 * row + 1], place[3 * row + 2], shine[row] = x, y, z, rows[4 * row + 3]
            size = abs(x) + abs(y) + abs(z)
            valid &= (size > 0) & (size < np.inf)
        if not valid:
            return False
    return True


def _fields(body: bytes, form: Form) -> records.Fields:
    if form == "nclt":
        x, y, z = (np.frombuffer(body, "<u2").reshape(-1, 4).T[:3].astype(np.float64) - _NCLT_ZERO) * _NCLT_STEP_M
        return {"x": x, "y": y, "z": z, "intensity": np.frombuffer(body, np.uint8)[6::8]}
    values = np.frombuffer(body, "<f4")
    columns = values.reshape(4, -1) if form == "oxford" else values.reshape(-1, _POINT_BYTES[form] // 4).T
    return {"x": columns[0], "y": columns[1], "z": columns[2], "intensity": columns[3]}


def form_of(files: Sequence[str]) -> Form:
    """The one form of a folder's files. A size may fit both widths, or be cut to the wrong one, so values decide."""
    tried = files[:: len(files) // _FILES_TRIED + 1]
    own = _FOLDER_FORMS.get(os.path.basename(os.path.dirname(os.path.abspath(files[0]))))
    if own == "nclt":
        return own
    plausible, verdicts = False, []
    for file in tried:
        values = np.fromfile(file, "<f4", min(_VALUES_TRIED if not own else MAX_POINTS, os.path.getsize(file) // 4))
        rows = values[: len(values) // 20 * 20].reshape(-1, 20)  # five points of four, or four of five
        rows = rows[:: len(rows) // 200 + 1]
        # Read at the wrong width, every column holds some of each, so the intensities take negative coordinates.
        fours, fives = not (rows[:, 3::4] < 0).any(), not (rows[:, 3::5] < 0).any()
        plausible |= fours or fives
        if own and not fours and not fives:
            return own
        if verdict := ("fours" if fours else "fives") if fours != fives else _period(rows):
            verdicts.append(verdict)
        if len(verdicts) == 2:
            break
    if len(set(verdicts)) == 1:
        return verdicts[0]  # type: ignore[return-value]
    sizes = np.array([os.path.getsize(file) for file in tried])
    in_fours, in_fives = (sizes % 16 == 0).all(), (sizes % 20 == 0).all()
    if not verdicts and (plausible or len(tried) > 3) and (in_fours != in_fives or sizes.max() < 80):
        return "fives" if in_fives and not in_fours else "fours"
    raise BitlocError(
        "neither sizes nor values show whether a point is 4 floats (x, y, z, intensity) or 5 (with a ring). "
        "Save the scans in one of those forms, or as PCD."
    )


def _period(rows: np.ndarray) -> Form | None:
    """The width at which the columns clearly differ from one another, if there is one."""
    if len(rows) < 10:
        return None
    with np.errstate(invalid="ignore"):
        sizes = np.log1p(abs(np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0))).mean(axis=0)
    left_by_fours, left_by_fives = (sizes.reshape(-1, width).var(axis=0).mean() for width in (4, 5))
    return "fours" if 10 * left_by_fours < left_by_fives else "fives" if 10 * left_by_fives < left_by_fours else None
