"""Running trainers in fresh processes, and reading their timings and peak memory."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from harness.files import read_log

COIN = ["--reward=bench/coin.py:flip", "--eval_every=0", "--save_every=0"]


@dataclass
class Run:
    rows: list[dict[str, Any]]  # of metrics.jsonl; none if the run was too slow
    peak_gb: float  # resident

    def median(self, name: str) -> float:
        """The first step pays for fresh memory and Adam's state, so it counts only if it is the only one."""
        return median(row[name] for row in self.rows[1:] or self.rows)


def end_turn() -> None:
    """A trainer calls this between its steps, and sleeps until measure_in_turn wakes it."""
    os.write(0, b".")  # its standard input is a socket
    if not os.read(0, 1):
        raise SystemExit("the benchmark has ended")


def measure(*argv: object, timeout: float = 86400) -> Run:
    return measure_in_turn([argv], timeout)[0]


def measure_in_turn(commands: Sequence[Sequence[object]], timeout: float = 86400) -> list[Run]:
    """One step of each trainer, then the next of each, so that all meet the same drift in the machine's speed."""
    with ExitStack() as stack:
        trainers = [stack.enter_context(closing(_turns(argv, timeout))) for argv in commands]
        runs: dict[int, Run] = {}
        while len(runs) < len(trainers):
            runs |= {i: run for i, trainer in enumerate(trainers) if (run := next(trainer, None))}
    return [runs[i] for i in range(len(trainers))]


def _turns(argv: Sequence[object], timeout: float) -> Generator[Run | None, None, None]:
    """None each time that the process ends its turn, and the result when it exits."""
    ours, theirs = socket.socketpair()
    with ours, tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, *map(str, argv), f"--out_dir={folder}"]
        with theirs:
            env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
            process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=log, stderr=log, env=env)
        timer = threading.Timer(timeout, process.kill)
        timer.start()
        try:
            with suppress(ConnectionError):
                while ours.recv(1):
                    yield None
                    ours.send(b".")
            _, status, usage = os.wait4(process.pid, 0)
            timed_out = timer.finished.is_set()
        finally:
            timer.cancel()
            process.kill()  # if an error elsewhere brought us here
            process.wait()
        if status and not timed_out:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()[-2000:]}")
        unit = 1 if sys.platform == "darwin" else 1024
        yield Run(read_log(Path(folder) / "metrics.jsonl"), usage.ru_maxrss * unit / 1e9)
