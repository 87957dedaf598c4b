"""Scoring a model on sets: sampling its responses, grading them, and summing them up.

train.py and eval.py both go through `sample_set` and `grade_set`, whose settings have eval.py's names.
"""

import math
import zlib
from statistics import NormalDist, fmean
from typing import Any

import reward
import rollout
from configurator import Settings
from engine.chat import Chat, Prompt
from engine.memory import out_of_memory_advice
from engine.ranks import Ranks
from harness.custom_rewards import RewardError
from harness.grading import Grader, decode_answers, load_grader, warn_of_constants
from harness.responses import Record, answer_of, by_problem, problem_of, to_record
from harness.sets import fingerprint, settings_of_set, verified_sets
from harness.signals import Stopped, interruptible
from harness.trackers import progress_bar
from model import Model
from rollout import Sampling

Scores = dict[str, Any]

_Z = NormalDist().inv_cdf(0.975)

# The settings that decide a score. train.py has each under the same name, but for eval_ before the last three.
READING = ("question_column", "answer_column", "question_template", "raw_prompts", "instruction", "system_prompt")
ANSWERING = ("thinking", "stop", "keep_stop", "max_new_tokens")
GRADING = ("reward", "strict", "scored_by", "verified")
_DRAWING = ("samples", "temperature", "top_p")


def sample_set(
    decoder: Model, chat: Chat, name: str, prompts: list[Prompt], sampling: Sampling, settings: Settings, ranks: Ranks
) -> list[Record]:
    """Each rank answers a share of the problems. The same seed draws the same random numbers for any model."""
    indices = ranks.share(len(prompts))
    own_prompts = [prompts[i] for i in indices]
    keys = [(settings.seed, zlib.crc32(name.encode()), i) for i in indices]
    recorded = {flag: getattr(settings, flag) for flag in (*READING, *ANSWERING, *GRADING, *_DRAWING, "seed")}

    def sample_share() -> list[Record]:
        bar = progress_bar(name, len(indices) * settings.samples, ranks)
        with bar, out_of_memory_advice("evaluating", "lower --cache_gb or --max_new_tokens"), interruptible():
            groups = rollout.respond(decoder, chat, own_prompts, keys, settings.samples, sampling, bar.update)
        decode_answers(chat, groups)
        records = []
        for i, group in zip(indices, groups, strict=True):
            records += [to_record(name, i, j, group.prompt.problem, answer) for j, answer in enumerate(group.answers)]
        return records

    records = [record | {"settings": recorded} for share in ranks.each(sample_share, Stopped) for record in share]
    return sorted(records, key=lambda record: record["problem"])


def grade_set(name: str, records: list[Record], grader: Grader, settings: Settings, ranks: Ranks) -> None:
    """Each rank grades a share, and all get the verdicts. Only the records are read, so saved ones can be graded."""
    if name in verified_sets(settings):
        grader = load_grader(settings_of_set(name, settings))
    grading = {flag: getattr(settings, flag) for flag in GRADING}
    indices = ranks.share(len(records))
    values = []

    def grade_share() -> dict[int, Record]:
        answers = [answer_of(records[i]) for i in indices]
        verdicts = grader.score(name, [problem_of(records[i]) for i in indices], answers)
        fields = {}
        for i, answer, verdict in zip(indices, answers, verdicts, strict=True):
            values.append(verdict.values)
            fields[i] = {
                "extracted": reward.extract_answer(answer.text, settings.strict),
                "reward": answer.reward if answer.rewarded else None,
                "correct": verdict.right,
                "grader": verdict.grader,
                "settings": records[i].get("settings", {}) | grading,
            }
        return fields

    missing = 0
    for share in ranks.each(grade_share, RewardError, Stopped):
        for i, fields in share.items():
            missing += fields["correct"] is None
            records[i] |= fields | {"correct": bool(fields["correct"])}
    warn_of_constants(grader, values, f"to {name}", ranks)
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


def wilson_interval(p: float, n: int) -> tuple[float, float]:
    """The 95% interval of a proportion p that was measured in n independent trials."""
    centre = p + _Z**2 / (2 * n)
    spread = _Z * math.sqrt(p * (1 - p) / n + _Z**2 / (4 * n**2))
    scale = 1 + _Z**2 / n
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def _majority(records: list[Record]) -> float:
    """The verdict on one problem's commonest answer. Ties share the score, and truncated responses have no vote."""
    voters = [record for record in records if record["finished"] and record["extracted"] is not None]
    if not voters:
        return 0.0
    groups = reward.group_answers([record["extracted"] for record in voters])
    most_votes = max(map(len, groups))
    winners = [i for group in groups if len(group) == most_votes for i in group]
    return fmean(voters[i]["correct"] for i in winners)


def scores_apart(records: list[Record]) -> dict[str, Scores]:
    """The scores of the problems that the model's run trained on, and of the others. It is empty if there are none."""
    seen = [record for record in records if record.get("trained_on")]
    unseen = [record for record in records if not record.get("trained_on")]
    if not seen:
        return {}
    return {name: summarise(part) for name, part in (("trained_on", seen), ("not_trained_on", unseen)) if part}


def described_scores(records: list[Record]) -> Scores:
    """One set's entry in eval.json."""
    scores = summarise(records) | scores_apart(records)
    for key in ("model", "step", "settings", "code", "changed_code"):
        scores[key] = records[0].get(key)  # responses from elsewhere may not name their model
    problems = [problem_of(first) for first, *_ in by_problem(records)]
    return scores | {"data_crc32": fingerprint(problems, with_rows=False)}


def aligned(rows: list[dict[str, object]]) -> str:
    """A table for the terminal, under the rows' keys. Its first column is to the left, and the others to the right."""
    columns: list[list[str]] = []
    for heading in rows[0]:
        cells = [heading, *(str(row[heading]) for row in rows)]
        pad = str.rjust if columns else str.ljust
        columns.append([pad(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


# In training


def under_eval_names(run: dict[str, Any]) -> dict[str, Any]:
    """Those of train.py's settings that decide its evaluations."""
    same_name = {name: run[name] for name in (*READING, *ANSWERING, *GRADING, "seed")}
    return same_name | {name: run[f"eval_{name}"] for name in _DRAWING}
