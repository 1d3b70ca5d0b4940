"""The request to stop, whether it comes from a signal or from `duo-scale cancel`."""

import contextlib
import os
import signal
import stat
import threading
from collections.abc import Iterator
from typing import Self

from duo_scale.errors import StoppedError


class Stop:
    """A flag that asks the work to save and stop, and the signal handlers that set it."""

    def __init__(self) -> None:
        self._asked = False
        self._interrupts = False
        self._listens = False
        self.signals: set[int] = set()

    def is_set(self) -> bool:
        return self._asked

    def ask(self) -> None:
        """Sets the flag. Any thread may call this."""
        self._asked = True
        if self._interrupts and self._listens:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGHUP:
            _leave_terminal()
        is_second_ctrl_c = number == signal.SIGINT and number in self.signals
        self._asked = True
        self.signals.add(number)
        if is_second_ctrl_c or self._interrupts:
            self._interrupts = False
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def listening(self, *more: signal.Signals) -> Iterator[Self]:
        """Makes Ctrl-C, SIGTERM, a hang-up and any `more` signals set the flag, so that work can be saved.

        A second Ctrl-C interrupts at once.
        """
        if threading.current_thread() is not threading.main_thread():
            yield self
            return
        numbers = [signal.SIGINT, signal.SIGTERM, *more]
        # Under nohup a hang-up is to be ignored.
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        self._listens = True
        try:
            yield self
        finally:
            self._listens = False
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """Interrupts work that has nothing to save and may block for long, such as a download."""
        try:
            self._interrupts = True
            if self._asked:
                raise KeyboardInterrupt
            yield
        except BaseException:
            # The signal may have reached a helper process first, whose death is then no failure.
            if self._asked:
                raise StoppedError("stopped") from None
            raise
        finally:
            self._interrupts = False


def _leave_terminal() -> None:
    """Redirects output from a lost terminal to /dev/null, since a failed write would prevent the save.

    `isatty` is false for such a terminal, so any character device is taken for one.
    """
    for stream in (1, 2):
        if stat.S_ISCHR(os.fstat(stream).st_mode):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
