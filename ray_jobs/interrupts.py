"""Ctrl+C and SIGTERM stop the command with a KeyboardInterrupt, also while it compiles a kernel."""

import os
import signal
import threading
import traceback
from types import FrameType

SECONDS_TO_NEXT_TRY = 0.02


def handle_interrupts() -> None:
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # A background job ignores it.
        signal.signal(signal.SIGINT, _interrupt)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """LLVM calls back into Python, where an exception is only printed. So wait until LLVM has returned."""
    modules = (each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame))
    if not any(module.startswith("llvmlite.binding") for module in modules):
        raise KeyboardInterrupt
    again = threading.Timer(SECONDS_TO_NEXT_TRY, os.kill, [os.getpid(), number])
    again.daemon = True
    again.start()
