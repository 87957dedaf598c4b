"""Runs of train.py as subprocesses, one after another or side by side."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from configurator import InputError
from engine.ranks import cores_each
from harness.signals import stop_requests

_TRAIN = Path(__file__).parent.parent / "train.py"
_POLL_SECONDS = 0.1


def launcher(ranks: int) -> list[str]:
    """The start of a command that runs a script on this many ranks."""
    if ranks > 1:
        return [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
    return [sys.executable]


def _start(folder: Path, flags: Sequence[str], ranks: int, jobs: int) -> subprocess.Popen[bytes]:
    """Flags that begin with -m and a module run that in place of train.py."""
    command = launcher(ranks)
    if "-m" not in flags[:1]:
        # Running the package's train.py as a file would put its folder on sys.path, where it hides a user's modules.
        command += ["-m", "bicc_rcc", "train"] if __name__.startswith("bicc_rcc.") else [str(_TRAIN)]
    command += [*flags, f"--out_dir={folder}"]
    print(f"== {folder}", flush=True)
    if jobs == 1:
        # After a signal, torchrun waits 30 s, which is less than a step. It has a flag for this only from torch 2.12.
        env = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "600", **os.environ}
        # torchrun takes every further signal as a demand to hurry, so it must get ours and not the terminal's too.
        return subprocess.Popen(command, env=env, start_new_session=ranks > 1)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "output.txt").open("a") as log:
        env = os.environ | {"OMP_NUM_THREADS": str(cores_each(jobs))}
        return subprocess.Popen(command, stdout=log, stderr=log, env=env)


def train_all(runs: Mapping[Path, Sequence[str]], ranks: int = 1, jobs: int = 1) -> Iterator[Path]:
    """Train into each folder with its flags, and yield it once done. After a failure, no further run starts."""
    if jobs > 1 and ranks > 1:
        raise InputError("--jobs and --ranks each divide the machine, so only one of them can be above 1")
    waiting = list(runs)
    running: dict[Path, subprocess.Popen[bytes]] = {}
    failures = []
    with stop_requests(patient=True) as signals:
        try:
            while (running or waiting) and not signals:
                if waiting and len(running) < jobs:
                    folder = waiting.pop(0)
                    running[folder] = _start(folder, runs[folder], ranks, jobs)
                time.sleep(_POLL_SECONDS)
                ended = [folder for folder, child in running.items() if child.poll() is not None]
                for folder in ended:
                    exit_code = running.pop(folder).returncode
                    if exit_code == 0:
                        yield folder
                    else:
                        where = f"in {folder / 'output.txt'}" if jobs > 1 else "above"
                        failures.append(f"{folder} ended with exit code {exit_code}; its output is {where}")
                        waiting.clear()
        finally:
            for child in running.values():
                child.terminate()  # it ends its step and saves
            for child in running.values():
                while child.poll() is None:
                    if signals.count(signal.SIGINT) > 1:  # a second Ctrl-C stops at once
                        child.kill()
                    time.sleep(_POLL_SECONDS)
    if signals:
        raise InputError("stopped by a signal; repeating the command resumes")
    if failures:
        raise InputError(failures[0])
