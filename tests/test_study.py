import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tiny import CPU, ROOT, oracle, oracle_logp

from chat import Chat
from data import Problem, load_problems, overlap
from grading import Graded
from launch import checked_settings
from pretrained import load_model
from reward import is_correct
from rollout import Group, Sampling, sample
from study import diagnose, plan, report, run, tasks
from study.pretrain import pretrain
from update import Batch, Method


@pytest.mark.parametrize("task, held_out", [("equations", 200), ("chains", 400)])
def test_the_splits_share_no_problem(tmp_path, task, held_out):
    tasks.write_tasks(tmp_path)
    train, validation, test = (
        load_problems(f"{tmp_path}/{task}/{split}.jsonl", instruction="") for split in ("train", "validation", "test")
    )
    assert len(validation) == len(test) == held_out
    assert not overlap(train, validation + test) and not overlap(validation, test)


def test_a_chains_solution_is_right_unless_it_slips():
    assert tasks.chain_solution([2, 9]) == "+ 2 = 2 + 9 = 11 so 11"
    for terms in tasks.chains()["train"][:100]:
        assert is_correct(tasks.chain_solution(terms), str(sum(terms)), strict=False)
        assert not is_correct(tasks.chain_solution(terms, [terms[0] + 1, *terms[1:]]), str(sum(terms)), strict=False)


def test_pretraining_learns_and_transformers_reads_the_model(tmp_path):
    pretrain(tmp_path / "m", steps=30)
    chat, terms = Chat(tmp_path / "m"), tasks.chains()["test"][0]
    prompt, answer = chat.prompt(Problem(tasks.chain_question(terms), "")), chat.encode(tasks.chain_solution(terms))
    assert chat.decode(answer) == tasks.chain_solution(terms) and prompt.question_start == 1
    logp = load_model(tmp_path / "m", CPU)([prompt.ids], [answer])[0]
    assert torch.allclose(logp, oracle_logp(oracle(tmp_path / "m"), prompt.ids, answer), atol=1e-4)
    assert logp.mean() > -3.5  # a uniform guess scores -4.4


@pytest.mark.parametrize(
    "part",
    [
        plan.equations(Path()),
        plan._training(Path()),
        plan.chains(Path()),
        plan.paper("qwen3_4b"),
        plan.paper("config/phi4_mini.py"),
    ],
)
def test_every_arm_is_valid_distinct_and_has_its_baseline(part):
    settings = {arm: checked_settings(part.flags(arm, 0, None)) for arm in part.arms}
    assert len({repr(sorted(chosen.items())) for chosen in settings.values()}) == len(settings)
    for arm, chosen in settings.items():
        base = settings[plan.baseline(arm)]
        assert not base["bicc"] and not base["rcc"]
        if chosen.get("bicc", True):
            assert all(base.get(name) == chosen.get(name) for name in ("algo", "group_size"))


def test_each_arm_gets_the_rate_that_is_best_on_validation(tmp_path, monkeypatch):
    part, peaks = plan.equations(tmp_path), dict(grpo=3e-6, bicc=3e-5, rcc=1e-5, both=1e-5, control=1e-5)

    def train(part, runs):
        for folder, flags in runs.items():
            chosen = checked_settings(flags)
            assert chosen["eval_data"].endswith("validation.jsonl") and chosen["seed"] not in part.seeds
            score = -abs(chosen["lr"] - peaks[folder.name.partition("-")[0]])
            folder.mkdir(parents=True)
            (folder / "metrics.jsonl").write_text(json.dumps({"eval/validation/pass@1": score}) + "\n")

    monkeypatch.setattr(run, "_train", train)
    assert run._search(part, tmp_path) == peaks | {"bicc-unrelated": 3e-5, "both_at_grpo_lr": 3e-6}


def test_decisive_tokens_are_where_the_sides_part():
    group = Group([], [[1, 2, 3, 0], [1, 5, 3, 0], [1, 2, 4, 0]], [], [], [])
    marks = diagnose._decisive(Graded(None, group, [], [1, 0, 0]), 4)
    assert marks.int().tolist() == [[0, 1, 1, 0], [0, 1, 0, 0], [0, 0, 1, 0]]


def test_a_tokens_gradient_equals_autograd_on_transformers_logits(tiny):
    chat, model, theirs = Chat(tiny), load_model(tiny, CPU, trainable=False), oracle(tiny)
    prompt = chat.prompt(Problem("1 + 1?", ""))
    (group,) = sample(model, [prompt.ids], [(0,)], 2, Sampling(12, ()))
    method = Method("grpo", True, False, "paper", "mean", 0.4, None, None, 3.0, 0.0, 1.0, 12, 1280)
    batch = Batch([Graded(prompt, group, [], [1, 0])], method, chat, model, None)
    measured = diagnose._tokens(batch, model)
    assert measured["clipped"].any() and not measured["clipped"].all()
    for row, (answer, A) in enumerate(zip(group.answers, (1, -1), strict=True)):
        for name, prefix in (("grpo", prompt.ids), ("bicc", batch.prefixes[row])):
            logits = theirs(torch.tensor([prefix + answer])).logits[0, len(prefix) - 1 : -1]
            rho = (logits.log_softmax(1)[range(12), answer] - group.logp[row]).exp()
            objective = torch.minimum(rho * A, rho.clamp(0.8, 1.2) * A).clamp(min=-3).mean()
            expected = torch.autograd.grad(objective, logits)[0].abs().sum(1) / 2
            assert torch.allclose(measured[name][row], expected, atol=1e-4)


def test_the_tables_pair_by_seed():
    scores = {"grpo": [0.1, 0.5, 0.9], "rcc": [0.11, 0.52, 0.93], "control": [0.11, 0.51]}
    rest = {"part": "p", "set": "s", "lr": 1, "right_if_finished": 1, "cut": 0, "length": 3}
    rows = [{"arm": arm, "seed": s, "pass@1": x} | rest for arm, xs in scores.items() for s, x in enumerate(xs)]
    text = report.tables(rows)
    assert "| grpo | 1 | 3 | 50.0 ± 99.4 |  |" in text and "| +2.0 ± 2.5 | grpo |" in text
    assert "rcc − control | +0.5 ± 6.4 |" in text
    assert report._steps_to(0.5, [(0, 0.1), (10, 0.4), (20, 0.8)]) == pytest.approx(12.5)
    assert report._steps_to(0.9, [(0, 0.1), (10, 0.4)]) is None


def test_a_preset_gets_the_papers_tables(tiny, tmp_path, monkeypatch, capsys):
    settings = dict(model=str(tiny), reward=f"{ROOT}/tests/rewards.py:coin", eval_data="arithmetic", eval_limit=5)
    settings |= dict(max_steps=2, eval_every=1, max_new_tokens=6, lr=1e-3)
    (tmp_path / "mine.py").write_text("".join(f"{name} = {value!r}\n" for name, value in settings.items()))
    whole = plan.paper(f"{tmp_path}/mine.py")
    part = replace(whole, arms={arm: whole.arms[arm] for arm in ("grpo", "rcc", "both")}, variance_every=1)
    monkeypatch.setattr(plan, "paper", lambda _: part)
    words = [f"--parts={tmp_path}/mine.py", "--jobs=3", f"--out_dir={tmp_path}/out"]
    run.main(words)
    out = tmp_path / "out/mine"
    rows = {row["arm"]: row for row in map(json.loads, (out / "seeds.jsonl").read_text().splitlines())}
    last = json.loads((out / "both/seed0/metrics.jsonl").read_text().splitlines()[-1])
    assert list(rows) == ["untrained", "grpo", "rcc", "both"] and "variance_change" in rows["both"]
    assert rows["both"]["pass@1"] == pytest.approx(last["eval/arithmetic/pass@1"], abs=1e-4)
    assert (out / "both/seed0/model").is_dir() and len(list(out.glob("*.png"))) == 2
    assert capsys.readouterr().out.count("== ") == 3
    run.main([*words, "--report_only"])
    assert capsys.readouterr().out.strip().startswith((out / "tables.md").read_text())


@pytest.mark.parametrize(
    "word, message",
    [
        ("--parts=chain", "equations, chains and presets"),
        ("--parts=chains,chains", "distinct"),
        ("--jobs=0", "--jobs must be"),
        ("--report_only", "too few finished runs"),
    ],
)
def test_bad_input_is_named_before_any_run(tmp_path, word, message):
    with pytest.raises(SystemExit, match=message):
        run.main([word, f"--out_dir={tmp_path}"])
    assert not any(tmp_path.iterdir())
