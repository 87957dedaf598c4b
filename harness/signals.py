"""A run that is told to stop: SIGTERM, a hangup, or Ctrl-C."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from engine.ranks import is_gathering, under_torchrun

_STOPPING = b"\nsaving and stopping (Ctrl-C again to stop now, without saving)\n"
_REPEAT_SECONDS = 2.0  # between interruptions of a block that has not ended
_READER_IS_GONE = (errno.EIO, errno.EPIPE)  # the errors of a closed terminal, and of a closed pipe

_requested = False  # a signal has asked this process to stop
_may_interrupt = False  # what is running now can be abandoned


class Stopped(Exception):
    """A signal has ended the work, at a point where the weights are those of a whole step."""


class _Interrupted(BaseException):
    """Raised by a signal's handler. `except Exception` does not catch it."""


@contextmanager
def stop_requests(patient: bool = False) -> Iterator[list[int]]:
    """SIGTERM, SIGHUP and Ctrl-C land in the list, for a loop to act on between steps. A second Ctrl-C acts at once.

    Stopped ends the program. A launcher is `patient`: it only collects the signals, and waits for its trainers.
    """
    global _requested
    received: list[int] = []
    owner = os.getpid()

    def note(number: int, frame: object) -> None:
        global _requested
        if os.getpid() != owner:  # a child that a custom reward forked must stay killable
            os._exit(128 + number)
        at_once = _is_second_ctrl_c(number, received)
        received.append(number)
        if patient:
            return
        if at_once:
            raise KeyboardInterrupt
        _requested = True
        with suppress(OSError):
            os.write(2, _STOPPING)  # print is not safe here, since the signal may have interrupted another print
        _interrupt()

    before = {number: signal.signal(number, note) for number in _stop_signals()}
    try:
        yield received
    except Stopped:
        raise SystemExit(128 + max(received, default=signal.SIGTERM)) from None  # it may have come to another rank
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        _requested = False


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


@contextmanager
def interruptible() -> Iterator[None]:
    """A stop request ends this block with Stopped. The block must change no weight."""
    global _may_interrupt
    is_outermost = not _may_interrupt  # an inner block leaves the flag alone, so blocks may end in any order
    try:
        if is_outermost:
            _may_interrupt = True
        if _requested:
            raise Stopped
        yield
        if _requested:  # a bare `except:` may have swallowed the interruption, so the block's result is not real
            raise Stopped
    except _Interrupted:
        raise Stopped from None
    finally:
        if is_outermost:
            _may_interrupt = False


def _interrupt(*_: object) -> None:
    """This repeats, since a reward may catch the interruption, or be waiting for a pool's hung thread."""
    if _requested and _may_interrupt:
        # The repeat has a signal of its own, since a second SIGTERM can mean "stop without saving".
        signal.signal(signal.SIGUSR2, _interrupt)
        after(_REPEAT_SECONDS, lambda: os.kill(os.getpid(), signal.SIGUSR2))
        if not is_gathering():  # the other ranks would be left in the middle of it
            raise _Interrupted


def after(seconds: float, function: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, function)
    timer.daemon = True
    timer.start()
    return timer


@contextmanager
def lasting_output() -> Iterator[None]:
    """Within this, printing does not end the run because its terminal or a pipe's reader has gone."""
    stdout: Any = _LastingStream(sys.stdout)
    stderr: Any = _LastingStream(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield


class _LastingStream:
    """The reader can go between any check and a write, so only the write itself can find that out."""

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
