"""Train a language model on math with GRPO, BiCC and RCC.

A small model learns arithmetic on a CPU, and then the paper's run:

    python train.py
    torchrun --nproc_per_node=4 --shutdown-timeout=600 train.py config/qwen3_4b.py config/paper.py --max_steps=3000

Repeating a command resumes its run.
"""

import math
import time
from collections.abc import Sequence

import torch
from torch import nn

import configurator
import rollout
import update
from bicc import OBJECTIVES, Algo, Form, Place
from data.problems import INSTRUCTION, pick
from engine.memory import out_of_memory_advice
from engine.ranks import Device, Dtype, RankFailed
from harness.custom_rewards import RewardError
from harness.diagnosis import summary
from harness.dry_run import dry_run_report
from harness.metrics import StepReport, baseline_variances
from harness.run import Run
from harness.settings import check_settings
from harness.start import begin, open_run
from model import Model
from pretrained.loading import speed_up
from rcc import Against, Delta, Pool
from rollout import Group

# Each annotated global is a flag. Other files read it as settings.<name>, so a change in the loop reaches them too.

# What to train. With --data=arithmetic, and only then, config/arithmetic.py replaces some of these defaults.
model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a folder, a hub id, or id@revision
data: str = "arithmetic"  # a name[@revision], a file or hf://owner/repo/file; several, with commas, are mixed
question_column: str = ""  # where the usual names do not find it
answer_column: str = ""  # likewise
question_template: str = ""  # builds the question from columns, as in "{Body} {question}"
raw_prompts: bool = False  # send prompts as they are written: no instruction, no chat template
instruction: str = INSTRUCTION  # added to prompts that have none
system_prompt: str = ""  # in place of the template's, or the data's
stop: str = ""  # strings that end an answer, with || between
keep_stop: bool = False  # rewards see the stop string too, as one that checks for </answer> must
thinking: bool | None = None  # the chat template's enable_thinking
max_prompt_tokens: int = 1024  # longer training prompts are left out
reward: str = ""  # file.py:function, in place of the built-in verifier; or several: verifier,a.py:f*0.2
scored_by: str = ""  # the function of --reward that says whether an answer is right, where several could
strict: bool = True  # false also accepts an unmarked closing number or formula
out_dir: str = "out"  # logs, checkpoints and the trained model
change_code: bool = False  # let the run in out_dir go on under edited code, and record that

# The method
algo: Algo = "grpo"  # the clipped objective
bicc: bool = True  # score each answer given the answers with the opposite verdict
rcc: bool = True  # correct the baseline by 2·Cov(reward, δ)
context_place: Place = "before_question"  # after_question is the paper's; after_prompt is its authors' code's
context_share: float = 0.4  # the opposite answers' share of context + prompt + max_new_tokens
bicc_form: Form = "paper"  # conditioned: the denominator has the context too; weight: no gradient through it
unrelated_context: bool = False  # a control for BiCC: the context is another question's answers
rcc_delta: Delta = "mean"  # δ over an answer's tokens; conditioned: the mean, with context; zero: A = r - mean(r)
rcc_against: Against = "ref"  # δ against the starting model, or against the policy that sampled
rcc_cov: Pool = "group"  # Cov(reward, δ) of each group, or pooled over all answers of the step
clip_low: float | None = None  # ε_lo; auto is the objective's own
clip_high: float | None = None  # ε_hi; auto is the objective's own
dual_clip: float = 3.0  # under BiCC, the cap on the ratio where A < 0; 0 turns it off
dual_clip_always: bool = False  # cap the ratio without BiCC too, so that arms differ in one thing
kl_coef: float = 0.0  # β of the KL term towards the starting model
dapo_rounds: int = 3  # how often a resampling objective (dapo) may replace a group that is not mixed

# Sampling and optimisation
lora_rank: int = 0  # above 0, train only adapters of this rank, at about ten times the usual lr
group_size: int = 8  # G, the answers to each prompt
prompts_per_step: int = 32  # over all ranks
max_new_tokens: int = 1024  # the built-in verifier counts an answer truncated here as wrong
temperature: float = 1.0  # of sampling, and of every log-prob
max_steps: int = 500  # rollouts; a finished run goes on if this is raised
minibatches: int = 1  # optimizer steps that a rollout is split into, by whole groups
updates_per_rollout: int = 1  # passes over all its mini-batches
lr: float = 1e-6  # of AdamW, at its peak
warmup_steps: int = 10  # of linear warm-up
decay_steps: int = 0  # of a cosine down to a tenth of lr, where it stays; 0 keeps lr constant
change_lr: bool = False  # allow another lr, warm-up or decay on resuming
weight_decay: float = 0.0  # of AdamW
grad_clip: float = 1.0  # on the gradient's norm; 0 turns it off
seed: int = 0  # of the problems' order and of every draw

# Evaluation and logs
eval_data: str = ""  # comma-separated, like --data
validation: int = 0  # problems to hold out of --data; the model that is best on them is kept
train_on_test: bool = False  # keep in --data the problems that an evaluation set has too
verified: str = ""  # names of evaluation sets that the built-in verifier grades, and not --reward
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
tensorboard: bool = False  # also log to TensorBoard, in out_dir/tensorboard
wandb_project: str = ""  # also log to this Weights & Biases project

# Memory and speed. These change results by rounding only.
device: Device = "auto"  # auto is a GPU if there is one
dtype: Dtype = "auto"  # of the matmuls; auto is bfloat16 on a GPU that has it, or else float32
transformers_layers: bool = False  # run transformers' layers even where model.py has the architecture; slower
micro_batch_tokens: int = 896  # tokens in one forward and backward pass; a GPU wants more
activation_checkpointing: bool = False  # recompute each layer in the backward pass
cache_gb: float | None = None  # bound on the KV cache; auto is 1 on the CPU, and on a GPU what is free
cuda_graphs: bool = True  # on a GPU, replay the decode step as a graph, once that is seen to match
compile: bool = False  # torch.compile the blocks
kernels: bool = True  # on the CPU, run nn.Linear and nn.RMSNorm in engine/kernels.c
memory_gb: float | None = None  # of one rank, which the estimate must fit; auto is the device's, and more overrules it
dry_run: bool = False  # check the data, the reward and the memory, show one prompt, and stop
timeout_minutes: float = 240.0  # how long a rank waits for the others

# A further term of the loss, for every sampled token and without context. A fork can define it as a function from
# the logits (T, V) and the sampled tokens (T,) to each token's loss (T,).
extra_loss = None


def schedule(step: int) -> float:
    """The share of the peak learning rate: a linear warm-up, then a cosine from 1 down to 0.1.

    It does not depend on max_steps, so a run can be extended.
    """
    warmup = min(1.0, step / max(1, warmup_steps))
    if not decay_steps:
        return warmup
    progress = min(1.0, max(0, step - warmup_steps) / decay_steps)
    return warmup * (1 - 0.45 * (1 - math.cos(math.pi * progress)))


def next_problems(run: Run, step: int, attempt: int) -> list[int]:
    """The index in run.problems of each of the step's problems. Every rank must make the same choice.

    A curriculum can keep what it needs in run.state. From step 2 on, run.state["last_rewards"] holds a pair for each
    group of the step before: its problem's index, and its rewards.
    """
    # Problems and draws follow from the seed and the step, so a resumed run needs no random state.
    first = (step - 1) * prompts_per_step
    return [pick(len(run.problems), (seed, attempt), first + i) for i in range(prompts_per_step)]


def sample_and_grade(run: Run, decoder: Model, step: int, report: StepReport) -> dict[int, Group]:
    """This rank's graded groups, by their index among the step's prompts_per_step."""
    graded: dict[int, Group] = {}
    todo = list(run.ranks.share(prompts_per_step))
    resample = OBJECTIVES[algo].resample
    attempts = 1 + dapo_rounds if resample else 1
    for attempt in range(attempts):
        chosen = next_problems(run, step, attempt)
        prompts = [run.chat.prompt(run.problems[chosen[i]]) for i in todo]
        keys = [(seed, step, attempt, i) for i in todo]
        groups = rollout.respond(decoder, run.chat, prompts, keys, group_size, run.sampling)
        with report.grading(groups):
            run.grade(groups)
        for i, group in zip(todo, groups, strict=True):
            graded[i] = group
            for answer in group.answers:
                answer.problem_index = chosen[i]
        if attempt == 0:  # later attempts select for mixed groups, which would bias the figures
            report.add_rollout(groups)
        todo = [i for i in todo if not graded[i].mixed]  # DAPO tries again where all are right, or all wrong
    if resample:
        report.add("mixed_after_resampling", [group.mixed for group in graded.values()])

    own = []
    for i, group in graded.items():
        own.append((i, group.answers[0].problem_index, [answer.reward for answer in group.rewarded]))
    run.state["last_rewards"] = [(problem, rewards) for _, problem, rewards in sorted(update.gather(run.ranks, own))]
    return graded


def _train(run: Run, settings: update.Settings) -> None:
    ranks = run.ranks
    decoder, reference = run.load_models(update.needs_reference(settings))
    trained = [p for p in decoder.parameters() if p.requires_grad]  # freeze layers or add adapters above this line
    optimizer = run.optimizer(torch.optim.AdamW, trained, lr=lr, weight_decay=weight_decay, fused=True)
    lr_factors = [param_group["lr"] / lr if lr else 1.0 for param_group in optimizer.param_groups]
    speed_up(decoder, reference, compile=compile, kernels=kernels)
    loop = begin(run, decoder, reference, optimizer)  # this loads the newest checkpoint, if there is one
    policy = loop.policy  # the decoder, inside DDP on several ranks

    for step in loop.steps():
        start = time.perf_counter()
        report = StepReport(settings)
        for param_group, factor in zip(optimizer.param_groups, lr_factors, strict=True):
            param_group["lr"] = factor * lr * schedule(step)
        metrics = {"step": step, "lr": optimizer.param_groups[0]["lr"], "skipped": 0}

        # 1. Sample G answers to each question, and grade them.
        with out_of_memory_advice("sampling", "lower --cache_gb or --max_new_tokens"), loop.room_to_sample():
            by_index = sample_and_grade(run, decoder, step, report)
        graded = list(by_index.values())
        sampled_at = time.perf_counter()

        with out_of_memory_advice("updating", "lower --micro_batch_tokens, or set --activation_checkpointing=true"):
            # 2. Give each answer BiCC's context, and its advantage with RCC's correction.
            groups = update.prepare(graded, settings, run.chat, decoder, reference)
            pooled_cov = update.set_advantages(groups, settings, decoder, ranks)
            update.set_token_weights(groups, settings, decoder, ranks)
            if variance_every and step % variance_every == 0:
                metrics |= baseline_variances(decoder, groups, settings, update.count(groups, ranks), ranks)

            # 3. Split the groups into mini-batches. Each is a range of indices, the same on any number of ranks.
            parts: list[update.Groups] = [[] for _ in range(minibatches)]
            for index, group in zip(by_index, groups, strict=True):
                parts[index * minibatches // prompts_per_step].append(group)
            update.pin_old_policy(parts, settings, decoder)
            report.start_drift(by_index, decoder)

            # 4. Take one optimizer step for each mini-batch.
            for number, part in enumerate(parts * updates_per_rollout):
                moved = number > 0  # until the first optimizer step, π_θ is π_old
                if moved and update.delta_moves(settings):
                    pooled_cov = update.set_advantages(part, settings, decoder, ranks, moved)
                loss = update.backward(policy, part, settings, update.count(part, ranks), moved)
                norm = nn.utils.clip_grad_norm_(trained, grad_clip or torch.inf, foreach=True)

                report.add("loss", loss * ranks.size)  # the mean over ranks then gives their sum
                report.add("grad_norm", norm)
                report.add_minibatch(part, pooled_cov, moved)
                if not moved:
                    report.add_sampler_gap(groups, decoder)

                if norm.isfinite():  # the gradient is already summed over the ranks, so all decide alike
                    optimizer.step()
                else:
                    metrics["skipped"] = 1
                decoder.zero_grad(set_to_none=ranks.size == 1)  # DDP's gradients are views of its buckets
            report.add_drift(decoder)

        # 5. Log, save and evaluate. run.state is saved as it stands here.
        samples = report.samples(step, graded, run.chat)
        loop.log_step(metrics | report.result(ranks), samples, report, start, sampled_at)
        loop.save(step)
        loop.evaluate(step)
    loop.export()


def settings_from(argv: Sequence[str] | None) -> update.Settings:
    """The defaults above, under the built-in task's settings, the presets and the flags."""
    defaults = configurator.defaults(globals())
    chosen = configurator.parse(globals(), argv)
    if (defaults | chosen)["data"] == "arithmetic":
        defaults |= configurator.built_in_task()
    settings = update.Settings(**defaults | chosen)
    check_settings(settings)
    return settings


def main(argv: Sequence[str] | None = None) -> None:
    with configurator.short_errors(configurator.InputError, MemoryError, RewardError, RankFailed):
        chosen = vars(settings_from(argv))
        with configurator.applied(globals(), chosen) as settings:
            if dry_run:
                return dry_run_report(settings, globals())
            with open_run(settings, globals()) as run:
                settings.state = run.state
                if not run.finished:
                    _train(run, settings)
                run.ranks.say(run.ranks.first(lambda: summary(run.folder, settings)))


if __name__ == "__main__":
    main()
