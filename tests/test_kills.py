import signal
import subprocess
import sys
import time

import pytest
from tiny import ROOT, flags, launcher, log

from bench.kills import survives


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")
def test_sigkills_change_nothing(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    argv = flags(tiny, "unused", max_steps=50, save_every=2, eval_every=10, algo="dapo", validation=4)
    assert survives(argv, ["one rank, during a save", "torchrun alone"], tmp_path)


def test_sigterm_to_torchrun_saves_on_all_ranks(tiny, tmp_path):
    command = [*launcher(2), "train.py", *flags(tiny, tmp_path, max_steps=5000, save_every=0)]
    process = subprocess.Popen(command, cwd=ROOT)
    try:
        for _ in range(1200):
            if (tmp_path / "samples.jsonl").exists() and (tmp_path / "samples.jsonl").stat().st_size:
                break
            time.sleep(0.1)
        process.send_signal(signal.SIGTERM)
        process.wait(60)
    finally:
        process.kill()
    files = {path.name for path in (tmp_path / f"checkpoints/step-{log(tmp_path)[-1]['step']:06d}").iterdir()}
    assert files == {"manifest.json", "rank-0.safetensors", "rank-1.safetensors"}
