"""The signals that tell a job to stop. A rank defers them, and `--workers` passes them on."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)


@contextlib.contextmanager
def handling_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Ignored signals, as under nohup, stay so. Off the main thread, where Python allows no handler, it sets none."""
    ours = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {n: signal.signal(n, handler) for n in ours if signal.getsignal(n) not in (signal.SIG_IGN, None)}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
