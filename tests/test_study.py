import json
import math
import re
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tiny import CPU, ROOT, oracle, oracle_logp, write_model

import compare
import train
from configurator import InputError, read_preset
from data import load_problems
from data.overlap import find_twins
from engine.chat import Chat, Problem
from harness import start
from harness.differences import paired_difference, shares
from harness.files import read_log
from harness.prompts import make_prompts
from harness.sets import new_sets
from harness.upgrade import FORMAT
from pretrained import load_model
from reward import is_correct
from study import disk, plan, report, run, tasks
from study.pretrain import pretrain


@pytest.mark.parametrize("task, held_out", [("equations", 200), ("chains", 400)])
def test_the_splits_share_no_problem(tmp_path, task, held_out):
    tasks.write_tasks(tmp_path)
    train, validation, test = (
        load_problems(f"{tmp_path}/{task}/{split}.jsonl", instruction="") for split in ("train", "validation", "test")
    )
    assert len(validation) == len(test) == held_out
    assert not find_twins(train + validation, {"test": test})["test"]
    assert not find_twins(train, {"validation": validation})["validation"]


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
        plan.training(Path()),
        plan.chains(Path()),
        plan.paper("qwen3_4b"),
        plan.paper("config/phi4_mini.py"),
    ],
)
def test_every_arm_is_valid_distinct_and_has_its_baseline(part):
    settings = {arm: train.settings_from(part.flags(arm)) for arm in part.arms}
    assert len({repr((plan.RECIPES.get(arm), chosen)) for arm, chosen in settings.items()}) == len(settings)
    for arm, chosen in settings.items():
        base = settings[plan.baseline(arm)]
        assert not base.bicc and not base.rcc
        if chosen.bicc:
            assert (base.algo, base.group_size) == (chosen.algo, chosen.group_size)


def test_the_arm_called_defaults_has_train_pys_method():
    chosen = train.settings_from(plan.training(Path()).flags("defaults"))
    for name in [*read_preset("config/paper.py"), "algo", "kl_coef"]:
        assert getattr(chosen, name) == getattr(train, name), name


def test_each_arm_gets_the_rate_that_is_best_on_validation(tmp_path, monkeypatch):
    part, peaks = plan.training(tmp_path), dict(grpo=3e-6, bicc=3e-5, rcc=1e-5)

    def train_all(part, runs):
        for folder, flags in runs.items():
            chosen = train.settings_from(flags)
            assert chosen.eval_data.endswith("validation.jsonl") and chosen.seed not in part.seeds
            score = -abs(chosen.lr - peaks[folder.name.partition("-")[0]])
            folder.mkdir(parents=True)
            config = vars(chosen) | {"run_id": "", "format": FORMAT, "version": "", "changes": [], "code": {}}
            (folder / "config.json").write_text(json.dumps(config))
            (folder / "metrics.jsonl").write_text(json.dumps({"eval/validation/pass@1": score}) + "\n")

    monkeypatch.setattr(run, "_train", train_all)
    rates = run._search(part, tmp_path)
    assert rates.items() >= peaks.items() and rates["grpo-sdpo"] == 3e-6 and rates["rcc-control"] == 1e-5
    assert rates["bicc-after_prompt"] == rates["defaults"] == rates["both"] == 3e-5


def test_the_tables_pair_by_seed():
    scores = {"grpo": [0.1, 0.5, 0.9], "rcc": [0.11, 0.52, 0.93], "control": [0.11, 0.51]}
    rest = {"part": "p", "set": "s", "lr": 1, "right_if_finished": 1, "cut": 0, "length": 3}
    rows = [{"arm": arm, "seed": s, "pass@1": x} | rest for arm, xs in scores.items() for s, x in enumerate(xs)]
    text = report.tables(rows)
    assert "| grpo | 1 | 3 | 50.0 ± 99.4 |  |" in text and "| +2.0 ± 2.5 | grpo |" in text
    assert "rcc − control | +0.5 ± 6.4 |" in text
    assert report._steps_to(0.5, [(0, 0.1), (10, 0.4), (20, 0.8)]) == pytest.approx(12.5)
    assert report._steps_to(0.9, [(0, 0.1), (10, 0.4)]) is None


def test_arms_that_share_one_seed_are_paired_by_problem():
    scores = {"grpo": [0.0, 0.5] * 200, "bicc": [0.5, 0.5] * 200, "grpo-G2": [0.0] * 400, "bicc-G2": [0.0, 0.5] * 200}
    rest = {"part": "p", "set": "s", "seed": 0, "lr": 1, "right_if_finished": 1, "cut": 0, "length": 3}
    text = report.tables([{"arm": arm, "pass@1": sum(x) / 400, "by_problem": x} | rest for arm, x in scores.items()])
    # The differences have a std of 0.25, and of 0.5 in the contrast. Student's half-widths are 2.46 and 4.92.
    assert "| +25.0 ± 2.5 † | grpo |" in text and "at G = 2 | +0.0 ± 4.9 † |" in text and "not the seed" in text


def test_the_stored_rows_give_the_figures_of_the_results_page():
    rows = read_log(ROOT / "docs/results/seeds.jsonl")
    training, chains = (report.tables([row for row in rows if row["part"] == part]) for part in ("training", "chains"))
    page = (ROOT / "docs/results.md").read_text().replace("−", "-")
    scores = re.findall(r"^\| .* \| (?:3e-6|1e-5) (\| \S+ ± \S+ \| .*\|)$", page, re.MULTILINE)
    assert len(scores) == 10 and all(cells in training for cells in scores)
    (differences,) = re.findall(r"the difference \| (.*) \|", page)
    for cell, arm in zip(differences.split(" | "), ("grpo", "drgrpo", "dapo", "gspo", "gmpo", "aspo"), strict=True):
        assert f"| {cell} | {arm} |" in chains


def costs(settings):
    """Evaluation's answers as a share of training's, and the TB of checkpoints that 4.03B parameters write."""
    sizes = dict(math500=500, amc23=40, aime24=30, aime25=30)
    problems = sum(sizes[name] for name in settings.eval_data.split(","))
    evaluations = settings.eval_at_start + math.ceil(settings.max_steps / settings.eval_every)
    trained = settings.max_steps * settings.prompts_per_step * settings.group_size
    checkpoints = math.ceil(settings.max_steps / settings.save_every)
    return evaluations * problems * settings.eval_samples / trained, checkpoints * 12 * 4.03e9 / 1e12


@pytest.mark.parametrize("name", ["qwen3_4b", "phi4_mini"])
def test_every_arm_of_the_paper_evaluates_and_saves_little_and_ends_on_32_samples(name):
    part = plan.paper(name)
    for arm in part.arms:
        settings = train.settings_from(part.flags(arm))
        share, terabytes = costs(settings)
        assert share <= 0.175 and terabytes < 0.6 and settings.eval_samples == 32, arm


@pytest.mark.parametrize("name", ["qwen3_4b", "phi4_mini", "qwen3_4b_lora"])
def test_a_presets_evaluation_adds_under_a_fifth_to_its_sampling(name):
    share, _ = costs(train.settings_from([name]))
    assert share < 0.2


@pytest.mark.parametrize("part, benchmark", [("phi4_mini", "math500"), ("phi4_mini", "aime24"), ("mine", "math500")])
def test_the_papers_scores_stand_beside_ours_where_it_has_them(part, benchmark):
    rest = {"part": part, "set": benchmark, "seed": 0, "lr": 1, "right_if_finished": 1, "cut": 0, "length": 3}
    text = report.tables([{"arm": arm, "pass@1": 0.5} | rest for arm in ("untrained", "grpo", "rcc", "dapo-bicc")])
    if (part, benchmark) == ("phi4_mini", "math500"):
        cells = re.findall(r"\| (\S+) \| 1 \| 1 \| 50.0 \| (\S*) \|", text)
        assert cells == [("untrained", ""), ("grpo", "76.2"), ("rcc", ""), ("dapo-bicc", "79.0")]
        assert "‡ The paper's scores come from summaries" in text
    else:
        assert "paper" not in text


def test_the_manual_and_the_report_give_the_same_scores_of_the_paper():
    page = (ROOT / "docs/paper.md").read_text()
    for name, scores in plan.PAPER_MATH500.items():
        pairs = [f"{scores[plan.baseline(arm)]} → {scores[arm]}" for arm in ("bicc", "dapo-bicc", "gspo-bicc")]
        assert f"| `{name}` | {' | '.join(pairs)} |" in page


@pytest.fixture
def preset(tiny, tmp_path, monkeypatch):
    """A preset of the tiny model. The study's runs of train.py happen in this process, which is much quicker."""
    settings = dict(model=str(tiny), reward=f"{ROOT}/tests/rewards.py:coin", eval_data="arithmetic", eval_limit=3)
    settings |= dict(max_steps=2, eval_every=1, max_new_tokens=6, lr=1e-3, device="cpu", group_size=4)
    (tmp_path / "mine.py").write_text("".join(f"{name} = {value!r}\n" for name, value in settings.items()))

    def train_here(folder, flags, ranks, jobs):
        train.main([*flags, f"--out_dir={folder}"])
        return SimpleNamespace(poll=lambda: 0, returncode=0)

    monkeypatch.setattr(compare, "_start", train_here)
    monkeypatch.setattr(compare, "_POLL_SECONDS", 0)
    paper = plan.paper
    monkeypatch.setattr(plan, "paper", lambda name: replace(paper(name), variance_every=1))
    return f"--parts={tmp_path}/mine.py"


def test_the_listed_commands_in_any_order_give_the_one_commands_report(preset, tmp_path, capsys):
    words = [preset, "--arms=grpo,rcc,both", "--common=--temperature=0.9 --eval_samples=3"]
    run.main([*words, f"--out_dir={tmp_path}/whole"])
    whole = tmp_path / "whole/mine"
    rows = {row["arm"]: row for row in read_log(whole / "seeds.jsonl")}
    last = read_log(whole / "both/seed0/metrics.jsonl")[-1]
    assert list(rows) == ["untrained", "grpo", "rcc", "both"] and "variance_change" in rows["both"]
    assert rows["both"]["pass@1"] == pytest.approx(last["eval/arithmetic/pass@1"], abs=1e-4)
    mean, half_width = paired_difference(*shares(whole / "grpo/seed0", whole / "both/seed0")["arithmetic"])
    assert f"| {100 * mean:+.1f} ± {100 * half_width:.1f} † | grpo |" in (whole / "tables.md").read_text()
    assert (whole / "both/seed0/model").is_dir() and not (whole / "both/seed0/checkpoints").exists()

    capsys.readouterr()
    run.main([*words, f"--out_dir={tmp_path}/an array", "--dry_run=true"])
    listed, notes = capsys.readouterr()
    assert len(listed.splitlines()) == 3 and not (tmp_path / "an array").exists()
    for line in [*reversed(listed.splitlines()), notes.splitlines()[-1]]:
        command = shlex.split(line, comments=True)
        assert command[:3] == [sys.executable, "-m", "study.run"]
        run.main(command[3:])
    for name in ("tables.md", "seeds.jsonl", "differences.png", "rcc.png"):
        assert (tmp_path / "an array/mine" / name).read_bytes() == (whole / name).read_bytes()


def test_the_report_names_arms_that_began_from_different_models(preset, tmp_path):
    words = [preset, f"--out_dir={tmp_path}/out"]
    run.main([*words, "--arms=grpo,rcc", "--train_only=true"])
    run.main([*words, "--arms=bicc", f"--common=--model={write_model(tmp_path / 'other', seed=1)}"])
    tables = (tmp_path / "out/mine/tables.md").read_text()
    assert tables.startswith("**Warning: these runs had different models or data (model_crc32), and cannot")
    weights = dict(re.findall(r"  (\w+): .*--model_crc32=(\d+)", tables))
    assert weights["grpo"] == weights["rcc"] != weights["bicc"]


def test_only_the_runs_own_weights_are_removed_and_only_as_it_finishes(preset, tmp_path):
    words = [preset, "--arms=bicc", "--train_only=true", f"--out_dir={tmp_path}/out"]
    run.main([*words, "--keep=all"])
    run.main(words)
    folder = tmp_path / "out/mine/bicc/seed0"
    assert (folder / "checkpoints/step-000002/manifest.json").exists()

    for name in ("checkpoints/step-000002/notes.txt", "model/notes.txt", "model/config.json"):
        (folder / name).write_text("mine")
    disk.remove_weights(folder, "logs")
    left = [path for name in ("checkpoints", "model") for path in (folder / name).rglob("*") if path.is_file()]
    assert [path.read_text() for path in left] == ["mine"] * 3


def test_a_run_that_finishes_after_a_signal_to_stop_leaves_no_checkpoints(preset, tmp_path, monkeypatch):
    def finish_and_stop(*given):
        list(compare.train_all(*given))
        raise InputError("stopped by a signal")

    monkeypatch.setattr(run, "train_all", finish_and_stop)
    with pytest.raises(SystemExit, match="stopped by a signal"):
        run.main([preset, "--arms=bicc", f"--out_dir={tmp_path}"])
    folder = tmp_path / "mine/bicc/seed0"
    assert (folder / "model").is_dir() and not (folder / "checkpoints").exists()


def test_an_arm_that_cannot_run_stops_the_study_before_the_first_starts(preset, tmp_path):
    with pytest.raises(SystemExit, match=r"grpo/seed0: this run needs(.|\n)*aspo-bicc/seed0: this run needs"):
        run.main([preset, "--common=--memory_gb=0.1", f"--out_dir={tmp_path}/out"])
    assert not (tmp_path / "out").exists()


def test_a_stored_run_with_other_settings_stops_the_study_before_the_first_starts(preset, tmp_path):
    words = [preset, "--train_only=true", f"--out_dir={tmp_path}"]
    run.main([*words, "--arms=bicc"])
    with pytest.raises(SystemExit, match="bicc/seed0 holds another run: --temperature was 1.0"):
        run.main([*words, "--arms=grpo,bicc", "--common=--temperature=0.9"])
    assert not (tmp_path / "mine/grpo").exists()


def test_the_data_is_read_once_for_all_arms(preset, tmp_path, monkeypatch):
    reads = []
    monkeypatch.setattr(start, "new_sets", lambda *given: reads.append(given) or new_sets(*given))
    run.main([preset, "--arms=grpo,bicc", "--seeds=2", "--dry_run=true", f"--out_dir={tmp_path}"])
    assert len(reads) == 1


@pytest.mark.parametrize("name, config, count", [("qwen3_4b", "Qwen3-4B-2507", 19), ("phi4_mini", "Phi-4-mini", 17)])
def test_the_papers_arms_leave_a_tenth_of_80_gb_and_say_what_else_they_need(
    tiny, public_data, tmp_path, monkeypatch, capsys, name, config, count
):
    """The published config with the tiny model's tokenizer, and a prompt as long as the preset allows."""
    model = shutil.copytree(tiny, tmp_path / "model")
    shutil.copy(next(public_data.glob(f"model-configs/{config}*.json")), model / "config.json")
    longest = train.settings_from([name]).max_prompt_tokens
    monkeypatch.setattr(start, "make_prompts", lambda *given: replace(make_prompts(*given), longest=longest))
    common = f"--common=--model={model} --data=equations --eval_data=equations"
    run.main([f"--parts={name}", common, "--ranks=4", "--dry_run=true", f"--out_dir={tmp_path}/out"])
    listed, notes = capsys.readouterr()
    peaks = [float(gb) for gb in re.findall(r"memory (\S+) of 80 GB", listed)]
    assert len(peaks) == count and max(peaks) <= 72
    assert 80 < int(re.search(r"--mem=(\d+)G", notes)[1]) <= 100
    assert 250 < int(re.search(r"keep about (\d+) GB", notes)[1]) < 350
    assert ("leaves out bicc-share60" in notes) == ("share60" not in listed) == (name == "phi4_mini")


@pytest.mark.parametrize(
    "word, message",
    [
        ("--parts=chain", "training, chains and presets"),
        ("--parts=chains,chains", "distinct"),
        ("--arms=bic", "training has no arm 'bic'"),
        ("--only_seed=3", "--only_seed must be from 0 to 2"),
        ("--common=--lrr=1", "arm grpo: unknown setting"),
        ("--common=--group_size=4", "what the arms differ in"),
        ("--dry_run=true", "presets alone"),
        ("--jobs=0", "--jobs must be"),
        ("--report_only", "too few finished runs"),
    ],
)
def test_bad_input_is_named_before_any_run(tmp_path, word, message):
    with pytest.raises(SystemExit, match=message):
        run.main([word, f"--out_dir={tmp_path}"])
    assert not any(tmp_path.iterdir())
