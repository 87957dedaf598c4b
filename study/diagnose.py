"""Where does BiCC's weight w fall, and which tokens lose their gradient?

A token is decisive if its answer parts there from an answer with the opposite verdict. The model is not trained:
these are the ratios of a rollout's first update. A token's gradient is the length of the gradient on its logits.
"""

from itertools import permutations
from os.path import commonprefix
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import update
from configurator import InputError
from data import load_problems
from engine.chat import Chat
from engine.ranks import Ranks
from harness.grading import Grader
from harness.launch import all_settings
from model import Model
from pretrained import find_model, load_model
from rollout import Graded, Sampling, sample
from update import Answer, Settings

_PROBLEMS = 200
_GROUP_SIZE = 8


def _decisive(graded: Graded, width: int) -> Tensor:
    """(G, width), true where an answer first differs from some answer of the other side."""
    marks = torch.zeros(len(graded.right), width, dtype=torch.bool)
    answers = graded.group.answers
    for i, j in permutations(range(len(answers)), 2):
        if graded.right[i] != graded.right[j]:
            marks[i, len(commonprefix([answers[i], answers[j]]))] = True
    return marks


def token_figures(answers: list[Answer], settings: Settings, model: Model) -> dict[str, Tensor]:
    """For all tokens of these answers in a row: log w, whether it is clipped, and the gradient under BiCC and GRPO."""
    texts = [(answer.conditioned_prompt, answer.tokens) for answer in answers]
    columns: dict[str, list[Tensor]] = {"log_w": [], "clipped": [], "bicc": [], "grpo": []}
    for answer, logp in zip(answers, update.score(model, texts, settings), strict=True):
        tracked = logp.clone().requires_grad_()
        terms, clipped = update.clipped_objective(answer, tracked, settings)
        (slope,) = torch.autograd.grad(terms.mean(), tracked)
        columns["log_w"].append(logp - answer.sampler_logp)
        columns["clipped"].append(clipped)
        # d log p(y) / d logits is onehot(y) - p, whose 1-norm is 2·(1 - p(y)).
        columns["bicc"].append(slope.abs() * -logp.expm1())
        columns["grpo"].append(abs(answer.advantage) / len(logp) * -answer.sampler_logp.expm1())
    return {name: torch.cat(column) for name, column in columns.items()}


def _token_labels(groups: list[Graded], width: int) -> tuple[Tensor, Tensor]:
    """For all tokens of these groups in a row: whether its answer is right, and whether it is decisive."""
    right = []
    decisive = []
    for graded in groups:
        for tokens, verdict, marks in zip(graded.group.answers, graded.right, _decisive(graded, width), strict=True):
            right += [verdict] * len(tokens)
            decisive.append(marks[: len(tokens)])
    return torch.tensor(right), torch.cat(decisive)


def diagnose(model_name: str, data: Path, max_new_tokens: int) -> list[dict[str, str | float]]:
    """One row for each context, side and kind of token, over the mixed groups of the first 200 problems."""
    source = find_model(model_name)
    grader = Grader(strict=False)
    chat = Chat(source)
    model: Any = load_model(source, torch.device("cpu"), trainable=False)
    prompts = [chat.prompt(problem) for problem in load_problems(str(data), instruction="")[:_PROBLEMS]]
    keys = [(0, i) for i in range(len(prompts))]
    sampling = Sampling(max_new_tokens, chat.stop_ids)
    sampled = sample(model, [prompt.ids for prompt in prompts], keys, _GROUP_SIZE, sampling)
    all_groups = [grader.grade(chat, prompt, group) for prompt, group in zip(prompts, sampled, strict=True)]
    groups = [graded for graded in all_groups if graded.mixed]
    if len(groups) < 2:
        raise InputError(f"{data}: fewer than two groups have both right and wrong answers")
    settings = Settings(**all_settings(["--rcc=false", f"--max_new_tokens={max_new_tokens}"]))
    right, decisive = _token_labels(groups, max_new_tokens)

    rows: list[dict[str, str | float]] = []
    for context in ("opposite", "unrelated"):
        settings.unrelated_context = context == "unrelated"
        records = update.prepare(groups, settings, chat, model, None)
        update.set_advantages(records, settings, model, Ranks())
        tokens = token_figures(update.flatten(records), settings, model)
        for side, on_side in (("right", right), ("wrong", ~right)):
            for kind, chosen in (("decisive", on_side & decisive), ("other", on_side & ~decisive)):
                figures = {
                    "median w": tokens["log_w"][chosen].median().exp(),
                    "w < 0.8": (tokens["log_w"][chosen].exp() < 0.8).float().mean(),
                    "clipped": tokens["clipped"][chosen].float().mean(),
                    "gradient / GRPO's": tokens["bicc"][chosen].sum() / tokens["grpo"][chosen].sum(),
                    "share under GRPO": tokens["grpo"][chosen].sum() / tokens["grpo"][on_side].sum(),
                    "share under BiCC": tokens["bicc"][chosen].sum() / tokens["bicc"][on_side].sum(),
                }
                labels = {"context": context, "answers": side, "tokens": kind, "count": int(chosen.sum())}
                rows.append(labels | {name: round(value.item(), 2) for name, value in figures.items()})
    return rows
