"""A run that is told to stop: SIGTERM, a hangup, or Ctrl-C."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from engine.ranks import under_torchrun

_STOPPING = b"\nstopping after this step (Ctrl-C again to stop now, without saving)\n"


_READER_IS_GONE = (errno.EIO, errno.EPIPE)  # the errors of a closed terminal, and of a closed pipe


@contextmanager
def stop_requests(patient: bool = False, then: Callable[[], None] = lambda: None) -> Iterator[list[int]]:
    """SIGTERM, SIGHUP and Ctrl-C land in the list, for a loop to act on between steps. A second Ctrl-C acts at once.

    `then` is called on each request. A launcher is `patient`: it only collects the signals, and waits for its trainers.
    """
    received: list[int] = []
    owner = os.getpid()

    def note(number: int, frame: object) -> None:
        if os.getpid() != owner:  # a child that a custom reward forked must stay killable
            os._exit(128 + number)
        at_once = _is_second_ctrl_c(number, received)
        received.append(number)
        if patient:
            return
        if at_once:
            raise KeyboardInterrupt
        with suppress(OSError):  # the terminal, or a pipe's reader, may be gone
            os.write(2, _STOPPING)  # print is not safe here, since the signal may have interrupted another print
        then()

    before = {number: signal.signal(number, note) for number in _stop_signals()}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _stop_signals() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []  # Python lets only the main thread handle signals
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return [signal.SIGTERM, signal.SIGINT]  # under nohup, the run goes on after a hangup
    return [signal.SIGTERM, signal.SIGINT, signal.SIGHUP]


def _is_second_ctrl_c(number: int, earlier: list[int]) -> bool:
    """Only torchrun itself gets the terminal's signals. It passes the first on as it is, and the second as SIGTERM."""
    if signal.SIGINT not in earlier:
        return False
    return number == signal.SIGINT or (number == signal.SIGTERM and under_torchrun())


class _LastingStream:
    """Acts as the stream that it wraps, until nothing reads that any more. From then on it discards its text."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discarding_if_unread():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discarding_if_unread():
            self._stream.flush()

    @contextmanager
    def _discarding_if_unread(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _READER_IS_GONE:
                raise
            # Replacing the descriptor also serves child processes, and Python's last flush as it exits.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def lasting_output() -> Iterator[None]:
    """Within this, printing does not fail because the terminal or a pipe's reader has gone."""
    stdout = cast(TextIO, _LastingStream(sys.stdout))
    stderr = cast(TextIO, _LastingStream(sys.stderr))
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield
