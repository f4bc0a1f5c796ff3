"""Writing a cloud, in the format that its name asks for."""

from importlib import import_module
from pathlib import Path

from bitloc.errors import BitlocError
from bitloc.geometry.scan import Scan
from bitloc.io.drafts import drafted

_WRITERS = {".pcd": "pcd", ".ply": "ply", ".las": "las", ".laz": "las"}  # the module that has write_<suffix>


def check_cloud_destination(path: Path, *inputs: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise BitlocError(f"Cannot write {path}: give a name that ends in one of {', '.join(_WRITERS)}.")
    if not path.parent.is_dir():
        raise BitlocError(f"Cannot write {path}: its folder does not exist.")
    if path.exists() and any(given.exists() and path.samefile(given) for given in inputs):
        raise BitlocError(f"{path} is one of the inputs, so it was left alone. Give another name.")


def write_cloud(path: Path, scan: Scan) -> None:
    """An earlier file of that name stays whole until the new one is complete."""
    check_cloud_destination(path)
    suffix = path.suffix.lower()
    with drafted(path) as draft:
        getattr(import_module(f"bitloc.io.{_WRITERS[suffix]}"), f"write_{suffix[1:]}")(draft, scan)
