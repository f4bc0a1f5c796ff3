"""Replacing files without harm to those that are there."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bitloc.errors import BitlocError
from bitloc.io.faults import writing

_DRAFTS, _READY = ".bitloc-drafts", ".bitloc-ready"


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A path to write to. An earlier file at `path` stays whole until the new one is complete."""
    with writing(path), replacing(path, draft_of(path)) as draft:
        yield draft


@contextmanager
def replacing(path: Path, draft: Path) -> Iterator[Path]:
    """Once the `draft` is written, it takes the place of `path`."""
    try:
        yield draft
        _sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if os.name == "posix":  # the rename must reach the disk before anything that depends on it
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def draft_of(path: Path) -> Path:
    """A process that is killed leaves it behind, and the next one writes over it."""
    return path.with_name(f".{path.name}.new")


@contextmanager
def drafted_together(folder: Path) -> Iterator[Path]:
    """A folder to write in, whose files replace those of their names in `folder` once all of them are complete."""
    settle(folder)
    drafts = folder / _DRAFTS
    shutil.rmtree(drafts, ignore_errors=True)
    drafts.mkdir()
    try:
        yield drafts
        for draft in drafts.iterdir():
            _sync(draft)
        drafts.rename(folder / _READY)
    finally:
        shutil.rmtree(drafts, ignore_errors=True)
        settle(folder)


def settle(folder: Path) -> None:
    """Move complete drafts into place. A reader calls it too, in case their writer was killed between two of them."""
    with writing(folder), suppress(FileNotFoundError, NotADirectoryError):
        for ready in list((folder / _READY).iterdir()):
            with suppress(FileNotFoundError):  # another process was quicker
                ready.replace(folder / ready.name)
        (folder / _READY).rmdir()


def _sync(file: Path) -> None:
    """Otherwise a power cut could keep a renaming, and lose the content."""
    with file.open("r+b") as stream:
        os.fsync(stream.fileno())


def check_free(marker: Path, is_ours: bool, kind: str) -> None:
    """Refuse a folder that holds anything but the draft of the `marker` that is to make it ours, unless it is."""
    folder = marker.parent
    if folder.exists() and not is_ours and (folder.is_file() or set(folder.iterdir()) - {draft_of(marker)}):
        raise BitlocError(f"{folder} is not an empty folder or {kind}, so it was left alone. Give -o a new folder.")


def check_replaceable(path: Path, suffix: str, mark: str) -> None:
    """Refuse a name of another kind, and a file that does not carry bitloc's `mark` near its start."""
    if path.suffix.lower() != suffix:
        raise BitlocError(f"Cannot write {path}: give a name that ends in {suffix}.")
    if not path.parent.is_dir():
        raise BitlocError(f"Cannot write {path}: its folder does not exist.")
    if path.exists() and not is_marked(path, mark):
        raise BitlocError(f"{path} was not written by bitloc, so it was left alone. Move it, or give another name.")


def is_marked(path: Path, mark: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return mark.encode() in stream.read(512)


def remove_marked(path: Path, mark: str) -> None:
    if is_marked(path, mark):
        path.unlink()
