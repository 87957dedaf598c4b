"""Score a model on benchmarks, on one rank or many.

python eval.py --model=out/model --data=math500,amc23 --samples=32
python eval.py --rescore=eval.responses.jsonl --strict=false
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

import configurator
from configurator import InputError, Settings, short_errors
from data.files import Sources
from data.problems import INSTRUCTION, set_names
from engine.chat import Chat
from engine.memory import tune_allocator
from engine.ranks import Device, Dtype, Ranks, Report, joined
from harness import evaluation, sets
from harness.custom_rewards import RewardError
from harness.evaluation import ANSWERING, GRADING, READING
from harness.files import atomic, read_object
from harness.grading import Grader, has_text_prompts
from harness.origin import Origin
from harness.prompts import benchmark_prompts
from harness.responses import Output, Record, Responses, problem_of, read_responses
from harness.settings import MARK, MAX_EVAL_SAMPLES, run_settings, train_defaults
from harness.signals import Stopped, stop_requests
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
scored_by: str = ""  # the function of --reward whose verdict the scores count; by default it is chosen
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


_Config = dict[str, Any]  # the config.json of the run that --model is from. For any other model, it is empty.


def _score(settings: Settings, run: _Config, step: int | None, own_sets: bool, ranks: Ranks) -> None:
    grader = Grader.from_settings(settings)
    if run:
        _note_differences(run, settings, ranks.say)
        _prepare_reward(grader, run, step)
    output = Output(out)
    sampled = read_responses(Path(rescore)).items() if rescore else _sample(settings, run, step, own_sets, ranks)
    scores: dict[str, evaluation.Scores] = {}
    responses: Responses = {}
    for name, records in sampled:
        responses[name] = records
        with stop_requests() as signals:
            if grader.is_custom:
                _settle_format(grader, records)
                if not rescore:  # if the reward fails or hangs, --rescore can finish the work
                    ranks.first(lambda: output.write(scores, responses))
            evaluation.grade_set(name, records, grader, settings, ranks)
            scores[name] = evaluation.described_scores(records)
            ranks.first(lambda: output.write(scores, responses))  # after each set, so that a late failure loses little
            if signals:
                raise Stopped

    ranks.say(evaluation.score_table(scores))
    if mostly_truncated := [name for name in scores if scores[name]["cut"] > 0.5]:
        ranks.say(f"warning: most answers to {', '.join(mostly_truncated)} were cut at the token limit; {MORE_ROOM}")
    ranks.say(f"scores: {output.scores}\nresponses: {output.responses}")


def _sample(
    settings: Settings, run: _Config, step: int | None, own_sets: bool, ranks: Ranks
) -> Iterator[tuple[str, list[Record]]]:
    # 1. The problems come first, since a fault in them shows sooner than the weights load.
    if own_sets:
        changes = {name: getattr(settings, name) for name in (*READING, "reward", "verified")}
        benchmarks = sets.stored_benchmarks(run, changes | {"eval_limit": limit}, ranks.say)
    else:
        commits = sets.recorded_commits(run) if as_trained else {}
        benchmarks = sets.load_benchmarks(data, limit, settings, ranks.say, Sources(commits))
    try:
        trained_on = sets.trained_on(run, benchmarks) if as_trained else {}
    except (InputError, OSError) as error:
        ranks.say(f"warning: the scores may include problems that the run trained on; its data is unknown: {error}")
        trained_on = {}
    origin = Origin(model, transformers_layers)
    chat = Chat(origin.source, thinking, stop, keep_stop, raw_prompts)
    prompts = benchmark_prompts(benchmarks, chat, ranks.say)

    # 2. The model answers one set after another.
    longest = max(len(prompt.ids) for part in prompts.values() for prompt in part)
    decoder = origin.load(ranks.device, longest + max_new_tokens, trainable=False, dtype=dtype)
    speed_up(decoder, compile=compile, kernels=kernels)
    training = run if as_trained else train_defaults()  # a fork's sampler may read a flag that only train.py has
    sampling = sampling_from(chat, Settings(**training | vars(settings)), top_p)
    for name in prompts:
        records = evaluation.sample_set(decoder, chat, name, prompts[name], sampling, settings, ranks)
        for record in records:
            record |= {"model": origin.full_name, "step": step}
            if name in trained_on:
                record["trained_on"] = record["problem"] in trained_on[name]
        yield name, records


def _settle_format(grader: Grader, records: list[Record]) -> None:
    """A reward gets all completions as text or all as messages. The records say which, for --rescore."""
    if grader.text_completions is None:
        first = records[0]
        grader.text_completions = first.get("text_completions", has_text_prompts([problem_of(first)]))
    for record in records:
        record["text_completions"] = grader.text_completions


def _export() -> None:
    folder = Path(export)
    if folder.is_file() or any(folder.glob("*")):
        raise InputError(f"--export={export} must be a new or empty folder")
    origin = Origin(model, transformers_layers)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with atomic(folder.resolve()) as unfinished:
        export_model(origin.load(torch.device("cpu")), origin.source, unfinished)


# The run that --model is from


def _find_run(folder: Path) -> tuple[_Config, int | None]:
    """The run whose model/, best/ or checkpoint this is, and the step, as far as they are known."""
    if not folder.is_dir():
        return {}, None
    if folder.parent.name == "checkpoints":
        return run_settings(folder.parent.parent), read_object(folder / "manifest.json").get("step")
    run = run_settings(folder.parent)
    last_step = run.get("max_steps") if folder.name == "model" else None  # for an export without a mark
    return run, read_object(folder / MARK).get("step", last_step)


def _trained_flags(run: _Config, chosen: dict[str, Any]) -> dict[str, Any]:
    """What --as_trained sets, beside the flags that were chosen."""
    if not run or not ("data" in chosen or run["eval_data"] or run["validation"]):
        raise InputError("--as_trained needs a --model in a run's folder, and --data if that run had no evaluation")
    flags = evaluation.under_eval_names(run)
    if "reward" in chosen:
        del flags["scored_by"]  # it names a function of the run's reward
    if "data" not in chosen:
        return flags | {"data": run["eval_data"], "limit": run["eval_limit"]}

    # The verifier keeps the sets that the run gave it. A file's name depends on the other sets, so its path counts too.
    names = sets.verified_sets(Settings(**run))
    paths = {os.path.abspath(spec) for name, spec in set_names(run["eval_data"]).items() if name in names}
    kept = [name for name, spec in set_names(chosen["data"]).items() if name in names or os.path.abspath(spec) in paths]
    return flags | {"verified": ",".join(kept)}


def _note_differences(run: _Config, settings: Settings, report: Report) -> None:
    names = (*GRADING, *ANSWERING, "instruction", "system_prompt", "raw_prompts")
    if flags := [f"--{name}={run[name]!r}" for name in names if run[name] != getattr(settings, name)]:
        report(f"note: this model was trained with {' '.join(flags)}; --as_trained takes its run's settings")


def _prepare_reward(grader: Grader, run: _Config, step: int | None) -> None:
    """A reward is told how far training had come, and gets completions in the format that it got then."""
    grader.state.global_step = run["max_steps"] if step is None else step
    grader.state.max_steps = run["max_steps"]
    if not run["reward"]:
        return
    grader.text_completions = run.get("text_completions")
    if grader.text_completions is None and as_trained:  # it follows from the training data
        with suppress(InputError, OSError):
            grader.text_completions = has_text_prompts(sets.stored_problems(run))


# The flags


def _implied_by(chosen: dict[str, Any]) -> dict[str, Any]:
    """The defaults that follow from other settings."""
    implied: dict[str, Any] = {}
    if chosen.get("rescore"):
        stem = chosen["rescore"].removesuffix(".jsonl").removesuffix(".responses")
        implied["out"] = f"{stem}.rescored.json"
        first, *_ = next(iter(read_responses(Path(chosen["rescore"])).values()))
        then = first.get("settings", {})
        implied["strict"] = bool(then.get("strict", strict))
        if then.get("reward") and "reward" not in chosen:  # code that a file names is never run unasked
            print(f"note: the verifier grades these responses, unless you give their --reward={then['reward']!r} again")
    elif chosen.get("data", data) in ("arithmetic", "arithmetic-validation"):
        task = configurator.built_in_task()  # the built-in task is scored as it is in training
        implied["max_new_tokens"] = task["max_new_tokens"]
        implied["strict"] = task["strict"]
    return implied


def _check(settings: Settings, own_sets: bool) -> None:
    require = partial(configurator.require, settings)
    require("samples max_new_tokens cache_gb timeout_minutes", lambda x: x > 0, "above 0")
    require("samples", lambda x: x <= MAX_EVAL_SAMPLES, f"at most {MAX_EVAL_SAMPLES:,}")
    require("limit temperature seed", lambda x: x >= 0, "0 or more")
    require("top_p", lambda x: 0 < x <= 1, "above 0 and at most 1")
    require("model out", lambda x: x.strip(", "), "given")
    if not own_sets:  # a run may have only its validation set
        require("data", lambda x: x.strip(", "), "given")


def main(argv: Sequence[str] | None = None) -> None:
    with short_errors(InputError, OSError, MemoryError, RewardError):
        chosen = configurator.parse(globals(), argv)
        run, step = _find_run(Path(os.path.abspath(chosen.get("model", model))))
        own_sets = chosen.get("as_trained", False) and "data" not in chosen
        if chosen.get("as_trained"):
            chosen = _trained_flags(run, chosen) | chosen
        with configurator.applied(globals(), _implied_by(chosen) | chosen) as settings:
            _check(settings, own_sets)
            tune_allocator(device)
            with joined(timeout_minutes, device) as ranks:
                if export:
                    ranks.first(_export)
                else:
                    _score(settings, run, step, own_sets, ranks)


if __name__ == "__main__":
    main()
