"""Replacing a file without harm to the one that is there."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bitloc.errors import BitlocError


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A path to write to. An earlier file at `path` stays whole until the new one is complete."""
    draft = path.with_name(f".{path.name}.new")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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
