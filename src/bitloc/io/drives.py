"""Opening a drive, whatever holds it."""

import os
from pathlib import Path

from bitloc.errors import BitlocError
from bitloc.io.listing import bag_files
from bitloc.io.recording import Drive, Recording

__all__ = ["Drive", "as_drive", "open_drive"]


def open_drive(path: str | os.PathLike[str], topic: str | None = None, deskewed: bool = False) -> Recording:
    """Open a bag, a data set's own folder, a folder of scan files, or a single scan file.

    `topic` chooses among a bag's LiDARs, or nuScenes' scenes. `deskewed` says that the scans were corrected for motion
    already, so their point times are dropped.
    """
    path = Path(path)
    if not path.exists():
        raise BitlocError(f"{path} does not exist. Give a bag, or a folder of scan files.")
    if bag_files(path):
        from bitloc.io.bags.bag import Bag
        from bitloc.io.bags.drive import BagDrive

        return BagDrive(Bag(path), topic, deskewed)
    from bitloc.io.folders import open_folder

    return open_folder(path, topic, deskewed)


def as_drive(source: Drive | str | os.PathLike[str]) -> Drive:
    return open_drive(source) if isinstance(source, str | os.PathLike) else source
