"""A hangup and Ctrl-C, as torchrun passes them on from a real pseudo-terminal."""

import os
import select
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from tiny import ROOT, flags, log

from harness import signals
from harness.checkpoint import find_newest
from harness.signals import interruptible, stop_requests

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
# Takes its standard input as its terminal, ignores SIGHUP as nohup does, and then becomes the command.
LOGIN = """
import os, signal, sys
os.login_tty(os.dup(0))
signal.signal(signal.SIGHUP, signal.SIG_IGN)
os.execv(sys.argv[1], sys.argv[1:])
"""
TRAIN_UNTIL_A_SIGNAL = """
import os, signal, sys, train
from harness.loop import Loop

def save(loop, step, plain_save=Loop.save):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    loop.run.ranks.say("waiting for a signal")
    os.read(reader, 1)
    print("to a terminal that is gone", flush=True)
    print("to a terminal that is gone", file=sys.stderr, flush=True)
    plain_save(loop, step)

Loop.save = save
train.main()
"""
AN_ENDLESS_STEP = """
import time
from harness.signals import stop_requests

with stop_requests():
    print("waiting for a signal", flush=True)
    while True:
        time.sleep(0.1)
"""


@contextmanager
def on_a_terminal(*command):
    ours, theirs = os.openpty()
    env = os.environ | {"PYTHONPATH": str(ROOT), "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "600"}
    process = subprocess.Popen([sys.executable, "-c", LOGIN, *command], stdin=theirs, env=env)
    os.close(theirs)
    try:
        with open(ours, "r+b", buffering=0) as terminal:
            yield process, terminal
    finally:
        process.kill()
        process.wait()


def read_until(terminal, text):
    shown = b""
    while text.encode() not in shown:
        try:
            assert select.select([terminal], [], [], 200)[0], shown.decode(errors="replace")
            shown += terminal.read(4096)
        except OSError:
            pytest.fail(f"the command ended after: {shown.decode(errors='replace')}")


def test_a_torchrun_job_under_nohup_saves_when_its_terminal_closes(tiny, tmp_path):
    (tmp_path / "script.py").write_text(TRAIN_UNTIL_A_SIGNAL)
    out = tmp_path / "out"
    with on_a_terminal(*TORCHRUN, tmp_path / "script.py", *flags(tiny, out, max_steps=5)) as (torchrun, terminal):
        read_until(terminal, "waiting for a signal")
        terminal.close()
        torchrun.wait(200)
    assert find_newest(out / "checkpoints", pytest.fail)[0] == 1
    assert [row["step"] for row in log(out)] == [1]


def test_a_second_ctrl_c_under_torchrun_does_not_wait_for_the_step(tmp_path):
    (tmp_path / "script.py").write_text(AN_ENDLESS_STEP)
    with on_a_terminal(*TORCHRUN, tmp_path / "script.py") as (torchrun, terminal):
        read_until(terminal, "waiting for a signal")
        terminal.write(b"\x03")
        read_until(terminal, "saving and stopping")
        terminal.write(b"\x03")
        read_until(terminal, "KeyboardInterrupt")


def test_output_is_discarded_once_its_pipe_has_closed_though_no_signal_comes(monkeypatch):
    reader, writer = os.pipe()
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        with signals.lasting_output():
            print("read", flush=True)
            assert os.read(reader, 9) == b"read\n"
            os.close(reader)
            print("discarded", flush=True)
        assert os.write(writer, b"discarded") == 9


def test_an_inner_block_that_ends_last_leaves_nothing_interruptible():
    """An interruption can skip the inner block's exit, which then runs when Python collects it, perhaps in a save."""
    inner = interruptible()
    with interruptible():
        inner.__enter__()
    inner.__exit__(None, None, None)
    with stop_requests() as received:
        signal.raise_signal(signal.SIGTERM)
    assert received == [signal.SIGTERM]


def test_without_torchrun_only_ctrl_c_is_a_second_ctrl_c():
    requests = [signal.SIGINT, signal.SIGTERM, signal.SIGTERM]  # a launcher sends SIGTERM after the terminal's Ctrl-C
    with stop_requests() as received:
        for number in requests:
            signal.raise_signal(number)
        assert received == requests
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("inherited, expected", [(signal.SIG_DFL, [signal.SIGHUP]), (signal.SIG_IGN, [])])
def test_a_hangup_asks_to_stop_unless_nohup_ignores_it(inherited, expected):
    before = signal.signal(signal.SIGHUP, inherited)
    try:
        with stop_requests() as received:
            signal.raise_signal(signal.SIGHUP)
        assert received == expected
    finally:
        signal.signal(signal.SIGHUP, before)
