"""Ctrl-C without a traceback, wherever it lands."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def plain_interrupts() -> Iterator[None]:
    """Compiled code turns a KeyboardInterrupt into other errors, and the compiler's callbacks swallow it."""
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield
        return
    pressed, usual_hook = False, sys.unraisablehook

    def on_signal(*_: Any) -> None:
        nonlocal pressed
        pressed = True
        raise KeyboardInterrupt

    def on_swallowed(event: Any) -> None:
        if not pressed:
            usual_hook(event)
        elif issubclass(event.exc_type, KeyboardInterrupt):
            again = threading.Timer(0.02, _thread.interrupt_main)
            again.daemon = True
            again.start()

    signal.signal(signal.SIGINT, on_signal)
    sys.unraisablehook = on_swallowed
    try:
        yield
    except Exception:
        if pressed:
            raise KeyboardInterrupt from None
        raise
    finally:
        if not pressed:  # otherwise what is half made may still complain as the process ends
            sys.unraisablehook = usual_hook
        signal.signal(signal.SIGINT, signal.default_int_handler)
