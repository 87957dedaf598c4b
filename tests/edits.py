"""Edits that several of our tests make, and the naive loop that they are compared with."""

import re

import torch
from forks import assert_gradient
from tiny import ROOT, oracle_logp
from torch import nn

LOADED = "    decoder, reference = run.load_models(update.needs_reference(settings))\n"
STEP_BEGINS = "        start = time.perf_counter()\n"
MASK = "mask = None"


def recipe(title):
    """The edits of one section of docs/forking.md."""
    section = (ROOT / "docs/forking.md").read_text().split(f"### {title}\n")[1]
    diff = re.search(r"```diff\n(.*?)```", section, re.S)[1]
    edits = []
    for hunk in diff.split("--- ")[1:]:
        file, *lines = hunk.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if line[0] != "+")
        new = "".join(line[1:] for line in lines if line[0] != "-")
        edits.append((file.strip(), old, new))
    return edits


def after_loading(*lines):
    return [("train.py", LOADED, LOADED + "".join(f"    {line}\n" for line in lines))]


class Adapter(nn.Module):
    def __init__(self, base, between=None):
        super().__init__()
        self.a = nn.Linear(base.in_features, 2, bias=False)
        self.b = nn.Linear(2, base.out_features, bias=False)
        self.base = base.requires_grad_(False)
        self.between = between or nn.Identity()

    def forward(self, x):
        return self.base(x) + self.b(self.between(self.a(x)))


def ppo(new, old, A):
    """One answer's share of GRPO's objective over 16 answers, with a dual clip of 3."""
    rho = (new - old).exp()
    term = torch.minimum(rho * A, rho.clamp(0.8, 1.2) * A)
    if A < 0:
        term = term.clamp(min=3 * A)
    return term.mean() / 16


def assert_naive(seen, theirs, term=ppo, extra=None):
    """The sampler's log-probs and the trainer's gradient, one answer at a time. Frozen weights have none."""
    theirs.get_input_embeddings().padding_idx = None
    for record in seen.answers:
        prompt, answer = record.prompt, record.tokens
        old = oracle_logp(theirs, prompt, answer).detach()
        assert torch.allclose(record.sampler_logp, old, atol=1e-4)
        loss = -term(oracle_logp(theirs, record.conditioned_prompt, answer), old, record.advantage)
        if extra:
            logits = theirs(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            loss = loss + extra(logits).mean() / 16
        loss.backward()
    assert_gradient(seen, theirs)
