"""SIGKILL a two-rank run again and again, repeat its command each time, and compare it with an unbroken run.

python -m bench.kills --kills=20 -- --model=... --max_steps=150 --save_every=3
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from checkpoint import checksum
from runfolder import read_log

_TARGETS = ("everything", "one rank", "everything, during a save", "one rank, during a save", "torchrun alone")


def _wait(condition: Callable[[], object], what: str, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"gave up waiting for {what}")
        time.sleep(0.001)


def _alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def _start(flags: Sequence[str], out: Path) -> subprocess.Popen[bytes]:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"]
    with out.with_suffix(".log").open("a") as log:
        return subprocess.Popen(
            [sys.executable, *torchrun, "train.py", *flags, f"--out_dir={out}"], stdout=log, stderr=log
        )


def _kill_once(flags: Sequence[str], out: Path, target: str, rng: random.Random) -> str:
    began, launcher, metrics = time.time(), _start(flags, out), out / "metrics.jsonl"
    shards = out / "checkpoints/.shards"
    try:
        _wait(lambda: metrics.exists() and metrics.stat().st_mtime > began or launcher.poll() is not None, "the start")
        lines = len(read_log(metrics)) + rng.randrange(8)
        _wait(lambda: len(read_log(metrics)) >= lines or launcher.poll() is not None, "some steps")
        time.sleep(rng.uniform(0, 0.2))
        if launcher.poll() is not None:
            raise SystemExit(f"the run ended before its kill:\n{out.with_suffix('.log').read_text()[-2000:]}")
        ranks = list(map(int, Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()))
        if "save" in target:
            _wait(lambda: not shards.exists(), "a save to end")
            _wait(lambda: shards.exists() and os.listdir(shards), "a save")
        victims = {"e": [*ranks, launcher.pid], "o": [rng.choice(ranks)], "t": [launcher.pid]}[target[0]]
        for pid in victims:
            os.kill(pid, signal.SIGKILL)
        killed = time.monotonic()
        _wait(lambda: launcher.poll() is not None and not any(map(_alive, ranks)), "the survivors to exit", 25)
    finally:
        launcher.kill()
    half = ", half a checkpoint on disk" * any(out.glob("checkpoints/.s*"))
    return (
        f"killed {target} after {len(read_log(metrics))} log lines{half}; all gone in {time.monotonic() - killed:.1f} s"
    )


def _result(flags: Sequence[str], out: Path) -> object:
    if _start(flags, out).wait():
        raise SystemExit(out.with_suffix(".log").read_text()[-2000:])
    metrics = [{k: v for k, v in row.items() if not k.startswith("time/")} for row in read_log(out / "metrics.jsonl")]
    return metrics, checksum(sorted(out.glob("[mb]*/model.safetensors"))), checksum([out / "samples.jsonl"])


def survives(flags: Sequence[str], targets: Sequence[str], root: Path) -> bool:
    rng = random.Random(0)
    for target in targets:
        print(_kill_once(flags, root / "killed", target, rng), flush=True)
    return _result(flags, root / "killed") == _result(flags, root / "unbroken")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("flags", nargs="+", help="for train.py, after --")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        same = survives(args.flags, [_TARGETS[i % len(_TARGETS)] for i in range(args.kills)], Path(folder))
    print("weights, metrics and samples are", "bit-identical" if same else "DIFFERENT")
    raise SystemExit(not same)
