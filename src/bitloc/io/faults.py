"""Turning whatever reading or writing trips over into a message that names the file."""

import errno
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from bitloc.errors import BitlocError

DAMAGE = (ValueError, ArithmeticError, IndexError, KeyError, struct.error)


@contextmanager
def reading(source: object, *damage: type[Exception]) -> Iterator[None]:
    """`damage` adds a library's own errors."""
    try:
        yield
    except OSError as error:
        raise BitlocError(f"Cannot read {source}: {error.strerror or error}.") from error
    except BitlocError as error:
        raise BitlocError(f"Cannot read {source}: {error}") from error
    except DAMAGE + damage as error:
        raise BitlocError(f"Cannot read {source}: it is damaged ({error}). Copy it again.") from error


@contextmanager
def writing(target: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = " Free some space, and try again." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        raise BitlocError(f"Cannot write {target}: {error.strerror or error}.{remedy}") from error
