"""Termination by SIGINT, by SIGTERM, and on the exit of a worker's parent process."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import NoReturn

_POLL_INTERVAL_SECONDS = 0.5


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, which is then handled like Ctrl-C."""


def install_sigterm_handler() -> None:
    """Raise `Terminated` on SIGTERM, unless a handler exists: submitit needs its handler."""

    def raise_terminated(signal_number: int, frame: FrameType | None) -> None:
        raise Terminated

    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, raise_terminated)


def exit_immediately(interrupt: KeyboardInterrupt) -> NoReturn:
    """Exit with 128 + the signal of `interrupt`, without joining threads in compiled code."""
    signal_number = signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT
    try:
        print(f"Stopped by {signal_number.name}.", file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:
        os._exit(128 + signal_number)


@contextmanager
def exit_with_parent(parent_pid: int) -> Iterator[None]:
    """Exit this worker, before or within the block, once the process `parent_pid` has exited."""
    if os.getppid() != parent_pid:
        exit_immediately(Terminated())
    _start_watchdog(parent_pid)
    try:
        yield
    except Terminated as interrupt:
        exit_immediately(interrupt)


@cache
def _start_watchdog(parent_pid: int) -> None:
    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_POLL_INTERVAL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=poll_parent, daemon=True).start()
