"""Train a tiny model under an edit, and compare its gradient with a naive loop's. docs/forking.md has an example.

An edit is (file, old text, new text). It is made in a copy of the working tree, which is imported in this process,
since a new process would have to import torch again.
"""

import importlib
import shutil
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from tiny import ROOT, flags, relative_error

import engine.kernels
import harness.code

FOLDERS = ("data", "engine", "harness", "pretrained")


def one_step(tmp_path, model_folder, edits, **changes):
    """Train for one step, with these edits on top of the working tree, and return what watch_training saw.

    `changes` replace the flags of tiny.flags, under which a step has 4 groups of 4 answers.
    """
    changes = {"max_steps": 1, "grad_clip": 0} | changes
    with forked(tmp_path / "fork", edits) as train:
        return watch_training(train, model_folder, flags(model_folder, tmp_path / "out", **changes))


def assert_gradient(seen, model):
    """The trainer's gradient must equal the one that a naive loop has left in transformers' model."""
    for name, gradient in seen.gradient.items():
        expected = model.get_parameter(name).grad
        if expected is None:
            assert gradient.isnan().all(), f"{name} is trained, but the naive loop gave it no gradient"
        else:
            assert relative_error(gradient, expected) < 1e-4, name


def watch_training(train, model_folder, argv):
    """Run train.main, and return a record of its last update. That record's `updates` lists those of all updates.

    groups    the answers to each question
    answers   the same, as one list
    model     the policy
    weights   its weights before the optimizer's step, by transformers' names
    gradient  the gradient of each, which is NaN for a frozen weight
    """
    hub_tensors = importlib.import_module("pretrained.decoder").hub_tensors
    backward = train.update.backward
    updates = []

    def watched_backward(policy, groups, *args, **kwargs):
        loss = backward(policy, groups, *args, **kwargs)
        weights = {}
        gradient = {}
        for name, p in policy.named_parameters():
            weights[name] = p.detach().clone()
            gradient[name] = p.grad.clone() if p.requires_grad else torch.full_like(p, torch.nan)
        seen = SimpleNamespace(
            groups=groups,
            answers=train.update.flatten(groups),
            model=policy,
            weights=dict(hub_tensors(policy, model_folder, weights)),
            gradient=dict(hub_tensors(policy, model_folder, gradient)),
        )
        updates.append(seen)
        return loss

    with patch.object(train.update, "backward", watched_backward):
        train.main(argv)
    return SimpleNamespace(**vars(updates[-1]), updates=updates)


def forked(folder, edits=()):
    """For a with statement, which gets the edited train.py as a module."""
    return imported(copy_source(folder, edits))


def copy_source(folder, edits=()):
    """Python's compiled files are copied too, if there are any, so that it compiles only what was edited."""
    being_written = shutil.ignore_patterns("*.pyc.*")
    for name in ("config", "__pycache__", *FOLDERS):
        if (ROOT / name).exists():
            shutil.copytree(ROOT / name, folder / name, ignore=being_written, dirs_exist_ok=True)
    for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml"]:
        shutil.copy2(path, folder)
    for file, old, new in edits:
        text = (folder / file).read_text()
        assert text.count(old) == 1, f"{file} must hold this text exactly once: {old}"
        (folder / file).write_text(text.replace(old, new))
    return folder


@contextmanager
def imported(folder):
    """While this lasts, the trainer's modules are those in `folder`."""
    originals = _unload_trainer()
    other_folders = [entry for entry in sys.path if entry not in (str(ROOT), "")]
    try:
        with patch.object(sys, "path", [str(folder), *other_folders]), patch.object(sys, "dont_write_bytecode", True):
            importlib.invalidate_caches()
            train = importlib.import_module("train")
            sys.modules["harness.code"]._parse = harness.code._parse  # it has already cached the unedited files
            yield train
    finally:
        _unload_trainer()
        sys.modules.update(originals)


def _unload_trainer():
    """Remove the trainer's modules from sys.modules, and return them. The CPU kernels stay, being slow to build."""
    packages = [*FOLDERS, *(path.stem for path in ROOT.glob("[a-z]*.py"))]
    removed = {}
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] in packages and module is not engine.kernels:
            removed[name] = sys.modules.pop(name)
    return removed
