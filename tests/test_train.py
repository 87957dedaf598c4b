import json
import os
import socket
from statistics import fmean, pstdev

import pytest
import torch
from tiny import ROOT, flags, grader_for, log, oracle, run, saved, write_model

import configurator
import rollout
import train
import update
from bicc import OPENING
from engine.chat import Problem, Prompt
from rollout import Answer, Group

REWARDS = f"{ROOT}/tests/rewards.py"


@pytest.mark.parametrize("on", [False, True])
def test_a_tiny_model_learns_and_reports(tiny, tmp_path, capsys, on):
    changes = dict(max_steps=25, lr=5e-3, group_size=8, max_new_tokens=2, eval_every=10, eval_samples=16)
    train.main(flags(tiny, tmp_path, reward=f"{REWARDS}:digits", bicc=on, rcc=on, **changes))
    scores = {row["step"]: row["eval/arithmetic/pass@1"] for row in log(tmp_path) if "eval/arithmetic/cut" in row}
    assert list(scores) == [0, 10, 20, 25] and scores[25] > scores[0] + 0.4
    output = capsys.readouterr().out
    assert f"pass@1 {scores[0]:.1%} -> {scores[25]:.1%}" in output and f"model: {tmp_path}/model" in output
    assert not torch.equal(oracle(tmp_path / "model").lm_head.weight, oracle(tiny).lm_head.weight)


def test_skipping_the_first_evaluation_changes_nothing_else(tiny, tmp_path):
    for on in (True, False):
        train.main(flags(tiny, tmp_path / str(on), eval_every=2, eval_at_start=on))
    assert log(tmp_path / "True")[0]["step"] == 0 and log(tmp_path / "True")[1:] == log(tmp_path / "False")


def test_the_logs_show_what_a_collapse_needs(tiny, tmp_path):
    train.main(flags(tiny, tmp_path, warmup_steps=4, grad_clip=1e-3, max_steps=1, sample_groups=4))
    row = json.loads((tmp_path / "metrics.jsonl").read_text())
    names = "reward mixed length cut entropy grad_norm clip/right clip/wrong margin log_w/right log_w/wrong "
    names += "context/tokens context/share rcc/cov rcc/gap rcc/flipped time/step time/sample time/update"
    names += " time/grade kl"
    assert {*names.split(), "time/tokens_per_second"} <= set(row) and row["lr"] == 1e-3 / 4
    assert row["grad_norm"] > 0.01 and 10 * saved(tmp_path, "exp_avg").norm() == pytest.approx(1e-3, rel=1e-3)
    stds = [pstdev(answer["reward"] for answer in group["answers"]) for group in log(tmp_path, "samples")]
    assert row["reward_std"] == pytest.approx(fmean(stds)) and 0 < row["time/grade"] < row["time/sample"]
    group = log(tmp_path, "samples")[0]
    assert len(group["answers"]) == 4 and group["scored_after"]["right"] != group["scored_after"]["wrong"]
    for text in group["scored_after"].values():
        assert text.startswith("<|start|>user\n" + OPENING) and text.endswith(group["prompt"].split("\n", 1)[1])


def test_a_bf16_checkpoint_trains_in_fp32_also_after_a_resume(tiny, tmp_path):
    source = write_model(tmp_path / "m")
    oracle(source).bfloat16().save_pretrained(source)
    weights = []
    for steps in (1, 2):
        train.main(flags(source, tmp_path / "out", lr=1e-6, max_steps=steps))
        assert saved(tmp_path / "out", "exp_avg_sq").dtype == torch.float32
        weights.append(oracle(tmp_path / "out/model").lm_head.weight)
    assert (weights[0] != weights[1]).float().mean() > 0.9


def test_the_built_in_tasks_tuning_stays_with_it(tiny, tmp_path):
    (tmp_path / "d.jsonl").write_text('{"question": "1+1?", "answer": 2}\n')
    train.main(flags(tiny, tmp_path / "first"))  # in the same process, so that its settings could linger
    train.main([f"--model={tiny}", f"--data={tmp_path}/d.jsonl", f"--out_dir={tmp_path}/out", "--max_steps=1"])
    config, task = json.loads((tmp_path / "out/config.json").read_text()), configurator.read_preset("arithmetic")
    assert all(config[name] != value for name, value in task.items())
    assert (config["lr"], config["strict"], config["max_new_tokens"]) == (1e-6, True, 1024)


def test_faults_in_the_data_are_reported(tiny, tmp_path, capsys):
    rows = [("a?", "1"), ("b" * 400, "2"), ("c?", r"\int_0^1 f \, d\mu \oplus"), ("d?", "4")]
    for name, part in (("train", rows), ("test", rows[3:])):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(json.dumps({"problem": q, "answer": a}) for q, a in part))
    sets = dict(data=tmp_path / "train.jsonl", eval_data=tmp_path / "test.jsonl")
    train.main(flags(tiny, tmp_path / "out", reward="", max_prompt_tokens=300, max_new_tokens=2, **sets))
    output = capsys.readouterr().out
    assert "--max_prompt_tokens=300 (train.jsonl:2)" in output and "match them (train.jsonl:3)" in output
    assert "1 of test's 1 problems are also in --data" in output
    assert (
        "no group is mixed" in output and "most answers are truncated" in output and "raise --max_new_tokens" in output
    )


def reward_of(spec, text, problem, truncated=False):
    answer = Answer([], text=text, plain_text=text, truncated=truncated)
    grader_for(spec).grade([Group(Prompt(problem, [], 0, 0), [answer])])
    return answer.reward


def test_a_truncated_answer_is_wrong_unless_a_custom_reward_says_otherwise():
    problem = Problem("q", "4")
    assert [reward_of("", r"\boxed{4}", problem, truncated) for truncated in (False, True)] == [1, 0]
    assert reward_of(f"{REWARDS}:constant", "", problem, truncated=True) == 0.2


def test_dapo_draws_another_problem_for_each_group_that_is_not_mixed(tiny, tmp_path, monkeypatch):
    plain, rounds = rollout.respond, []

    def respond(model, chat, prompts, *rest):
        rounds.append([prompt.problem.source for prompt in prompts])
        return plain(model, chat, prompts, *rest)

    monkeypatch.setattr(rollout, "respond", respond)
    options = dict(algo="dapo", dapo_rounds=2, max_steps=1, max_new_tokens=2, sample_groups=4)
    train.main(flags(tiny, tmp_path, reward=f"{REWARDS}:constant", **options))
    assert len(rounds) == 3 and len({source for drawn in rounds for source in drawn}) == 12
    assert [group["source"] for group in log(tmp_path, "samples")] == rounds[-1]


@pytest.mark.parametrize(
    "changes, message",
    [
        (dict(temperature=0), "--temperature must be above 0"),
        (dict(group_size=1), "--group_size must be 2 or more"),
        (dict(group_size=100000), "--group_size must be at most"),
        (dict(prompts_per_step=10**9), "--prompts_per_step must be"),
        (dict(validation=9999, eval_every=1), "leaves none"),
        (dict(validation=5), "--eval_every must be above 0"),
        (dict(reward="verifier*x"), "file.py:function"),
        (dict(context_share=1), "--context_share"),
        (dict(lr=-1), "--lr"),
        (dict(dual_clip=0.5), "--dual_clip"),
        (dict(minibatches=0), "--minibatches must be above 0"),
        (dict(minibatches=5), "as many --prompts_per_step"),
        (dict(rcc_against="old", variance_every=1), "needs --rcc_against=ref"),
        (dict(data="absent.jsonl"), "absent.jsonl: no such file"),
        (dict(eval_data="gsm8"), "gsm8k"),
        (dict(model="/absent/folder"), "is no folder"),
        (dict(model=ROOT / "tests"), "has no config.json"),
        (dict(max_new_tokens=9000), "max_position_embeddings"),
        (dict(max_prompt_tokens=3), "--max_prompt_tokens"),
        (dict(out_dir=ROOT / "train.py"), "--out_dir"),
        (dict(reward="nothing"), "file.py:function"),
        (dict(reward="absent.py:f"), "importing absent.py failed"),
        (dict(reward=f"{REWARDS}:absent"), "no function 'absent'"),
        (dict(reward=f"{REWARDS}:raises"), r"arithmetic-train:\d+ \('What is .*KeyError: 'absent'"),
        (dict(reward=f"{REWARDS}:returns_text"), "returned '1'"),
        (dict(reward=f"{REWARDS}:returns_nan"), "returned nan"),
        (dict(unrelated_context=True, bicc=False), "needs --bicc=true"),
        (dict(unrelated_context=True, prompts_per_step=1), "each rank 2 or more"),
    ],
)
def test_bad_input_is_named(tiny, tmp_path, changes, message):
    with pytest.raises(SystemExit, match=message):
        train.main(flags(tiny, tmp_path) + [f"--{name}={value}" for name, value in changes.items()])


def test_an_unreachable_hub_gives_no_traceback(tmp_path):
    with socket.socket() as closed:  # bound but not listening
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": str(tmp_path / "hf")}
        done = run("train.py", f"--out_dir={tmp_path}/out", check=False, env=os.environ | hub)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.startswith("error: model") and "hub" in done.stderr and len(done.stderr) < 400


@pytest.mark.parametrize(
    "target, name, flag", [(rollout, "sample", "--cache_gb"), (update, "backward", "--micro_batch")]
)
def test_running_out_of_memory_names_the_setting(tiny, tmp_path, monkeypatch, target, name, flag):
    monkeypatch.setattr(target, name, lambda *_: torch.empty(2**58))
    with pytest.raises(SystemExit, match=f"out of memory.*{flag}"):
        train.main(flags(tiny, tmp_path))


def test_non_finite_steps_are_skipped_and_three_stop_the_run(tiny, tmp_path, monkeypatch):
    plain, calls, weights = update.backward, [], []

    def poisoned(policy, *rest):
        weights.append(policy.head.weight.clone())
        calls.append(plain(policy, *rest))
        if len(calls) in (2, 4, 5, 6):
            policy.norm.weight.grad[0] = torch.nan
        return calls[-1]

    monkeypatch.setattr(update, "backward", poisoned)
    with pytest.raises(SystemExit, match="3 steps in a row"):
        train.main(flags(tiny, tmp_path, max_steps=9, save_every=1))
    assert [(row["skipped"], row["grad_norm"] is None) for row in log(tmp_path)] == [(x, x) for x in (0, 1, 0, 1, 1, 1)]
    assert torch.equal(weights[1], weights[2]) and not torch.equal(weights[2], weights[3])
    assert (
        max((tmp_path / "checkpoints").iterdir()).name == "step-000003" and saved(tmp_path, "weight").isfinite().all()
    )


def test_the_example_reward_trains_on_rows_with_no_answer(tiny, tmp_path):
    (tmp_path / "words.jsonl").write_text(run("examples/reverse_words.py").stdout)
    spec = f"{ROOT}/examples/reverse_words.py:reward"
    train.main(flags(tiny, tmp_path / "out", data=tmp_path / "words.jsonl", reward=spec, instruction=""))
    assert "reverse order" in log(tmp_path / "out", "samples")[0]["prompt"]
    problem = Problem("", "", {"words": ["a", "b"]})
    assert [reward_of(spec, text, problem) for text in ("B, a.", "b b", "a b")] == [1, 0.2, 0]


@pytest.mark.parametrize("preset, config", [("qwen3_4b", "Qwen3-4B-2507"), ("phi4_mini", "Phi-4-mini-instruct")])
def test_the_papers_presets_run_on_dapo(public_data, tmp_path, preset, config):
    from tiny import SIZES

    raw = json.loads((public_data / f"model-configs/{config}.json").read_text())
    small = SIZES | dict(hidden_size=128, num_attention_heads=1, num_key_value_heads=1, num_hidden_layers=1)
    del small["max_position_embeddings"]
    raw.pop("auto_map", None)
    source, sets = write_model(tmp_path / "m", **raw | small), public_data / "benchmarks"
    own = dict(
        model=source, out_dir=tmp_path / "out", max_steps=2, prompts_per_step=4, eval_limit=1, reward=f"{REWARDS}:coin"
    )
    own |= dict(data=sets / "dapo_math_17k_sample.parquet", eval_data=f"{sets}/amc23.jsonl,{sets}/aime25.jsonl")
    train.main(
        [
            f"config/{preset}.py",
            "config/paper.py",
            "--max_steps=3000",
            *(f"--{name}={value}" for name, value in own.items()),
        ]
    )
    rows = log(tmp_path / "out")
    assert [row["step"] for row in rows] == [0, 1, 2] and rows[2]["eval/aime25/samples"] == 4
    assert rows[2]["grad_norm"] > 0 and rows[2]["context/tokens"] > 0


def test_an_evaluation_prompt_cannot_change_the_trained_policy(tmp_path):
    rope = dict(type="longrope", short_factor=[1] * 4, long_factor=[2] * 4)
    source = write_model(tmp_path / "m", "phi3", rope_scaling=rope, original_max_position_embeddings=64)
    (tmp_path / "long.jsonl").write_text(json.dumps({"question": "q" * 64}))
    with pytest.raises(SystemExit, match="long rope table"):
        train.main(flags(source, tmp_path / "out", eval_data=tmp_path / "long.jsonl"))


def test_a_checkpoint_that_a_skipped_step_missed_is_made_up(tiny, tmp_path, monkeypatch):
    norms = iter([1.0, float("nan"), 1.0, 1.0])
    monkeypatch.setattr("torch.nn.utils.clip_grad_norm_", lambda *_, **__: torch.tensor(next(norms)))
    train.main(flags(tiny, tmp_path, max_steps=4, save_every=2, keep_checkpoints=9))
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-000003", "step-000004"]
