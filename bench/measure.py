"""Running a trainer in a fresh process, and reading its timings and peak memory."""

import os
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from runfolder import read_log

COIN = ["--reward=bench/coin.py:flip", "--eval_every=0", "--save_every=0"]


@dataclass
class Run:
    rows: list[dict[str, Any]]  # of metrics.jsonl; none if the run was too slow
    peak_gb: float  # resident

    def median(self, name: str) -> float:
        """The first step pays for fresh memory and Adam's state, so it counts only if it is the only one."""
        return median(row[name] for row in self.rows[1:] or self.rows)


def measure(*argv: object, timeout: float = 86400) -> Run:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, *map(str, argv), f"--out_dir={folder}"]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
        timer = threading.Timer(timeout, process.kill)
        timer.start()
        try:
            _, status, usage = os.wait4(process.pid, 0)
            timed_out = timer.finished.is_set()
        finally:
            timer.cancel()
        if status and not timed_out:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()[-2000:]}")
        unit = 1 if sys.platform == "darwin" else 1024
        return Run(read_log(Path(folder) / "metrics.jsonl"), usage.ru_maxrss * unit / 1e9)
