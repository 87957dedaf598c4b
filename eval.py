"""Score a model on benchmarks, on one rank or many.

python eval.py --model=out/model --data=math500,amc23 --samples=32
python eval.py --rescore=eval.responses.jsonl --strict=false
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch

import configurator
from configurator import InputError, Settings, short_errors
from data.files import Sources
from data.problems import INSTRUCTION
from engine.chat import Chat, Problem
from engine.memory import tune_allocator
from engine.ranks import Device, Dtype, Ranks, Report, joined
from harness.custom_rewards import RewardError
from harness.evaluation import (
    REQUIRED_FIELDS,
    Record,
    Scores,
    from_record,
    grade_records,
    read_responses,
    sample_responses,
    summarise,
    table,
    write_responses,
)
from harness.files import atomic, write_json
from harness.grading import Grader, has_text_prompts
from harness.origin import Origin
from harness.sets import benchmark_prompts, load_benchmarks, load_run_sets, load_set, stored_validation, verified_sets
from harness.settings import MAX_EVAL_SAMPLES, read_mark, run_settings
from pretrained.loading import export_model, speed_up
from rollout import MORE_ROOM, sampling_from

model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # hub id, folder, or a run's checkpoint
as_trained: bool = False  # take the settings of the run that --model is from; flags still win
export: str = ""  # score nothing, and write --model into this new folder, as transformers reads it
data: str = "arithmetic"  # comma-separated names, files or hf://owner/repo/file
limit: int = 0  # use only each set's first problems; 0 uses all
question_column: str = ""  # the question's column, if it has none of the usual names
answer_column: str = ""  # the gold answer's column, if it has none of the usual names
question_template: str = ""  # builds the question from columns, as in "{Body} {question}"
raw_prompts: bool = False  # send prompts as they are written: no instruction, no chat template
instruction: str = INSTRUCTION  # added to prompts that have none
system_prompt: str = ""  # in place of the template's, or the data's
stop: str = ""  # strings that end an answer, with || between
keep_stop: bool = False  # rewards see the stop string too, as one that checks for </answer> must
thinking: bool | None = None  # the chat template's enable_thinking
samples: int = 4  # answers to each problem
max_new_tokens: int = 1024  # the built-in verifier counts an answer that is truncated here as wrong
temperature: float = 0.6  # 0 is greedy
top_p: float = 0.95  # 1 turns it off
seed: int = 0  # of the draws
reward: str = ""  # file.py:function, in place of the built-in verifier; or several: verifier,a.py:f*0.2
verified: str = ""  # names of sets that the built-in verifier grades, and not --reward
strict: bool = True  # false also accepts an unmarked closing number or formula
out: str = "eval.json"  # the scores; the responses go beside it, as eval.responses.jsonl
rescore: str = ""  # grade this file of responses again, without a model; --out is then <name>.rescored.json
device: Device = "auto"  # auto is a GPU if there is one
dtype: Dtype = "auto"  # of the matmuls; auto is bfloat16 on a GPU that has it, or else float32
transformers_layers: bool = False  # run transformers' layers even where model.py has the architecture; slower
cache_gb: float | None = None  # bound on the KV cache; auto is 1 on the CPU, and on a GPU what is free
cuda_graphs: bool = True  # on a GPU, replay the decode step as a graph, once that is seen to match
compile: bool = False  # torch.compile the blocks
kernels: bool = True  # on the CPU, run nn.Linear and nn.RMSNorm in engine/kernels.c
timeout_minutes: float = 240.0  # how long a rank waits for the others


# A model that is scored with other values than these gets a note.
_PROMPT_AND_REWARD = (
    "reward",
    "strict",
    "max_new_tokens",
    "instruction",
    "thinking",
    "system_prompt",
    "stop",
    "keep_stop",
    "raw_prompts",
)
_SAME_NAME = (*_PROMPT_AND_REWARD, "question_template", "question_column", "answer_column", "seed")

_READ_LIMIT = 2**24  # bytes that are read to recognise a file, since --out may name a huge one by mistake


def _sample_benchmarks(
    settings: Settings, run: dict[str, Any], own_sets: bool, ranks: Ranks
) -> Iterator[tuple[str, list[Record]]]:
    """Load the data and then the model, and yield each benchmark's name with its ungraded responses."""
    with short_errors(OSError):
        if own_sets:
            benchmarks = own_benchmarks(run, settings, ranks.say)
        else:
            commits = recorded_commits(run) if as_trained else None
            benchmarks = load_benchmarks(data, limit, settings, ranks.say, commits)
        origin = Origin(model, transformers_layers)
        source = origin.source
    chat = Chat(source, thinking, stop, keep_stop)
    prompts = benchmark_prompts(benchmarks, chat, ranks.say)
    longest_prompt = 0
    for part in prompts.values():
        longest_prompt = max(longest_prompt, *(len(prompt.ids) for prompt in part))

    decoder = origin.load(ranks.device, longest_prompt + max_new_tokens, trainable=False, dtype=dtype)
    speed_up(decoder, compile=compile, kernels=kernels)
    sampling = sampling_from(chat, settings, top_p)
    for name in prompts:
        yield name, sample_responses(decoder, chat, name, prompts[name], samples, sampling, seed, ranks)


def _settle_format(grader: Grader, records: list[Record]) -> None:
    """A reward gets all completions as text or all as messages. The records say which, for --rescore."""
    if grader.text_completions is None:
        first = records[0]
        grader.text_completions = first.get("text_completions", has_text_prompts([from_record(first).prompt.problem]))
    for record in records:
        record["text_completions"] = grader.text_completions


@short_errors(OSError)
def _save(results: dict[str, list[Record]], ranks: Ranks) -> dict[str, Scores]:
    return ranks.first(partial(save_results, out, results))


def _score(settings: Settings, run: dict[str, Any], own_sets: bool, ranks: Ranks) -> None:
    """`run` holds the settings of the run that the model is from, if any. `own_sets` asks for that run's sets."""
    verifier = Grader("", strict)
    grader = Grader.from_settings(settings, ranks.say)
    if run and grader.is_custom:
        grader.text_completions = completion_format(run, may_read_data=as_trained)
        grader.state.global_step = step_of(model, run)  # a reward may depend on how far training has come
        grader.state.max_steps = run["max_steps"]

    benchmarks: Iterable[tuple[str, list[Record]]]
    with short_errors(OSError):
        check_out(out, inputs=[rescore, data, *data.split(",")])
        if rescore:
            benchmarks = read_responses(Path(rescore)).items()
        else:
            benchmarks = _sample_benchmarks(settings, run, own_sets, ranks)

    results: dict[str, list[Record]] = {}
    for name, records in benchmarks:
        results[name] = records
        if grader.is_custom:
            _settle_format(grader, records)
        if reward and not rescore:
            _save(results, ranks)  # if the reward fails or hangs, --rescore can finish the work
        results[name] = grade_records(records, verifier if name in verified_sets(settings) else grader, ranks)
        scores = _save(results, ranks)  # after each benchmark, so that a late failure loses little

    ranks.say(table(scores, {name: records[0]["grader"] for name, records in results.items()}))
    mostly_truncated = [name for name in scores if scores[name]["cut"] > 0.5]
    if mostly_truncated:
        ranks.say(f"warning: most answers to {', '.join(mostly_truncated)} were cut at the token limit; {MORE_ROOM}")
    ranks.say(f"scores: {out}\nresponses: {responses_path(out)}")


def _export() -> None:
    folder = Path(export)
    if folder.is_file() or any(folder.glob("*")):
        raise InputError(f"--export={export} must be a new or empty folder")
    origin = Origin(model, transformers_layers)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with atomic(folder.resolve()) as unfinished:
        export_model(origin.load(torch.device("cpu")), origin.source, unfinished)


def _implied_by(chosen: dict[str, Any]) -> dict[str, Any]:
    """The defaults that follow from other settings."""
    implied: dict[str, Any] = {}
    if chosen.get("rescore"):
        stem = chosen["rescore"].removesuffix(".jsonl").removesuffix(".responses")
        implied["out"] = f"{stem}.rescored.json"
    elif chosen.get("data", data) in ("arithmetic", "arithmetic-validation"):
        task = configurator.built_in_task()  # the built-in task is scored as it is in training
        implied["max_new_tokens"] = task["max_new_tokens"]
        implied["strict"] = task["strict"]
    return implied


def _check(settings: dict[str, Any], own_sets: bool) -> None:
    require = partial(configurator.require, settings)
    require("samples max_new_tokens cache_gb timeout_minutes", lambda x: x > 0, "above 0")
    require("samples", lambda x: x <= MAX_EVAL_SAMPLES, f"at most {MAX_EVAL_SAMPLES:,}")
    require("limit temperature seed", lambda x: x >= 0, "0 or more")
    require("top_p", lambda x: 0 < x <= 1, "above 0 and at most 1")
    require("model out", lambda x: x.strip(", "), "given")
    if not own_sets:  # a run may have only its validation set
        require("data", lambda x: x.strip(", "), "given")


def run_of(model: str) -> dict[str, Any]:
    """The settings of the run whose model/, best/ or checkpoint this is. They are empty for any other model."""
    folder = Path(os.path.abspath(model))
    if not folder.is_dir():
        return {}
    if folder.parent.name == "checkpoints":
        return run_settings(folder.parent.parent)
    return run_settings(folder.parent)


def step_of(model: str, run: dict[str, Any]) -> int:
    """The step of its run at which this model or checkpoint was saved."""
    manifest = Path(model, "manifest.json")
    note = json.loads(manifest.read_bytes()) if manifest.is_file() else read_mark(Path(model))
    return note["step"] if "step" in note else run["max_steps"]


def eval_settings(run: dict[str, Any], with_sets: bool) -> dict[str, Any]:
    """A run's settings under eval.py's names. `with_sets` adds those that choose the run's own evaluation sets."""
    if not run or (with_sets and not (run["eval_data"] or run["validation"])):
        raise InputError("--as_trained needs a --model in a run's folder, and --data if that run had no evaluation")
    settings = {name: run[name] for name in _SAME_NAME if name in run}
    for name in ("samples", "temperature", "top_p"):
        settings[name] = run[f"eval_{name}"]
    if with_sets:
        settings |= {"data": run["eval_data"], "limit": run["eval_limit"], "verified": run["verified"]}
    return settings


def report_differences(run: dict[str, Any], settings: Settings, report: Report) -> None:
    different = [name for name in _PROMPT_AND_REWARD if name in run and run[name] != settings[name]]
    if different:
        flags = " ".join(f"--{name}={run[name]!r}" for name in different)
        report(f"note: this model was trained with {flags}; --as_trained takes its run's settings")


def recorded_commits(run: dict[str, Any]) -> Sources:
    """With this, a data set on the hub is read at the commit that the run read."""
    return Sources(dict(run.get("data_record", {}).get("commits", {})))


def own_benchmarks(run: dict[str, Any], settings: Settings, report: Report) -> dict[str, list[Problem]]:
    """The run's validation set and its evaluation sets, as eval.py's `settings` word them."""
    try:
        benchmarks = load_benchmarks(settings["data"], settings["limit"], settings, report, recorded_commits(run))
    except InputError:
        # An older run may have read a file that a new run refuses. This reads it as that run did, or raises again.
        as_flags = {name: settings[name] for name in (*_SAME_NAME, "verified")} | {"eval_limit": settings["limit"]}
        return load_run_sets(run | as_flags, run, report).benchmarks
    if not run["validation"]:
        return benchmarks
    wording = {name: settings[name] for name in ("instruction", "system_prompt")}
    return stored_validation(run, wording, report) | benchmarks


def completion_format(run: dict[str, Any], may_read_data: bool) -> bool | None:
    """Whether the run's reward got its completions as text. None if that is not known."""
    if not run["reward"]:
        return None
    if "text_completions" in run:
        return run["text_completions"]
    if may_read_data:  # an older run did not store the format, which follows from its training data
        with suppress(InputError, OSError):
            return has_text_prompts(load_set(run["data"], "train", run, lambda text: None, recorded_commits(run)))
    return None


def responses_path(out: str) -> Path:
    return Path(out).with_suffix(".responses.jsonl")


def save_results(out: str, results: dict[str, list[Record]]) -> dict[str, Scores]:
    """Write all responses, and the scores of the benchmarks that are graded. Returns those scores."""
    write_responses(responses_path(out), results)
    scores = {name: summarise(records) for name, records in results.items() if "correct" in records[0]}
    write_json(Path(out), scores)
    return scores


def _holds_scores(file: BinaryIO) -> bool:
    benchmarks = json.loads(file.read(_READ_LIMIT))
    return all(scores.keys() >= {"pass@1"} for scores in benchmarks.values())


def _holds_responses(file: BinaryIO) -> bool:
    first_record = json.loads(file.readline(_READ_LIMIT))
    return first_record.keys() >= set(REQUIRED_FIELDS)


def _may_replace(path: Path, is_ours: Callable[[BinaryIO], bool]) -> bool:
    try:
        if not path.exists() or path.stat().st_size == 0:
            return True
        with path.open("rb") as file:
            return is_ours(file)
    except (ValueError, AttributeError, OSError):  # it is not JSON, has another shape, or cannot be read
        return False


def check_out(out: str, inputs: Iterable[str]) -> None:
    """Refuse an --out that cannot be written, or that would replace an input or another program's file."""
    scores = Path(out)
    scores.parent.mkdir(parents=True, exist_ok=True)
    if (scores.exists() and not scores.is_file()) or not os.access(scores.parent, os.W_OK):
        raise InputError(f"--out={out} must be a file that can be written")
    outputs = {scores: _holds_scores, responses_path(out): _holds_responses}
    input_paths = {os.path.realpath(name.strip()) for name in inputs}
    for path in map(os.path.realpath, outputs):
        if path in input_paths:
            raise InputError(f"--out={out} would overwrite the input {path}; choose another --out")
    for output, is_ours in outputs.items():
        if not _may_replace(output, is_ours):
            raise InputError(f"--out={out} would overwrite {output}, which eval.py did not write; choose another --out")


def main(argv: Sequence[str] | None = None) -> None:
    with short_errors(InputError, MemoryError, RewardError):
        chosen = configurator.parse(globals(), argv)
        run = run_of(chosen.get("model", model))
        own_sets = False
        if chosen.get("as_trained", as_trained):
            own_sets = "data" not in chosen
            chosen = eval_settings(run, own_sets) | chosen
        with configurator.applied(globals(), _implied_by(chosen) | chosen) as settings:
            _check(settings, own_sets)
            tune_allocator(device)
            with joined(timeout_minutes, device) as ranks:
                if export:
                    with short_errors(OSError):
                        ranks.first(_export)
                else:
                    report_differences(run, settings, ranks.say)
                    _score(settings, run, own_sets, ranks)


if __name__ == "__main__":
    main()
