"""Train a language model on math with GRPO, BiCC and RCC.

    python train.py                                           a small model learns arithmetic on a CPU
    torchrun --nproc_per_node=4 train.py config/qwen3_4b.py   the paper's run

Repeating a command resumes its run.
"""

import time
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import checkpoint
import configurator
from bicc import Algo
from chat import Chat
from data import INSTRUCTION, pick
from eval import evaluate, summarise
from grading import Graded, Grader, RewardError
from memory import out_of_memory_advice, tune_allocator
from metrics import Advisor, Means, sample_rows
from passes import idle_backward
from pretrained import export_model, find_model, load_model, read_config, weight_files
from problems import fingerprint, load_benchmarks, load_set, report_overlap, training_prompts
from ranks import Ranks, joined, stop_requests
from rollout import Sampling, sample
from runfolder import RunFolder, require_wandb
from update import Batch, Delta, Form, Method
from variance import gradient_variance

# What to train. With --data=arithmetic, and only then, config/arithmetic.py replaces some of these defaults.
model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # hub id or folder: Llama, Qwen2, Qwen3 or Phi-3
data: str = "arithmetic"  # a name, a file or hf://owner/repo/file
question_column: str = ""  # where the usual names do not find it
answer_column: str = ""  # likewise
instruction: str = INSTRUCTION  # added to prompts that have none
thinking: bool | None = None  # the chat template's enable_thinking
max_prompt_tokens: int = 1024  # longer training prompts are left out
reward: str = ""  # file.py:function, in place of the built-in verifier
strict: bool = True  # false also accepts an unmarked closing number or formula
out_dir: str = "out"  # logs, checkpoints and the trained model

# The method
algo: Algo = "grpo"  # the clipped objective
bicc: bool = True  # score each answer given the answers with the opposite verdict
rcc: bool = True  # correct the baseline by 2·Cov(reward, δ)
context_share: float = 0.4  # the opposite answers' share of context + prompt + max_new_tokens
bicc_form: Form = "paper"  # conditioned: the denominator has the context too; weight: no gradient through it
unrelated_context: bool = False  # a control for BiCC: the context is another question's answers
rcc_delta: Delta = "mean"  # δ over an answer's tokens; conditioned: the mean, with context; zero: A = r - mean(r)
clip_low: float | None = None  # ε_lo; auto is the objective's own
clip_high: float | None = None  # ε_hi; auto is the objective's own
dual_clip: float = 3.0  # under BiCC, the cap on the ratio where A < 0; 0 turns it off
kl_coef: float = 0.0  # β of the KL term towards the starting model
dapo_rounds: int = 3  # how often dapo may replace a group that is all right or all wrong

# Sampling and optimisation
group_size: int = 8  # G, the answers to each prompt
prompts_per_step: int = 32  # over all ranks
max_new_tokens: int = 1024  # the built-in verifier counts an answer cut here as wrong
temperature: float = 1.0  # of sampling, and of every log-prob
max_steps: int = 500  # rollouts; a finished run goes on if this is raised
updates_per_rollout: int = 1  # optimizer steps, each on the whole rollout
lr: float = 1e-6  # of AdamW, constant after the warm-up
warmup_steps: int = 10  # of linear warm-up
weight_decay: float = 0.0  # of AdamW
grad_clip: float = 1.0  # on the gradient's norm; 0 turns it off
seed: int = 0  # of the problems' order and of every draw

# Evaluation and logs
eval_data: str = ""  # comma-separated, like --data
eval_every: int = 50  # steps; also before and after training; 0 turns evaluation off
eval_at_start: bool = True  # false skips the evaluation before training, which the arms of a comparison share
eval_limit: int = 0  # use only each set's first problems; 0 uses all
eval_samples: int = 4  # answers to each problem
eval_temperature: float = 0.6  # 0 is greedy
eval_top_p: float = 0.95  # for evaluation only: in training, top-p would bias the ratio
save_every: int = 50  # steps; also at the end; 0 turns checkpoints off
keep_checkpoints: int = 2  # the newest ones
sample_groups: int = 2  # whole groups that each step writes to samples.jsonl
variance_every: int = 0  # steps between measurements of the gradient's variance; 0 turns them off
wandb_project: str = ""  # also log to this Weights & Biases project

# Memory and speed. These change results by rounding only.
micro_batch_tokens: int = 896  # tokens in one forward and backward pass; a GPU wants more
activation_checkpointing: bool = False  # recompute each layer in the backward pass
cache_gb: float | None = None  # bound on the KV cache; auto is 1 on the CPU and a quarter of a GPU
cuda_graphs: bool = False  # replay the decode step as a CUDA graph
timeout_minutes: float = 240.0  # how long a rank waits for the others

_MAY_CHANGE_ON_RESUME = (  # the model and the data are compared by content, not by name
    *("model", "data", "eval_data", "out_dir", "max_steps", "eval_every", "save_every", "keep_checkpoints"),
    *("sample_groups", "variance_every", "wandb_project", "micro_batch_tokens", "activation_checkpointing"),
    *("cache_gb", "cuda_graphs", "timeout_minutes", "eval_at_start"),
)
_MAX_SKIPPED = 3  # steps in a row with a non-finite gradient


class _Run:
    """Everything that a step needs, loaded with the cheap checks first."""

    def __init__(self, settings: dict[str, Any], ranks: Ranks, folder: RunFolder) -> None:
        self.ranks, self.folder = ranks, folder
        self.method = Method(**{field.name: settings[field.name] for field in fields(Method)})
        if unrelated_context and prompts_per_step < 2 * ranks.size:
            raise ValueError("--unrelated_context needs a --prompts_per_step that gives each rank 2 or more")
        self.grader = Grader(reward, strict)
        problems = load_set(data, "train", settings, ranks.say)
        benchmarks = load_benchmarks(eval_data, eval_limit, settings, ranks.say)
        report_overlap(problems, benchmarks, ranks.say)
        ranks.first(folder.claim)
        if not all(ranks.gather(folder.path.is_dir())):
            raise ValueError(f"--out_dir={out_dir} must be on a file system that all nodes share")
        ranks.first(lambda: folder.check(settings, _MAY_CHANGE_ON_RESUME))

        self.source = find_model(model)
        self.chat = Chat(self.source, thinking)
        self.prompts = training_prompts(problems, self.chat, max_prompt_tokens, ranks.say)
        self.benchmarks = {name: [self.chat.prompt(p) for p in part] for name, part in benchmarks.items()}
        self.sampling = Sampling(max_new_tokens, self.chat.stop_ids, temperature, 1.0, cache_gb, cuda_graphs)
        self.contents = {
            "model_crc32": ranks.first(lambda: checkpoint.checksum(weight_files(self.source))),
            "data_crc32": fingerprint(problems, with_rows=bool(reward)),
            "eval_data_crc32": fingerprint([p for part in benchmarks.values() for p in part], with_rows=bool(reward)),
        }
        ranks.first(lambda: folder.check(self.contents))
        self.contents["reward_crc32"] = checkpoint.checksum([self.grader.file] if self.grader.file else [])
        if folder.changed({"reward_crc32": self.contents["reward_crc32"]}):  # allowed: it may be the fix for a crash
            ranks.say(f"warning: {out_dir} was last run with other contents in the --reward file")

    def load(self, resume_from: Path | None) -> None:
        device = self.ranks.device
        longest = [max(len(p.ids) for p in part) + max_new_tokens for part in (self.prompts, *self.benchmarks.values())]
        length = max(longest)
        if read_config(self.source, length) != read_config(self.source, longest[0]):
            raise ValueError(
                f"a prompt of {length - max_new_tokens} tokens in --eval_data would switch all of training to the "
                "model's long rope table; score that set with eval.py, or lower --max_new_tokens"
            )
        self.decoder = load_model(self.source, device, length)
        self.decoder.activation_checkpointing = activation_checkpointing
        needs_reference = self.method.needs_reference
        self.reference = load_model(self.source, device, length, trainable=False) if needs_reference else None

        self.policy: nn.Module = self.decoder
        self.optimizer: torch.optim.Optimizer
        adam: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "fused": True}
        if self.ranks.size == 1:
            self.optimizer = torch.optim.AdamW(self.decoder.parameters(), **adam)
            if device.type == "cpu":  # made during a pass, gradients would scatter over the heap and leave holes
                idle_backward(self.policy)
        else:
            from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

            self.policy = DistributedDataParallel(self.decoder, gradient_as_bucket_view=True)
            self.optimizer = ZeroRedundancyOptimizer(self.decoder.parameters(), torch.optim.AdamW, **adam)
            # DDP lays its buckets out anew after its first pass. That changes the order of the sums, so it must
            # not happen during a real step, or a resumed run would round differently.
            idle_backward(self.policy)
            idle_backward(self.policy)
        if resume_from:
            checkpoint.load(resume_from, self.decoder, self.optimizer)

    def rollout(self, step: int, means: Means) -> tuple[list[Graded], int]:
        """This rank's graded groups, and the number of tokens that it drew for them.

        A step has prompts_per_step places. Each place's problem and draws follow from the seed and the step alone.
        """
        groups: dict[int, Graded] = {}
        places, drawn = list(self.ranks.share(prompts_per_step)), 0
        for attempt in range(1 + dapo_rounds if algo == "dapo" else 1):
            first = (step - 1) * prompts_per_step
            prompts = [self.prompts[pick(len(self.prompts), (seed, attempt), first + place)] for place in places]
            keys = [(seed, step, attempt, place) for place in places]
            sampled = sample(self.decoder, [prompt.ids for prompt in prompts], keys, group_size, self.sampling)
            for place, prompt, group in zip(places, prompts, sampled, strict=True):
                groups[place] = self.grader.grade(self.chat, prompt, group)
                drawn += sum(map(len, group.answers))
            if attempt == 0:  # later attempts select for mixed groups, which would bias the figures
                means.add_rollout(list(groups.values()))
            places = [place for place in places if not groups[place].mixed]
        if algo == "dapo":
            means.add("mixed_after_resampling", [g.mixed for g in groups.values()])
        return list(groups.values()), drawn

    def step(self, step: int) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Sample, score, update. Returns the step's metrics and a few of its groups."""
        ranks, means, start = self.ranks, Means(), time.perf_counter()
        with out_of_memory_advice("sampling", "lower --cache_gb or --max_new_tokens"):
            groups, drawn = self.rollout(step, means)
        counts = ranks.gather((drawn, sum(len(answer) for g in groups for answer in g.group.answers)))
        drawn, tokens = map(sum, zip(*counts, strict=True))
        sampled = time.perf_counter()

        metrics = {"lr": lr * min(1.0, step / max(1, warmup_steps)), "skipped": 0}
        self.optimizer.param_groups[0]["lr"] = metrics["lr"]
        with out_of_memory_advice("updating", "lower --micro_batch_tokens, or set --activation_checkpointing=true"):
            batch = Batch(groups, self.method, self.chat, self.decoder, self.reference) if groups else None
            if variance_every and step % variance_every == 0:
                metrics |= gradient_variance(self.decoder, batch, prompts_per_step, tokens, ranks)
            for update in range(updates_per_rollout):
                if batch:
                    seen = batch.backward(self.policy, prompts_per_step * group_size, tokens)
                    means.add_update(batch, seen, first=update == 0)
                else:  # more ranks than prompts
                    idle_backward(self.policy)
                means.add("loss", seen.loss * ranks.size if batch else 0.0)
                norm = nn.utils.clip_grad_norm_(self.decoder.parameters(), grad_clip or torch.inf, foreach=True)
                means.add("grad_norm", norm)
                if norm.isfinite():  # the gradient is already summed, so all ranks decide alike
                    self.optimizer.step()
                else:
                    metrics["skipped"] = 1
                # A lone GPU lends the gradients' memory to the sampler. DDP's are views of its buckets.
                self.decoder.zero_grad(set_to_none=ranks.size == 1 and ranks.device.type == "cuda")
        metrics |= means.result(ranks)

        end = time.perf_counter()
        metrics |= {"time/step": end - start, "time/sample": sampled - start, "time/update": end - sampled}
        metrics["time/tokens_per_second"] = drawn / (end - start)
        return {"step": step, **metrics}, list(sample_rows(step, batch, self.chat, sample_groups)) if batch else []

    def evaluate(self, step: int) -> None:
        """Add the scores to the step's line of the log, if they are due and not yet there."""
        ranks = self.ranks
        if not (self.benchmarks and eval_every and (step % eval_every == 0 or step == max_steps)):
            return
        if not (step or eval_at_start) or ranks.first(self.folder.has_scores):
            return
        sampling = replace(self.sampling, temperature=eval_temperature, top_p=eval_top_p)
        metrics: dict[str, float] = {"step": step}
        for name, prompts in self.benchmarks.items():
            records = evaluate(self.decoder, self.chat, self.grader, name, prompts, eval_samples, sampling, seed, ranks)
            scores = summarise(records)
            metrics |= {f"eval/{name}/{key}": value for key, value in scores.items()}
            ranks.say(f"step {step}, {name}: pass@1 {scores['pass@1']:.1%}, answers cut {scores['cut']:.1%}")
        ranks.first(lambda: self.folder.add_scores(metrics))

    def save(self, step: int) -> None:
        checkpoint.save(self.folder.checkpoints, step, self.decoder, self.optimizer, self.ranks, keep_checkpoints)

    def export(self) -> None:
        with checkpoint.atomic(self.folder.model) as target:
            export_model(self.decoder, self.source, target)
        self.folder.finish(max_steps)


def _train(run: _Run, start: int) -> None:
    """Steps start + 1 to max_steps."""
    ranks, advisor, skipped = run.ranks, Advisor(), 0
    bar = tqdm(initial=start, total=max_steps, desc="train", unit="step", disable=ranks.rank > 0)
    with bar, stop_requests() as stops:
        for step in range(start + 1, max_steps + 1):
            metrics, samples = run.step(step)
            ranks.first(partial(run.folder.log, metrics, samples))
            skipped = skipped + 1 if metrics["skipped"] else 0
            if skipped == _MAX_SKIPPED:
                raise SystemExit(
                    f"error: {skipped} steps in a row had a non-finite gradient; the last good checkpoint is kept. "
                    "Start a new run with a lower --lr, or check --dual_clip and the reward's scale"
                )

            # Saving comes first, since an evaluation can take longer than a stopping job has left.
            last, stop = step == max_steps, max(ranks.gather(max(stops, default=0)))
            if (stop or (save_every and (last or step % save_every == 0))) and (last or not skipped):
                run.save(step)
            if stop:
                ranks.say(f"stopped after step {step}; repeat the command to resume")
                raise SystemExit(128 + stop)
            bar.set_postfix({name: f"{metrics[name]:.2f}" for name in ("reward", "mixed", "cut")}, refresh=False)
            bar.update()
            for warning in advisor.warnings(metrics, last):
                ranks.say(f"warning at step {step}: {warning}")
            run.evaluate(step)


def _summary(folder: RunFolder) -> str:
    rows = folder.metrics()
    lines = [f"trained {max_steps} steps, which took {sum(row.get('time/step', 0) for row in rows) / 60:.1f} minutes"]
    for key in (key for key in rows[-1] if key.startswith("eval/") and key.endswith("/pass@1")):
        name, before, after = key[5:-7], next(row for row in rows if key in row), rows[-1]
        since = f" (since step {before['step']})" if before["step"] else ""
        keys, shown = (key, f"eval/{name}/cut", f"eval/{name}/right_if_finished"), [before, after]
        if before is after:  # the only evaluation
            since, shown = "", [after]
        change = (" -> ".join(f"{row[k]:.1%}" for row in shown) for k in keys)
        lines.append("{}{}: pass@1 {}, answers cut {}, right when finished {}".format(name, since, *change))
    return "\n".join([*lines, f"model: {folder.model}", f"logs: {folder.path / 'metrics.jsonl'}, samples.jsonl"])


def _start_or_resume(settings: dict[str, Any], ranks: Ranks, folder: RunFolder) -> None:
    run = _Run(settings, ranks, folder)
    finished = ranks.first(folder.finished_at)
    if finished == max_steps:
        ranks.say(f"{out_dir} holds this run, finished; raise --max_steps to go on, or choose another --out_dir")
        return
    start, saved = ranks.first(lambda: checkpoint.find_newest(folder.checkpoints, ranks.say))
    if (reached := max(start, finished or 0)) > max_steps:
        raise ValueError(f"{out_dir} is already at step {reached}; raise --max_steps, or choose another --out_dir")
    if finished and not saved:
        raise ValueError(f"{out_dir} holds a finished run with no checkpoint to go on from; choose another --out_dir")
    with out_of_memory_advice("loading the model", "use a smaller --model, or more ranks"):
        run.load(saved)
    ranks.first(lambda: folder.begin(settings | run.contents, first_step=start + 1 if saved else 0))

    name = algo + " + BiCC" * bicc + " + RCC" * rcc
    ranks.say(f"{model}: {name} on {len(run.prompts)} problems, {ranks.size} x {ranks.device.type}")
    if saved:
        ranks.say(f"resuming from {saved}")
    if eval_every and not run.benchmarks:
        ranks.say("no --eval_data was given, so nothing is evaluated")
    run.evaluate(start)
    _train(run, start)
    ranks.first(run.export)


def _check(settings: dict[str, Any]) -> None:
    require = partial(configurator.require, settings)
    require("model data out_dir", lambda x: x.strip(), "given")
    require("group_size", lambda x: x >= 2, "2 or more, since answers are compared within a group")
    require(
        "prompts_per_step max_new_tokens max_prompt_tokens max_steps updates_per_rollout", lambda x: x > 0, "above 0"
    )
    require("eval_samples keep_checkpoints micro_batch_tokens cache_gb timeout_minutes", lambda x: x > 0, "above 0")
    require("temperature", lambda x: x > 0, "above 0, or all answers of a group would be the same")
    require("lr warmup_steps weight_decay grad_clip seed kl_coef dapo_rounds clip_high", lambda x: x >= 0, "0 or more")
    require(
        "eval_every eval_limit eval_temperature save_every sample_groups variance_every", lambda x: x >= 0, "0 or more"
    )
    require("context_share clip_low", lambda x: 0 <= x < 1, "at least 0 and below 1")
    require("eval_top_p", lambda x: 0 < x <= 1, "above 0 and at most 1")
    require("dual_clip", lambda x: x == 0 or x > 1, "above 1, or 0 for none")
    if settings["rcc_delta"] == "conditioned" and not settings["bicc"]:
        raise ValueError("--rcc_delta=conditioned needs the context of --bicc=true")
    if settings["unrelated_context"] and not settings["bicc"]:
        raise ValueError("--unrelated_context needs --bicc=true")
    if settings["variance_every"] and not (settings["rcc"] and settings["prompts_per_step"] > 1):
        raise ValueError("--variance_every needs --rcc=true, and --prompts_per_step of 2 or more")
    if settings["wandb_project"]:
        require_wandb()


def main(argv: Sequence[str] | None = None) -> None:
    with configurator.short_errors(ValueError, OSError, MemoryError, RewardError):
        chosen, task = configurator.parse(globals(), argv), {}
        if chosen.get("data", data) == "arithmetic":
            task = {k: v for k, v in configurator.built_in_task().items() if k not in chosen}
        with configurator.applied(globals(), task | chosen) as settings:
            _check(settings)
            tune_allocator()
            with joined(timeout_minutes) as ranks, RunFolder(Path(out_dir)) as folder:
                if task:
                    ranks.say("the built-in task sets " + " ".join(f"--{k}={v}" for k, v in task.items()))
                _start_or_resume(settings, ranks, folder)
                ranks.say(ranks.first(lambda: _summary(folder)))


if __name__ == "__main__":
    main()
