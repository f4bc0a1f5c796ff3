"""A site's folder: `site.json`, and the compressed safetensors files that it names and checksums.

Data files are named by their content, so new ones can be written beside the old. Renaming `site.json` into place is
then the single step that changes one whole site into another.
"""

import hashlib
import json
import os
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from bitloc.errors import BitlocError

FORMAT, VERSION = "bitloc-site", 1
MANIFEST = "site.json"
_LOCK = ".bitloc.lock"
_DATA_FILE = re.compile(r"[a-z]+-[0-9a-f]{16}\.safetensors\.zlib")
_PARTIAL = ".bitloc-partial-"
_MAX_BYTES = 16 << 30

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
            ours = all(name == _LOCK or _is_disposable(name) for name in names)
        if not ours:
            raise BitlocError(
                f"{folder} is not empty and is not a bitloc site, so it was left alone. Give -o a new folder."
            )
    with _writing(folder):
        tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.absolute().parents) if path.exists())).close()


def write(folder: Path, description: dict[str, Any], parts: dict[str, Arrays]) -> None:
    check_destination(folder)
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / _LOCK):
            files = {}
            for part, arrays in parts.items():
                raw = safetensors.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
                packed = zlib.compress(raw, 6)
                digest = hashlib.sha256(packed).hexdigest()
                files[part] = {"name": f"{part}-{digest[:16]}.safetensors.zlib", "sha256": digest, "unpacked": len(raw)}
                _replace(folder / str(files[part]["name"]), packed)
            content = {"files": files, **description}
            manifest = {"format": FORMAT, "version": VERSION, "sha256": _digest(content), "content": content}
            _replace(folder / MANIFEST, json.dumps(manifest, indent=1).encode())
            current = {file["name"] for file in files.values()}
            for entry in folder.iterdir():
                if _is_disposable(entry.name) and entry.name not in current:
                    entry.unlink()


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Arrays]]:
    while True:
        if not (folder / MANIFEST).is_file():
            raise BitlocError(f"{folder} is not a bitloc site: it has no {MANIFEST}. Make one with `bitloc build`.")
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
    except (
        FileNotFoundError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        zlib.error,
        SafetensorError,
    ) as error:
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
    if manifest["version"] != VERSION or _digest(manifest["content"]) != manifest["sha256"]:
        raise ValueError(f"{MANIFEST} does not match its checksum")
    return manifest["content"]


def _read_part(folder: Path, file: dict[str, Any]) -> Arrays:
    if not (_DATA_FILE.fullmatch(file["name"]) and 0 < file["unpacked"] <= _MAX_BYTES):
        raise ValueError(f"{MANIFEST} names a file that no site has")
    packed = (folder / file["name"]).read_bytes()
    if hashlib.sha256(packed).hexdigest() != file["sha256"]:
        raise ValueError(f"{file['name']} does not match its checksum")
    return safetensors.load(zlib.decompressobj().decompress(packed, file["unpacked"]))


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _is_disposable(name: str) -> bool:
    return bool(_DATA_FILE.fullmatch(name)) or name.startswith(_PARTIAL)


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_name(_PARTIAL + path.name)
    try:
        with partial.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # the rename must reach the disk before anything that depends on it
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BitlocError(f"Cannot write the site {folder}: {error.strerror or error}.") from error
