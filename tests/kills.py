"""SIGKILL a two-rank run, repeat its command each time, and compare it with an unbroken run."""

import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from harness.files import checksum, read_log

TARGETS = ("everything", "one rank", "everything, during a save", "one rank, during a save", "torchrun alone")


def _wait(condition: Callable[[], object], what: str, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"gave up waiting for {what}")
        time.sleep(0.001)


def _alive(pid: int) -> bool:
    try:
        stat = Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False
    _, _, after_name = stat.rpartition(") ")
    return not after_name.startswith("Z")  # a zombie has exited


def _start(flags: Sequence[str], out: Path) -> subprocess.Popen[bytes]:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"]
    with out.with_suffix(".log").open("a") as log:
        return subprocess.Popen(
            [sys.executable, *torchrun, "train.py", *flags, f"--out_dir={out}"], stdout=log, stderr=log
        )


def _victims(target: str, launcher: int, ranks: list[int], rng: random.Random) -> list[int]:
    if target.startswith("everything"):
        return [*ranks, launcher]
    if target.startswith("one rank"):
        return [rng.choice(ranks)]
    return [launcher]


def _kill_once(flags: Sequence[str], out: Path, target: str, rng: random.Random) -> str:
    metrics = out / "metrics.jsonl"
    shards = out / "checkpoints/.shards"
    began = time.time()
    launcher = _start(flags, out)

    def ended() -> bool:
        return launcher.poll() is not None

    try:
        _wait(lambda: ended() or (metrics.exists() and metrics.stat().st_mtime > began), "the start")
        lines = len(read_log(metrics)) + rng.randrange(8)
        _wait(lambda: ended() or len(read_log(metrics)) >= lines, "some steps")
        time.sleep(rng.uniform(0, 0.2))
        if ended():
            raise SystemExit(f"the run ended before its kill:\n{_log_tail(out)}")
        children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text()
        ranks = [int(pid) for pid in children.split()]
        if target.endswith("during a save"):
            _wait(lambda: not shards.exists(), "a save to end")
            _wait(lambda: shards.exists() and os.listdir(shards), "a save")
        for pid in _victims(target, launcher.pid, ranks, rng):
            os.kill(pid, signal.SIGKILL)
        killed = time.monotonic()
        _wait(lambda: ended() and not any(_alive(pid) for pid in ranks), "the survivors to exit", seconds=25)
    finally:
        launcher.kill()
    report = f"killed {target} after {len(read_log(metrics))} log lines"
    if any(out.glob("checkpoints/.s*")):  # .shards, or a .step-N.partial
        report += ", half a checkpoint on disk"
    return f"{report}; all gone in {time.monotonic() - killed:.1f} s"


def _log_tail(out: Path) -> str:
    return out.with_suffix(".log").read_text()[-2000:]


def _finish(flags: Sequence[str], out: Path) -> None:
    if _start(flags, out).wait():
        raise SystemExit(_log_tail(out))


def _result(out: Path) -> object:
    """All that must not depend on the kills."""
    metrics = []
    for row in read_log(out / "metrics.jsonl"):
        metrics.append({name: value for name, value in row.items() if not name.startswith("time/")})
    exports = sorted(out.glob("*/*model.safetensors"))
    return (
        metrics,
        checksum(exports),
        checksum([out / f"{name}.jsonl" for name in ("samples", "groups", "eval_counts")]),
    )


def survives(
    flags: Sequence[str], targets: Sequence[str], root: Path, finish: Callable[[Sequence[str], Path], object] = _finish
) -> bool:
    """`finish` trains a run to its end on two ranks."""
    rng = random.Random(0)
    for target in targets:
        print(_kill_once(flags, root / "killed", target, rng), flush=True)
    finish(flags, root / "killed")
    finish(flags, root / "unbroken")
    return _result(root / "killed") == _result(root / "unbroken")
