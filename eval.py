"""Score a model on benchmarks, on one rank or many.

python eval.py --model=out/model --data=math500,amc23 --samples=32
python eval.py --rescore=eval.responses.jsonl --strict=false
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

import configurator
from configurator import InputError, Settings, short_errors
from data.problems import INSTRUCTION
from engine.chat import Chat
from engine.memory import tune_allocator
from engine.ranks import Device, Dtype, Ranks, joined
from harness.custom_rewards import RewardError
from harness.evaluation import Scores, described_scores, evaluate, grade_sets, score_table
from harness.files import atomic
from harness.grading import Grader
from harness.origin import Origin
from harness.prompts import benchmark_prompts
from harness.responses import Output, Responses, read_responses
from harness.sets import load_benchmarks
from harness.settings import MAX_EVAL_SAMPLES
from harness.trained import Trained, describe_model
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


def _score(settings: Settings, trained: Trained, ranks: Ranks) -> None:
    trained.report_differences(settings, ranks.say)
    grader = Grader.from_settings(settings, ranks.say)
    trained.prepare_reward(grader)
    output = Output(out, inputs=[rescore, data, *data.split(",")])
    scores: dict[str, Scores] = {}
    trained_on: dict[str, set[int]] = {}

    def save(responses: Responses) -> None:
        for name, records in responses.items():
            if name in trained_on:
                for record in records:
                    record["trained_on"] = record["problem"] in trained_on[name]
            if name not in scores and "correct" in records[0]:
                scores[name] = described_scores(records)
        ranks.first(lambda: output.write(scores, responses))

    if rescore:
        grade_sets(read_responses(Path(rescore)).items(), grader, settings, ranks, save)
    else:
        # 1. The problems come first, since a fault in them shows sooner than the weights load.
        if as_trained:
            benchmarks = trained.benchmarks(settings, ranks.say)
            trained_on = trained.trained_on(benchmarks, ranks.say)
        else:
            benchmarks = load_benchmarks(data, limit, settings, ranks.say)
        origin = Origin(model, transformers_layers)
        chat = Chat(origin.source, thinking, stop, keep_stop, raw_prompts)
        prompts = benchmark_prompts(benchmarks, chat, ranks.say)

        # 2. The model answers one set after another, and each is graded and saved.
        longest = max(len(prompt.ids) for part in prompts.values() for prompt in part)
        decoder = origin.load(ranks.device, longest + max_new_tokens, trainable=False, dtype=dtype)
        speed_up(decoder, compile=compile, kernels=kernels)
        sampling = sampling_from(chat, settings, top_p)
        about = describe_model(model, origin, trained.step)
        evaluate(decoder, chat, prompts, sampling, grader, settings, ranks, about, save)

    ranks.say(score_table(scores))
    if mostly_truncated := [name for name in scores if scores[name]["cut"] > 0.5]:
        ranks.say(f"warning: most answers to {', '.join(mostly_truncated)} were cut at the token limit; {MORE_ROOM}")
    ranks.say(f"scores: {output.scores}\nresponses: {output.responses}")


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
        trained = Trained(chosen.get("model", model), chosen)
        chosen = trained.flags() | chosen
        with configurator.applied(globals(), _implied_by(chosen) | chosen) as settings:
            _check(settings, trained.own_sets)
            tune_allocator(device)
            with joined(timeout_minutes, device) as ranks:
                if export:
                    ranks.first(_export)
                else:
                    _score(settings, trained, ranks)


if __name__ == "__main__":
    main()
