"""A run that is told to stop: SIGTERM, a hangup, or Ctrl-C."""

import os
import select
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

from engine.ranks import under_torchrun

_STOPPING = b"\nsaving and stopping (Ctrl-C again to stop now, without saving)\n"
_OUTPUTS = (1, 2)  # the descriptors of stdout and stderr

_requested = False  # a signal has asked this process to stop
_may_interrupt = False  # what is running now can be abandoned


class Stopped(Exception):
    """A signal has ended the work, at a point where the weights are those of a whole step."""


class _Interrupted(BaseException):
    """Raised by a signal's handler. `except Exception` does not catch it."""


@contextmanager
def stop_requests(patient: bool = False, then: Callable[[], None] = lambda: None) -> Iterator[list[int]]:
    """SIGTERM, SIGHUP and Ctrl-C land in the list, for a loop to act on between steps. A second Ctrl-C acts at once.

    `then` is called on each request. A launcher is `patient`: it only collects the signals, and waits for its trainers.
    """
    global _requested
    received: list[int] = []
    owner = os.getpid()

    def note(number: int, frame: object) -> None:
        global _requested, _may_interrupt
        if os.getpid() != owner:  # a child that a custom reward forked must stay killable
            os._exit(128 + number)
        at_once = _is_second_ctrl_c(number, received)
        received.append(number)
        if patient:
            return
        if at_once:
            raise KeyboardInterrupt
        _requested = True
        for descriptor in _OUTPUTS:
            _discard_if_unread(descriptor, wait=False)
        with suppress(OSError):
            os.write(2, _STOPPING)  # print is not safe here, since the signal may have interrupted another print
        then()
        if _may_interrupt:
            _may_interrupt = False  # a second signal must not cut the cleaning up short
            raise _Interrupted

    before = {number: signal.signal(number, note) for number in _stop_signals()}
    try:
        yield received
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
    """A stop request ends this block with Stopped. The block must change no weight, and wait for no other rank."""
    global _may_interrupt
    try:
        _may_interrupt = True
        if _requested:
            raise Stopped
        yield
    except _Interrupted:
        raise Stopped from None
    finally:
        _may_interrupt = False


@cache
def outlive_readers() -> None:
    """From now on, output is discarded once its terminal or pipe has closed. Printing would otherwise end the run."""
    for descriptor in _OUTPUTS:
        threading.Thread(target=_discard_if_unread, args=(descriptor, True), daemon=True).start()


def _discard_if_unread(descriptor: int, wait: bool) -> None:
    poll = select.poll()
    poll.register(descriptor, select.POLLHUP)
    for _, events in poll.poll(None if wait else 0):
        if events & (select.POLLHUP | select.POLLERR):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
