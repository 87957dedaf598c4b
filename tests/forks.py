"""Train a tiny model under an edit, in a copy of the source, and compare its gradient with a naive loop's."""

import _imp
import importlib
import re
import shutil
import sys
from contextlib import contextmanager
from functools import cache
from importlib.machinery import SourceFileLoader
from types import SimpleNamespace
from unittest.mock import patch

import torch
from tiny import ROOT, flags, oracle_logp, relative_error

FOLDERS = ("data", "engine", "harness", "pretrained")


def recipe(title):
    """The edits of one section of docs/forking.md."""
    section = (ROOT / "docs/forking.md").read_text().split(f"### {title}\n")[1]
    edits = []
    for hunk in re.search(r"```diff\n(.*?)```", section, re.S)[1].split("--- ")[1:]:
        file, *lines = hunk.splitlines(keepends=True)
        edits.append((file.strip(), *("".join(x[1:] for x in lines if x[0] != other) for other in "+-")))
    return edits


def copy_source(folder, edits=(), without=()):
    for name in ("config", *FOLDERS):
        ignore = shutil.ignore_patterns("__pycache__", *without)
        shutil.copytree(ROOT / name, folder / name, ignore=ignore, dirs_exist_ok=True)
    for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml"]:
        shutil.copy(path, folder)
    for file, old, new in edits:
        text = (folder / file).read_text()
        assert text.count(old) == 1 or (old in text and file == "model.py"), old
        (folder / file).write_text(text.replace(old, new))
    return folder


@cache
def compiled(source):
    return compile(source, "", "exec")


@contextmanager
def forked(folder, edits=(), without=()):
    """The edited train.py, imported in this process, which spares each edit the import of torch."""
    tops = {*FOLDERS, *(path.stem for path in ROOT.glob("*.py"))} - {"__main__"}

    def unload():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}

    def compile_once(loader, source, path):
        code = compiled(source)
        _imp._fix_co_filename(code, path)
        return code

    kernels, parse = importlib.import_module("engine.kernels"), importlib.import_module("harness.code")._parse
    ours = unload()
    if not without:
        sys.modules["engine.kernels"] = kernels  # built once
    path = [str(copy_source(folder, edits, without)), *(entry for entry in sys.path if entry not in (str(ROOT), ""))]
    try:
        with patch.object(sys, "path", path), patch.object(sys, "dont_write_bytecode", True):
            importlib.invalidate_caches()
            with patch.object(SourceFileLoader, "source_to_code", compile_once):
                train = importlib.import_module("train")
            sys.modules["harness.code"]._parse = parse  # with its cache
            yield train
    finally:
        unload()
        sys.modules.update(ours)


def one_step(tmp_path, source, edits, without=(), **changes):
    """The last update's records, weights and gradient, by transformers' names, and in `updates` those of each.

    `edits` are (file, old text, new text), on top of the working tree. `changes` replace the flags of tiny.flags,
    under which a step has 4 groups of 4 answers.
    """
    updates = []
    with forked(tmp_path / "fork", edits, without) as train:
        backward = train.update.backward

        def watched(policy, groups, *rest, **named):
            loss = backward(policy, groups, *rest, **named)
            seen = SimpleNamespace(groups=groups, answers=sum(groups, []), model=policy)
            hub_tensors = sys.modules["pretrained.decoder"].hub_tensors
            grads = {n: p.grad.clone() if p.requires_grad else p * torch.nan for n, p in policy.named_parameters()}
            seen.gradient = dict(hub_tensors(policy, source, grads))
            values = {n: p.detach().clone() for n, p in policy.named_parameters()}
            seen.weights = dict(hub_tensors(policy, source, values))
            updates.append(seen)
            return loss

        train.update.backward = watched
        train.main(flags(source, tmp_path / "out", **dict(max_steps=1, grad_clip=0) | changes))
    return SimpleNamespace(**vars(updates[-1]), updates=updates)


def ppo(new, old, A):
    term = torch.minimum((new - old).exp() * A, (new - old).exp().clamp(0.8, 1.2) * A)
    return (term.clamp(min=3 * A) if A < 0 else term).mean() / 16


def assert_naive(seen, theirs, term=ppo, extra=None):
    """The sampler's log-probs and the trainer's gradient, one answer at a time. Frozen weights have none."""
    theirs.get_input_embeddings().padding_idx = None
    for record in seen.answers:
        prompt, answer = record.prompt, record.tokens
        old = oracle_logp(theirs, prompt, answer).detach()
        assert torch.allclose(record.sampler_logp, old, atol=1e-4)
        loss = -term(oracle_logp(theirs, record.conditioned_prompt, answer), old, record.advantage)
        if extra:
            loss = loss + extra(theirs(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]).mean() / 16
        loss.backward()
    assert_gradient(seen, theirs)


def assert_gradient(seen, theirs):
    for name, gradient in seen.gradient.items():
        expected = theirs.get_parameter(name).grad
        assert gradient.isnan().all() if expected is None else relative_error(gradient, expected) < 1e-4, name
