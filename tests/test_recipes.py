"""The per-token recipes of docs/forking.md, and a new flag, each against a naive loop on transformers' model."""

import json
import shutil
import signal
from statistics import fmean, pstdev

import pytest
import torch
from edits import assert_naive, recipe
from forks import assert_gradient, copy_source, forked, one_step
from quick_ranks import on_ranks
from tiny import ROOT, flags, log, oracle, oracle_logp, weights, write_model

import reference

GRPO = dict(bicc=False, rcc=False)
CONSTANT = f"{ROOT}/tests/rewards.py:constant"


@pytest.fixture
def theirs(tiny):
    return reference.load(tiny)


def logits(model, answer):
    return model(torch.tensor([answer.prompt + answer.tokens])).logits[0, len(answer.prompt) - 1 : -1]


def logp(model, answer):
    return oracle_logp(model, answer.prompt, answer.tokens)


def test_truncated_importance_sampling(tiny, tmp_path, theirs):
    line = "    logp = (logits / "
    hotter = [("rollout.py", line, "    logits = logits / 2\n" + line)]
    seen = one_step(tmp_path, tiny, recipe("Truncated importance sampling") + hotter, **GRPO)
    ratios = []
    for answer in seen.answers:
        sampler = (logits(theirs, answer) / 2).log_softmax(1)[range(len(answer.tokens)), answer.tokens]
        ratios.append((logp(theirs, answer) - sampler).exp().detach())
        (-(ratios[-1].clamp(max=2) * answer.advantage * logp(theirs, answer)).mean() / 16).backward()
    assert torch.cat(ratios).max() > 2 and torch.cat(ratios).min() < 0.8
    assert_gradient(seen, theirs)


def test_the_entropy_mask(tiny, tmp_path, theirs):
    seen = one_step(tmp_path, tiny, recipe("The 80/20 entropy mask"), algo="aspo", **GRPO)
    entropies = [torch.distributions.Categorical(logits=logits(theirs, answer)).entropy() for answer in seen.answers]
    threshold = torch.cat(entropies).quantile(0.8) - 1e-5
    kept = [entropy >= threshold for entropy in entropies]
    assert 0.15 < torch.cat(kept).float().mean() < 0.3
    for answer, mask in zip(seen.answers, kept, strict=True):
        (-answer.advantage * logp(theirs, answer)[mask].sum() / torch.cat(kept).sum()).backward()
    assert_gradient(seen, theirs)


def test_masking_truncated_answers(tiny, tmp_path, theirs):
    seen = one_step(tmp_path, tiny, recipe("Masking truncated answers"), **GRPO)
    finished = [answer for answer in seen.answers if answer.tokens[-1] in (258, *range(200, 220))]
    assert 2 < len(finished) < 14
    for answer in finished:
        (-answer.advantage * logp(theirs, answer).mean() / len(finished)).backward()
    assert_gradient(seen, theirs)


def test_on_policy_distillation(tiny, tmp_path, theirs):
    teacher = write_model(tmp_path / "teacher", seed=1)
    seen = one_step(tmp_path, tiny, recipe("On-policy distillation"), teacher=teacher, reward=CONSTANT, **GRPO)
    teacher = oracle(teacher)
    for answer in seen.answers:  # the gradient of half this square is the sampled gradient of the reverse KL
        ((logp(theirs, answer) - logp(teacher, answer).detach()).square().mean() / 32).backward()
    assert_gradient(seen, theirs)


def test_a_penalty_with_its_own_flag_reaches_groups_of_equal_rewards(tiny, tmp_path, theirs):
    (tmp_path / "r.py").write_text("def r(completions, **_):\n    return [i < 4 or i % 3 == 0 for i in range(16)]\n")
    seen = one_step(tmp_path, tiny, recipe("A penalty"), nll_coef=0.5, reward=f"{tmp_path}/r.py:r")
    assert any(len({answer.right for answer in group}) == 1 and group[0].right for group in seen.groups)
    for answer in seen.answers:
        (-0.5 * answer.right * logp(theirs, answer).mean() / 16).backward()
    assert_naive(seen, theirs)


def test_a_centred_reward_with_a_mean_over_tokens(tiny, tmp_path, theirs):
    seen = one_step(tmp_path, tiny, recipe("r − mean r, with a mean over tokens"), algo="centred", **GRPO)
    tokens = sum(len(answer.tokens) for answer in seen.answers)
    for group in seen.groups:
        for answer in group:
            A = answer.reward - fmean(other.reward for other in group)
            (-A * logp(theirs, answer).sum() / tokens).backward()
    assert_gradient(seen, theirs)


def test_division_by_the_steps_std(tiny, tmp_path, theirs):
    seen = one_step(tmp_path, tiny, recipe("Division by the step's std"), **GRPO)
    std = pstdev(answer.reward for answer in seen.answers)
    for group in seen.groups:
        for answer in group:
            A = (answer.reward - fmean(other.reward for other in group)) / std
            (-A * logp(theirs, answer).mean() / 16).backward()
    assert_gradient(seen, theirs)


@pytest.mark.parametrize("tied", [False, True])
def test_an_fp32_head_is_exact_in_the_sampler_the_trainer_and_the_reference(tmp_path, tied):
    source, calls = write_model(tmp_path / "model", tie_word_embeddings=tied), []
    with forked(tmp_path / "fork", recipe("An fp32 head")) as train:
        logits = train.rollout.Decoder.logits

        def watched(model, hidden):
            ours = logits(model, hidden)
            calls.append((torch.is_inference_mode_enabled(), model.head.weight.requires_grad))
            assert model.head.weight.dtype == torch.float32
            assert torch.allclose(ours, hidden @ model.head.weight.T, atol=1e-5)  # bfloat16 would be off by 1e-2
            return ours

        train.rollout.Decoder.logits = watched
        train.main(flags(source, tmp_path / "out", max_steps=1, dtype="bfloat16"))
    assert {(True, False), (False, True), (False, False)} <= set(calls)  # the sampler, the trainer, the reference
    assert log(tmp_path / "out")[0]["rcc/delta_right"] == 0


@pytest.fixture
def six_problems(tmp_path):
    """The reward solves the first two problems always, and kills its rank in the step that KILL_AT names."""
    (tmp_path / "six.jsonl").write_text(
        "".join(json.dumps({"question": f"{n}?", "answer": n}) + "\n" for n in range(6))
    )
    (tmp_path / "easy.py").write_text(
        "import os, zlib\n"
        "def easy(completions, answer, trainer_state, **_):\n"
        "    if str(trainer_state.global_step + 1) == os.environ.get('KILL_AT'):\n"
        f"        os.kill(os.getpid(), {signal.SIGKILL:d})\n"
        "    return [n < 2 or zlib.crc32(repr(c).encode()) % 4 == 0 for c, n in zip(completions, answer)]\n"
    )
    return dict(data=tmp_path / "six.jsonl", reward=f"{tmp_path}/easy.py:easy")


def test_a_curriculum_drops_solved_problems_and_is_bit_identical_after_a_kill_on_two_ranks(
    tiny, tmp_path, six_problems
):
    (copy_source(tmp_path / "fork", recipe("A curriculum")) / "tests").mkdir()
    script = shutil.copy(ROOT / "tests/drive.py", tmp_path / "fork/tests")
    changes = dict(max_steps=6, save_every=3, prompts_per_step=4, sample_groups=2, **six_problems)
    killed, whole = (["train", *flags(tiny, tmp_path / name, **changes)] for name in ("killed", "whole"))
    on_ranks(2, script, fails=True, COMMANDS=json.dumps([killed]), KILL_AT="5")
    assert "resuming" in on_ranks(2, script, COMMANDS=json.dumps([killed, whole]))
    assert weights(tmp_path / "killed") == weights(tmp_path / "whole")
    assert log(tmp_path / "killed") == log(tmp_path / "whole")
    samples = log(tmp_path / "killed", "samples")
    assert {int(row["gold"]) < 2 for row in samples if row["step"] <= 2} == {False, True}
    assert all(int(row["gold"]) >= 2 for row in samples if row["step"] > 3)


def test_replay_gives_a_group_of_wrong_answers_a_right_one_from_before_a_resume(tiny, tmp_path, theirs, six_problems):
    changes = dict(prompts_per_step=6, lr=0, **six_problems, **GRPO)
    earlier = one_step(tmp_path, tiny, recipe("Replay of right answers"), max_steps=2, **changes).updates
    right = [(a.prompt, a.tokens) for update in earlier for a in update.answers if a.right]
    later = one_step(tmp_path, tiny, recipe("Replay of right answers"), max_steps=4, **changes).updates
    replayed = [(a.prompt, a.tokens) for a in later[0].answers if not a.key]
    assert replayed and all(text in right for text in replayed)
    for group in later[0].groups:
        rewards = [answer.reward for answer in group]
        for answer in group:
            A = (answer.reward - fmean(rewards)) / (pstdev(rewards) + 1e-6)
            (-A * logp(theirs, answer).mean() / 24).backward()
    assert_gradient(later[0], theirs)


def test_a_penalty_that_acts_only_in_a_narrow_range_reaches_answers_with_no_advantage(tiny, tmp_path, theirs):
    """Weight decay moves the policy, since the rewards are all equal."""
    term = "lambda answer, logp, settings: 100 * (d := logp - answer.old_logp) * (d > 0.3) * (d < 1)"
    edits = [("update.py", "chosen: list[Penalty] = []", f"chosen = [{term}]")]
    changes = dict(updates_per_rollout=2, lr=0.01, weight_decay=30.0, reward=CONSTANT)
    second = one_step(tmp_path, tiny, edits, **changes, **GRPO).updates[1]
    theirs.load_state_dict(second.weights, strict=False)
    for answer in second.answers:
        d = logp(theirs, answer) - answer.sampler_logp
        ((100 * d * (d > 0.3) * (d < 1)).mean() / 16).backward()
    assert theirs.model.norm.weight.grad.norm() > 0
    assert_gradient(second, theirs)


def test_a_baseline_from_the_runs_state(tiny, tmp_path, theirs):
    """Each problem's baseline is its mean reward when it was last sampled."""
    line = "    # The loss reads only the tokens' advantages"
    tracker = (
        "    means = settings.state.setdefault('means', {})\n"
        "    for answer in answers:\n"
        "        answer.advantage = answer.reward - means.get(answer.problem_index, 0.5)\n"
        "    means.update(sorted(gather(ranks, [(g[0].problem_index, rewards_of(g).mean().item()) for g in groups])))\n"
    )
    (tmp_path / "four.csv").write_text("question,answer\n" + "".join(f"{n}?,{n}\n" for n in range(4)))
    changes = dict(data=tmp_path / "four.csv", lr=0, **GRPO)
    first, second = (
        one_step(tmp_path, tiny, [("update.py", line, tracker + line)], max_steps=n, **changes) for n in (1, 2)
    )
    for answer in second.answers:
        baseline = fmean(other.reward for other in first.answers if other.prompt == answer.prompt)
        (-(answer.reward - baseline) * logp(theirs, answer).mean() / 16).backward()
    assert_gradient(second, theirs)


def test_the_manuals_example_of_a_check(tiny, tmp_path):
    example = {}
    exec((ROOT / "docs/forking.md").read_text().split("```python\n")[1].split("```")[0], example)
    example["test_my_edit"](tiny, tmp_path)
    assert log(tmp_path / "out")[0]["grad_norm"] > 0


def test_a_run_stored_before_a_new_flag_had_its_default(tiny, tmp_path):
    edits = [("train.py", "# The method\n", "# The method\nnll_coef: float = 0.0\n")]
    one_step(tmp_path, tiny, [])
    with pytest.raises(SystemExit, match="--nll_coef was 0.0"):
        one_step(tmp_path, tiny, edits, nll_coef=0.5, max_steps=2, change_code=True)
    assert one_step(tmp_path, tiny, edits, max_steps=2, change_code=True).answers
