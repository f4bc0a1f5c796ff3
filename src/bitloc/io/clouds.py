"""Writing a cloud, in the format that its name asks for."""

from pathlib import Path

from bitloc.errors import BitlocError
from bitloc.geometry.scan import Scan
from bitloc.io.pcd import write_pcd
from bitloc.io.ply import write_ply

_WRITERS = {".pcd": write_pcd, ".ply": write_ply}


def check_cloud_destination(path: Path, *inputs: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise BitlocError(f"Cannot write {path}: give a name that ends in {' or '.join(_WRITERS)}.")
    if not path.parent.is_dir():
        raise BitlocError(f"Cannot write {path}: its folder does not exist.")
    if path.exists() and any(given.exists() and path.samefile(given) for given in inputs):
        raise BitlocError(f"{path} is one of the inputs, so it was left alone. Give another name.")


def write_cloud(path: Path, scan: Scan) -> None:
    """An earlier file of that name stays whole until the new one is complete."""
    check_cloud_destination(path)
    draft = path.with_name(f".{path.name}.new")
    try:
        _WRITERS[path.suffix.lower()](draft, scan)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
