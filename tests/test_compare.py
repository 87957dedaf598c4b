import json
import shlex
from html.parser import HTMLParser

import numpy as np
import pytest
from tiny import contents, flags, log

import compare
from compare import StoredRun, group_into_arms
from harness.differences import paired_difference, shares, t_quantile


@pytest.mark.parametrize("df, t", [(1, 12.706), (2, 4.303), (4, 2.776), (30, 2.042)])
def test_t_quantiles_equal_the_tables(df, t):
    assert t_quantile(df) == pytest.approx(t, abs=1e-3)


def write_config(folder, **entries):
    (folder / "config.json").write_text(json.dumps({"format": 1, "run_id": "a1"} | entries))


def write_run(folder, seed, lr, scores):
    folder.mkdir(parents=True)
    write_config(folder, seed=seed, lr=lr, out_dir=str(folder))
    rows = [{"step": i, "time/step": 1, "eval/$x_$/pass@1": score} for i, score in enumerate(scores)]
    lines = [json.dumps(row | {"eval/$x_$/grader": "verifier"}) + "\n" for row in rows]
    (folder / "metrics.jsonl").write_text("".join(lines) + '{"step": 9, "half')


def test_existing_runs_are_grouped_and_paired_at_their_last_shared_step(tmp_path, capsys):
    for seed, score in enumerate([0.1, 0.5, 0.9]):
        write_run(tmp_path / f"a{seed}", seed, 1, [0, score, 7])
        write_run(tmp_path / f"b{2 - seed}", seed, 2, [0, score + 0.01 * (seed + 1)])
    compare.main([f"--runs={tmp_path}/a*,{tmp_path}/b*", f"--out_dir={tmp_path}/out"])
    output = capsys.readouterr().out
    assert "at step 1" in output and "0.5000 ± 0.9937" in output and "+0.0200 ± 0.0248   verifier" in output
    results = json.loads((tmp_path / "out/results.json").read_text())["eval/$x_$/pass@1"]
    assert results["by_arm_and_seed"]["a0"] == {"0": 0.1, "1": 0.5, "2": 0.9}
    assert results["grader_by_arm"] == {"a0": "verifier", "b0": "verifier"}
    assert next((tmp_path / "out").glob("*.png")).read_bytes().startswith(b"\x89PNG")


def arms_of(root, configs):
    for name, config in configs.items():
        (root / name).mkdir(parents=True)
        write_config(root / name, **{"lr": 1, "out_dir": name} | config)
    arms = group_into_arms([StoredRun(root / name) for name in configs])
    return [[run.folder.relative_to(root).as_posix() for run in runs] for runs in arms.values()]


@pytest.mark.parametrize("names", [("a0", "a1"), ("grpo/seed0", "grpo/seed1")])
def test_speed_memory_logs_and_bookkeeping_do_not_split_an_arm(tmp_path, names):
    old = dict(seed=0, cuda_graphs=False, micro_batch_tokens=896, save_every=5, run_id="a", format=1, working_dir="/a")
    new = dict(seed=1, cuda_graphs=True, micro_batch_tokens=256, save_every=9, run_id="b", format=2, working_dir="/b")
    old |= dict(data_record={"crc": 1}, changes=[])
    new |= dict(sets={"crc": 2}, changes=[{"setting": "eval_limit"}], tensorboard=True)
    for config in (old, new):
        config |= dict(version="0.3.0", code={"update.py": 1})
    assert arms_of(tmp_path, dict(zip(names, (old, new), strict=True))) == [list(names)]


@pytest.mark.parametrize(
    "name, before, after",
    [("lr", 1, 2), ("data_crc32", 1, 2), ("a_forks_flag", 1, 2), ("changes", [], [{"setting": "lr", "from": 3}])],
)
def test_what_changes_the_results_splits_an_arm(tmp_path, name, before, after):
    assert arms_of(tmp_path, {"a": {"seed": 0, name: before}, "b": {"seed": 1, name: after}}) == [["a"], ["b"]]


CODE = {"update.py": 1, "reward/a.py": 2}
EDIT = {"setting": "code", "after_step": 3, "files": ["bicc.py"], "from": "code/0000000a"}


@pytest.mark.parametrize(
    "first, second, message",
    [
        (dict(code=CODE), dict(code=CODE | {"update.py": 3}), "b has other code than a, in update.py"),
        (dict(code=CODE), dict(code=CODE | {"script/parting.py": 3}), "in script/parting.py"),
        (dict(code=CODE), dict(code=CODE, changes=[EDIT]), "b changed its code after step 3, in bicc.py"),
        (dict(source_crc32={"bicc.py": 1}), dict(source_crc32={"bicc.py": 2}), "other code than a, in bicc.py"),
        (dict(reward_crc32=1), dict(reward_crc32=2), "in --reward's file"),
        (dict(source_crc32={"bicc.py": 1}), dict(code=CODE, version="0.2.0"), "b ran under another version"),
        (dict(code=CODE, reward_crc32=1), dict(code={"update.py": 1, "reward/b.py": 2}, reward_crc32=2), ""),
    ],
)
def test_other_code_is_another_arm(tmp_path, monkeypatch, capsys, first, second, message):
    monkeypatch.setattr(compare.plots, "curves", lambda *_: None)
    for seed, (name, config) in enumerate(dict(a=first, b=second).items()):
        write_run(tmp_path / name, seed, 1, [0.5])
        write_config(tmp_path / name, seed=seed, **config)
    compare.main([f"--runs={tmp_path}/a,{tmp_path}/b", f"--out_dir={tmp_path}"])
    arms = json.loads((tmp_path / "results.json").read_text())["eval/$x_$/pass@1"]["by_arm_and_seed"]
    assert list(arms) == (["a", "b"] if message else ["a"]) and message in capsys.readouterr().out


def test_the_same_seeds_under_two_speed_settings_are_two_arms(tmp_path):
    configs = {f"{dtype}-{seed}": dict(seed=seed, dtype=dtype) for dtype in ("bf", "fp") for seed in (0, 1)}
    assert arms_of(tmp_path, configs) == [["bf-0", "bf-1"], ["fp-0", "fp-1"]]


def test_arms_train_on_the_same_problems_and_one_run_gets_a_dashboard(tiny, tmp_path):
    common = shlex.join(flags(tiny, "unused", eval_every=2, sample_groups=4))
    arms = "grpo: --bicc=false --rcc=false; both:"
    compare.main([f"--common={common}", f"--arms={arms}", "--seeds=3", "--jobs=2", f"--out_dir={tmp_path}"])
    a, b = (tmp_path / arm / "seed3" for arm in ("grpo", "both"))
    assert {(r["step"], r["source"]) for r in log(a, "samples")} == {
        (r["step"], r["source"]) for r in log(b, "samples")
    }
    assert "rcc/cov" in log(b)[-1] and "rcc/cov" not in log(a)[-1]
    results = json.loads((tmp_path / "results.json").read_text())["eval/arithmetic/pass@1"]
    assert results["by_arm_and_seed"]["both"] == {"3": log(b)[-1]["eval/arithmetic/pass@1"]}
    first, second = shares(a, b)["arithmetic"]
    assert [np.mean(first), np.mean(second)] == pytest.approx(
        [log(run)[-1]["eval/arithmetic/pass@1"] for run in (a, b)]
    )
    compare.main([f"--runs={a}", f"--out_dir={tmp_path}"])
    assert (tmp_path / "dashboard.png").read_bytes().startswith(b"\x89PNG")


def launch_in_place_of_train(tmp_path, monkeypatch, source):
    """Three seeds, two at a time, of a script that starts much sooner than train.py."""
    (tmp_path / "stand_in.py").write_text(source)
    monkeypatch.setattr(compare, "_TRAIN", tmp_path / "stand_in.py")
    compare.main(["--arms=a:", "--seeds=0,1,2", "--jobs=2", f"--out_dir={tmp_path}"])


def test_after_a_failed_run_no_other_starts(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="seed[01] ended with exit code 1"):
        launch_in_place_of_train(tmp_path, monkeypatch, "raise SystemExit('no such data')")
    assert not (tmp_path / "a/seed2").exists()
    assert "no such data" in (tmp_path / "a/seed0/output.txt").read_text()


SAVES_ON_SIGTERM = """
import os, pathlib, signal, sys, time
out = pathlib.Path(sys.argv[-1].removeprefix("--out_dir="))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
(out / "started").touch()
if out.name == "seed1":
    while not (out.parent / "seed0/started").exists():
        time.sleep(0.01)
    os.kill(os.getppid(), signal.SIGTERM)
if signal.sigtimedwait([signal.SIGTERM], 60):
    time.sleep(0.2)
    (out / "saved").touch()
"""


def test_sigterm_reaches_every_running_arm_and_waits_for_it_to_save(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="repeating the command resumes"):
        launch_in_place_of_train(tmp_path, monkeypatch, SAVES_ON_SIGTERM)
    assert {path.name: (path / "saved").exists() for path in tmp_path.glob("a/*")} == {"seed0": True, "seed1": True}


@pytest.mark.parametrize(
    "word, message",
    [
        ("--arms=a: --lr=1; b: --bic=false", "arm b: unknown setting --bic"),
        ("--arms=a:; b: --group_size=1", "arm b: --group_size must be"),
        ("--arms=--lr=1", "name: flags"),
        ("--arms=a:; a:", "distinct"),
        ("--seeds=1-3", "--seeds"),
        ("--runs=absent", "not a run folder"),
        ("--evals=a.json", "a run that has one, or two evaluations"),
        ("--evals=a.json,b.json", "without its responses, a.responses.jsonl"),
    ],
)
def test_bad_input_is_named_before_any_run(tmp_path, word, message):
    with pytest.raises(SystemExit, match=message):
        compare.main([word, f"--out_dir={tmp_path}"])
    assert not any(tmp_path.iterdir())


# Two evaluations, problem by problem


def chances(rng, accuracy, change):
    """Two models' chances on each of a population of problems, most of which are nearly always right or wrong."""
    first = rng.beta(accuracy, 1 - accuracy, 20_000)
    if change == "odds":
        return first, 1.6 * first / (1 + 0.6 * first)
    if change == "learned":  # a few problems are learned outright
        return first, np.where(rng.random(len(first)) < 0.07, 1, first)
    gained, lost = change  # greedy answers, which differ on only these shares of the problems
    position = np.linspace(0, 1, len(first))
    return 1.0 * (position > 1 - lost), 1.0 * (position < gained)


REGIMES = [
    *[(samples, accuracy, "odds") for samples in (1, 4, 32) for accuracy in (0.05, 0.9)],
    *[(samples, 0.2, "learned") for samples in (1, 32)],
    *[(1, 0.5, change) for change in ((0.04, 0.02), (0.07, 0))],
]


@pytest.mark.parametrize("problems, at_most", [(500, 0.97), (30, 1)])
@pytest.mark.parametrize("samples, accuracy, change", REGIMES)
def test_the_paired_interval_covers_the_true_difference(problems, at_most, samples, accuracy, change):
    rng = np.random.default_rng(0)
    first, second = chances(rng, accuracy, change)
    truth = np.mean(second - first)
    drawn = rng.integers(len(first), size=(1500, problems))
    scores = [(rng.binomial(samples, chance[drawn]) / samples).tolist() for chance in (first, second)]
    covered = [abs(mean - truth) <= half_width for mean, half_width in map(paired_difference, *scores)]
    assert 0.93 <= np.mean(covered) <= at_most


MARKUP = "</pre><script>alert(1)</script> &amp; \ud800"


def write_evaluation(path, sets, **changes):
    """With only the fields that every release saved. `sets` holds each problem's verdicts."""
    rows = []
    for name, problems in sets.items():
        for i, verdicts in enumerate(problems):
            for right in verdicts:
                row = dict(data=name, problem=i, question=f"<b>{name} {i}?", gold="7", row={"n": i}, tokens=3)
                text = f"{path.stem} {name} {i} {right} {MARKUP}"
                rows.append(row | dict(response=text, finished=True, correct=right, grader="verifier") | changes)
    path.with_suffix(".responses.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def compared(first, second):
    compare.main([f"--evals={first},{second}", f"--out_dir={first.parent}"])
    return first.parent / "gained_and_lost.html"


def test_two_evaluations_are_compared_problem_by_problem(tmp_path, capsys):
    before = {"big": [[0]] * 60 + [[1]] * 40, "small": [[0, 0], [1, 1], [0, 1], [1, 0]], "alone": [[1]]}
    after = {"small": [[0, 1], [1, 0], [1, 1], [0, 1]], "big": [[1]] * 20 + [[0]] * 42 + [[1]] * 38}
    page = compared(write_evaluation(tmp_path / "a.json", before), write_evaluation(tmp_path / "b.json", after))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    # 20 gained and 2 lost: 1.984 · √((22 − 100 · 0.18² + 1.5 + 0.4) / 99 / 100) = 0.0906
    assert "big 100 40.0% 58.0% +18.0 +8.9 to +27.1 20 2 verifier" in lines
    assert "small 4 50.0% 62.5% +12.5 -100.0 to +100.0 2 1 verifier" in lines
    assert any(line.startswith("all together 104 40.4% 58.2% +17.8") and " 22 3 " in line for line in lines)
    assert any(line.startswith("small: too small to show a difference of 12.5 points") for line in lines)
    assert any(line.startswith("big: b is better") for line in lines) and "only one of them has alone" in lines[2]

    tags, texts = set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(page.read_text())
    shown = [text.removesuffix(MARKUP[:-1] + r"\ud800").strip() for text in texts if "alert" in text]
    assert "script" not in tags and len(shown) == 2 * 25 and "<b>small 1?\n\nGold: 7" in texts
    assert shown[-6:] == ["a small 0 0", "b small 0 1", "a small 2 0", "b small 2 1", "a small 1 1", "b small 1 0"]

    compared(tmp_path / "b.json", tmp_path / "a.responses.jsonl")
    page.write_text("mine")
    with pytest.raises(SystemExit, match="did not write"):
        compared(tmp_path / "a.json", tmp_path / "b.json")
    assert page.read_text() == "mine"


@pytest.mark.parametrize(
    "sets, changes, refused",
    [
        ({"other": [[1], [0]]}, {}, True),
        ({"set": [[1]]}, {}, True),
        ({"set": [[1], [0]]}, {"question": "Another?", "row": {"n": 9}}, True),
        ({"set": [[1], [0]]}, {"gold": "8", "row": {"n": 9}}, True),
        ({"set": [[1], [0]]}, {"question": "With another instruction?"}, False),
        ({"set": [[1, 1], [0, 1]]}, {"row": {"a copy with other columns": 1}}, False),
    ],
)
def test_evaluations_of_other_problems_are_refused(tmp_path, sets, changes, refused):
    first = write_evaluation(tmp_path / "a.json", {"set": [[0], [0]]})
    second = write_evaluation(tmp_path / "b.json", sets, **changes)
    if refused:
        with pytest.raises(SystemExit, match="of other problems"):
            compared(first, second)
    else:
        assert shares(first, second) == {"set": ([0, 0], [np.mean(verdicts) for verdicts in sets["set"]])}


# A folder that compare.py has written to before


def study(folder):
    for arm, on in (("both", True), ("grpo", False)):
        for seed in (0, 1):
            write_run(folder / arm / f"seed{seed}", seed, 1, [0, seed + on])
            write_config(folder / arm / f"seed{seed}", seed=seed, lr=1, bicc=on)
            (folder / arm / f"seed{seed}/summary.json").write_text("{}")
    return [f"--runs={folder}", f"--out_dir={folder}"]


def test_compare_reads_its_own_folder_and_says_what_differs(tmp_path, capsys):
    words = study(tmp_path)
    for extra, first in (([], "grpo"), (["--baseline=both"], "both"), ([], "both")):
        compare.main(words + extra)
        output = capsys.readouterr().out
        assert f"paired difference from {first}" in output and "both: --bicc=True" in output
    write_config(tmp_path / "both/seed1", seed=1, lr=2, bicc=True)
    compare.main(words)
    arms = json.loads((tmp_path / "results.json").read_text())["eval/$x_$/pass@1"]["by_arm_and_seed"]
    assert sorted(map(len, arms.values())) == [1, 1, 2] and "--lr=2" in capsys.readouterr().out
    compare.main([f"--runs={tmp_path}/grpo/seed1", f"--out_dir={tmp_path}", "--metric=time/step"])
    assert "time/step at step 1" in capsys.readouterr().out and (tmp_path / "time_step.png").exists()


def test_one_more_seed_joins_the_earlier_ones(tmp_path, monkeypatch):
    study(tmp_path)
    monkeypatch.setattr(compare, "train_all", lambda *_: [])
    compare.main(["--arms=grpo:; both:", "--seeds=1", f"--out_dir={tmp_path}"])
    arms = json.loads((tmp_path / "results.json").read_text())["eval/$x_$/pass@1"]["by_arm_and_seed"]
    assert arms == {"grpo": {"0": 0, "1": 1}, "both": {"0": 1, "1": 2}}


@pytest.mark.parametrize("name", ["results.json", "eval_x__pass@1.png", "dashboard.png"])
def test_compare_replaces_only_its_own_files(tmp_path, name):
    words = study(tmp_path) + [f"--runs={tmp_path}/grpo/seed0"] * (name == "dashboard.png")
    (tmp_path / name).write_text('{"mine": 1}')
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match="did not write"):
        compare.main(words)
    assert contents(tmp_path) == before
