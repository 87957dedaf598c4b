import os
import sys

import pytest
from kills import survives
from quick_ranks import on_ranks
from tiny import ROOT, flags, log, run


def finish(argv, out):
    on_ranks(2, "train.py", *argv, f"--out_dir={out}")


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")
def test_sigkills_change_nothing(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    argv = flags(tiny, "unused", max_steps=30, save_every=2, eval_every=10, algo="dapo", validation=4)
    assert survives(argv, ["one rank, during a save", "torchrun alone"], tmp_path, finish)


AN_ENDLESS_EVALUATION = """
import os, signal, time, rollout, train

def respond(model, chat, prompts, keys, samples, sampling, *rest, plain=rollout.respond):
    if sampling.top_p < 1 and os.environ["RANK"] == "1":  # rank 0 samples its share, and then waits for this one
        time.sleep(1)
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(600)
    return plain(model, chat, prompts, keys, samples, sampling, *rest)

rollout.respond = respond
train.main()
"""


def test_sigterm_to_torchrun_during_an_evaluation_saves_on_all_ranks(tiny, tmp_path):
    (tmp_path / "script.py").write_text(AN_ENDLESS_EVALUATION)
    out = tmp_path / "out"
    argv = flags(tiny, out, max_steps=5, save_every=0, eval_every=2, eval_at_start=False)
    done = run(tmp_path / "script.py", *argv, ranks=2, check=False, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert "step 2 is saved" in done.stdout, done.stdout + done.stderr
    assert {path.name for path in out.glob("checkpoints/step-000002/rank-*")} == {
        f"rank-{n}.safetensors" for n in (0, 1)
    }
    assert [row["step"] for row in log(out)] == [1, 2] and "eval/arithmetic/pass@1" not in log(out)[-1]
