"""Score a model on benchmarks, on one rank or many.

python eval.py --model=out/model --data=math500,amc23 --samples=32
python eval.py --rescore=eval.responses.jsonl --strict=false
"""

import os
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

import configurator
from configurator import InputError, Settings, short_errors
from data.problems import INSTRUCTION, Benchmarks, set_names, split_specs
from engine.chat import Chat
from engine.memory import tune_allocator
from engine.ranks import Device, Dtype, Ranks, Report, joined
from harness import code, evaluation, sets, upgrade
from harness.custom_rewards import RewardError, reward_terms
from harness.evaluation import ANSWERING, READING, Scores
from harness.exports import write_mark
from harness.files import atomic
from harness.grading import Grader, functions_named, has_text_prompts, load_grader, log_names
from harness.origin import ModelsRun, find_origin, find_run, locate, working_dirs
from harness.prompts import benchmark_prompts
from harness.responses import Output, Record, Responses, problem_of, read_responses
from harness.settings import MARK, MAX_EVAL_SAMPLES, train_defaults
from harness.signals import Stopped, stop_requests
from pretrained.loading import export_model, speed_up
from rollout import MORE_ROOM, sampling_from

model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # hub id, folder, or a run's checkpoint
as_trained: bool = False  # take the settings of the run that --model is from; flags still win
change_code: bool = False  # score a run's model under other code than the run's, and record that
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
scored_by: str = ""  # the function of --reward that says whether an answer is right, where several could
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


def _score(settings: Settings, run: ModelsRun | None, own_sets: bool, ranks: Ranks) -> None:
    """`run` is the one that --model is from, if any. With `own_sets`, the model is scored on that run's sets."""
    grader = load_grader(settings)
    output = Output(out)
    sampled = _saved_responses(grader) if rescore else _sample(settings, grader, run, own_sets, ranks)
    scores: dict[str, Scores] = {}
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
            if any(ranks.gather(signals)):
                raise Stopped

    ranks.say(_score_table(scores))
    if mostly_truncated := [name for name in scores if scores[name]["cut"] > 0.5]:
        ranks.say(f"warning: most answers to {', '.join(mostly_truncated)} were cut at the token limit; {MORE_ROOM}")
    ranks.say(f"scores: {output.scores}\nresponses: {output.responses}")


def _saved_responses(grader: Grader) -> Iterator[tuple[str, list[Record]]]:
    """They keep the record of the code that sampled them, and get that of the code that grades them now."""
    grading = {name: crc for name, crc in code.scoring_code(grader.files).checksums.items() if code.grades(name)}
    for name, records in read_responses(Path(rescore)).items():
        for record in records:
            sampling = {file: crc for file, crc in record.get("code", {}).items() if not code.grades(file)}
            record["code"] = sampling | grading
        yield name, records


def _sample(
    settings: Settings, grader: Grader, run: ModelsRun | None, own_sets: bool, ranks: Ranks
) -> Iterator[tuple[str, list[Record]]]:
    # 1. The code and the problems come first, since a fault in them shows sooner than the weights load.
    this_code = code.scoring_code(grader.files)
    about: Record = {"step": None, "code": this_code.checksums}
    if run:
        _note_differences(run, settings, ranks.say)
        about |= {"step": run.step, "changed_code": _changed_code(run, this_code)}
        benchmarks = _benchmarks_for(run, settings, grader, own_sets, ranks.say)
    else:
        if Path(model, MARK).is_file():
            ranks.say(f"warning: {model} is not in its run's folder, so that run's code and problems are not checked")
        benchmarks = _read_benchmarks(settings, {}, ranks.say)
    origin = find_origin(model, transformers_layers)
    chat = Chat(origin.source, thinking, stop, keep_stop, raw_prompts)
    prompts = benchmark_prompts(benchmarks, chat, ranks.say)

    # 2. The model answers one set after another.
    longest = max(len(prompt.ids) for part in prompts.values() for prompt in part)
    decoder = origin.load(ranks.device, longest + max_new_tokens, trainable=False, dtype=dtype)
    speed_up(decoder, compile=compile, kernels=kernels)
    # A fork's sampler may read a flag that only train.py has.
    training = run.config if run and as_trained else train_defaults()
    sampling = sampling_from(chat, Settings(**training | vars(settings)), top_p)
    for name in prompts:
        records = evaluation.sample_set(decoder, chat, name, prompts[name], sampling, settings, ranks)
        yield name, [record | about | {"model": origin.full_name} for record in records]


def _read_benchmarks(settings: Settings, commits: dict[str, str], report: Report) -> Benchmarks:
    benchmarks = {}
    for name, spec in sets.evaluation_specs(data, settings).items():
        problems = sets.load_set(spec, "test", sets.settings_of_set(name, settings), report, commits)
        benchmarks[name] = problems[: limit or None]
    return benchmarks


def _settle_format(grader: Grader, records: list[Record]) -> None:
    """A reward gets all completions as text or all as messages. The records say which, for --rescore."""
    if grader.text_completions is None:
        first = records[0]
        grader.text_completions = first.get("text_completions", has_text_prompts([problem_of(first)]))
    for record in records:
        record["text_completions"] = grader.text_completions


def _score_table(scores_by_set: dict[str, Scores]) -> str:
    rows = []
    for name, scores in scores_by_set.items():
        rows.append(_cells(name, scores))
        for part in ("trained_on", "not_trained_on"):
            if part in scores:
                rows.append(_cells(f"  {part.replace('_', ' ')}", scores[part]))
    return evaluation.aligned(rows)


def _cells(name: str, scores: Scores) -> dict[str, object]:
    k = scores["samples"]
    return {
        "benchmark": name,
        "problems": scores["problems"],
        "k": k,
        "pass@1": f"{scores['pass@1']:.1%}",
        "95% interval": f"{100 * scores['pass@1_low']:.1f} to {scores['pass@1_high']:.1%}",
        "pass@k": f"{scores[f'pass@{k}']:.1%}",
        "majority": f"{scores['majority']:.1%}",
        "length": f"{scores['length']:.0f}",
        "cut": f"{scores['cut']:.1%}",
        "graded by": scores["grader"],
    }


def _export(run: ModelsRun | None) -> None:
    folder = Path(export)
    if folder.is_file() or any(folder.glob("*")):
        raise InputError(f"--export={export} must be a new or empty folder")
    origin = find_origin(model, transformers_layers)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with atomic(folder.resolve()) as unfinished:
        export_model(origin.load(torch.device("cpu")), origin.source, unfinished)
        if run:
            write_mark(unfinished, {"run_id": run.config["run_id"], "step": run.step})


# The run that --model is from


def _changed_code(run: ModelsRun, this_code: code.Code) -> list[str]:
    """The files that sample or grade in another way than the run's did. Another --reward may have other files."""
    if run.config["scoring_code"] is None:
        return []
    changed = code.edits_since(run.config["scoring_code"], run.config["version"], this_code)
    if reward not in (run.config["reward"], _located_reward(run)):
        shared = run.config["scoring_code"].keys() & this_code.checksums.keys()
        changed = [name for name in changed if name in shared or not name.startswith(code.REWARD)]
    if changed and not change_code:
        raise InputError(
            f"{model} is from a run that sampled or graded with other code, which differs in {', '.join(changed)}. "
            "Evaluate it under that code, or under its own script as docs/evaluation.md shows. "
            "Or pass --change_code=true to score it under this code and record the change"
        )
    return changed


def _benchmarks_for(run: ModelsRun, settings: Settings, grader: Grader, own_sets: bool, report: Report) -> Benchmarks:
    """The sets, in which the problems that the run trained on are marked. The reward gets its arguments as it did."""
    grader.state.global_step = run.config["max_steps"] if run.step is None else run.step
    grader.state.max_steps = run.config["max_steps"]
    if run.config["reward"]:
        grader.text_completions = run.config["text_completions"]
    training_data = _located_sets(run, run.config["data"])
    eval_data = _located_sets(run, run.config["eval_data"]) if own_sets else ""
    try:
        config, kept = upgrade.open_sets(run.folder, run.config, training_data, eval_data, report)
    except (InputError, OSError) as error:
        if own_sets:
            raise
        report(f"warning: the scores may include problems that the run trained on; its data is unknown: {error}")
        return _read_benchmarks(settings, {}, report)
    if config["reward"]:
        grader.text_completions = config["text_completions"]
    if not own_sets:
        benchmarks = _read_benchmarks(settings, kept.commits if as_trained else {}, report)
        return sets.mark_trained_on(benchmarks, kept.training.problems, config["instruction"])

    benchmarks = kept.benchmarks(limit)
    for name, problems in benchmarks.items():
        now = sets.settings_of_set(name, settings)
        if sets.reading_flags(now) != sets.reading_flags(sets.settings_of_set(name, Settings(**config))):
            benchmarks[name] = sets.reworded(problems, now)
    return benchmarks


def _located_sets(run: ModelsRun, specs: str) -> str:
    return ",".join(locate(run.folder, run.config, spec) for spec in split_specs(specs))


def _located_reward(run: ModelsRun) -> str:
    """The run's --reward, with paths that hold from this folder too."""
    terms = reward_terms(run.config["reward"])
    files = {term.source: locate(run.folder, run.config, term.source) for term in terms if term.source.endswith(".py")}
    if all(os.path.abspath(file) == os.path.abspath(located) for file, located in files.items()):
        return run.config["reward"]
    spelled = []
    for term in terms:
        label = term._replace(source=files.get(term.source, term.source)).label
        spelled.append(label if term.weight == 1 else f"{label}*{term.weight:.15g}")
    return ",".join(spelled)


def _trained_flags(run: ModelsRun | None, chosen: dict[str, Any]) -> dict[str, Any]:
    """What --as_trained sets, beside the flags that were chosen."""
    if not run or not ("data" in chosen or run.config["eval_data"] or run.config["validation"]):
        raise InputError("--as_trained needs a model that a run saved, and --data if that run had no evaluation")
    config = run.config
    flags = evaluation.under_eval_names(config)
    flags["reward"] = chosen.get("reward", _located_reward(run))
    flags["scored_by"] = _scored_by(config, flags["reward"])
    sys.path += map(str, working_dirs(run.folder, config))  # where the reward found its modules
    if "data" not in chosen:
        return flags | {"data": config["eval_data"], "limit": config["eval_limit"]}

    # The verifier keeps the sets that the run gave it. A file's name depends on the other sets, so its path counts too.
    names = sets.verified_sets(Settings(**config))
    paths = {os.path.abspath(spec) for name, spec in set_names(config["eval_data"]).items() if name in names}
    kept = [name for name, spec in set_names(chosen["data"]).items() if name in names or os.path.abspath(spec) in paths]
    return flags | {"verified": ",".join(kept)}


def _scored_by(then: dict[str, Any], reward_now: str) -> str:
    """The --scored_by of earlier settings, if today's reward has that function, though perhaps at another path."""
    terms = reward_terms(then.get("reward", ""))
    for position in functions_named(then.get("scored_by", ""), terms):
        name = log_names(terms)[position]
        if functions_named(name, reward_terms(reward_now)):
            return name
    return ""


def _note_differences(run: ModelsRun, settings: Settings, report: Report) -> None:
    if as_trained:
        return
    names = ("reward", "strict", "scored_by", *READING, *ANSWERING)
    if flags := [f"--{name}={run.config[name]!r}" for name in names if run.config[name] != getattr(settings, name)]:
        report(f"note: this model was trained with {' '.join(flags)}; --as_trained takes its run's settings")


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
        implied["verified"] = then.get("verified", "")
        implied["scored_by"] = _scored_by(then, chosen.get("reward", ""))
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
        run = find_run(chosen.get("model", model))
        own_sets = chosen.get("as_trained", False) and "data" not in chosen
        if chosen.get("as_trained"):
            chosen = _trained_flags(run, chosen) | chosen
        with configurator.applied(globals(), _implied_by(chosen) | chosen) as settings:
            _check(settings, own_sets)
            tune_allocator(device)
            with joined(timeout_minutes, device) as ranks:
                if export:
                    ranks.first(lambda: _export(run))
                else:
                    _score(settings, run, own_sets, ranks)


if __name__ == "__main__":
    main()
