"""Score a model on benchmarks, on one rank or many.

python eval.py --model=out/model --data=math500,amc23 --samples=32
python eval.py --rescore=eval.responses.jsonl --strict=false
"""

import json
import math
import os
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

import configurator
from chat import Chat, Prompt
from checkpoint import atomic, write_json
from configurator import InputError
from data import INSTRUCTION, Problem
from grading import RIGHT, Grader, RewardError
from memory import out_of_memory_advice, tune_allocator
from model import Decoder
from pretrained import find_model, load_model
from problems import _benchmark_prompts, load_benchmarks
from ranks import Ranks, joined
from reward import extract_answer, same_answer
from rollout import Sampling, sample

model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # hub id or folder
data: str = "arithmetic"  # comma-separated names, files or hf://owner/repo/file
limit: int = 0  # use only each set's first problems; 0 uses all
question_column: str = ""  # where the usual names do not find it
answer_column: str = ""  # likewise
question_template: str = ""  # builds the question from columns, as in "{Body} {question}"
raw_prompts: bool = False  # send prompts as they are written: no instruction, no chat template
instruction: str = INSTRUCTION  # added to prompts that have none
thinking: bool | None = None  # the chat template's enable_thinking
samples: int = 4  # answers to each problem
max_new_tokens: int = 1024  # an answer cut here is wrong
temperature: float = 0.6  # 0 is greedy
top_p: float = 0.95  # 1 turns it off
seed: int = 0  # of the draws
reward: str = ""  # file.py:function, in place of the built-in verifier
strict: bool = True  # false also accepts an unmarked closing number or formula
out: str = "eval.json"  # the scores; the responses go beside it, as eval.responses.jsonl
rescore: str = ""  # grade this file of responses again, without a model; --out is then <name>.rescored.json
cache_gb: float | None = None  # bound on the KV cache; auto is 1 on the CPU and a quarter of a GPU
cuda_graphs: bool = False  # replay the decode step as a CUDA graph
kernels: bool = True  # on the CPU, multiply matrices with native.c
timeout_minutes: float = 240.0  # how long a rank waits for the others

_Record = dict[str, Any]  # one response, with its problem and its verdict
_FIELDS = ("data", "problem", "question", "gold", "response", "tokens", "finished")


def pass_at_k(n: int, right: int, k: int) -> float:
    """The chance that k of the n samples, drawn without replacement, hold a right one. Unbiased for pass@k."""
    return 1 - math.comb(n - right, k) / math.comb(n, k)


def _wilson(p: float, n: int, z: float = 1.959964) -> tuple[float, float]:
    """n counts problems, since samples of one problem are not independent. That errs on the wide side."""
    centre, spread = p + z * z / (2 * n), z * math.sqrt(p * (1 - p) / n + z * z / (4 * n * n))
    return max(0.0, (centre - spread) / (1 + z * z / n)), min(1.0, (centre + spread) / (1 + z * z / n))


def _majority(records: list[_Record]) -> float:
    """The verdict on the commonest answer, by value. Ties share the score, and cut answers have no vote."""
    camps: list[list[_Record]] = []
    for record in records:
        if record["finished"] and (answer := record["extracted"]) is not None:
            for camp in camps:
                if answer == camp[0]["extracted"] or same_answer(answer, camp[0]["extracted"]):
                    camp.append(record)
                    break
            else:
                camps.append([record])
    most = max(map(len, camps), default=0)
    return fmean([record["correct"] for camp in camps if len(camp) == most for record in camp] or [0])


def summarise(records: list[_Record]) -> dict[str, float]:
    """One benchmark's scores, as fractions."""
    problems = defaultdict(list)
    for record in records:
        problems[record["problem"]].append(record)
    counts = [(len(group), sum(record["correct"] for record in group)) for group in problems.values()]
    n = min(size for size, _ in counts)
    scores: dict[str, float] = {"problems": len(problems), "samples": n}
    for k in sorted({n, *(2**i for i in range(n.bit_length()))}):
        scores[f"pass@{k}"] = fmean(pass_at_k(size, right, k) for size, right in counts)
    scores["pass@1_low"], scores["pass@1_high"] = _wilson(scores["pass@1"], len(problems))
    return scores | {
        "majority": fmean(map(_majority, problems.values())),
        "right_if_finished": fmean([record["correct"] for record in records if record["finished"]] or [0]),
        "length": fmean(record["tokens"] for record in records),
        "cut": fmean(not record["finished"] for record in records),
    }


def _judged(record: _Record, problem: Problem, grader: Grader) -> _Record:
    value = grader.reward(record["response"], record["finished"], problem)
    extracted = extract_answer(record["response"], grader.strict)
    return record | {"extracted": extracted, "reward": value, "correct": value >= RIGHT}


def evaluate(
    decoder: Decoder,
    chat: Chat,
    grader: Grader,
    name: str,
    prompts: list[Prompt],
    samples: int,
    sampling: Sampling,
    seed: int,
    ranks: Ranks,
) -> list[_Record]:
    """Every response to one benchmark, on all ranks. The same seed draws the same random numbers for any model."""
    own, records = ranks.share(len(prompts)), []
    keys = [(seed, zlib.crc32(name.encode()), i) for i in own]
    bar = tqdm(total=len(own) * samples, desc=name, unit="answer", leave=False, disable=ranks.rank > 0 or None)
    with bar, out_of_memory_advice("evaluating", "lower --cache_gb or --max_new_tokens"):
        groups = sample(decoder, [prompts[i].ids for i in own], keys, samples, sampling, bar.update)
    for i, group in zip(own, groups, strict=True):
        problem = prompts[i].problem
        for j, (answer, finished) in enumerate(zip(group.answers, group.finished, strict=True)):
            values = name, i, problem.question, problem.answer, chat.response(prompts[i], answer), len(answer), finished
            record = _judged(dict(zip(_FIELDS, values, strict=True)), problem, grader)
            records.append(record | {"sample": j, "source": problem.source, "row": problem.row})
    return sorted((record for part in ranks.gather(records) for record in part), key=lambda record: record["problem"])


def _rescored(path: Path, grader: Grader) -> dict[str, list[_Record]]:
    results = defaultdict(list)
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if line.strip():
            try:
                record = json.loads(line)
                name, _, question, gold, response, tokens, _ = (record[field] for field in _FIELDS)
                if not isinstance(response, str) or not isinstance(tokens, int):
                    raise TypeError("response must be text, and tokens a whole number")
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(f"{path}:{number} is not a saved response with {_FIELDS}: {error}") from None
            problem = Problem(question, str(gold), record.get("row", {}), source=f"{path}:{number}")
            results[name].append(_judged(record, problem, grader))
    if not results:
        raise InputError(f"{path} holds no responses")
    return results


def _table(scores: dict[str, dict[str, float]]) -> str:
    rows = [["benchmark", "problems", "k", "pass@1", "95% interval", "pass@k", "majority", "length", "cut"]]
    for name, s in scores.items():
        first, best, majority, cut = (f"{s[key]:.1%}" for key in ("pass@1", f"pass@{s['samples']}", "majority", "cut"))
        interval, length = f"{100 * s['pass@1_low']:.1f} to {s['pass@1_high']:.1%}", f"{s['length']:.0f}"
        rows.append([name, str(s["problems"]), str(s["samples"]), first, interval, best, majority, length, cut])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def _save(results: dict[str, list[_Record]]) -> dict[str, dict[str, float]]:
    with atomic(Path(out).with_suffix(".responses.jsonl")) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record, default=str) + "\n" for records in results.values() for record in records)
    scores = {name: summarise(records) for name, records in results.items()}
    write_json(Path(out), scores)
    return scores


def _check_out() -> None:
    scores, inputs = Path(out), {os.path.realpath(name.strip()) for name in (rescore, data, *data.split(","))}
    scores.parent.mkdir(parents=True, exist_ok=True)
    if (scores.exists() and not scores.is_file()) or not os.access(scores.parent, os.W_OK):
        raise InputError(f"--out={out} must be a file that can be written")
    if clash := inputs & {os.path.realpath(path) for path in (scores, scores.with_suffix(".responses.jsonl"))}:
        raise InputError(f"--out={out} would overwrite the input {clash.pop()}; choose another --out")


def _run(settings: dict[str, Any], ranks: Ranks) -> None:
    grader = Grader(reward, strict)
    _check_out()
    if rescore:
        scores = ranks.first(lambda: _save(_rescored(Path(rescore), grader)))
    else:
        benchmarks = load_benchmarks(data, limit, settings, ranks.say)
        source = find_model(model)
        chat = Chat(source, thinking)
        prompts = _benchmark_prompts(benchmarks, chat, ranks.say)
        length = max(len(prompt.ids) for part in prompts.values() for prompt in part) + max_new_tokens
        decoder = load_model(source, ranks.device, length, trainable=False)
        if kernels and ranks.device.type == "cpu":
            from matmul import attach_kernels

            attach_kernels(decoder)
        sampling = Sampling(max_new_tokens, chat.stop_ids, temperature, top_p, cache_gb, cuda_graphs)
        results = {}
        for name in prompts:
            results[name] = evaluate(decoder, chat, grader, name, prompts[name], samples, sampling, seed, ranks)
            scores = ranks.first(lambda: _save(results))  # after each set, so that a late failure loses little
    ranks.say(_table(scores))
    if cut := [name for name, s in scores.items() if s["cut"] > 0.5]:
        ranks.say(f"warning: most answers to {', '.join(cut)} were cut at the token limit; raise --max_new_tokens")
    ranks.say(f"scores: {out}\nresponses: {Path(out).with_suffix('.responses.jsonl')}")


def main(argv: Sequence[str] | None = None) -> None:
    with configurator.short_errors(InputError, OSError, MemoryError, RewardError):
        chosen = configurator.parse(globals(), argv)
        if chosen.get("data", data) in ("arithmetic", "arithmetic-validation") and "rescore" not in chosen:
            task = configurator.built_in_task()  # score the built-in task as training does
            chosen = {name: task[name] for name in ("max_new_tokens", "strict")} | chosen
        if chosen.get("rescore"):  # beside its input, which stays as it is
            chosen.setdefault(
                "out", chosen["rescore"].removesuffix(".jsonl").removesuffix(".responses") + ".rescored.json"
            )
        with configurator.applied(globals(), chosen) as settings:
            configurator.require(
                settings, "samples max_new_tokens cache_gb timeout_minutes", lambda x: x > 0, "above 0"
            )
            configurator.require(settings, "limit temperature seed", lambda x: x >= 0, "0 or more")
            configurator.require(settings, "top_p", lambda x: 0 < x <= 1, "above 0 and at most 1")
            configurator.require(settings, "model data out", lambda x: x.strip(", "), "given")
            tune_allocator()
            with joined(timeout_minutes) as ranks:
                _run(settings, ranks)


if __name__ == "__main__":
    main()
