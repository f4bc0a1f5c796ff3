"""Ctrl-C and SIGTERM without a traceback, wherever they land."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_USUAL_HANDLERS: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


class Interrupt(KeyboardInterrupt):
    """SIGTERM raises it too, so that drafts and unpacked copies are cleared."""

    def __init__(self, number: int):
        self.status = 128 + number


@contextmanager
def plain_interrupts() -> Iterator[None]:
    """Compiled code turns a KeyboardInterrupt into other errors, and the compiler's callbacks swallow it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    ours = [number for number, usual in _USUAL_HANDLERS.items() if signal.getsignal(number) is usual]
    received, usual_hook = 0, sys.unraisablehook

    def on_signal(number: int, _: Any) -> None:
        nonlocal received
        received = number
        raise Interrupt(number)

    def on_swallowed(event: Any) -> None:
        if not received:
            usual_hook(event)
        elif issubclass(event.exc_type, KeyboardInterrupt):
            again = threading.Timer(0.02, _thread.interrupt_main, [received])
            again.daemon = True
            again.start()

    for number in ours:
        signal.signal(number, on_signal)
    sys.unraisablehook = on_swallowed
    try:
        yield
    except Exception:
        if received:
            raise Interrupt(received) from None
        raise
    finally:
        if not received:  # otherwise what is half made may still complain as the process ends
            sys.unraisablehook = usual_hook
        for number in ours:
            signal.signal(number, _USUAL_HANDLERS[number])
