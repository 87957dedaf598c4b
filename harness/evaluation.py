"""Scoring a model on sets: sampling its responses, grading them, and summing them up.

train.py and eval.py both go through `evaluate`, whose settings have eval.py's names.
"""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

import reward
import rollout
from configurator import Settings, short_errors
from engine.chat import Chat, Prompt
from engine.memory import out_of_memory_advice
from engine.ranks import Ranks
from harness.custom_rewards import VERIFIER, RewardError, reward_terms
from harness.grading import ConstantRewards, Grader, decode_answers, has_text_prompts, label
from harness.intervals import wilson_interval
from harness.prompts import Prompts
from harness.responses import Record, Responses, answer_of, by_problem, problem_of, to_record, write_responses
from harness.sets import fingerprint, verified_sets
from harness.signals import Stopped, interruptible
from model import Model
from rollout import Sampling

Scores = dict[str, Any]

# The settings that decide a score. train.py has each under the same name, but for eval_ before the last three.
READING = ("question_column", "answer_column", "question_template", "raw_prompts", "instruction", "system_prompt")
ANSWERING = ("thinking", "stop", "keep_stop", "max_new_tokens")
GRADING = ("reward", "strict", "scored_by")
_DRAWING = ("samples", "temperature", "top_p")


def evaluate(
    decoder: Model,
    chat: Chat,
    benchmarks: dict[str, list[Prompt]],
    sampling: Sampling,
    grader: Grader,
    settings: Settings,
    ranks: Ranks,
    about: Record,
    save: Callable[[Responses], object] = lambda responses: None,
) -> Responses:
    """Each set's graded responses, on all ranks. `about` holds the "model" and its "step", for every record."""
    recorded = {name: getattr(settings, name) for name in (*READING, *ANSWERING, *_DRAWING, "seed")}

    def sampled() -> Iterator[tuple[str, list[Record]]]:
        for name, prompts in benchmarks.items():
            records = _sample(decoder, chat, name, prompts, sampling, settings, ranks)
            yield name, [record | about | {"settings": recorded} for record in records]

    return grade_sets(sampled(), grader, settings, ranks, save)


def _sample(
    decoder: Model, chat: Chat, name: str, prompts: list[Prompt], sampling: Sampling, settings: Settings, ranks: Ranks
) -> list[Record]:
    """Each rank answers a share of the problems. The same seed draws the same random numbers for any model."""
    indices = ranks.share(len(prompts))
    own_prompts = [prompts[i] for i in indices]
    keys = [(settings.seed, zlib.crc32(name.encode()), i) for i in indices]
    hide_bar = None if ranks.rank == 0 else True  # with None, tqdm draws only on a terminal

    def sample_share() -> list[Record]:
        bar = tqdm(total=len(indices) * settings.samples, desc=name, unit="answer", leave=False, disable=hide_bar)
        with bar, out_of_memory_advice("evaluating", "lower --cache_gb or --max_new_tokens"), interruptible():
            groups = rollout.respond(decoder, chat, own_prompts, keys, settings.samples, sampling, bar.update)
        decode_answers(chat, groups)
        records = []
        for i, group in zip(indices, groups, strict=True):
            records += [to_record(name, i, j, group.prompt.problem, answer) for j, answer in enumerate(group.answers)]
        return records

    records = [record for share in ranks.each(sample_share, Stopped) for record in share]
    return sorted(records, key=lambda record: record["problem"])


def grade_sets(
    sets: Iterable[tuple[str, list[Record]]],
    grader: Grader,
    settings: Settings,
    ranks: Ranks,
    save: Callable[[Responses], object],
) -> Responses:
    """Grading reads nothing but the records, so that saved ones can be graded again."""
    responses: Responses = {}
    for name, records in sets:
        responses[name] = records
        if grader.is_custom:
            _settle_format(grader, records)
            if "correct" not in records[0]:
                save(responses)  # if the reward fails or hangs, --rescore can finish the work
        own_grader = Grader("", settings.strict) if name in verified_sets(settings) else grader
        _grade(name, records, own_grader, ranks)
        grading = {setting: getattr(settings, setting) for setting in GRADING}
        for record in records:
            record["settings"] = record.get("settings", {}) | grading
        save(responses)  # after each set, so that a late failure loses little
    return responses


def _settle_format(grader: Grader, records: list[Record]) -> None:
    """A reward gets all completions as text or all as messages. The records say which, for --rescore."""
    if grader.text_completions is None:
        first = records[0]
        grader.text_completions = first.get("text_completions", has_text_prompts([problem_of(first)]))
    for record in records:
        record["text_completions"] = grader.text_completions


def _grade(name: str, records: list[Record], grader: Grader, ranks: Ranks) -> None:
    """Each rank grades a share of the records, and then all of them get their verdicts."""
    indices = ranks.share(len(records))
    constant_rewards = ConstantRewards(grader, ranks)

    def grade_share() -> dict[int, Record]:
        answers = [answer_of(records[i]) for i in indices]
        verdicts = grader.score(name, [problem_of(records[i]) for i in indices], answers)
        constant_rewards.add(verdict.values for verdict in verdicts)
        fields = {}
        for i, answer, verdict in zip(indices, answers, verdicts, strict=True):
            fields[i] = {
                "extracted": reward.extract_answer(answer.text, grader.strict),
                "reward": answer.reward if answer.rewarded else None,
                "correct": verdict.right,
                "grader": verdict.grader,
            }
        return fields

    missing = 0
    for share in ranks.each(grade_share, RewardError):
        for i, fields in share.items():
            missing += fields["correct"] is None
            records[i] |= fields | {"correct": bool(fields["correct"])}
    constant_rewards.after_evaluation(name)
    if missing:
        ranks.say(f"warning: {missing} of {len(records)} answers to {name} got no reward, and count as wrong")


# The scores


def summarise(records: list[Record]) -> Scores:
    """The scores of one set's graded responses, as fractions, and the function whose verdict they count."""
    problems = by_problem(records)
    verdicts = [[record["correct"] for record in problem] for problem in problems]
    samples = min(map(len, problems))
    scores: Scores = {"problems": len(problems), "samples": samples}

    powers_of_two = [2**i for i in range(samples.bit_length())]
    for k in sorted({*powers_of_two, samples}):
        scores[f"pass@{k}"] = fmean(pass_at_k(len(group), sum(group), k) for group in verdicts)
    # The samples of one problem are not independent, so the trials are the problems. That errs on the wide side.
    scores["pass@1_low"], scores["pass@1_high"] = wilson_interval(scores["pass@1"], len(problems))

    finished = [record["correct"] for record in records if record["finished"]]
    scores["majority"] = fmean(map(_majority, problems))
    scores["right_if_finished"] = fmean(finished) if finished else None
    scores["length"] = fmean(record["tokens"] for record in records)
    scores["cut"] = fmean(not record["finished"] for record in records)
    scores["grader"] = ", ".join(sorted({record["grader"] for record in records}))
    return scores


def pass_at_k(n: int, right: int, k: int) -> float:
    """The chance that k of the n samples, drawn without replacement, hold a right one. Unbiased for pass@k."""
    return 1 - math.comb(n - right, k) / math.comb(n, k)


def _majority(records: list[Record]) -> float:
    """The verdict on one problem's commonest answer. Ties share the score, and truncated responses have no vote."""
    voters = [record for record in records if record["finished"] and record["extracted"] is not None]
    if not voters:
        return 0.0
    groups = reward.group_answers([record["extracted"] for record in voters])
    most_votes = max(map(len, groups))
    winners = [i for group in groups if len(group) == most_votes for i in group]
    return fmean(voters[i]["correct"] for i in winners)


def described_scores(records: list[Record]) -> Scores:
    """One set's entry in eval.json."""
    scores = summarise(records)
    if any(record.get("trained_on") for record in records):
        scores["trained_on"] = summarise([record for record in records if record["trained_on"]])
        if others := [record for record in records if not record["trained_on"]]:
            scores["not_trained_on"] = summarise(others)
    for key in ("model", "step", "settings"):
        scores[key] = records[0].get(key)  # responses from elsewhere may not name their model
    problems = [problem_of(first) for first, *_ in by_problem(records)]
    return scores | {"data_crc32": fingerprint(problems, with_rows=False)}


def score_table(scores_by_set: dict[str, Scores]) -> str:
    rows = [
        ["benchmark", "problems", "k", "pass@1", "95% interval", "pass@k", "majority", "length", "cut", "graded by"]
    ]
    for name, scores in scores_by_set.items():
        rows.append([name, *_cells(scores)])
        for part in ("trained_on", "not_trained_on"):
            if part in scores:
                rows.append([f"  {part.replace('_', ' ')}", *_cells(scores[part])])
    return aligned(rows)


def _cells(scores: Scores) -> list[str]:
    k = scores["samples"]
    return [
        str(scores["problems"]),
        str(k),
        f"{scores['pass@1']:.1%}",
        f"{100 * scores['pass@1_low']:.1f} to {scores['pass@1_high']:.1%}",
        f"{scores[f'pass@{k}']:.1%}",
        f"{scores['majority']:.1%}",
        f"{scores['length']:.0f}",
        f"{scores['cut']:.1%}",
        scores["grader"],
    ]


def aligned(rows: list[list[str]]) -> str:
    """A table for the terminal, with its first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for name, *cells in rows:
        cells = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)]
        lines.append("  ".join([name.ljust(widths[0]), *cells]).rstrip())
    return "\n".join(lines)


# In training


def under_eval_names(run: dict[str, Any]) -> dict[str, Any]:
    """Those of train.py's settings that decide its evaluations."""
    same_name = {name: run[name] for name in (*READING, *ANSWERING, *GRADING, "seed", "verified")}
    return same_name | {name: run[f"eval_{name}"] for name in _DRAWING}


def is_due(settings: Settings, step: int) -> bool:
    if not settings.eval_every:
        return False
    if step == 0:
        return settings.eval_at_start
    return step % settings.eval_every == 0 or step == settings.max_steps


def score_sets(
    step: int,
    decoder: Model,
    prompts: Prompts,
    grader: Grader,
    sampling: Sampling,
    settings: Settings,
    ranks: Ranks,
    responses: Path | None = None,
) -> dict[str, Any]:
    """`evaluate` under training's settings, as a line of metrics.jsonl. The records go to the file `responses`."""
    own = Settings(**under_eval_names(vars(settings)))
    sampling = replace(sampling, temperature=own.temperature, top_p=own.top_p)
    about = {"model": settings.out_dir, "step": step}
    graded = evaluate(decoder, prompts.chat, prompts.benchmarks, sampling, grader, own, ranks, about)
    if responses:
        with short_errors(OSError):
            ranks.first(lambda: write_responses(responses, graded))

    metrics: dict[str, Any] = {"step": step}
    for name, records in graded.items():
        scores = summarise(records)
        metrics |= {f"eval/{name}/{key}": value for key, value in scores.items()}
        figures = f"pass@1 {scores['pass@1']:.1%}, answers cut {scores['cut']:.1%}"
        ranks.say(f"step {step}, {name}: {figures} (graded by {scores['grader']})")
    return metrics


def grader_of(row: dict[str, Any], name: str, settings: Settings) -> str:
    """Whose verdict a set's scores count in this line of metrics.jsonl."""
    if stored := row.get(f"eval/{name}/grader"):
        return stored
    # A line that does not say counted the verdict of training.
    functions = [label(term) for term in reward_terms(settings.reward)]
    return VERIFIER if VERIFIER in functions or name in verified_sets(settings) else functions[0]
