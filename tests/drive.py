"""Runs several commands in one launch of the ranks, and checks after every step that their weights agree."""

import json
import os
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))
import eval as evaluation
import train
from engine.ranks import joined
from harness.loop import Loop

plain_save = Loop.save


def checked_save(loop, step):
    run = loop.run
    everyone = run.ranks.gather(torch.cat([p.detach().flatten() for p in loop.decoder.parameters()]))
    assert all(torch.equal(weights, everyone[0]) for weights in everyone)
    held = sum(state["exp_avg"].numel() for state in loop.optimizer.optim.state.values())
    trained = sum(p.numel() for p in loop.decoder.parameters() if p.requires_grad)
    assert sum(run.ranks.gather(held)) == trained > held, "Adam's state is not sharded"
    plain_save(loop, step)


Loop.save = checked_save
with joined(5):
    for script, *argv in json.loads(os.environ["COMMANDS"]):
        {"train": train, "eval": evaluation}[script].main(argv)
assert not any("gloo" in path.read_text() for path in Path("/proc/self/task").glob("*/comm")), "the group lives on"
