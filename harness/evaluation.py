"""Scoring a model on a set: its responses, their verdicts, and the scores. train.py and eval.py both use this."""

import json
import math
import zlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

from tqdm import tqdm

import rollout
from configurator import BOOLEANS, InputError
from engine.chat import Chat, Problem, Prompt
from engine.memory import out_of_memory_advice
from engine.ranks import Ranks
from harness.custom_rewards import RewardError
from harness.files import atomic, json_line
from harness.grading import ConstantRewards, Grader, decode_answers
from harness.sets import Prompts, verified_sets
from model import Model
from reward import extract_answer, same_answer
from rollout import Answer, Group, Sampling

Record = dict[str, Any]  # one response with its problem, and with its verdict once it is graded
REQUIRED_FIELDS = ("data", "problem", "question", "gold", "response", "tokens", "finished")

Scores = dict[str, Any]

_Z = NormalDist().inv_cdf(0.975)  # 95% of a normal distribution lies within this many standard deviations
_COLUMNS = ["benchmark", "problems", "k", "pass@1", "95% interval", "pass@k", "majority", "length", "cut", "graded by"]


def to_record(benchmark: str, problem_index: int, sample_index: int, problem: Problem, answer: Answer) -> Record:
    record = {
        "data": benchmark,
        "problem": problem_index,
        "question": problem.question,
        "gold": problem.answer,
        "response": answer.text,
        "tokens": answer.length,
        "finished": not answer.truncated,
        "sample": sample_index,
        "source": problem.source,
        "row": problem.row,
        "history": problem.history,
        "ids": answer.tokens,
    }
    if problem.frame:
        record["frame"] = problem.frame
    if answer.plain_text != answer.text:
        record["completion"] = answer.plain_text
    return record


def from_record(record: Record) -> Group:
    """The response as a group of one, with all that a grader reads."""
    problem = Problem(
        question=record["question"],
        answer=str(record["gold"]),
        row=record.get("row", {}),
        history=tuple(record.get("history", ())),
        source=record["source"],
        frame=tuple(record["frame"]) if record.get("frame") else None,
    )
    answer = Answer(
        prompt=[],
        tokens=record.get("ids", []),
        truncated=not record["finished"],
        text=record["response"],
        plain_text=str(record.get("completion", record["response"])),
    )
    return Group(Prompt(problem, [], 0, False), [answer])


def write_responses(path: Path, results: dict[str, list[Record]]) -> None:
    with atomic(path) as partial, partial.open("w", encoding="utf-8") as file:
        for records in results.values():
            for record in records:
                file.write(json_line(record))


def _parse(line: bytes) -> Record:
    record = json.loads(line)
    for field in REQUIRED_FIELDS:
        if field not in record:
            raise KeyError(field)
    # A file that went through a spreadsheet may hold "false" as text.
    record["finished"] = BOOLEANS.get(str(record["finished"]).lower())
    if not isinstance(record["response"], str) or not isinstance(record["tokens"], int) or record["finished"] is None:
        raise TypeError("response must be text, tokens a whole number, and finished true or false")
    return record


def read_responses(path: Path) -> dict[str, list[Record]]:
    """The records of a file, by benchmark."""
    results = defaultdict(list)
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        if not line.strip():
            continue
        try:
            record = _parse(line)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path}:{number} is not a saved response with {REQUIRED_FIELDS}: {error}") from None
        results[record["data"]].append({"source": f"{path}:{number}"} | record)
    if not results:
        raise InputError(f"{path} holds no responses")
    return results


def pass_at_k(n: int, right: int, k: int) -> float:
    """The chance that k of the n samples, drawn without replacement, hold a right one. Unbiased for pass@k."""
    return 1 - math.comb(n - right, k) / math.comb(n, k)


def wilson_interval(p: float, n: int) -> tuple[float, float]:
    """The 95% interval of a proportion p that was measured in n independent trials."""
    centre = p + _Z**2 / (2 * n)
    spread = _Z * math.sqrt(p * (1 - p) / n + _Z**2 / (4 * n**2))
    scale = 1 + _Z**2 / n
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def _by_final_answer(records: list[Record]) -> list[list[Record]]:
    """The responses, grouped by the value of their final answer."""
    groups: list[list[Record]] = []
    for record in records:
        answer = record["extracted"]
        for group in groups:
            other = group[0]["extracted"]
            if answer == other or same_answer(answer, other):
                group.append(record)
                break
        else:
            groups.append([record])
    return groups


def _majority(records: list[Record]) -> float:
    """The verdict on one problem's commonest answer. Ties share the score, and truncated responses have no vote."""
    voters = [record for record in records if record["finished"] and record["extracted"] is not None]
    if not voters:
        return 0.0
    groups = _by_final_answer(voters)
    most_votes = max(len(group) for group in groups)
    winners = []
    for group in groups:
        if len(group) == most_votes:
            winners += group
    return fmean(record["correct"] for record in winners)


def summarise(records: list[Record]) -> Scores:
    """One benchmark's scores, as fractions."""
    problems = defaultdict(list)
    for record in records:
        problems[record["problem"]].append(record)
    verdicts = []
    for group in problems.values():
        verdicts.append([record["correct"] for record in group])
    samples = min(len(group) for group in verdicts)
    scores: Scores = {"problems": len(problems), "samples": samples}

    powers_of_two = [2**i for i in range(samples.bit_length())]
    for k in sorted({*powers_of_two, samples}):
        scores[f"pass@{k}"] = fmean(pass_at_k(len(group), sum(group), k) for group in verdicts)
    # The samples of one problem are not independent, so the trials are the problems. That errs on the wide side.
    scores["pass@1_low"], scores["pass@1_high"] = wilson_interval(scores["pass@1"], len(problems))

    finished = [record["correct"] for record in records if record["finished"]]
    scores["majority"] = fmean(_majority(group) for group in problems.values())
    scores["right_if_finished"] = fmean(finished) if finished else None
    scores["length"] = fmean(record["tokens"] for record in records)
    scores["cut"] = fmean(not record["finished"] for record in records)
    return scores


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
    ]


def table(scores: dict[str, Scores], graders: dict[str, str]) -> str:
    """One line for each benchmark. Both arguments are keyed by its name."""
    rows = [_COLUMNS]
    for name in scores:
        rows.append([name, *_cells(scores[name]), graders[name]])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for name, *cells in rows:
        aligned = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)]
        lines.append("  ".join([name.ljust(widths[0]), *aligned]))
    return "\n".join(lines)


def is_due(settings: dict[str, Any], step: int) -> bool:
    if not settings["eval_every"]:
        return False
    if step == 0:
        return settings["eval_at_start"]
    return step % settings["eval_every"] == 0 or step == settings["max_steps"]


def score_sets(
    step: int,
    decoder: Model,
    prompts: Prompts,
    reward: Grader,
    sampling: Sampling,
    settings: dict[str, Any],
    ranks: Ranks,
) -> dict[str, float]:
    """`reward` and `sampling` are those of training."""
    sampling = replace(sampling, temperature=settings["eval_temperature"], top_p=settings["eval_top_p"])
    samples = settings["eval_samples"]
    metrics: dict[str, float] = {"step": step}
    for name, benchmark in prompts.benchmarks.items():
        grader = Grader("", settings["strict"]) if name in verified_sets(settings) else reward
        records = evaluate(decoder, prompts.chat, grader, name, benchmark, samples, sampling, settings["seed"], ranks)
        scores = summarise(records)
        metrics |= {f"eval/{name}/{key}": value for key, value in scores.items()}
        figures = f"pass@1 {scores['pass@1']:.1%}, answers cut {scores['cut']:.1%}"
        ranks.say(f"step {step}, {name}: {figures}{graded_by(settings, name)}")
    return metrics


def graded_by(settings: dict[str, Any], name: str) -> str:
    """Words to put after a set's score. Without a custom reward there is only one grader, and none are needed."""
    if not settings["reward"]:
        return ""
    grader = "the verifier" if name in verified_sets(settings) else settings["reward"]
    return f" (graded by {grader})"


def evaluate(
    decoder: Model,
    chat: Chat,
    grader: Grader,
    name: str,
    prompts: list[Prompt],
    samples: int,
    sampling: Sampling,
    seed: int,
    ranks: Ranks,
) -> list[Record]:
    """Every response to one benchmark, on all ranks. The same seed draws the same random numbers for any model."""
    records = sample_responses(decoder, chat, name, prompts, samples, sampling, seed, ranks)
    return grade_records(records, grader, ranks)


def sample_responses(
    decoder: Model,
    chat: Chat,
    name: str,
    prompts: list[Prompt],
    samples: int,
    sampling: Sampling,
    seed: int,
    ranks: Ranks,
) -> list[Record]:
    """Each rank answers a share of the problems, and gets back the records of all of them."""
    indices = ranks.share(len(prompts))
    keys = [(seed, zlib.crc32(name.encode()), i) for i in indices]
    hide_bar = None if ranks.rank == 0 else True  # with None, tqdm draws only on a terminal
    bar = tqdm(total=len(indices) * samples, desc=name, unit="answer", leave=False, disable=hide_bar)
    with bar, out_of_memory_advice("evaluating", "lower --cache_gb or --max_new_tokens"):
        groups = rollout.respond(decoder, chat, [prompts[i] for i in indices], keys, samples, sampling, bar.update)
    decode_answers(chat, groups)

    own_records = []
    for i, group in zip(indices, groups, strict=True):
        for j, answer in enumerate(group.answers):
            own_records.append(to_record(name, i, j, group.prompt.problem, answer))
    records = []
    for part in ranks.gather(own_records):
        records += part
    return sorted(records, key=lambda record: record["problem"])


def grade_records(records: list[Record], grader: Grader, ranks: Ranks) -> list[Record]:
    """Each rank grades a share of the records, and gets back all of them with their verdicts.

    Grading reads nothing but the records, so that saved ones can be graded again.
    """
    indices = ranks.share(len(records))
    constant_rewards = ConstantRewards(grader, ranks)

    def grade_share() -> dict[int, Record]:
        groups = [from_record(records[i]) for i in indices]
        constant_rewards.add(grader.grade(groups))
        verdicts = {}
        for i, group in zip(indices, groups, strict=True):
            (answer,) = group.answers
            reward = answer.reward if answer.rewarded else None
            extracted = extract_answer(records[i]["response"], grader.strict)
            verdicts[i] = {"extracted": extracted, "reward": reward, "correct": answer.right}
        return verdicts

    verdicts: dict[int, Record] = {}
    for share in ranks.each(grade_share, RewardError):
        verdicts |= share
    if records:
        name = records[0]["data"]
        constant_rewards.after_evaluation(name)
        if missing := sum(verdict["reward"] is None for verdict in verdicts.values()):
            ranks.say(f"warning: {missing} of {len(records)} answers to {name} got no reward, and count as wrong")
    return [record | verdicts[i] | {"grader": grader.name} for i, record in enumerate(records)]
