"""GRPO with BiCC and RCC (arXiv 2603.13134) in one file. Read this first.

    python reference.py [model]

A small model learns to answer sums within a few tokens. The code is naive on purpose: transformers' model, one answer
at a time, nothing shared or padded. It follows the paper, as `train.py config/paper.py` does much faster, and
tests/test_reference.py holds their gradients equal.

The paper's symbols: q is a question and o an answer, with the reward r. O⁺ and O⁻ are the right and the wrong answers
among a question's G. π_θ is the policy that is trained, π_old the one that sampled, and π_ref the starting model.
"""

import copy
import random
import sys
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from reward import is_correct

use_bicc = True
use_rcc = True
G = 8  # answers to each question
questions_per_step = 4
max_new_tokens = 12
context_share = 0.4  # the opposite answers' share of context + prompt + max_new_tokens
eps = 0.2  # ε: the ratio is clipped to 1 ± ε
dual_clip = 10.0  # the cap on the ratio where A < 0, from the authors' script
updates_per_rollout = 1
lr = 1e-5
steps = 20


@dataclass
class Group:
    """One question, and its G answers. All text is held as token ids."""

    question: list[int]  # the prompt up to the end of the question, with the chat template's opening
    closing: list[int]  # the rest of the template, which ends the user's turn and opens the assistant's
    answers: list[list[int]]
    rewards: list[float]  # 1 for right, and 0 for wrong

    @property
    def q(self) -> list[int]:
        return self.question + self.closing


def load(name: str) -> PreTrainedModel:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.get_input_embeddings().padding_idx = None  # or else the pad token, often the EOS, would get no gradient
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def log_probs(model: PreTrainedModel, prompt: list[int], o: list[int]) -> Tensor:
    """log π(o_t | prompt, o_<t) for each t."""
    ids = torch.tensor([prompt + o], device=model.device)
    logits = model(ids).logits[0, len(prompt) - 1 : -1]  # each position predicts the next token
    return logits.log_softmax(-1)[range(len(o)), o]


def sample_group(policy: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, question: str, gold: str) -> Group:
    """Sample G answers from the plain prompt, and grade them. Sampling never sees a context."""
    turns = [{"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    end = text.rindex(question) + len(question)
    group = Group(encode(tokenizer, text[:end]), encode(tokenizer, text[end:]), answers=[], rewards=[])

    prompt = torch.tensor([group.q], device=policy.device)
    eos = tokenizer.eos_token_id
    unbiased = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    options = {"attention_mask": torch.ones_like(prompt), "eos_token_id": eos, "pad_token_id": eos, **unbiased}
    for _ in range(G):
        o = policy.generate(prompt, max_new_tokens=max_new_tokens, **options)[0, len(group.q) :].tolist()
        finished = o[-1] == eos
        right = finished and is_correct(tokenizer.decode(o[:-1]), gold, strict=False, question=question)
        group.answers.append(o)
        group.rewards.append(float(right))
    return group


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)


def words_only(tokenizer: PreTrainedTokenizerBase, o: list[int]) -> list[int]:
    """The answer without special tokens, which would end the user's turn, and without ids that have no text."""
    added = tokenizer.added_tokens_decoder
    special = {token for token in added if tokenizer.decode([token]).strip()}  # added white space is text
    return [token for token in o if token not in special and token < len(tokenizer)]


def conditioned_prompt(tokenizer: PreTrainedTokenizerBase, group: Group, r: float) -> list[int]:
    """BiCC's x⁺ = [q; O⁻] for a right answer, and x⁻ = [q; O⁺] for a wrong one. The wording around O∓ is ours."""
    opposite = [o for o, other in zip(group.answers, group.rewards, strict=True) if other != r]
    opposite = [words_only(tokenizer, o) for o in opposite]

    # The opposite answers share the budget equally, and what a short one does not use goes to the longer ones.
    budget = round(context_share / (1 - context_share) * (len(group.q) + max_new_tokens))
    shortest_first = sorted(range(len(opposite)), key=lambda i: len(opposite[i]))
    for served, i in enumerate(shortest_first):
        opposite[i] = opposite[i][: budget // (len(opposite) - served)]
        budget -= len(opposite[i])
    opposite = [o for o in opposite if o]
    if not opposite:
        return group.q

    context = encode(tokenizer, "\n\nOther attempts at the question above:\n") + opposite[0]
    for o in opposite[1:]:
        context += encode(tokenizer, "\n---\n") + o
    context += encode(tokenizer, "\n\nNow give your own answer.\n")
    return group.question + context + group.closing


@torch.no_grad()
def advantages(groups: list[Group], old: PreTrainedModel, ref: PreTrainedModel) -> Tensor:
    """A of each answer, (questions, G)."""
    r = torch.tensor([group.rewards for group in groups])
    centred = r - r.mean(1, keepdim=True)
    if not use_rcc:  # GRPO: A = (r - mean(r)) / std(r)
        return centred / (r.std(1, correction=0, keepdim=True) + 1e-6)

    # δ = log π_θ(o | q) - log π_ref(o | q). It is taken once a rollout, when π_θ is still π_old.
    delta = torch.zeros_like(r)
    for b, group in enumerate(groups):
        for i, o in enumerate(group.answers):
            delta[b, i] = log_probs(old, group.q, o).sum() - log_probs(ref, group.q, o).sum()

    # RCC: A = r - mean(r) - 2·Cov(r, δ), with each group's own covariance, and no division by the std.
    cov = (centred * (delta - delta.mean(1, keepdim=True))).mean(1, keepdim=True)
    return centred - 2 * cov


def objective(
    policy: PreTrainedModel, old: PreTrainedModel, q: list[int], x: list[int], o: list[int], A: float
) -> Tensor:
    """One answer's clipped objective. Under GRPO x is q, and under BiCC it is [q; O∓]."""
    # ρ = π_θ(o_t | x, o_<t) / π_old(o_t | q, o_<t). Only the numerator sees the opposite answers.
    with torch.no_grad():
        old_logp = log_probs(old, q, o)
    rho = (log_probs(policy, x, o) - old_logp).exp()

    # min(ρ·A, clip(ρ, 1 - ε, 1 + ε)·A)
    terms = torch.minimum(rho * A, rho.clamp(1 - eps, 1 + eps) * A)
    if A < 0:  # here that has no lower bound, and BiCC's ρ can be far from 1
        terms = terms.clamp(min=dual_clip * A)
    return terms.mean()


def backward(
    policy: PreTrainedModel, old: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, groups: list[Group], A: Tensor
) -> None:
    """Add the gradient of the loss, which is minus the mean objective of all answers."""
    for b, group in enumerate(groups):
        for i, o in enumerate(group.answers):
            x = conditioned_prompt(tokenizer, group, group.rewards[i]) if use_bicc else group.q
            loss = -objective(policy, old, group.q, x, o, A[b, i].item()) / A.numel()
            loss.backward()


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    policy = load(name)
    ref = copy.deepcopy(policy)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=lr, weight_decay=0.0)

    history = []
    for step in range(1, steps + 1):
        # 1. Sample G answers to each question, and grade them.
        old = copy.deepcopy(policy)
        groups = []
        for _ in range(questions_per_step):
            a = random.randint(2, 9)
            b = random.randint(2, 9)
            groups.append(sample_group(old, tokenizer, f"What is {a} + {b}?", gold=str(a + b)))

        # 2. Compute the advantages, with RCC's correction.
        A = advantages(groups, old, ref)

        # 3. Update the policy, with BiCC's ratio.
        for _ in range(updates_per_rollout):
            backward(policy, old, tokenizer, groups, A)
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        history.append(fmean(r for group in groups for r in group.rewards))
        print(f"step {step}: reward {history[-1]:.2f}", flush=True)
    print(f"mean reward of the first five steps: {fmean(history[:5]):.2f}, of the last five: {fmean(history[-5:]):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
