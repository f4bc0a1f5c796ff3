"""A site's folder: `site.json`, and the safetensors files that it names and checksums, which are memory-mapped.

Data files are named by their content, so new ones can be written beside the old. Renaming `site.json` into place is
then the single step that changes one whole site into another.
"""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from safetensors import numpy as safetensors

from bitloc.errors import BitlocError
from bitloc.io.drafts import replacing
from bitloc.io.faults import writing

FORMAT, VERSION = "bitloc-site", 2
MANIFEST = "site.json"
_LOCK = ".bitloc.lock"
_DATA_FILE = re.compile(r"[a-z]+-[0-9a-f]{16}\.safetensors")
_PARTIAL = ".bitloc-partial-"
WORK = ".bitloc-work"
"""Where an unfinished build keeps what it has done."""
_TYPES = {"U8": "u1", "I16": "<i2", "I32": "<i4", "U32": "<u4", "I64": "<i8", "F32": "<f4", "F64": "<f8", "BOOL": "?"}
_DAMAGE = (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)

Arrays = dict[str, np.ndarray]


def check_destination(folder: Path) -> None:
    """Refuse, before any work is done, a path that is neither free, nor empty, nor a site, or cannot be written."""
    if folder.exists():
        if not folder.is_dir():
            raise BitlocError(f"{folder} is a file. Give -o a new folder, or a site to replace.")
        names = [entry.name for entry in folder.iterdir()]
        if MANIFEST in names:
            ours = any(map(_DATA_FILE.fullmatch, names)) or FORMAT.encode() in (folder / MANIFEST).read_bytes()
        else:
            ours = all(name in (_LOCK, WORK) or _is_disposable(name) for name in names)
        if not ours:
            raise BitlocError(
                f"{folder} is not empty and is not a bitloc site, so it was left alone. Give -o a new folder."
            )
    with writing(f"the site {folder}"):
        tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.absolute().parents) if path.exists())).close()


@contextmanager
def reserved(folder: Path) -> Iterator[None]:
    """Keep other builds and updates off a site, which stays readable. If nothing gets written, nothing is left."""
    check_destination(folder)
    new, lock = not folder.exists(), _lock(folder)
    with writing(f"the site {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise BitlocError(
                f"Another build or update is writing {folder}. Wait for it, or give another folder."
            ) from None
    try:
        yield
    finally:
        lock.release()
        if {entry.name for entry in folder.iterdir()} <= {_LOCK}:
            (folder / _LOCK).unlink(missing_ok=True)
            if new:
                folder.rmdir()


def write(folder: Path, description: dict[str, Any], parts: dict[str, Arrays]) -> None:
    check_destination(folder)
    with writing(f"the site {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        with _lock(folder):
            try:
                content = {"files": {part: _write_part(folder, part, parts[part]) for part in parts}, **description}
                manifest = {"format": FORMAT, "version": VERSION, "sha256": _digest(content), "content": content}
                _replace(folder / MANIFEST, json.dumps(manifest, indent=1).encode())
            finally:
                _sweep(folder)


def _write_part(folder: Path, part: str, arrays: Arrays) -> dict[str, str]:
    packed = safetensors.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
    digest = hashlib.sha256(packed).hexdigest()
    _replace(folder / (name := f"{part}-{digest[:16]}.safetensors"), packed)
    return {"name": name, "sha256": digest}


def _sweep(folder: Path) -> None:
    """Clear the data files that the manifest does not name: the old site's or, if writing failed, the new one's."""
    manifest = (folder / MANIFEST).read_bytes() if (folder / MANIFEST).exists() else b""
    for entry in folder.iterdir():
        if _is_disposable(entry.name) and entry.name.encode() not in manifest:
            with suppress(PermissionError):  # Windows keeps a mapped file; the next write clears it
                entry.unlink()


def require_site(folder: Path) -> None:
    if not (folder / MANIFEST).is_file():
        remedy = (
            "Run its `bitloc build` again to finish it" if (folder / WORK).exists() else "Make one with `bitloc build`"
        )
        raise BitlocError(f"{folder} is not a bitloc site: it has no {MANIFEST}. {remedy}.")


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Arrays]]:
    while True:
        require_site(folder)
        text = (folder / MANIFEST).read_bytes()
        try:
            with damage_reported(folder):
                content = _parse_manifest(folder, text)
                return content, {part: _read_part(folder, file) for part, file in content["files"].items()}
        except BitlocError:
            if (folder / MANIFEST).read_bytes() == text:  # otherwise a build replaced the site while it was being read
                raise


@contextmanager
def damage_reported(folder: Path) -> Iterator[None]:
    try:
        yield
    except BitlocError:
        raise
    except _DAMAGE as error:
        raise BitlocError(f"The site {folder} is damaged ({error}). Copy it again, or build it anew.") from error


def _parse_manifest(folder: Path, text: bytes) -> dict[str, Any]:
    manifest = json.loads(text)
    if manifest.get("format") != FORMAT:
        raise BitlocError(f"{folder} is not a bitloc site: its {MANIFEST} is another program's, or damaged.")
    if manifest["version"] > VERSION:
        raise BitlocError(
            f"The site {folder} has format version {manifest['version']}, from a newer bitloc; "
            f"this one reads up to {VERSION}. Upgrade bitloc."
        )
    if manifest["version"] < VERSION:
        raise BitlocError(f"The site {folder} is from before bitloc's first release, or damaged. Build it anew.")
    if _digest(manifest["content"]) != manifest["sha256"]:
        raise ValueError(f"{MANIFEST} does not match its checksum")
    return manifest["content"]


def _read_part(folder: Path, file: dict[str, Any]) -> Arrays:
    if not _DATA_FILE.fullmatch(file["name"]):
        raise ValueError(f"{MANIFEST} names a file that no site has")
    with (folder / file["name"]).open("rb") as stream:
        digest = hashlib.sha256()
        while block := stream.read(1 << 20):  # not through the mapping, which would make all of it resident
            digest.update(block)
        if digest.hexdigest() != file["sha256"]:
            raise ValueError(f"{file['name']} does not match its checksum")
        # Copy-on-write, since Numba would compile each kernel again for read-only arrays.
        content = np.asarray(np.memmap(stream, np.uint8, "c"))
    start = 8 + int(content[:8].view("<u8")[0])
    # The library's own readers copy.
    return {
        name: content[start:][slice(*entry["data_offsets"])].view(_TYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in json.loads(content[8:start].tobytes()).items()
    }


def _lock(folder: Path) -> Any:
    """One for each folder, so that its holder can take it again."""
    return FileLock(folder.resolve() / _LOCK, is_singleton=True)


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _is_disposable(name: str) -> bool:
    return bool(_DATA_FILE.fullmatch(name)) or name.startswith(_PARTIAL)


def _replace(path: Path, content: bytes) -> None:
    with replacing(path, path.with_name(_PARTIAL + path.name)) as draft:
        draft.write_bytes(content)
